"""The times when the GPU had nothing to run, and what the host was doing then."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from explorer.trace.events import MICROSECOND, Events, Kernel, Span
from explorer.trace.names import is_op
from explorer.trace.steps import Window

CAUSES = {
    "launch": "the host is busy launching",
    "sync": "the host waited for the GPU, and then had nothing queued",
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
        for blame, length in host.blame(start, end, kernel):
            if length > 0:
                lengths[blame] += length
                counts[blame] += 1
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
        self._waits = sorted((call for call in events.calls if _WAITS.match(call.name)), key=_END)
        self._next_wait, self._lost_lead, self._waited = 0, 0.0, ("sync", "")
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
        left = end - start
        for at in range(bisect_right(self._spans, start, key=_END), bisect_left(self._spans, end, key=_START)):
            overlap = min(end, self._spans[at].end) - max(start, self._spans[at].start)
            left -= overlap
            yield self._blames[at], overlap
        self._note_waits(until=end)
        lost = min(left, self._lost_lead)
        self._lost_lead -= lost
        yield self._waited, lost
        yield self._work(start, end, call) if left > _LONG_GAP else ("launch", ""), left - lost

    def _known_causes(self) -> Iterator[tuple[Span, Blame]]:
        events = self._events
        launching = {kernel.call.thread for kernel in events.kernels if kernel.call}
        spans = [span for span in (*events.ops.spans, *events.calls) if span.thread in launching]
        names = {span.name for span in spans}
        causes = {name: cause for name in names for cause, pattern in _CAUSE_BY_NAME.items() if pattern.match(name)}
        for span in spans:
            if cause := causes.get(span.name):
                yield span, (cause, "" if cause in ("loader", "compile") else span.name)
        for kernel in events.kernels:
            if kernel.call and kernel.name.startswith("Memcpy HtoD (Pageable"):
                yield kernel.call, ("upload", f"from memory that is not pinned, in {self._place(kernel.call)}")
        yield from ((span, ("profiler", "")) for span in events.overheads)

    def _note_waits(self, until: float) -> None:
        while self._next_wait < len(self._waits) and (wait := self._waits[self._next_wait]).end <= until:
            self._next_wait += 1
            if (length := wait.end - wait.start) > self._lost_lead / 10:  # else an earlier wait took the lead
                self._lost_lead, self._waited = max(length, self._lost_lead), ("sync", self._place(wait))

    def _work(self, start: float, end: float, call: Span | None) -> Blame:
        """What the launching thread did through a long gap."""
        middle = (start + end) / 2
        span = self._events.ops.at(call.thread, middle) if call else None
        op = next((each for each in span.stack() if is_op(each)), None) if span else None
        if op and op not in self._launchers:
            return "host", self._place(op)
        if op or (call and call.start <= middle):
            return "launch", ""
        frame = self._function_at(call, middle) if call else ""
        annotation = re.sub(r"^ProfilerStep#.*", "", span.name) if span else ""
        return "host", frame or annotation or ("Python between ops" if self._events.ops.spans else "")

    def _place(self, span: Span) -> str:
        """The op that Python called, and the function that called it."""
        name = next((each.name for each in span.stack() if is_op(each)), span.name)
        function = self._function_at(span, span.start)
        return f"{name} in {function}" if function else name

    def _function_at(self, span: Span, time: float) -> str:
        frame = self._events.frames.at(span.thread, time)
        return frame.name if frame else ""
