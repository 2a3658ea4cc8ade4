"""A schedule for pointwise stages that transpose."""

from __future__ import annotations

from typing import Any

from explorer.execute.layout import dimension_order
from explorer.execute.nvfuser.fusion import VECTOR_BYTES, Scheduled, definition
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


def tiled(stage: Stage, run_bytes: int = RUN_BYTES[0]) -> Scheduled | None:
    """Each thread transposes a square in its registers, so that every load and store is a whole vector.

    None if that cannot be done safely.

    nvFuser's own 32 by 32 tiles are too narrow for two-byte elements to fill the memory bus.
    """
    import nvfuser_direct as nv

    specs = (*stage.recipe.inputs, *stage.recipe.output_specs)
    compiling = nv.CompileParams()
    reach = max(size * stride for spec in specs for size, stride in zip(spec.shape, spec.stride, strict=True))
    compiling.index_type = nv.DataType.Int32 if reach < 2**30 else nv.DataType.Int
    for computed_along in dict.fromkeys(dimension_order(spec)[-1] for spec in reversed(specs)):
        fd = definition(stage)
        guard = nv.FusionGuard(fd.fusion)
        try:
            _schedule(fd.fusion, stage, run_bytes, computed_along)
        finally:
            del guard
        # nvFuser may reuse a square's registers for its own transpose, which overwrites what is yet to be read.
        if "Alias Allocation" not in fd.fusion.print_kernel(compiling):
            return Scheduled(stage, fd, nv.LaunchParams(*[-1] * 6), compiling, nv.SchedulerType.transpose)
    return None


def _schedule(fusion: Any, stage: Stage, run_bytes: int, computed_along: int) -> None:
    import nvfuser_direct as nv

    specs, vector = (*stage.recipe.inputs, *stage.recipe.output_specs), _vector_length(stage)
    inner = [dimension_order(spec)[-1] for spec in specs]
    sides = {dim: [spec for spec, own in zip(specs, inner, strict=True) if own == dim] for dim in inner}
    light, heavy = sorted(sides, key=lambda dim: sum(spec.nbytes for spec in sides[dim]))
    across = run_bytes // vector // min(spec.dtype.itemsize for spec in sides[light])

    inputs, outputs = list(fusion.inputs()), list(fusion.outputs())
    loads, stores = [tensor.cache_after() for tensor in inputs], [tensor.cache_before() for tensor in outputs]
    reference, rank = outputs[0], len(specs[0].shape)
    reference.reorder({heavy: rank - 2, light: rank - 1})
    for axis, threads in ((-1, across), (-4, THREADS // across)):
        reference.split(axis, vector)
        reference.split(axis - 1, threads)
    # From [blocks, threads, vector] for each side, to [light blocks, heavy blocks, both threads, both vectors].
    reference.reorder({-6: -5, -5: -4, -4: -2, -3: -6, -2: -3})
    reference.merge(-4, -3)
    for _ in range(rank - 1):
        reference.merge(0, 1)
    if computed_along == heavy:
        reference.reorder({-1: -2})
    reference.axis(0).parallelize(nv.ParallelType.grid_x)
    reference.axis(1).parallelize(nv.ParallelType.block_x)
    nv.schedule.transform_like(reference)
    nv.schedule.parallelize_like(reference)
    for tensor, own in zip([*loads, *stores, *outputs], inner + inner[len(inputs) :], strict=True):
        if own != computed_along:
            tensor.reorder({-1: -2})
    for tensor in (*loads, *outputs):
        tensor.axis(-1).parallelize(nv.ParallelType.vectorize)
    nv.schedule.inline_at(reference, 2, True, loads)
    fixed = set(map(id, (*inputs, *loads)))
    nv.schedule.inline_most([value for value in fusion.vals() if value.is_tensor() and id(value) not in fixed])
