"""Cuts a partition's values into loop nests, one for each kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from explorer.execute.layout import VECTOR_BYTES
from explorer.execute.nvfuser.loops import tiling as tilings
from explorer.execute.nvfuser.loops.axes import Axis, Strides, Unfit, current, refreshed, size_of, strides_along
from explorer.execute.nvfuser.loops.tiling import Tiling
from explorer.execute.nvfuser.loops.values import LOAD, Value, is_along_rows, largest_loads, upstream
from explorer.primitives.table import PRIMITIVES

MAX_VECTOR = 8
SMALL_SHARE = 16
MOST_KERNELS = 16
_FEW_ROWS, _LONGEST_OF_FEW = 64, 2**16


@dataclass(frozen=True)
class Store:
    value: Value
    target: int  # a value of the partition, or a number past those for one that only later kernels read
    steps: Strides

    @property
    def strides(self) -> dict[Axis, int]:
        return refreshed(self.steps)


@dataclass(frozen=True)
class Nest:
    """Each of the three lists has dimensions, and a dimension has neighbouring axes that no tensor tells apart."""

    outer: list[list[Axis]]
    strip: list[list[Axis]]
    row: list[list[Axis]]
    stores: list[Store]
    tiling: Tiling


def nests(outputs: Sequence[Store], numbers: Iterator[int]) -> Iterator[Nest]:
    """Use each before asking for the next: what it stores then becomes a load."""
    waiting = list(outputs)
    for _ in range(MOST_KERNELS):
        values = upstream(store.value for store in waiting)
        space, reductions = _next_reductions(values, waiting)
        order, row, strip = _arranged(space, reductions, waiting)
        if factors := _awkward_factors(values, space, row) or _awkward_factors(values, space, strip):
            stores = [Store(each, next(numbers), _packed(each, order)) for each in factors]
            yield from nests(stores, numbers)
            _as_loads(stores)
            continue
        if not any(each.over == set(row) for each in reductions):
            row = _merged(row, _walks(space, reductions, waiting))[-1]  # nvFuser cannot tile several dimensions as one
        tiling = _tiling(reductions, waiting, order, row, strip)
        columns = [reduction for reduction in reductions if reduction.over == set(strip)]
        if columns:
            reductions = [
                *(each for each in reductions if each not in columns),
                *_shortened(columns, tiling, order, row),
            ]
            order, strip = current(order), [axis for axis in current(order) if axis in reductions[-1].over]
        stores = _stores(frozenset(order), reductions, frozenset(strip), waiting, order, numbers)
        if not stores:
            raise Unfit
        outer = [axis for axis in order if axis not in (*strip, *row)]
        walks = [value.strides for value in upstream(store.value for store in stores)] + [s.strides for s in stores]
        yield Nest(_merged(outer, walks), _merged(strip, walks), _merged(row, walks), stores, tiling)
        waiting = [store for store in waiting if store not in stores]
        _read_back(stores, waiting)
        if not waiting:
            return
    raise Unfit


def _next_reductions(values: Sequence[Value], waiting: Sequence[Store]) -> tuple[frozenset[Axis], list[Value]]:
    """The largest that can be done now, and all that can share its kernel: one kind of row and one of column."""
    every = [value for value in values if value.over]
    ready = [each for each in every if not any(value.over for value in upstream(each.operands))]
    if not ready:
        return max((store.value.axes for store in waiting), key=size_of), []
    space = max((each.operands[0].axes for each in ready), key=size_of)
    kinds: dict[bool, frozenset[Axis]] = {}
    chosen: list[Value] = []
    for along_rows in (True, False):
        for each in every:
            before = [value for value in upstream(each.operands) if value.over]
            is_ready = all(value in chosen and value.over == kinds.get(True) for value in before)
            if each.operands[0].axes != space or not is_ready or each in chosen:
                continue
            row = kinds.get(True, frozenset())
            if (each.over == row or is_along_rows(each.operands[0], each.over)) != along_rows:
                continue
            if not along_rows and (
                row & each.over or size_of(row) > tilings.HELD_BESIDE_COLUMNS * _vector(row, [each])
            ):
                continue
            if kinds.setdefault(along_rows, each.over) == each.over:
                chosen.append(each)
    if not chosen:
        raise Unfit
    return space, chosen


def _awkward_factors(values: Sequence[Value], space: frozenset[Axis], run: Sequence[Axis]) -> list[Value]:
    """Small values that are best stored first, since what they are made from would keep `run` from being vectors.

    Group norm's scale is one: its factors vary with the group, and with the channel within it.
    """
    if size_of(space) <= tilings.FEW_ELEMENTS or len(run) < 2 or not run[-1].size % MAX_VECTOR:
        return []

    def is_awkward(value: Any) -> bool:
        is_small = isinstance(value, Value) and size_of(value.axes | {run[-1]}) * SMALL_SHARE <= size_of(space)
        behind = upstream([value]) if is_small else []
        is_split = any(run[-2] in each.axes and run[-1] not in each.axes for each in behind)
        return is_split and value.dtype.is_floating_point

    spread: dict[Value, Value] = {}
    for value in values:
        for each in filter(is_awkward, value.args if value.axes == space else ()):
            ones = Value("full", (1,), each.dtype, {run[-1]: 1})
            spread.setdefault(each, each if run[-1] in each.axes else Value("mul", (each, ones), each.dtype))
            value.args = tuple(spread[each] if arg is each else arg for arg in value.args)
    return [value for value in spread.values() if not any(each.over for each in upstream([value]))]


def _packed(value: Value, order: Sequence[Axis]) -> Strides:
    return strides_along([([axis for axis in order if axis in value.axes], 1)])


def _finished(space: frozenset[Axis], reductions: Sequence[Value], waiting: Sequence[Store]) -> list[Store]:
    return [store for store in waiting if store.value.axes == space and _needs_only(store.value, reductions)]


def _main_values(space: frozenset[Axis], reductions: Sequence[Value], waiting: Sequence[Store]) -> list[Value]:
    return [*(each.operands[0] for each in reductions), *(each.value for each in _finished(space, reductions, waiting))]


def _large_tensors(space: frozenset[Axis], reductions: Sequence[Value], waiting: Sequence[Store]) -> list[Value]:
    """What this kernel will read and write in full, each as a load."""
    written = _finished(space, reductions, waiting) if space else []
    loads = largest_loads(_main_values(space, reductions, waiting))
    return loads + [Value(LOAD, (store.target, 0), store.value.dtype, store.steps) for store in written]


def _walks(space: frozenset[Axis], reductions: Sequence[Value], waiting: Sequence[Store]) -> list[Strides]:
    values = upstream(_main_values(space, reductions, waiting))
    return [each.strides for each in (*values, *_finished(space, reductions, waiting))]


def _needs_only(value: Value, reductions: Sequence[Value]) -> bool:
    """Of these, the rows: a column's sum is not known until the kernel ends."""
    return all(
        each in reductions and (each.over == reductions[0].over and is_along_rows(each.operands[0], each.over))
        for each in upstream([value])
        if each.over
    )


def _arranged(
    space: frozenset[Axis], reductions: Sequence[Value], waiting: Sequence[Store]
) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """All the axes in the order of memory, those of the row, and those of the strip."""
    tensors = _large_tensors(space, reductions, waiting)
    has_rows = bool(reductions) and is_along_rows(reductions[0].operands[0], reductions[0].over)
    rows = reductions[0].over if has_rows else frozenset()
    columns = next((each.over for each in reductions if each.over != rows), frozenset())
    leading = [each.order for each in tensors if each.order[-1] in (rows or space - columns)]
    order = list(dict.fromkeys(axis for each in leading + [each.order for each in tensors] for axis in reversed(each)))
    order = [*reversed(order)]
    if set(order) != space:
        raise Unfit
    crossed = next((each.order for each in tensors if each.order[-1] is not order[-1]), [])
    small = [
        value.axes
        for value in upstream(store.value for store in waiting if store.value.axes == space)
        if value.primitive == LOAD and value.axes < space and order[-1] in value.axes and not reductions
    ]
    if columns:
        strip = columns
    elif crossed and crossed[-1] not in rows and size_of(rows) <= tilings.HELD_BESIDE_COLUMNS:
        strip = frozenset(_suffix(crossed, space - rows - set(_suffix(order, set(order) - {crossed[-1]}))))
    else:
        strip = space.difference(*small) if small and size_of(space) > tilings.FEW_ELEMENTS else frozenset()
    row = [axis for axis in order if axis in rows] or _suffix(order, space - strip)
    return order, row, [axis for axis in (crossed if strip <= set(crossed) else order) if axis in strip]


def _suffix(order: Sequence[Axis], allowed: frozenset[Axis] | set[Axis]) -> list[Axis]:
    return list(order[max((at + 1 for at, axis in enumerate(order) if axis not in allowed), default=0) :])


def _vector(row: Sequence[Axis] | frozenset[Axis], values: Sequence[Value]) -> int:
    loads = largest_loads(operand for value in values for operand in value.operands or [value])
    widest = max((load.dtype.itemsize for load in loads), default=1)
    return math.gcd(min(VECTOR_BYTES // widest, MAX_VECTOR), size_of(row))


def _tiling(
    reductions: Sequence[Value], waiting: Sequence[Store], order: list[Axis], row: list[Axis], strip: list[Axis]
) -> Tiling:
    space = frozenset(order)
    tensors = _large_tensors(space, reductions, waiting)
    walks = _walks(space, reductions, waiting)
    vector = _vector(_merged(row, walks)[-1], tensors)
    length, down, outer = size_of(row), size_of(strip), size_of(order) // size_of([*row, *strip])
    crossed = [each for each in tensors if strip and each.order[-1] is strip[-1]]
    unroll = _vector(_merged(strip, walks)[-1], crossed) if crossed else 0
    if any(each.over == set(row) for each in reductions):
        if outer * down < _FEW_ROWS and length > _LONGEST_OF_FEW:
            raise Unfit
        if not strip:
            return tilings.for_rows(length, vector, outer)
        tiling = tilings.for_rows_and_columns(length, vector, down, unroll or 1)
    elif strip:
        unroll = unroll or (tilings.UNROLL if len(tensors) < 4 else tilings.UNROLL // 2)
        tiling = tilings.for_columns(length, vector, down, outer, unroll, is_crossed=bool(crossed))
    else:
        return tilings.for_elements(length, vector, outer)
    if tiling.across > tilings.MOST_THREADS:
        raise Unfit
    is_summed = any(each.over == set(strip) for each in reductions)
    return tiling if is_summed else replace(tiling, steps=1 if crossed else tilings.STEPS)


def _shortened(columns: Sequence[Value], tiling: Tiling, order: list[Axis], row: list[Axis]) -> list[Value]:
    """Blocks each sum a part of a long column. The reductions are left to add those parts up, in a later kernel."""
    axes = [axis for axis in order if axis in columns[0].over]
    is_crossed = any(load.order[-1] in axes for load in largest_loads(each.operands[0] for each in columns))
    whole, at_once = size_of(axes), tiling.down * tiling.unroll
    wanted = tilings.strip_length(tiling, size_of(row), whole, size_of(order) // size_of([*row, *axes]))

    def misfit(length: int) -> float:
        idle = -length % at_once / length
        return abs(math.log(length / wanted)) + 4 * idle + 9 * bool(length % tiling.unroll and length < whole)

    # Neighbouring rows are best, but a part of the batch will do where, as for 197 tokens, they do not divide.
    ways = [(axis, factor, axes[at + 1 :]) for at, axis in enumerate(axes) for factor in _factors(axis.size)]
    ways += [(axis, factor, []) for axis, factor, _ in ways if not is_crossed]
    axis, factor, inside = min(ways, key=lambda way: misfit(way[1] * size_of(way[2])))
    if wanted > whole / 2 or factor * size_of(inside) == whole:
        if wanted < whole / 8:
            raise Unfit
        return list(columns)
    strip = [axis if factor == axis.size else axis.split(factor)[1], *inside]
    for each in columns:
        each.args = (Value(each.primitive, each.args, each.dtype, reduces=strip),)
        each.reduces = each.over - set(strip)
    return [each.args[0] for each in columns]


def _factors(size: int) -> set[int]:
    return {each for low in range(1, math.isqrt(size) + 1) if not size % low for each in (low, size // low)} - {1}


def _stores(
    space: frozenset[Axis],
    reductions: Sequence[Value],
    strip: frozenset[Axis],
    waiting: Sequence[Store],
    order: Sequence[Axis],
    numbers: Iterator[int],
) -> list[Store]:
    """The outputs that this kernel can finish, and the small values that later kernels need from it."""
    is_small = size_of(space) <= tilings.FEW_ELEMENTS
    walks = _walks(space, reductions, waiting)
    possible: set[Value] = set()
    reduced: set[Value] = set()
    summed: set[Value] = set()  # those that follow from a column
    for value in upstream(store.value for store in waiting):
        if (value in reductions and value.over == strip) or not summed.isdisjoint(value.operands):
            summed.add(value)
        if value in reductions or not reduced.isdisjoint(value.operands):
            reduced.add(value)
        is_allowed = value in reductions or not value.over
        if value.primitive == LOAD and not is_small:  # what follows a sum must not shorten the vectors
            is_allowed = _merged(order, [*walks, value.strides])[-1] == _merged(order, walks)[-1]
        fits = value.axes <= (space - strip if value in summed else space)
        if is_allowed and fits and possible.issuperset(value.operands):
            possible.add(value)
    stores = [
        store
        for store in waiting
        if store.value in possible and (is_small or store.value in reduced or store.value.axes == space)
    ]

    largest = max(size_of(space), *(size_of(each.axes) for each in upstream(store.value for store in waiting)))

    def is_kept(value: Value) -> bool:
        is_whole = value.primitive != LOAD
        is_worth = value in reduced if value.axes != space else is_whole and size_of(space) * SMALL_SHARE <= largest
        return value in possible and is_worth

    for value in upstream((store.value for store in waiting if store not in stores), is_kept):
        if is_kept(value) and all(store.value is not value for store in stores):
            stores.append(Store(value, next(numbers), _packed(value, order)))
    return stores


def _read_back(stores: Sequence[Store], waiting: Sequence[Store]) -> None:
    """A large value is computed again instead, if that reads no more."""
    behind = {store.value: upstream([store.value]) for store in stores}
    draws = {each for values in behind.values() for each in values if each.primitive != LOAD and _is_random(each)}
    worth = [
        store
        for store in stores
        if size_of(store.value.axes) <= tilings.FEW_ELEMENTS
        or any(each.over or each in draws for each in behind[store.value])
        or sum(load.nbytes for load in largest_loads([store.value])) > store.value.nbytes
    ]
    _as_loads(worth)
    if not draws.isdisjoint(each for each in upstream(store.value for store in waiting) if each.primitive != LOAD):
        raise Unfit  # another kernel would draw other numbers


def _as_loads(stores: Sequence[Store]) -> None:
    for store in stores:
        value = store.value
        value.primitive, value.args, value.steps, value.reduces = LOAD, (store.target, 0), store.steps, ()


def _is_random(value: Value) -> bool:
    return PRIMITIVES[value.primitive].is_random


def _merged(axes: Sequence[Axis], walks: Sequence[Strides]) -> list[list[Axis]]:
    dimensions: list[list[Axis]] = []
    for axis in axes:
        if dimensions and all(walk.get(dimensions[-1][-1], 0) == walk.get(axis, 0) * axis.size for walk in walks):
            dimensions[-1].append(axis)
        else:
            dimensions.append([axis])
    return dimensions or [[]]
