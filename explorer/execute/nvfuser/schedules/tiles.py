"""A schedule for pointwise fusions that transpose."""

from __future__ import annotations

import functools
import math

from explorer.execute.layout import dimension_order
from explorer.execute.nvfuser.compiled_fusion import Scheduled
from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.schedules.manual import (
    Tensors,
    launch_and_compile_parameters,
    scheduled_definition,
    vector_length,
)
from explorer.graph.spec import TensorSpec
from explorer.primitives.table import PRIMITIVES

THREADS = 128
RUN_BYTES = (128, 64)  # how much a tile reads or writes in a row, on the side that moves fewer bytes


def tile_widths(fusion: Fusion) -> list[int]:
    """Those of RUN_BYTES that fit the fusion, and leave no more than half of the threads idle."""
    if not _can_be_tiled(fusion):
        return []
    shape, vector = fusion.recipe.output_specs[0].shape, vector_length(fusion.recipe.boundary_specs)

    def busy(run_bytes: int) -> float:
        tiles = {dim: shape[dim] / (threads * vector) for dim, threads in _threads(fusion, run_bytes).items()}
        return math.prod(count / math.ceil(count) for count in tiles.values())

    return [run_bytes for run_bytes in RUN_BYTES if busy(run_bytes) >= 0.5]


def _threads(fusion: Fusion, run_bytes: int) -> dict[int, int]:
    """A tile's threads along each of its two dimensions. That of the side which moves fewer bytes is first."""
    specs = fusion.recipe.boundary_specs
    sides: dict[int, list[TensorSpec]] = {}
    for spec in specs:
        sides.setdefault(dimension_order(spec)[-1], []).append(spec)
    light, heavy = sorted(sides, key=lambda dim: sum(spec.nbytes for spec in sides[dim]))
    across = run_bytes // vector_length(specs) // min(spec.dtype.itemsize for spec in sides[light])
    return {light: across, heavy: THREADS // across}


def _can_be_tiled(fusion: Fusion) -> bool:
    """Whether it is a plain pointwise fusion whose tensors run along exactly two dimensions, in whole vectors."""
    recipe = fusion.recipe
    specs = recipe.boundary_specs
    if fusion.allocates or not all(PRIMITIVES[step.primitive].is_pointwise for step in recipe.steps):
        return False
    if len({spec.shape for spec in specs}) > 1 or len(specs[0].shape) < 2 or min(specs[0].shape) == 1:
        return False
    vector = vector_length(specs)
    for spec in specs:
        inner = dimension_order(spec)[-1]
        strides = [stride for dim, stride in enumerate(spec.stride) if dim != inner]
        if spec.stride[inner] != 1 or any(not size or size % vector for size in (spec.shape[inner], *strides)):
            return False
    return len({dimension_order(spec)[-1] for spec in specs}) == 2


def tiled(fusion: Fusion, fast_math: bool, run_bytes: int = RUN_BYTES[0]) -> Scheduled | None:
    """Each thread transposes a square in its registers, so that every load and store is a whole vector.

    None if that cannot be done safely.

    nvFuser's own 32 by 32 tiles are too narrow for two-byte elements to fill the memory bus.
    """
    from nvfuser_direct import SchedulerType

    specs = fusion.recipe.boundary_specs
    launching, compiling = launch_and_compile_parameters(fusion)
    for computed_along in dict.fromkeys(dimension_order(spec)[-1] for spec in reversed(specs)):
        fd = scheduled_definition(fusion, functools.partial(_schedule, fusion, run_bytes, computed_along))
        # nvFuser may reuse a square's registers for its own transpose, which overwrites what is yet to be read.
        if "Alias Allocation" not in fd.fusion.print_kernel(compiling):
            return Scheduled(fusion, fd, launching, compiling, SchedulerType.transpose, fast_math)
    return None


def _schedule(fusion: Fusion, run_bytes: int, computed_along: int, tensors: Tensors) -> None:
    import nvfuser_direct as nv

    specs = fusion.recipe.boundary_specs
    vector, inner = vector_length(specs), [dimension_order(spec)[-1] for spec in specs]
    (light, across), (heavy, down) = _threads(fusion, run_bytes).items()

    loads, outputs = tensors.loads, tensors.outputs
    reference, rank = outputs[0], len(specs[0].shape)
    reference.reorder({heavy: rank - 2, light: rank - 1})
    for axis, threads in ((-1, across), (-4, down)):
        reference.split(axis, vector)
        reference.split(axis - 1, threads)
    # From [blocks, threads, vector] for each side, to [light blocks, heavy blocks, both threads, both vectors].
    reference.reorder({-6: -5, -5: -4, -4: -2, -3: -6, -2: -3})
    if dimension_order(max(fusion.recipe.output_specs, key=lambda spec: spec.nbytes))[-1] == light:
        reference.reorder({-6: -5})  # neighbouring blocks write neighbouring memory
    reference.merge(-4, -3)
    for _ in range(rank - 1):
        reference.merge(0, 1)
    if computed_along == heavy:
        reference.reorder({-1: -2})
    reference.axis(0).parallelize(nv.ParallelType.grid_x)
    reference.axis(1).parallelize(nv.ParallelType.block_x)
    nv.schedule.transform_like(reference)
    nv.schedule.parallelize_like(reference)
    for tensor, own in zip([*loads, *tensors.stores, *outputs], inner + inner[len(loads) :], strict=True):
        if own != computed_along:
            tensor.reorder({-1: -2})
    for tensor in (*loads, *outputs):
        tensor.axis(-1).parallelize(nv.ParallelType.vectorize)
    nv.schedule.inline_at(reference, 2, True, loads)
    nv.schedule.inline_most(tensors.computed(but=loads))
