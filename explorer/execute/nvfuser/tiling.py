"""How a loop nest is shared among threads. The numbers come from sweeps on an H100.

A nest has outer axes, a strip and a row. Threads lie across the row, each with whole vectors. They walk down the strip,
with what does not vary along it held in registers, and it is the strip that a sum over columns reduces.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

WARP = 32
THREADS = 256
MOST_THREADS = 1024
FEW_ELEMENTS = 2**21
BLOCKS = 528  # a few for each multiprocessor of a large card
HELD_BESIDE_COLUMNS = 2048  # elements of a row. With more, nvFuser's own schedule does better
STEPS = 2  # down a strip, for each thread


@dataclass(frozen=True)
class Tiling:
    vector: int
    across: int  # threads along the row
    down: int  # threads along the strip if it is shared, or else along the outer axes
    vectors: int | None = None  # a thread's share of the row at a time, or None for all of it
    unroll: int = 1  # neighbouring rows of the strip that a thread loads at once
    steps: int | None = None  # how often it does so, or None for the whole strip
    shares_strip: bool = False
    is_streamed: bool = False  # the row is too long for registers, and is read again from the cache


def for_rows(length: int, vector: int, rows: int, *, reads: int, draws: bool) -> Tiling:
    """Fewer threads than nvFuser gives a row, so that less time goes to their waiting for one another."""
    count = length // vector
    if count > MOST_THREADS * (4 if reads <= 2 else 1):
        vectors, threads = (4, 2 * THREADS) if vector > 1 else (8, THREADS)
        turns = math.ceil(count / (threads * vectors))
        return Tiling(vector, _in_warps(count / (turns * vectors)), 1, vectors, is_streamed=True)
    if count < 2 * WARP:
        across = math.ceil(count / 2)
        return Tiling(vector, across, min(rows, 4 * WARP // across))
    each = 1 if draws or rows < BLOCKS else 4
    return Tiling(vector, min(_in_warps(count / each), MOST_THREADS), min(rows, 2) if count == 2 * WARP else 1)


def for_rows_and_columns(length: int, vector: int, strip: int, unroll: int) -> Tiling:
    """A thread holds its columns' sums as well as its part of a row, so it gets fewer vectors."""
    count = length // vector
    across = count if count < WARP else _in_warps(count / math.ceil(count / THREADS))
    return Tiling(vector, across, max(min(THREADS // across, strip // unroll), 1), unroll=unroll, shares_strip=True)


def for_columns(length: int, vector: int, strip: int, outer: int, unroll: int, *, is_crossed: bool) -> Tiling:
    """`is_crossed`: some tensor runs down the strip in memory, so a warp must reach as far that way as across."""
    count, is_small = length // vector, length * strip * outer <= FEW_ELEMENTS
    if strip < WARP:
        across = min(count, 4 * WARP)
        return Tiling(vector, across, min(outer, 4 * WARP // across), 1, min(unroll, strip))
    most = 4 if is_crossed else 8 if is_small else WARP
    across = count if count <= most else max(range(most // 2, most + 1), key=lambda n: (not count % n, n))
    threads = (2 * THREADS if is_small else THREADS) // across
    return Tiling(vector, across, min(threads, strip // unroll), 1, unroll, shares_strip=True)


def for_elements(length: int, vector: int, outer: int) -> Tiling:
    count = length // vector
    across = min(count, 4 * WARP)
    vectors = min(count // across, 16 // vector) if length * outer > FEW_ELEMENTS else 1
    return Tiling(vector, across, min(outer, 4 * WARP // across), vectors)


def strip_length(tiling: Tiling, length: int, strip: int, outer: int) -> float:
    """How much of a long column one block should sum."""
    if not tiling.shares_strip or (tiling.vectors and length * strip * outer <= FEW_ELEMENTS and strip <= 4096):
        return strip
    beside = math.ceil(length / (tiling.vector * tiling.across)) if tiling.vectors else 1
    blocks = BLOCKS * (2 if beside > 1 else 1)  # narrow blocks leave few partial sums
    return min(max(strip * outer * beside / blocks, tiling.down * tiling.unroll * STEPS), strip)


def _in_warps(threads: float) -> int:
    return WARP * math.ceil(threads / WARP)
