"""Cuts a trace into steps: at the profiler's marks, or else where its kernels repeat."""

from __future__ import annotations

import re
import statistics
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from explorer.trace.events import Events, Kernel
from explorer.trace.names import kind_by_name, short_name
from explorer.wording import counted

UPDATE = "Optimizer.step#"
_MARK = "ProfilerStep#"
_ONCE_A_STEP = re.compile(r"multi_tensor_apply|nll_loss|ArgMax|multinomial")  # what no layer of a model launches
_ALIKE = 0.8  # the share of their kernels that two steps have in common
_STRAY = 0.02  # the share of a step's kernels that may be in no other
_WHOLE = 0.9  # a first or last step with less than this share of the others' kernels was cut off
_WARM_UP = 3  # a first step that takes this many times as long as the others was warming up
_ANCHORS_TRIED, _MOST_IN_A_STEP = 12, 4


class Window(NamedTuple):
    """One step: what it launched, and the time from the end of the step before to its own."""

    kernels: Sequence[Kernel]
    start: float
    end: float


def find_steps(events: Events) -> tuple[list[Window], list[str]]:
    """The whole steps, and sentences on how they were found."""
    kernels = events.kernels
    launched = [kernel.launched for kernel in kernels]
    marks = [op for op in events.ops.spans if op.name.startswith(_MARK)]
    cuts = [bisect_left(launched, time) for time in [*(mark.start for mark in marks), *(m.end for m in marks[-1:])]]
    if marks and any(kernel.seconds and not kernel.is_transfer for kernel in kernels[cuts[0] : cuts[-1]]):
        windows, notes = _windows(kernels, cuts, [(mark.start, mark.end) for mark in marks]), []
    else:
        updates = [bisect_left(launched, op.end) for op in events.ops.spans if op.name.startswith(UPDATE)]
        cuts, how = _cuts_without_marks(kernels, sorted(set(updates)))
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


def _cuts_without_marks(kernels: Sequence[Kernel], updates: list[int]) -> tuple[list[int], str]:
    """Where each step starts, and the last ends. `updates` are the places where an optimizer finished."""
    exact = [(kernel.name, kernel.blocks) for kernel in kernels]
    # Where shapes vary, a library picks other kernels for the same work.
    rough = [kind if (kind := kind_by_name(k.name)) != "eager" else short_name(k.name) for k in kernels]
    for tokens in (exact, rough):
        for anchors in _anchors(tokens):
            has_update = all(bisect_left(updates, a + 1) < bisect_left(updates, b + 1) for a, b in pairwise(anchors))
            if (has_update or not updates) and (cuts := _periodic(kernels, tokens, anchors, bool(updates))):
                return cuts, "so the steps were found where its kernels repeat"
    if len(updates) > 1:
        return [0, *updates], "so each update of the optimizer is taken to end a step"
    return [0, len(kernels)], "and its kernels do not repeat, so all of it is taken as one step"


def _anchors(tokens: Sequence[Hashable]) -> Iterator[list[int]]:
    """Places that may lie one step apart: those of a rare kernel, which a step may run more than once."""
    counts = Counter(tokens)
    by_count: dict[int, list[Hashable]] = {}
    for token, count in counts.items():
        if count > 1:
            by_count.setdefault(count, []).append(token)
    # A kernel that comes only in a warm-up is rare too, so a few are tried of each count.
    rarest = [token for _, own in sorted(by_count.items()) for token in dict.fromkeys([own[0], own[-1]])]
    found = [[at for at, each in enumerate(tokens) if each == token] for token in rarest[:_ANCHORS_TRIED]]
    for stride in range(1, _MOST_IN_A_STEP + 1):
        yield from (places[::stride] for places in found if len(places) > stride)


def _periodic(
    kernels: Sequence[Kernel], tokens: Sequence[Hashable], anchors: list[int], is_trained: bool
) -> list[int] | None:
    """The cuts, if what lies between the anchors is a step, and not a layer that one step repeats."""
    first, last, period = anchors[0], anchors[-1], anchors[-1] - anchors[-2]
    step = Counter(tokens[last - period : last])
    for start, end in pairwise(anchors[len(anchors) > 3 :]):
        if (Counter(tokens[start:end]) & step).total() < _ALIKE * max(end - start, period):
            return None

    def is_part_of_step(start: int, end: int) -> bool:
        own = Counter(tokens[at] for at in range(start, end) if not kernels[at].is_transfer)
        return (own - step).total() <= _STRAY * period

    starts_clean, ends_clean = is_part_of_step(0, first), is_part_of_step(last, len(tokens))
    if not (starts_clean and ends_clean):
        names = {kernel.name for kernel in kernels[last - period : last]}
        has_model = any(kind_by_name(name) != "eager" for name in names)
        is_step = is_trained or (has_model and any(map(_ONCE_A_STEP.search, names)))
        if not is_step or last - first + period < len(tokens) / 2:
            return None
    if starts_clean:
        cuts = [max(at - min(first, period), 0) for at in (*anchors, last + period)]
    else:
        shift = min(len(tokens) - last, period) if ends_clean else 0
        cuts = [at + shift for at in (first - period, *anchors) if at + shift >= 0]
    if len(tokens) - cuts[-1] <= _STRAY * period:
        cuts[-1] = len(tokens)
    elif ends_clean:
        cuts.append(len(tokens))
    return cuts
