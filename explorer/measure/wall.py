"""Wall time per call."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from explorer.measure.sandbox import Repeatable, Sandbox
from explorer.results.values import Stat

SAMPLE_SECONDS = 0.003  # long enough to hide the clock and the final synchronisation
BUDGET_SECONDS = 0.1  # for each runner
MAX_BUDGETS = 8  # while a median is unsettled
MIN_SAMPLES = 7
_SETTLED = 0.03  # of the median, its standard error


def wall_times(sandbox: Sandbox, steps: Sequence[Repeatable]) -> list[Stat]:
    """The runners take turns, so that a change of load or clock speed falls on all of them."""

    def sample(step: Repeatable, calls: int) -> float:
        sandbox.reset()
        sandbox.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        sandbox.synchronize()
        return (time.perf_counter() - start) / calls

    estimates = [min(sample(step, 1) for _ in range(2)) for step in steps]
    # A program that writes to its inputs gets them back before every call.
    batches = [1 if sandbox.writes_to_inputs else max(1, round(SAMPLE_SECONDS / once)) for once in estimates]
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(MAX_BUDGETS):
        deadline = time.perf_counter() + BUDGET_SECONDS * len(steps)
        while len(samples[0]) < MIN_SAMPLES or time.perf_counter() < deadline:
            for step, calls, taken in zip(steps, batches, samples, strict=True):
                taken.append(sample(step, calls))
        times = [Stat.of(taken) for taken in samples]
        if all(map(_is_settled, times)):
            break
    return times


def _is_settled(stat: Stat) -> bool:
    """A median's standard error is close to the distance between the quartiles, over the root of the count."""
    return stat.spread / math.sqrt(stat.count) <= _SETTLED * stat.median


def repeats_for(seconds: float) -> int:
    """How often to profile a step that takes this long."""
    return max(3, min(15, int(BUDGET_SECONDS / 3 / seconds)))
