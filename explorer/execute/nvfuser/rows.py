"""A schedule for stages that reduce along rows, as softmax and the norms do.

It gives a row fewer threads than nvFuser would, each with several vectors, and issues all their loads first. Less of
the time then goes to threads waiting for one another, and with one warp none does.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from explorer.capture.graph import TensorSpec
from explorer.execute.nvfuser.fusion import Scheduled
from explorer.execute.nvfuser.manual import Tensors, launch_and_compile_parameters, scheduled_definition, vector_length
from explorer.execute.nvfuser.reductions import with_variances_as_sums
from explorer.execute.nvfuser.stage import Stage
from explorer.primitives.table import PRIMITIVES

WARP, MAX_THREADS = 32, 1024
VECTORS_PER_THREAD = (4, 2)


def thread_counts(stage: Stage) -> list[int]:
    """The threads for each row that are worth trying. There are none if the schedule does not fit the stage."""
    recipe = stage.recipe
    reductions = [step for step in recipe.steps if PRIMITIVES[step.primitive].is_reduction]
    others = {step.primitive for step in recipe.steps if not PRIMITIVES[step.primitive].is_pointwise}
    if not reductions or not others <= {"broadcast_in_dim", "getitem", *(step.primitive for step in reductions)}:
        return []
    shape = recipe.specs[reductions[0].args[0]].shape
    if any(recipe.specs[step.args[0]].shape != shape or step.args[1] != (len(shape) - 1,) for step in reductions):
        return []
    if len(shape) < 2 or min(shape) == 1 or shape not in [spec.shape for spec in recipe.output_specs]:
        return []
    wide = _wide(stage, shape[-1])
    vector = vector_length(wide)
    if any(spec.stride[-1] != 1 or any(size % vector for size in (shape[-1], *spec.stride[:-1])) for spec in wide):
        return []
    warps = shape[-1] / vector / WARP
    counts = (WARP * math.ceil(warps / each) for each in VECTORS_PER_THREAD if warps >= min(VECTORS_PER_THREAD))
    return [count for count in dict.fromkeys(counts) if count <= MAX_THREADS]


def by_rows(stage: Stage, fast_math: bool, threads: int) -> Scheduled:
    from nvfuser_direct import SchedulerType

    stage = replace(stage, recipe=with_variances_as_sums(stage.recipe))
    fd = scheduled_definition(stage, functools.partial(_schedule, stage, threads))
    return Scheduled(stage, fd, *launch_and_compile_parameters(stage), SchedulerType.inner_persistent, fast_math)


def _wide(stage: Stage, length: int) -> list[TensorSpec]:
    return [spec for spec in (*stage.recipe.inputs, *stage.recipe.output_specs) if spec.shape[-1:] == (length,)]


def _schedule(stage: Stage, threads: int, tensors: Tensors) -> None:
    import nvfuser_direct as nv

    recipe = stage.recipe
    shape = next(recipe.specs[step.args[0]].shape for step in recipe.steps if PRIMITIVES[step.primitive].is_reduction)
    reference = tensors.outputs[[spec.shape for spec in recipe.output_specs].index(shape)]
    for _ in range(len(shape) - 2):
        reference.merge(0, 1)
    reference.split(1, vector_length(_wide(stage, shape[-1])))
    reference.split(1, threads)
    reference.reorder({2: 1})  # [rows, threads, vectors of a thread, vector]
    reference.axis(0).parallelize(nv.ParallelType.grid_x)
    reference.axis(1).parallelize(nv.ParallelType.block_x)
    nv.schedule.transform_like(reference)
    nv.schedule.parallelize_like(reference)
    for tensor in tensors.computed():
        if any(axis.is_reduction() for axis in tensor.get_loop_domain()):
            tensor.rfactor([-2, -1])  # each thread reduces its own elements first

    for tensor, spec in zip((*tensors.loads, *tensors.outputs), (*recipe.inputs, *recipe.output_specs), strict=True):
        if spec.shape[-1:] == shape[-1:] and len(tensor.get_loop_domain()) >= 3:  # it was split as a row is
            tensor.axis(-1).parallelize(nv.ParallelType.vectorize)
    early = [load for load, spec in zip(tensors.loads, recipe.inputs, strict=True) if spec.shape == shape]
    if early:
        nv.schedule.inline_at(reference, 2, True, early)
    nv.schedule.inline_most(tensors.computed(but=early))
