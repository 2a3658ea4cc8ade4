"""Aligns what ran with a sequence that repeats, such as a step's launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Row = NDArray[np.float64]
# For one thing that ran: what it scores as the start of each item, and as more of it. None if it can be no item's rest.
Scores = Callable[[int], tuple[Row, Row | None]]
NEVER = -np.inf
_SKIP = 0.5  # the cost of passing over an item
_BLOCK = 256  # one row in so many is kept, and the rest are worked out again on the way back


class Match(NamedTuple):
    item: int
    is_start: bool


def align(count: int, items: int, scores: Scores) -> list[Match | None]:
    """The best item for each of `count` things, in order. It may start at any item, and go round more than once."""
    ramp = _SKIP * np.arange(items)

    def advance(best: Row, at: int) -> Row:
        """`best` has, for each item, the highest score with which it is the last one matched."""
        start, rest = scores(at)
        reach = np.maximum.accumulate(best + ramp)
        wrapped = reach[-1] - _SKIP * items
        before = np.maximum(np.concatenate(([wrapped], reach[:-1])), wrapped) - ramp + _SKIP
        after = np.maximum(best, before + start)
        return after if rest is None else np.maximum(after, best + rest)

    kept, best = {}, np.zeros(items)
    for at in range(count):
        if at % _BLOCK == 0:
            kept[at] = best
        best = advance(best, at)

    matches: list[Match | None] = [None] * count
    item = int(best.argmax())
    for first in reversed(kept):
        rows = [kept[first]]
        for at in range(first, min(first + _BLOCK, count)):
            rows.append(advance(rows[-1], at))
        for at in reversed(range(first, first + len(rows) - 1)):
            earlier, score = rows[at - first], rows[at - first + 1][item]
            if score == earlier[item]:
                continue
            rest = scores(at)[1]
            is_start = rest is None or score != earlier[item] + rest[item]
            matches[at] = Match(item, is_start)
            if is_start:
                item = int((earlier - _SKIP * ((item - 1 - np.arange(items)) % items)).argmax())
    return matches
