"""Gives one kernel's axes their roles, and picks its tiling."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from explorer.execute.layout import MAX_VECTOR, VECTOR_BYTES
from explorer.execute.nvfuser import tiling as tilings
from explorer.execute.nvfuser.loops.axes import Axis, Strides, Unfit, current, merged, size_of
from explorer.execute.nvfuser.loops.values import LOAD, Store, Value, largest_loads, upstream, walks_of
from explorer.execute.nvfuser.tiling import Tiling

_FEW_ROWS, _LONGEST_OF_FEW = 64, 2**16  # beyond this, a row needs more than one block


class Shape:
    """`order` has the axes as memory does, and `row` and `strip` are parts of it."""

    def __init__(self, space: frozenset[Axis], reductions: Sequence[Value], waiting: Sequence[Store]) -> None:
        self.rows = [each for each in reductions if each.is_row]
        self.columns = [each for each in reductions if not each.is_row]
        self.finished = [
            store
            for store in waiting
            if store.value.axes == space and all(each in self.rows for each in upstream([store.value]) if each.over)
        ]
        main = [*(each.operands[0] for each in reductions), *(store.value for store in self.finished)]
        self.values, self._reads = upstream(main), largest_loads(main)
        written = [Value(LOAD, (), store.value.dtype, store.steps) for store in self.finished if space]
        self._large = [*self._reads, *written]
        self.order = self._ordered(space)
        self.strip = self._strip(space)
        self.row = _suffix(self.order, self.rows[0].over if self.rows else space.difference(self.strip))

    @property
    def walks(self) -> list[Strides]:
        return walks_of(self.values, self.finished)

    def tiling(self) -> Tiling:
        if not self.rows:
            self.row = merged(self.row, self.walks)[-1]  # nvFuser cannot tile several dimensions as one
        length, down, outer = size_of(self.row), size_of(self.strip), self._outer()
        vector, crossed = self._vector(self.row, self._large), self._crossed()
        unroll = self._vector(self.strip, crossed) if crossed else 0
        if self.rows and outer * down < _FEW_ROWS and length > _LONGEST_OF_FEW:
            raise Unfit
        if self.rows and not self.strip:
            draws = any(value.is_random for value in self.values)
            return tilings.for_rows(length, vector, outer, reads=len(self._reads), draws=draws)
        if self.rows:
            tiling = tilings.for_rows_and_columns(length, vector, down, unroll or 1)
        elif self.strip:
            unroll = unroll or (4 if len(self._large) < 4 else 2)
            tiling = tilings.for_columns(length, vector, down, outer, unroll, is_crossed=bool(crossed))
        else:
            return tilings.for_elements(length, vector, outer)
        return tiling if self.columns else replace(tiling, steps=1 if crossed else tilings.STEPS)

    def shorten_columns(self, tiling: Tiling) -> None:
        """Blocks each sum a part of a long column, and leave it to a later kernel to add those parts up."""
        whole, at_once = size_of(self.strip), tiling.down * tiling.unroll
        wanted = tilings.strip_length(tiling, size_of(self.row), whole, self._outer())

        def misfit(length: int) -> float:
            idle = -length % at_once / length
            return abs(math.log(length / wanted)) + 4 * idle + 9 * bool(length % tiling.unroll and length < whole)

        # Neighbouring rows are best, but a part of the batch will do where, as for 197 tokens, they do not divide.
        ways = [(axis, n, self.strip[at + 1 :]) for at, axis in enumerate(self.strip) for n in _factors(axis.size)]
        ways += [(axis, factor, []) for axis, factor, _ in ways if not self._crossed()]
        axis, factor, inside = min(ways, key=lambda way: misfit(way[1] * size_of(way[2])))
        if wanted > whole / 2 or factor * size_of(inside) == whole:
            if wanted < whole / 8:
                raise Unfit
            return
        self.strip = [axis if factor == axis.size else axis.split(factor)[1], *inside]
        self.order = current(self.order)
        for each in self.columns:
            each.args = (Value(each.primitive, each.args, each.dtype, reduces=self.strip),)
            each.reduces = each.over.difference(self.strip)
        self.columns = [each.args[0] for each in self.columns]

    def _ordered(self, space: frozenset[Axis]) -> list[Axis]:
        inner = self.rows[0].over if self.rows else space - (self.columns[0].over if self.columns else set())
        leading = sorted(self._large, key=lambda tensor: tensor.order[-1] not in inner)
        outwards = list(dict.fromkeys(axis for tensor in leading for axis in reversed(tensor.order)))
        if set(outwards) != space:
            raise Unfit
        return sorted(outwards, key=lambda axis: bool(self.rows) and axis not in inner)[::-1]

    def _strip(self, space: frozenset[Axis]) -> list[Axis]:
        row = self.rows[0].over if self.rows else frozenset(self.order[-1:])
        crossed = next((tensor.order for tensor in self._large if tensor.order[-1] not in row), [])
        strip: Collection[Axis] = ()
        if self.columns:
            strip = self.columns[0].over
        elif crossed and (not self.rows or size_of(row) <= tilings.HELD_BESIDE_COLUMNS):
            strip = _suffix(crossed, space.difference(row if self.rows else _suffix(self.order, space - {crossed[-1]})))
        elif not self.rows and size_of(space) > tilings.FEW_ELEMENTS:
            factors = [each.axes for each in self.values if each.primitive == LOAD and row <= each.axes < space]
            strip = space.difference(*factors) if factors else ()
        return [axis for axis in (crossed if set(strip) <= set(crossed) else self.order) if axis in strip]

    def _outer(self) -> int:
        return size_of(self.order) // size_of([*self.row, *self.strip])

    def _crossed(self) -> list[Value]:
        return [tensor for tensor in self._large if tensor.order[-1:] == self.strip[-1:]]

    def _vector(self, axes: Sequence[Axis], tensors: Sequence[Value]) -> int:
        widest = max((tensor.dtype.itemsize for tensor in tensors), default=1)
        return math.gcd(VECTOR_BYTES // widest, MAX_VECTOR, size_of(merged(axes, self.walks)[-1]))


def _suffix(order: Sequence[Axis], allowed: Collection[Axis]) -> list[Axis]:
    return list(order[max((at + 1 for at, axis in enumerate(order) if axis not in allowed), default=0) :])


def _factors(size: int) -> set[int]:
    return {each for low in range(1, math.isqrt(size) + 1) if not size % low for each in (low, size // low)} - {1}
