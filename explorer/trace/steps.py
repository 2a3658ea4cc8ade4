"""Cuts a trace into steps: at the profiler's marks, or else where its kernels repeat."""

from __future__ import annotations

import statistics
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from explorer.trace.events import Events, Kernel
from explorer.trace.repeats import cuts_without_marks
from explorer.wording import counted

_UPDATE = "Optimizer.step#"
MARK = "ProfilerStep#"
_WHOLE = 0.9  # a first or last step with less than this share of the others' kernels was cut off
_WARM_UP = 3  # a first step that takes this many times as long as the others was warming up


class Window(NamedTuple):
    """One step: what it launched, and the time from the end of the step before to its own."""

    kernels: Sequence[Kernel]
    start: float
    end: float


def find_steps(events: Events) -> tuple[list[Window], list[str]]:
    """The whole steps, and sentences on how they were found."""
    kernels = events.kernels
    launched = [kernel.launched for kernel in kernels]
    marks = [op for op in events.ops.spans if op.name.startswith(MARK)]
    cuts = [bisect_left(launched, time) for time in [*(mark.start for mark in marks), *(m.end for m in marks[-1:])]]
    if marks and any(kernel.seconds and not kernel.is_transfer for kernel in kernels[cuts[0] : cuts[-1]]):
        windows, notes = _windows(kernels, cuts, [(mark.start, mark.end) for mark in marks]), []
    else:
        updates = [bisect_left(launched, op.end) for op in events.ops.spans if op.name.startswith(_UPDATE)]
        cuts, how = cuts_without_marks(kernels, sorted(set(updates)))
        began = min(each[0].start for each in (kernels, events.calls, events.ops.spans) if each)
        windows = _windows(kernels, cuts, [(began, began)] * (len(cuts) - 1))
        notes = [f"It has no ProfilerStep marks, {how}."]
    windows = _whole([each for each in windows if any(k.seconds and not k.is_transfer for k in each.kernels)])
    if left_out := len(kernels) - sum(len(each.kernels) for each in windows):
        notes.append(f"Left out: {counted(left_out, 'kernel')} of a warm-up, or of a step that is cut off.")
    return windows, notes


def _windows(kernels: Sequence[Kernel], cuts: Sequence[int], marks: Sequence[tuple[float, float]]) -> list[Window]:
    """A step ends when the host and the GPU are both done with it, since the host may run whole steps ahead."""
    windows = []
    done = max((kernel.end for kernel in kernels[: cuts[0]]), default=marks[0][0])
    for (first, last), (host_start, host_end) in zip(pairwise(cuts), marks, strict=True):
        own, start = kernels[first:last], max(done, host_start)
        done = max(start, host_end, *(kernel.end for kernel in own))
        windows.append(Window(own, start, done))
    return windows


def _whole(windows: list[Window]) -> list[Window]:
    """Without a first or last step that is cut off, or a first that was warming up."""
    sizes = [len(each.kernels) for each in windows]
    usual = statistics.median_low(sizes[1:-1] or [max(sizes)])
    if len(windows) > 1:
        others = statistics.median(each.end - each.start for each in windows[1:])
        is_slow = windows[0].end - windows[0].start > _WARM_UP * others and len(windows) > 2
        if is_slow or _is_part(windows[0], windows[1], usual):
            windows = windows[1:]
    if len(windows) > 1 and _is_part(windows[-1], windows[-2], usual):
        windows = windows[:-1]
    return windows


def _is_part(window: Window, neighbour: Window, usual: int) -> bool:
    """Whether it is short of kernels. Beside a warm-up, which launches more, a step is short of no kernel time."""
    own, other = (sum(kernel.seconds for kernel in each.kernels) for each in (window, neighbour))
    return len(window.kernels) < _WHOLE * usual and (own < _WHOLE * other or len(window.kernels) < usual / 2)
