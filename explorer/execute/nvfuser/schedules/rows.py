"""A schedule for fusions that reduce along rows, as softmax and the norms do.

It gives a row fewer threads than nvFuser would, each with several vectors, and issues all their loads first. Less of
the time then goes to threads waiting for one another, and with one warp none does.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from explorer.execute.nvfuser.compiled_fusion import Scheduled
from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.rewrites.reductions import with_variances_as_sums
from explorer.execute.nvfuser.schedules.manual import (
    Tensors,
    launch_and_compile_parameters,
    scheduled_definition,
    vector_length,
)
from explorer.graph.recipe import Recipe
from explorer.primitives.table import PRIMITIVES

WARP = 32
VECTORS_PER_THREAD = (4, 2)


@dataclass(frozen=True)
class _Rows:
    shape: tuple[int, ...]  # of what is reduced
    wide: frozenset[int]  # the inputs and outputs that run along a row
    vector: int

    @property
    def warps(self) -> float:
        """That a row would fill, with one vector for each thread."""
        return self.shape[-1] / self.vector / WARP


def thread_counts(fusion: Fusion) -> list[int]:
    """The threads for each row that are worth trying. There are none if the schedule does not fit the fusion."""
    rows = _rows_of(fusion.recipe)
    if not rows:
        return []
    if rows.warps < min(VECTORS_PER_THREAD):
        vectors = rows.shape[-1] // rows.vector
        return list(dict.fromkeys(math.ceil(vectors / each) for each in (*VECTORS_PER_THREAD, 8, 1)))
    return list(dict.fromkeys(WARP * math.ceil(rows.warps / each) for each in VECTORS_PER_THREAD))


def by_rows(fusion: Fusion, fast_math: bool, threads: int) -> Scheduled:
    from nvfuser_direct import SchedulerType

    fusion = replace(fusion, recipe=with_variances_as_sums(fusion.recipe))
    fd = scheduled_definition(fusion, functools.partial(_schedule, fusion.recipe, threads))
    return Scheduled(fusion, fd, *launch_and_compile_parameters(fusion), SchedulerType.inner_persistent, fast_math)


def _rows_of(recipe: Recipe) -> _Rows | None:
    """None unless each row can be computed apart from the others, in whole vectors."""
    reduced = [step.args[0] for step in recipe.steps if PRIMITIVES[step.primitive].is_reduction]
    shape: tuple[int, ...] = recipe.specs[reduced[0]].shape if reduced else ()
    if len(shape) < 2 or min(shape) == 1 or not (places := _places(recipe, shape)):
        return None
    whole = [ref for ref in recipe.outputs if recipe.specs[ref].shape == shape]
    if not whole or not _joined(recipe, shape, whole[0]).issuperset((*reduced, *whole)):
        return None
    # The schedule reaches an output with one value for each row only through a reduction.
    if any(ref not in whole and recipe.needed_by([ref]).isdisjoint(reduced) for ref in recipe.outputs):
        return None
    specs = {ref: recipe.specs[ref] for ref in places if ref < len(recipe.inputs) or ref in recipe.outputs}
    wide = {ref: spec for ref, spec in specs.items() if places[ref][-1:] == (len(shape) - 1,) and spec.shape[-1] > 1}
    vector = vector_length(wide.values())
    for spec in wide.values():
        steps = [stride for size, stride in zip(spec.shape[:-1], spec.stride, strict=False) if size > 1]
        if spec.stride[-1] != 1 or any(not step or step % vector for step in (shape[-1], *steps)):
            return None
    return _Rows(shape, frozenset(wide), vector)


def _places(recipe: Recipe, shape: tuple[int, ...]) -> dict[int, tuple[int, ...]] | None:
    """Which dimensions of `shape` each value's own are. None if a value has two places, or a step has no rule."""
    every = tuple(range(len(shape)))
    if any(spec.shape not in (shape, shape[:-1], (*shape[:-1], 1)) for spec in recipe.output_specs):
        return None
    places: dict[int, tuple[int, ...]] = {ref: every[: len(recipe.specs[ref].shape)] for ref in recipe.outputs}
    for ref, step in reversed(list(recipe.numbered())):
        row, place = PRIMITIVES[step.primitive], places[ref]
        if row.is_reduction and (place, step.args[1], recipe.specs[step.args[0]].shape) == (
            every[:-1],
            every[-1:],
            shape,
        ):
            place = every
        elif row.name == "broadcast_in_dim":
            place = tuple(place[dim] for dim in step.args[1])
        elif not (row.is_pointwise or row.name == "getitem"):
            return None
        for source in step.refs:
            wanted = place if recipe.specs[source].shape else ()
            if places.setdefault(source, wanted) != wanted:
                return None
    return places


def _joined(recipe: Recipe, shape: tuple[int, ...], start: int) -> set[int]:
    """What pointwise steps on whole inputs join to `start`. A schedule does not spread through a broadcast."""
    groups = {ref: {ref} for ref, spec in enumerate(recipe.inputs) if spec.shape == shape}
    for ref, step in recipe.numbered():
        if PRIMITIVES[step.primitive].is_pointwise and (sources := groups.keys() & step.refs):
            merged = {ref}.union(*(groups[source] for source in sources))
            groups |= dict.fromkeys(merged, merged)
    return groups.get(start, set())


def _schedule(recipe: Recipe, threads: int, tensors: Tensors) -> None:
    import nvfuser_direct as nv

    rows = _rows_of(recipe)
    assert rows is not None
    reference = tensors.outputs[[spec.shape for spec in recipe.output_specs].index(rows.shape)]
    for _ in range(len(rows.shape) - 2):
        reference.merge(0, 1)
    reference.split(1, rows.vector)
    reference.split(1, threads)
    # Blocks that each take a short row finish faster than the GPU can start them.
    reference.split(0, 128 // threads if threads < WARP else 2 if rows.warps <= min(VECTORS_PER_THREAD) else 1)
    reference.reorder({3: 2})  # [blocks, rows of a block, threads, vectors of a thread, vector]
    for axis, kind in enumerate((nv.ParallelType.grid_x, nv.ParallelType.block_y, nv.ParallelType.block_x)):
        reference.axis(axis).parallelize(kind)
    nv.schedule.transform_like(reference)
    nv.schedule.parallelize_like(reference)
    for tensor in tensors.computed():
        if any(axis.is_reduction() for axis in tensor.get_loop_domain()):
            tensor.rfactor([-2, -1])  # each thread reduces its own elements first

    for ref, tensor in (*enumerate(tensors.loads), *zip(recipe.outputs, tensors.outputs, strict=True)):
        if ref in rows.wide:
            tensor.axis(-1).parallelize(nv.ParallelType.vectorize)
    early = [load for load, spec in zip(tensors.loads, recipe.inputs, strict=True) if spec.shape == rows.shape]
    nv.schedule.inline_at(reference, 3, True, early)
    nv.schedule.inline_most(tensors.computed(but=early))
