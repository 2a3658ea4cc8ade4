"""A partition as fusions that are loop nests. What is no loop nest, such as a cat, goes to nvFuser before or after."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch

from explorer.execute.nvfuser.fusion import Fusion, Loops, Window, part_of
from explorer.execute.nvfuser.loops.axes import Strides, Unfit, size_of
from explorer.execute.nvfuser.loops.nests import SMALL_SHARE, Nest, nests
from explorer.execute.nvfuser.loops.pads import padded_from_statistics
from explorer.execute.nvfuser.loops.values import LOAD, REGROUPINGS, SLICES, Store, Value, outputs_of, upstream
from explorer.execute.recipes.builder import Builder
from explorer.graph.recipe import LOOKUPS, Recipe, RecipeStep, Ref
from explorer.graph.spec import TensorSpec
from explorer.primitives.table import FLOATS, PRIMITIVES

_DTYPES = {*FLOATS, torch.bool, torch.int32, torch.int64}


def in_loops(recipe: Recipe) -> list[Fusion] | None:
    """Those with no `loops` are for nvFuser to schedule."""
    if not _DTYPES.issuperset(spec.dtype for spec in recipe.specs):
        return None
    try:
        before, core, after = _stages(recipe)
        stores = [Store(value, to.source, at) for (value, at), to in zip(outputs_of(core), core.writes, strict=True)]
        made = [_fusion(nest, recipe.device) for nest in nests(stores, itertools.count(len(recipe.specs)))]
    except (Unfit, RecursionError):
        return None
    return [*before, *made, *after]


def _stages(recipe: Recipe) -> tuple[list[Fusion], Fusion, list[Fusion]]:
    inputs, largest = set(range(len(recipe.inputs))), max(spec.numel for spec in recipe.specs)
    views, reduced, early, late = set(inputs), set[int](), set[int](), set[int]()
    for ref, step in recipe.numbered():
        row, is_small = PRIMITIVES[step.primitive], step.spec.numel * SMALL_SHARE <= largest
        if step.primitive in (*REGROUPINGS, *SLICES) and step.args[0] in views:
            views.add(ref)
        if row.is_reduction or not reduced.isdisjoint(step.refs):
            reduced.add(ref)
        if step.primitive in LOOKUPS and not is_small:
            raise Unfit  # nvFuser joins it to the reduction
        fits = row.is_pointwise or row.is_reduction or (row.is_random and not is_small) or ref in views
        if not late.isdisjoint(step.refs):
            late.add(ref)
        elif not (fits or step.primitive in (*REGROUPINGS, "getitem", "full", "iota")):
            (late if ref in reduced else early).add(ref)
    ends = [ref for ref in recipe.outputs if ref in late]
    padded = padded_from_statistics(recipe, inputs | early, reduced - late, *ends) if len(ends) == 1 else None
    if padded:
        given = {window.source for window in padded.reads}.union(recipe.outputs)
    else:
        given = {ref for number, step in recipe.numbered() if number in late for ref in step.refs}.union(recipe.outputs)
    # What needs no reduction is left to the stage that uses it.
    targets = sorted(ref for ref in given - late - early - inputs if ref in reduced or ref in recipe.outputs)
    is_mostly_cut = any(recipe.specs[ref].numel * SMALL_SHARE > largest for ref in early)
    has_rows = any(PRIMITIVES[s.primitive].is_reduction and s.args[1] == (len(s.spec.shape),) for s in recipe.steps)
    is_norm = has_rows or any(recipe.specs[ref].numel * SMALL_SHARE > largest for ref in reduced)
    if not targets or (is_mostly_cut and reduced and not is_norm):  # nvFuser joins a cat to a sum over columns
        raise Unfit
    core = part_of(recipe, inputs | early, targets)
    after = [padded or part_of(recipe, inputs | early | set(targets), ends)] if ends else []
    read = {window.source for fusion in (core, *after) for window in fusion.reads}.union(recipe.outputs)
    before = [part_of(recipe, inputs, sorted(early & read))] if early else []
    if sum(_draws(fusion.recipe.steps) for fusion in (*before, core, *after)) > _draws(recipe.steps):
        raise Unfit
    return before, core, after


def _draws(steps: Iterable[RecipeStep]) -> int:
    return sum(PRIMITIVES[step.primitive].is_random for step in steps)


def _fusion(nest: Nest, device: torch.device) -> Fusion:
    """Every value has all of the nest's dimensions, with a size of 1 where it does not vary."""
    dimensions = [*nest.outer, *nest.strip, *nest.row]
    row = frozenset(axis for dimension in nest.row for axis in dimension)

    def spec_of(value: Value, strides: Strides | None = None) -> TensorSpec:
        shape = tuple(size_of(value.axes.intersection(dimension)) for dimension in dimensions)
        packed = TensorSpec(shape, shape, value.dtype, device).changed(shape=shape)
        if strides is None:
            return packed
        steps = tuple(strides.get(dimension[-1], 1) if dimension else 1 for dimension in dimensions)
        return TensorSpec(shape, steps, value.dtype, device)

    @functools.cache
    def turn_of(value: Value) -> int:
        """A streamed row is read once for each reduction that waits for another, and each turn has its own values."""
        return max((turn_of(each) + bool(each.over) for each in value.operands), default=0) * nest.tiling.is_streamed

    def key(value: Value, turn: int) -> tuple[Value, int]:
        return value, turn_of(value) if row.isdisjoint(value.axes) else turn

    ends = [key(store.value, turn_of(store.value)) for store in nest.stores]
    needed, values = set(ends), upstream(store.value for store in nest.stores)
    turns = range(max(turn for _, turn in ends) + 1)
    for value, turn in itertools.product(reversed(values), turns):
        if (value, turn) in needed:
            needed.update(key(operand, turn) for operand in value.operands)
    wanted = [each for each in itertools.product(values, turns) if each in needed]
    loads = [each for each in wanted if each[0].primitive == LOAD]
    builder = Builder([spec_of(value, value.strides) for value, _ in loads])
    refs = {each: Ref(number) for number, each in enumerate(loads)}
    for value, turn in wanted:
        if value.primitive != LOAD:
            if value.steps and any((value, earlier) in refs for earlier in turns):
                raise Unfit
            args = [refs[key(arg, turn)] if isinstance(arg, Value) else arg for arg in value.args]
            refs[value, turn] = _emitted(builder, nest, value, args, spec_of(value))
    specs = [spec_of(store.value, store.strides) for store in nest.stores]
    copies = [builder.emit("clone", refs[end], like=spec) for end, spec in zip(ends, specs, strict=True)]
    reads = [Window(value.args[0], spec, value.args[1]) for (value, _), spec in zip(loads, builder.inputs, strict=True)]
    writes = tuple(Window(store.target) for store in nest.stores)
    loops = Loops(len(nest.outer), len(nest.strip), nest.tiling)
    return Fusion(builder.finish(copies, specs), tuple(reads), writes, loops=loops)


def _emitted(builder: Builder, nest: Nest, value: Value, args: list[Any], spec: TensorSpec) -> Ref:
    dimensions = [*nest.outer, *nest.strip, *nest.row]
    if value.over:
        dims = tuple(dim for dim, dimension in enumerate(dimensions) if value.over.intersection(dimension))
        kept = tuple(dim for dim in range(len(dimensions)) if dim not in dims)
        total = builder.emit(value.primitive, *args, dims, like=spec, shape=tuple(spec.shape[dim] for dim in kept))
        return builder.emit("broadcast_in_dim", total, kept, like=spec)
    if value.primitive == "iota":
        if len(nest.row) > 1 or value.axes != set(nest.row[0]):
            raise Unfit
        line = builder.emit("iota", *args, like=spec, shape=spec.shape[-1:])
        return builder.emit("broadcast_in_dim", line, (len(dimensions) - 1,), like=spec)
    if value.is_random and len(value.axes) < sum(map(len, dimensions)):
        raise Unfit  # each repeat would be drawn anew
    return builder.emit(value.primitive, *args, like=spec)
