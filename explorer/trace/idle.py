"""The times when the GPU had nothing to run, and what the host was doing then."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from explorer.trace.events import MICROSECOND, Events, Kernel, Span
from explorer.trace.names import is_op
from explorer.trace.steps import MARK, Window

CAUSES = {
    "launch": "the host is busy launching",
    "sync": "a sync, after which nothing is queued",
    "loader": "the data loader",
    "upload": "an upload",
    "host": "other work on the host",
    "allocation": "CUDA allocates or frees memory",
    "compile": "compiling",
    "profiler": "the profiler's own work",
    "queued": "between kernels that were already queued",
}
_CAUSE_BY_NAME = {
    "loader": re.compile(r"enumerate\(DataLoader\)|.*train_dataloader_next"),
    "compile": re.compile(r".*\(dynamo_timed\)|cu(da)?(Module|Library)Load|cudaGraphInstantiate"),
    "allocation": re.compile(r"cu(da)?(Malloc|Free|HostAlloc|Mem(Create|Map|Unmap|Release|SetAccess))(?!.*Async)"),
    "upload": re.compile(r"aten::pin_memory"),
}
_WAITS = re.compile(r"cu(da)?(Stream|Device|Event|Ctx)Synchronize|cudaMemcpy$")
_LAUNCHING = re.compile(r"autograd::|.*Backward\d*$|Torch-Compiled Region|CompiledFunction|## Call |triton_")
_LONG_GAP = 250  # microseconds. No launch takes the host this long
_START, _END = attrgetter("start"), attrgetter("end")

Blame = tuple[str, str]  # a cause, and its detail


@dataclass(frozen=True)
class Gap:
    """The idle time of one cause in a step: `count` gaps, of `seconds` in all.

    cause: one of `CAUSES`. detail: the op or function behind it, if the trace shows one.
    """

    cause: str
    detail: str
    seconds: float
    count: float

    def __str__(self) -> str:
        return f"{CAUSES[self.cause]}: {self.detail}" if self.detail else CAUSES[self.cause]


def idle_gaps(events: Events, windows: Sequence[Window]) -> list[Gap]:
    """Longest first. They add up to the wall time in which no stream was busy."""
    host, lengths, counts = _Host(events), defaultdict[Blame, float](float), Counter[Blame]()
    for start, end, kernel in _gaps(events.kernels, windows):
        parts = [(blame, length) for blame, length in host.blame(start, end, kernel) if length > 0]
        counts.update(dict(parts).keys())
        for blame, length in parts:
            lengths[blame] += length
    steps = len(windows)
    gaps = (Gap(*blame, length * MICROSECOND / steps, counts[blame] / steps) for blame, length in lengths.items())
    return sorted(gaps, key=lambda gap: -gap.seconds)


def _gaps(kernels: Sequence[Kernel], windows: Sequence[Window]) -> Iterator[tuple[float, float, Kernel | None]]:
    """Each stretch of a step with no stream busy, and the kernel that ended it."""
    ordered, at, busy_until = sorted(kernels, key=_START), 0, windows[0].start
    for window in windows:
        busy_until = max(busy_until, window.start)
        while at < len(ordered) and (kernel := ordered[at]).start < window.end:
            if kernel.start > busy_until:
                yield busy_until, kernel.start, kernel
            busy_until, at = max(busy_until, kernel.end), at + 1
        if busy_until < window.end:
            yield busy_until, window.end, ordered[at] if at < len(ordered) else None


class _Host:
    """Blames gaps, which must come in order.

    A host that waits for the GPU loses the lead that it had. So a wait is blamed for the idle time that follows it,
    up to its own length. Where the host is the limit anyway, it waits only briefly, and little is blamed on that.
    """

    def __init__(self, events: Events) -> None:
        self._events = events
        self._copies = {kernel.call: kernel.name for kernel in events.kernels if kernel.call and kernel.is_transfer}
        self._waits = sorted(self._all_waits(), key=lambda pair: pair[0].end, reverse=True)  # those still to come
        self._lost_lead, self._waited = 0.0, ("sync", "")
        self._launchers = {op for kernel in events.kernels for op in kernel.ops}
        self._spans: list[Span] = []  # of known cause, and none overlapping
        self._blames: list[Blame] = []
        for span, blame in sorted(self._known_causes(), key=lambda pair: (pair[0].start, -pair[0].end)):
            if not self._spans or self._spans[-1].end <= span.start:
                self._spans.append(span)
                self._blames.append(blame)

    def blame(self, start: float, end: float, kernel: Kernel | None) -> Iterator[tuple[Blame, float]]:
        call = kernel.call if kernel else None
        if kernel and (call.end <= start if call else end - start < _LONG_GAP and bool(self._events.calls)):
            yield ("queued", ""), end - start
            return
        self._note_waits(until=end)
        for at in range(bisect_right(self._spans, start, key=_END), bisect_left(self._spans, end, key=_START)):
            first, last = max(start, self._spans[at].start), min(end, self._spans[at].end)
            yield from self._unexplained(start, first, call)
            yield self._blames[at], last - first
            start = last
        yield from self._unexplained(start, end, call)

    def _unexplained(self, start: float, end: float, call: Span | None) -> Iterator[tuple[Blame, float]]:
        lost = min(end - start, self._lost_lead)
        self._lost_lead -= lost
        yield self._waited, lost
        is_long = end - start > _LONG_GAP
        yield self._work((start + end) / 2, call) if is_long else ("launch", ""), end - start - lost

    def _known_causes(self) -> Iterator[tuple[Span, Blame]]:
        events = self._events
        launching = {kernel.call.thread for kernel in events.kernels if kernel.call}
        spans = [span for span in (*events.ops.spans, *events.calls) if span.thread in launching]
        names = {span.name for span in spans}
        causes = {name: cause for name in names for cause, pattern in _CAUSE_BY_NAME.items() if pattern.match(name)}
        for span in spans:
            if cause := causes.get(span.name):
                yield span, (cause, "" if cause in ("loader", "compile") else span.name)
        yield from ((call, self._blame_for(call, copy)) for call, copy in self._copies.items() if "Pageable" in copy)
        yield from ((span, ("profiler", "")) for span in events.overheads)

    def _all_waits(self) -> Iterator[tuple[Span, str]]:
        """Each call that blocks the host, with the copy that it waits for, if any."""
        latest: dict[Hashable, Span] = {}  # each thread's call before
        for call in self._events.calls:
            if "Pageable" in self._copies.get(call, ""):
                yield call, self._copies[call]
            elif _WAITS.match(call.name):
                before = latest.get(call.thread, call)
                yield call, self._copies.get(before, "") if before.parent is call.parent else ""
            latest[call.thread] = call

    def _note_waits(self, until: float) -> None:
        while self._waits and self._waits[-1][0].end <= until:
            wait, copy = self._waits.pop()
            if (length := wait.end - wait.start) > self._lost_lead / 10:  # else an earlier wait took the lead
                self._lost_lead, self._waited = max(length, self._lost_lead), self._blame_for(wait, copy)

    def _blame_for(self, wait: Span, copy: str) -> Blame:
        place = self._place(wait, unnamed="" if copy else wait.name)
        if "HtoD" not in copy:
            return "sync", place or "a copy to the host"
        how = "from memory that is not pinned" if "Pageable" in copy else "without non_blocking"
        return "upload", f"{place}, {how}" if place else how

    def _work(self, time: float, call: Span | None) -> Blame:
        """What the launching thread was doing in a long gap."""
        if not call:
            return "host", ""
        span = self._events.ops.at(call.thread, time)
        op = next((each for each in span.stack() if is_op(each)), None) if span else None
        if op and op not in self._launchers:
            return "host", self._place(op)
        if op or call.start <= time or (span and _LAUNCHING.match(span.name)):
            return "launch", ""
        frame = self._events.frames.at(call.thread, time)
        around = frame or (span if span and not span.name.startswith(MARK) else None)
        return "host", f"Python in {around.name}" if around else "Python between ops" if self._events.ops.spans else ""

    def _place(self, span: Span, unnamed: str = "") -> str:
        """The op that Python called, and the function that called it."""
        name = next((each.name for each in span.stack() if is_op(each)), unnamed)
        frame = self._events.frames.at(span.thread, span.start)
        return f"{name} in {frame.name}" if frame else name
