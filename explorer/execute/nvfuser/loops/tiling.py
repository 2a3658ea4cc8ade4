"""How a loop nest is shared among threads.

A nest has outer axes, a strip and a row. Threads lie across the row, each with whole vectors. They walk down the strip,
with what does not vary along it held in registers, and it is the strip that a sum over columns reduces.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

WARP = 32
THREADS = 256
MOST_THREADS = 1024
HELD_ROW = 1024  # vectors. A longer row is read again for each reduction, from the cache
HELD_BESIDE_COLUMNS = 1024
FEW_ELEMENTS = 2**21
BLOCKS = 528  # for a sum over columns: a few for each multiprocessor of a large card
LEAST_STEPS = 2  # down a strip, for each thread, before another block is worth its partial sums
STEPS = 2
ROW_VECTORS = 4
STREAM_THREADS = 512
UNROLL = 4
MIXED_THREADS = 256
MIXED_VECTORS = 1
MIXED_UNROLL = 1
SHORT_ROW = 64
SHORT_VECTORS = 2
ELEMENT_VECTORS = 2
CROSS = 8
STREAM_VECTORS = 4


@dataclass(frozen=True)
class Tiling:
    vector: int
    across: int  # threads along the row
    down: int  # threads along the strip, or along the outer axes if the strip is short
    vectors: int | None = None  # a thread's share of the row at a time, or None for all that is left
    unroll: int = 1  # neighbouring rows of the strip that a thread loads at once
    steps: int | None = None  # how often it does so, or None for the whole strip
    shares_strip: bool = False
    is_streamed: bool = False


def for_rows(length: int, vector: int, rows: int) -> Tiling:
    """Fewer threads than nvFuser gives a row, so that less time goes to their waiting for one another."""
    count = length // vector
    if count > HELD_ROW:
        vectors = STREAM_VECTORS * (1 if vector > 2 else 2)
        turns = math.ceil(count / (STREAM_THREADS * vectors))
        return Tiling(vector, WARP * math.ceil(count / (turns * vectors * WARP)), 1, vectors, is_streamed=True)
    if count < SHORT_ROW:
        across = math.ceil(count / SHORT_VECTORS)
        return Tiling(vector, across, min(rows, max(128 // across, 1)))
    each = ROW_VECTORS if rows >= BLOCKS else 1  # too few rows to fill the card
    return Tiling(vector, WARP * math.ceil(count / WARP / each), min(rows, 2) if count <= 2 * WARP else 1)


def for_rows_and_columns(length: int, vector: int, strip: int, unroll: int = 1) -> Tiling:
    """A thread holds its columns' sums as well as its part of a row, so it gets fewer vectors."""
    count = length // vector
    each = MIXED_VECTORS if count <= MIXED_THREADS else 2
    unroll = max(unroll, MIXED_UNROLL)
    across = math.ceil(count / each) if count < WARP * each else WARP * math.ceil(count / WARP / each)
    down = max(min(MIXED_THREADS // across, strip // unroll), 1)
    return Tiling(vector, across, down, unroll=unroll, shares_strip=True)


def for_columns(length: int, vector: int, strip: int, outer: int, unroll: int, *, is_crossed: bool) -> Tiling:
    """`is_crossed`: some tensor runs down the strip in memory, so a warp must reach as far that way as across."""
    count, is_small = length // vector, length * strip * outer <= FEW_ELEMENTS
    most = 8 if is_small else CROSS if is_crossed else WARP
    across = min(count, most) if count <= most else max(range(most // 2, most + 1), key=lambda n: (not count % n, n))
    threads = (2 * THREADS if is_small else THREADS) // across
    if strip < WARP:
        across = min(count, 4 * WARP)
        return Tiling(vector, across, max(min(outer, 4 * WARP // across), 1), 1, min(unroll, strip))
    return Tiling(vector, across, min(threads, strip // unroll), 1, unroll, shares_strip=True)


def for_elements(length: int, vector: int, outer: int) -> Tiling:
    count = length // vector
    across = min(count, 4 * WARP)
    vectors = (
        max(min(count // across, ELEMENT_VECTORS * (1 if vector > 2 else 4)), 1) if length * outer > FEW_ELEMENTS else 1
    )
    return Tiling(vector, across, max(min(outer, 4 * WARP // across), 1), vectors)


def strip_length(tiling: Tiling, length: int, strip: int, outer: int) -> float:
    """How much of a long column one block should sum."""
    if not tiling.shares_strip or (tiling.vectors and length * strip * outer <= FEW_ELEMENTS and strip <= 4096):
        return strip
    beside = math.ceil(length / (tiling.vector * tiling.across)) if tiling.vectors else 1
    return min(max(strip * outer * beside / BLOCKS, tiling.down * tiling.unroll * LEAST_STEPS), strip)
