"""Takes the tensors whose rows lie across memory out of a kernel that reduces rows.

A block there has few rows, and so moves such a tensor a few bytes at a time. A kernel that only transposes has many.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from explorer.execute.nvfuser import tiling
from explorer.execute.nvfuser.loops.axes import Strides, packed, size_of
from explorer.execute.nvfuser.loops.shapes import Shape
from explorer.execute.nvfuser.loops.values import LOAD, Store, Value, upstream


class Uncrossed(NamedTuple):
    before: list[Store]
    copies: list[Store]  # also stored before, in rows, and then to be loaded
    waiting: list[Store]
    after: list[Store]


def uncrossed(shape: Shape, waiting: Sequence[Store], numbers: Iterator[int]) -> Uncrossed | None:
    if not shape.rows or size_of(shape.order) <= tiling.FEW_ELEMENTS:
        return None
    space, row = frozenset(shape.order), shape.rows[0].over

    def is_across(strides: Strides) -> bool:
        return strides.keys() == space and min(strides, key=strides.__getitem__) not in row

    def in_rows(value: Value) -> Store:
        return Store(value, next(numbers), packed(value.axes, shape.order))

    loads = {value for value in shape.values if value.primitive == LOAD and is_across(value.strides)}
    unreduced = [store for store in shape.finished if not any(each.over for each in upstream([store.value]))]
    is_needed = any(is_across(store.strides) or loads.intersection(upstream([store.value])) for store in unreduced)
    before = unreduced if is_needed else []
    rest, stored = [store for store in waiting if store not in before], {store.value for store in before}
    used = upstream((store.value for store in rest), stored.__contains__)
    sources = [each for each in used if each in stored or each in loads]
    crossed = [store for store in rest if store in shape.finished and is_across(store.strides)]
    if not (sources or before or crossed) or any(each.is_random for each in set(upstream(stored)) & {*used} - stored):
        return None  # two kernels would draw other numbers
    rest, after = [store for store in rest if store not in crossed], []
    for store in crossed:
        if not (twin := next((each for each in rest if each.value is store.value), None)):
            rest.append(twin := in_rows(store.value))
        after.append(Store(Value(LOAD, (twin.target, 0), store.value.dtype, twin.steps), store.target, store.steps))
    return Uncrossed(before, list(map(in_rows, sources)), rest, after)
