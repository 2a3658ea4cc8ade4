"""A trace's kernels, each tied to the call that launched it and the ops around that. Times are microseconds."""

from __future__ import annotations

import math
import re
import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from explorer.errors import ExplorerError
from explorer.trace.reading import EVENTS, entries_of, not_a_trace

Shapes = tuple[tuple[int, ...], ...]
MICROSECOND = 1e-6
_ON_GPU = frozenset(["kernel", "gpu_memcpy", "gpu_memset"])
_CALLS = frozenset(["cuda_runtime", "cuda_driver"])
_OPS = frozenset(["cpu_op", "user_annotation"])
_OWN_FRAME = re.compile(r"nn\.Module: |(?!torch/|triton/|contextlib\.py|threading\.py|<).*\(\d+\): ")
_TRANSFER = re.compile(r"Memcpy (HtoD|DtoH|HtoH)")
_START = attrgetter("start")


@dataclass(eq=False, slots=True)
class Span:
    """Something that a thread of the host did: an op, an annotation, a Python frame or a call of CUDA.

    shapes: those of an op's tensors that have any dimensions. None if shapes were not recorded.
    numbers: for the launch of a kernel of Inductor's, its last arguments, which end with the sizes of its loops.
    parent: the span around it. A call's is its op.
    is_wrapper: it holds an op of its own name that takes tensors of the same shapes, as autocast does.
    """

    name: str
    start: float
    end: float
    thread: Hashable
    shapes: Shapes | None = None
    numbers: tuple[int, ...] = ()
    parent: Span | None = None
    is_wrapper: bool = False

    def stack(self) -> list[Span]:
        """It and the spans around it, outermost first."""
        spans = [self]
        while parent := spans[-1].parent:
            spans.append(parent)
        return spans[::-1]


@dataclass(eq=False, slots=True)
class Kernel:
    """A kernel, a copy or a fill. `launched` is when the host asked for it, and `blocks` is the size of its grid."""

    name: str
    start: float
    end: float
    blocks: int = 0
    stream: Hashable = None
    call: Span | None = None
    launched: float = -math.inf

    @property
    def seconds(self) -> float:
        return (self.end - self.start) * MICROSECOND

    @property
    def is_transfer(self) -> bool:
        """Whether it copies between the host and the GPU, which is not kernel time."""
        return bool(_TRANSFER.match(self.name))

    @property
    def ops(self) -> list[Span]:
        """The ops and annotations around its launch, outermost first."""
        return self.call.stack()[:-1] if self.call else []


class Nest:
    """Spans that lie inside one another, by thread."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = sorted(spans, key=lambda span: (span.start, -span.end))
        self._threads: dict[Hashable, list[Span]] = defaultdict(list)
        for span in self.spans:
            earlier = self._threads[span.thread]
            span.parent = _open_at(earlier[-1], (span.start + span.end) / 2) if earlier else None
            earlier.append(span)

    def at(self, thread: Hashable, time: float) -> Span | None:
        """The innermost one that was running."""
        spans = self._threads.get(thread, [])
        count = bisect_right(spans, time, key=_START)
        return _open_at(spans[count - 1], time) if count else None


def _open_at(span: Span | None, time: float) -> Span | None:
    while span and span.end <= time:
        span = span.parent
    return span


@dataclass(frozen=True, eq=False)
class Events:
    """What is kept of a trace. `kernels` are those of its busiest GPU, in the order of their launch.

    frames: Python's functions outside torch, and the modules, if stacks were recorded.
    overheads: the profiler's own work.
    """

    device_name: str
    devices: int
    kernels: list[Kernel]
    calls: list[Span]
    ops: Nest
    frames: Nest
    overheads: list[Span]


def read_events(path: Path) -> Events:
    collector = _Collector()
    for key, value in entries_of(path):
        try:
            if key == EVENTS:
                collector.add(value)
            elif key == "deviceProperties":
                collector.device_names = {each["id"]: str(each["name"]) for each in value}
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise not_a_trace(path, f"it holds {value!r:.80}") from None
    if not any(kernel.seconds and not kernel.is_transfer for own in collector.kernels.values() for kernel, _ in own):
        if not (collector.ops or collector.calls or collector.is_profilers):
            raise not_a_trace(path, "it has none of the profiler's events")
        raise ExplorerError(
            f"{path} has no GPU events: no kernel ran while it was recorded, or the profiler did not watch the GPU. "
            "Record it on a GPU, with ProfilerActivity.CUDA among the activities."
        )
    return collector.events()


class _Collector:
    def __init__(self) -> None:
        self.device_names: dict[Hashable, str] = {}
        self.is_profilers = False
        self.kernels: dict[Hashable, list[tuple[Kernel, Hashable]]] = defaultdict(list)  # with its call's key
        self.calls: list[Span] = []
        self.ops: list[Span] = []
        self._frames: list[Span] = []
        self._overheads: list[Span] = []
        self._calls_by_key: dict[Hashable, Span] = {}
        self._ops_by_id: dict[Hashable, Span] = {}
        self._op_ids: dict[Span, Hashable] = {}  # of each call
        self._shared: dict[Any, Any] = {}  # one copy of each value that many events have

    def add(self, event: dict[str, Any]) -> None:
        if event.get("ph") != "X":
            return
        category, name, args = event.get("cat", "").lower(), event["name"], event.get("args") or {}
        start, length = float(event["ts"]), float(event["dur"])
        if not math.isfinite(start + length):
            raise ValueError
        end = start + max(length, 0.0)
        if category in _ON_GPU:
            blocks, stream = int(math.prod(map(int, args.get("grid", [0])))), self._share(event.get("tid"))
            kernel = Kernel(sys.intern(name), start, end, blocks, stream)
            self.kernels[args.get("device", event.get("pid"))].append((kernel, _key(args, "correlation")))
            return
        if category == "python_function" and not _OWN_FRAME.match(name):
            return
        span = Span(sys.intern(name), start, end, self._share((event.get("pid"), event.get("tid"))))
        if category in _OPS:
            self._add_op(span, args)
        elif category in _CALLS:
            self.calls.append(span)
            self._calls_by_key[_key(args, "correlation")] = span
            self._op_ids[span] = _key(args, "External id")
        elif category == "python_function":
            self._frames.append(span)
        elif category == "overhead":
            self._overheads.append(span)
        elif name.startswith("PyTorch Profiler"):
            self.is_profilers = True

    def events(self) -> Events:
        ops = Nest(self.ops)
        for span in ops.spans:
            if span.parent and (span.parent.name, span.parent.shapes) == (span.name, span.shapes):
                span.parent.is_wrapper = True
        self._calls_by_key.pop(None, None)
        self._ops_by_id.pop(None, None)
        for call, op_id in self._op_ids.items():
            # CUPTI may have its own number for a thread, so the op's is taken where the call names one.
            if (op := self._ops_by_id.get(op_id)) and op.start <= call.start <= op.end:
                call.thread = op.thread
            call.parent = ops.at(call.thread, (call.start + call.end) / 2)
        busy = Counter({device: sum(each.seconds for each, _ in own) for device, own in self.kernels.items()})
        [(device, _)] = busy.most_common(1)
        for kernel, key in self.kernels[device]:
            kernel.call = self._calls_by_key.get(key)
        kernels = _in_launch_order(kernel for kernel, _ in self.kernels[device])
        name, calls = self.device_names.get(device, ""), sorted(self.calls, key=_START)
        return Events(name, len(busy), kernels, calls, ops, Nest(self._frames), self._overheads)

    def _add_op(self, op: Span, args: dict[str, Any]) -> None:
        self.ops.append(op)
        self._ops_by_id[_key(args, "External id")] = op
        if "Input Dims" in args:
            op.shapes = self._share(tuple(_shapes_in(args["Input Dims"])))
        if op.name.startswith("triton_"):
            op.numbers = self._share(tuple(map(int, filter(str.isdecimal, args.get("Concrete Inputs", ())))))

    def _share(self, value: Any) -> Any:
        return self._shared.setdefault(value, value)


def _key(args: dict[str, Any], name: str) -> int | None:
    return int(args[name]) if name in args else None


def _shapes_in(dims: list[Any]) -> Iterator[tuple[int, ...]]:
    for each in dims:
        if each and isinstance(each[0], list):
            yield from _shapes_in(each)
        elif each:
            yield tuple(map(int, each))


def _in_launch_order(kernels: Iterable[Kernel]) -> list[Kernel]:
    """One whose call is not in the trace goes with the one before it on its stream."""
    ordered, latest = sorted(kernels, key=_START), dict[Hashable, float]()
    for kernel in ordered:
        kernel.launched = kernel.call.start if kernel.call else latest.get(kernel.stream, -math.inf)
        latest[kernel.stream] = kernel.launched
    return sorted(ordered, key=attrgetter("launched"))
