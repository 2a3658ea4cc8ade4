"""Cuts a partition's values into loop nests, one for each kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.execute.layout import MAX_VECTOR
from explorer.execute.nvfuser import tiling as tilings
from explorer.execute.nvfuser.loops.axes import Axis, Unfit, merged, packed, size_of
from explorer.execute.nvfuser.loops.crossings import uncrossed
from explorer.execute.nvfuser.loops.shapes import Shape
from explorer.execute.nvfuser.loops.values import LOAD, Store, Value, largest_loads, repeated, upstream, walks_of
from explorer.execute.nvfuser.tiling import Tiling

SMALL_SHARE = 16
MOST_KERNELS = 16
_NVFUSERS_LONGEST = 16_384  # the row up to which it sums rows and columns in one kernel


@dataclass(frozen=True)
class Nest:
    """Each of the three lists has dimensions."""

    outer: list[list[Axis]]
    strip: list[list[Axis]]
    row: list[list[Axis]]
    stores: list[Store]
    tiling: Tiling


def nests(outputs: Sequence[Store], numbers: Iterator[int]) -> Iterator[Nest]:
    """Use each before asking for the next: what it stores then becomes a load."""
    if not (waiting := list(outputs)):
        return
    for _ in range(MOST_KERNELS):
        values = upstream(store.value for store in waiting)
        space, reductions = _next_reductions(values, waiting)
        shape = Shape(space, reductions, waiting)
        if parts := uncrossed(shape, waiting, numbers):
            yield from nests([*parts.before, *parts.copies], numbers)
            _as_loads(parts.copies)
            yield from nests(parts.waiting, numbers)
            yield from nests(parts.after, numbers)
            return
        if factors := _awkward_factors(values, space, shape.row) or _awkward_factors(values, space, shape.strip):
            stores = [Store(each, next(numbers), packed(each.axes, shape.order)) for each in factors]
            yield from nests(stores, numbers)
            _as_loads(stores)
            continue
        tiling = shape.tiling()
        if shape.columns:
            shape.shorten_columns(tiling)
        stores = _stores(shape, waiting, numbers)
        outer = [axis for axis in shape.order if axis not in (*shape.strip, *shape.row)]
        walks = walks_of(upstream(store.value for store in stores), stores)
        yield Nest(merged(outer, walks), merged(shape.strip, walks), merged(shape.row, walks), stores, tiling)
        if not (waiting := [store for store in waiting if store not in stores]):
            return
        _read_back(stores, waiting)
    raise Unfit


def _next_reductions(values: Sequence[Value], waiting: Sequence[Store]) -> tuple[frozenset[Axis], list[Value]]:
    """The largest that can be done now, and all that can share its kernel: one kind of row and one of column."""
    before = {each: {value for value in upstream(each.operands) if value.over} for each in values if each.over}
    if not before:
        return max((store.value.axes for store in waiting), key=size_of), []
    space = max((each.operands[0].axes for each in before if not before[each]), key=size_of)
    rows: list[Value] = []
    columns: list[Value] = []
    for each in sorted(before, key=lambda each: not each.is_row):
        kind = rows if each.is_row else columns
        if each.operands[0].axes == space and before[each] <= set(rows) and each.over == (*kind, each)[0].over:
            kind.append(each)
    if rows and columns and not rows[0].over.isdisjoint(columns[0].over):
        return space, rows
    if rows and columns and size_of(rows[0].over) > tilings.HELD_BESIDE_COLUMNS:
        if size_of(rows[0].over) <= _NVFUSERS_LONGEST:
            raise Unfit
        return space, rows
    return space, rows + columns


def _awkward_factors(values: Sequence[Value], space: frozenset[Axis], run: Sequence[Axis]) -> list[Value]:
    """Small values that are best stored first, since what they are made from would keep `run` from being vectors.

    Group norm's scale is one: its factors vary with the group, and with the channel within it.
    """
    if size_of(space) <= tilings.FEW_ELEMENTS or len(run) < 2 or not run[-1].size % MAX_VECTOR:
        return []

    def is_awkward(value: Any) -> bool:
        is_small = isinstance(value, Value) and size_of(value.axes | {run[-1]}) * SMALL_SHARE <= size_of(space)
        behind = upstream([value]) if is_small else []
        return any(run[-2] in each.axes and run[-1] not in each.axes for each in behind)

    spread: dict[Value, Value] = {}
    for value in values:
        for each in filter(is_awkward, value.args if value.axes == space else ()):
            spread.setdefault(each, repeated(each, {run[-1]: 1}))
            value.args = tuple(spread[each] if arg is each else arg for arg in value.args)
    return [value for value in spread.values() if not any(each.over for each in upstream([value]))]


def _stores(shape: Shape, waiting: Sequence[Store], numbers: Iterator[int]) -> list[Store]:
    """The outputs that this kernel can finish, and the small values that later kernels need from it."""
    space, walks = frozenset(shape.order), shape.walks
    values, is_small = upstream(store.value for store in waiting), size_of(space) <= tilings.FEW_ELEMENTS
    largest = max(size_of(value.axes) for value in values)
    possible: set[Value] = set()
    reduced, summed = {*shape.rows, *shape.columns}, set(shape.columns)  # each with what follows from it
    for value in values:
        is_allowed = value in reduced or not value.over
        if value.primitive == LOAD and not is_small:  # what follows a sum must not shorten the vectors
            is_allowed = merged(shape.order, [*walks, value.strides])[-1] == merged(shape.order, walks)[-1]
        for following in (reduced, summed):
            following.update([value] * (not following.isdisjoint(value.operands)))
        fits = value.axes <= (space.difference(shape.strip) if value in summed else space)
        if is_allowed and fits and possible.issuperset(value.operands):
            possible.add(value)
    finished = [store for store in waiting if store.value in possible]
    stores = [store for store in finished if is_small or store.value in reduced or store.value.axes == space]

    def is_kept(value: Value) -> bool:
        is_factor = value.primitive != LOAD and size_of(space) * SMALL_SHARE <= largest
        return value in possible and (is_factor if value.axes == space else value in reduced)

    for value in upstream((store.value for store in waiting if store not in stores), is_kept):
        if is_kept(value) and all(store.value is not value for store in stores):
            stores.append(Store(value, next(numbers), packed(value.axes, shape.order)))
    if not stores:
        raise Unfit
    return stores


def _read_back(stores: Sequence[Store], waiting: Sequence[Store]) -> None:
    """A large value is computed again instead, if that reads no more."""
    draws = {each for each in upstream(store.value for store in stores) if each.is_random}

    def is_worth(value: Value) -> bool:
        is_costly = any(each.over or each.is_random for each in upstream([value]))
        is_cheaper = sum(load.nbytes for load in largest_loads([value])) > value.nbytes
        return is_costly or is_cheaper or size_of(value.axes) <= tilings.FEW_ELEMENTS

    _as_loads([store for store in stores if is_worth(store.value)])
    if any(each in draws and each.is_random for each in upstream(store.value for store in waiting)):
        raise Unfit  # another kernel would draw other numbers


def _as_loads(stores: Sequence[Store]) -> None:
    for store in stores:
        value = store.value
        value.primitive, value.args, value.steps, value.reduces = LOAD, (store.target, 0), store.steps, ()
