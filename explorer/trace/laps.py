"""Reads an alignment as runs of a plan's launches, and those as passes through the plan."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from explorer.trace.alignment import Match
from explorer.trace.calls import Call
from explorer.trace.events import Kernel
from explorer.trace.expected import Expected
from explorer.trace.likeness import NAMED, fit_of

_LEAST_LAP = 0.3  # of the best pass
_DENSE = 0.6  # the share of the launches on its way that a true pass has
_TIMES_APART = 2.5  # from its prediction, for a call's time to count against its place


class Ran(NamedTuple):
    """One run of the launch at `item`. `same_sizes` is None where the trace does not tell.

    is_named: the name of its op or kernel fits the launch, and not only its place.
    """

    item: int
    calls: list[Call]
    same_sizes: bool | None
    is_named: bool

    @property
    def seconds(self) -> float:
        return sum(call.seconds for call in self.calls)

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for call in self.calls for kernel in call.kernels]


def is_sure(run: Ran, launch: Expected) -> bool:
    if run.same_sizes is not None:
        return run.same_sizes
    return len(run.calls) > 1 or max(run.seconds, launch.seconds) <= _TIMES_APART * min(run.seconds, launch.seconds)


def laps_of(calls: Sequence[Call], matches: Sequence[Match | None], expected: Sequence[Expected]) -> list[list[Ran]]:
    """The runs, cut wherever they go back to the plan's start."""
    runs: list[tuple[int, list[Call]]] = []
    for call, match in zip(calls, matches, strict=True):
        if match and runs and not match.is_start:
            runs[-1][1].append(call)
        elif match:
            runs.append((match.item, [call]))
    laps: list[list[Ran]] = []
    for item, own in runs:
        if not laps or item <= laps[-1][-1].item:
            laps.append([])
        laps[-1].append(ran_as(item, own, expected[item]))
    return laps


def true_laps(laps: list[list[Ran]], expected: Sequence[Expected]) -> list[list[Ran]]:
    """The best first, and without those that only picked here and there among other work, such as a backward pass."""

    def sure_runs(lap: list[Ran]) -> int:
        return sum(run.is_named and is_sure(run, expected[run.item]) for run in lap)

    best = max(laps, key=sure_runs, default=[])
    dense = [lap for lap in laps if sure_runs(lap) > _DENSE * (lap[-1].item - lap[0].item) or lap is best]
    ends = laps[:1] + laps[-1:]  # a step that starts in mid-pass has the two parts of one there
    is_split = len(ends) == 2 and ends[1][-1].item < ends[0][0].item
    least = _LEAST_LAP * sure_runs(best)
    true = (lap for lap in dense if sure_runs(lap) >= least or (is_split and any(lap is end for end in ends)))
    return sorted(true, key=sure_runs, reverse=True)


def ran_as(item: int, calls: list[Call], launch: Expected) -> Ran:
    fits = [fit_of(call, launch) for call in calls]
    return Ran(item, calls, fits[0].same_sizes, bool(calls[0].op) or any(fit.start >= NAMED - 1 for fit in fits))


def passes_in(runs: Sequence[Ran], expected: Sequence[Expected]) -> int:
    """As many as its least frequent library call makes, so that a deeper model does not pass for several calls."""
    counts = Counter(run.item for run in runs if run.is_named)
    of_libraries = [count for item, count in counts.items() if expected[item].is_library]
    return min(of_libraries, default=statistics.median_low(counts.values() or [1]))
