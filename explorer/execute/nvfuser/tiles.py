"""A schedule for pointwise stages that transpose."""

from __future__ import annotations

from collections.abc import Callable

from explorer.execute.layout import dimension_order
from explorer.execute.nvfuser.fusion import VECTOR_BYTES, Fusion, Scheduled, definition
from explorer.execute.nvfuser.stage import Stage
from explorer.primitives.table import PRIMITIVES

THREADS = 128
RUN_BYTES = (64, 128)  # how much a tile reads or writes in a row, on the side that moves fewer bytes


def can_be_tiled(stage: Stage) -> bool:
    """Whether it is a plain pointwise stage whose tensors run along exactly two dimensions, in whole vectors."""
    recipe = stage.recipe
    specs = (*recipe.inputs, *recipe.output_specs)
    if stage.allocates or not all(PRIMITIVES[step.primitive].is_pointwise for step in recipe.steps):
        return False
    if len({spec.shape for spec in specs}) > 1 or len(specs[0].shape) < 2 or min(specs[0].shape) == 1:
        return False
    vector = _vector_length(stage)
    for spec in specs:
        inner = dimension_order(spec)[-1]
        strides = [stride for dim, stride in enumerate(spec.stride) if dim != inner]
        if spec.stride[inner] != 1 or any(not size or size % vector for size in (spec.shape[inner], *strides)):
            return False
    return len({dimension_order(spec)[-1] for spec in specs}) == 2


def _vector_length(stage: Stage) -> int:
    widest = max(spec.dtype.itemsize for spec in (*stage.recipe.inputs, *stage.recipe.output_specs))
    return min(VECTOR_BYTES // widest, 8)


def tiled(stage: Stage, usual: Callable[[], Fusion], run_bytes: int = RUN_BYTES[0]) -> Scheduled:
    """Each thread transposes a square in its registers, so that every load and store is a whole vector.

    nvFuser's own 32 by 32 tiles are too narrow for two-byte elements to fill the memory bus.
    """
    import nvfuser_direct as nv

    recipe, vector = stage.recipe, _vector_length(stage)
    specs = (*recipe.inputs, *recipe.output_specs)
    inner = [dimension_order(spec)[-1] for spec in specs]
    light, heavy = sorted(
        set(inner), key=lambda dim: sum(s.nbytes for s, own in zip(specs, inner, strict=True) if own == dim)
    )
    across = run_bytes // vector // min(s.dtype.itemsize for s, own in zip(specs, inner, strict=True) if own == light)
    fd = definition(stage)
    guard = nv.FusionGuard(fd.fusion)
    try:
        inputs, outputs = list(fd.fusion.inputs()), list(fd.fusion.outputs())
        loads, stores = [tensor.cache_after() for tensor in inputs], [tensor.cache_before() for tensor in outputs]
        reference, rank = outputs[0], len(specs[0].shape)
        reference.reorder({heavy: rank - 2, light: rank - 1})
        for axis, threads in zip((-1, -4), (across, THREADS // across), strict=True):
            reference.split(axis, vector)
            reference.split(axis - 1, threads)
        # From [heavy blocks, threads, vector, light blocks, threads, vector] to [blocks, threads, vectors].
        reference.reorder({-3: -5, -5: -4, -2: -3, -4: -2})
        reference.merge(-4, -3)
        reference.reorder({-4: -5})  # neighbouring blocks continue the heavier side's rows
        for _ in range(rank - 1):
            reference.merge(0, 1)
        reference.axis(0).parallelize(nv.ParallelType.grid_x)
        reference.axis(1).parallelize(nv.ParallelType.block_x)
        nv.schedule.transform_like(reference)
        nv.schedule.parallelize_like(reference)
        for tensor, own in zip([*loads, *stores, *outputs], inner + inner[len(inputs) :], strict=True):
            if own == heavy:
                tensor.reorder({-1: -2})
        for tensor in (*loads, *outputs):
            tensor.axis(-1).parallelize(nv.ParallelType.vectorize)
        nv.schedule.inline_at(reference, 2, True, loads)
        fixed = set(map(id, (*inputs, *loads)))
        nv.schedule.inline_most([value for value in fd.fusion.vals() if value.is_tensor() and id(value) not in fixed])
    finally:
        del guard
    compiling = nv.CompileParams()
    reach = max(size * stride for spec in specs for size, stride in zip(spec.shape, spec.stride, strict=True))
    compiling.index_type = nv.DataType.Int32 if reach < 2**30 else nv.DataType.Int
    return Scheduled(stage, fd, (nv.LaunchParams(*[-1] * 6), compiling, nv.SchedulerType.transpose), usual)
