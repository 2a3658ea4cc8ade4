"""The kernels that a step launches, from torch.profiler.

Backward runs on another thread and nvFuser launches through the driver, so the profiler's own ranges cannot say
whose kernel is whose. A marker kernel is launched at each boundary instead, and the stream is cut there.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from explorer.errors import ExplorerError
from explorer.execute.tuning.gpu_timer import GpuTimer
from explorer.results.values import TimedKernel
from explorer.torch_internals import gpu_events, spin
from explorer.trace.names import short_name

Event = tuple[str, int, int]  # name, start and length in ns
Span = tuple[Hashable, tuple[TimedKernel, ...]]

MARKER = "spin_kernel"
# The profiler drops kernels that the GPU's clock places outside its window, so the window gets margins.
_MARGIN_SECONDS = (0.005, 0.05, 0.5)


class KernelRecorder:
    """Labels the kernels launched from one `mark` to the next. Those under None are not kept."""

    def __init__(self) -> None:
        self.labels: list[Hashable] = []
        self._timer = GpuTimer(torch.device("cuda", torch.cuda.current_device()))

    def mark(self, label: Hashable) -> None:
        self.labels.append(label)
        spin(1)

    def flush_cache(self) -> None:
        self._timer.flush_cache()
        torch.cuda.synchronize()


def record(work: Callable[[KernelRecorder], None]) -> list[Span]:
    recorder = KernelRecorder()
    for margin in _MARGIN_SECONDS:
        recorder.labels.clear()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                recorder.flush_cache()
                time.sleep(margin)
                work(recorder)
                recorder.mark(None)
                recorder.flush_cache()
                time.sleep(margin)
        events = gpu_events(profile)
        if (spans := split(events, recorder.labels)) is not None:
            return spans
    seen = sum(MARKER in name for name, _, _ in events)
    found = f"{seen} of the {len(recorder.labels)} marker kernels" if events else "no kernels"
    raise ExplorerError(
        f"torch.profiler recorded {found}, so kernel time cannot be measured. "
        "Another profiler may be attached, or CUPTI may be missing or not permitted on this machine."
    )


def split(events: Iterable[Event], labels: Sequence[Hashable]) -> list[Span] | None:
    """The kernels after each marker, with its label. None if the markers are not all there."""
    groups: list[list[Event]] = []
    for event in sorted(events, key=lambda event: event[1]):
        if MARKER in event[0]:
            groups.append([])
        elif groups:
            groups[-1].append(event)
    if not groups or len(groups) != len(labels):
        return None
    return [
        (
            label,
            tuple(TimedKernel(short_name(name), (start - group[0][1]) / 1e9, ns / 1e9) for name, start, ns in group),
        )
        for label, group in zip(labels, groups, strict=True)
        if label is not None
    ]


def total_seconds(kernels: Iterable[TimedKernel]) -> float:
    return sum((kernel.seconds for kernel in kernels), 0.0)


def typical(runs: Sequence[tuple[TimedKernel, ...]]) -> tuple[TimedKernel, ...]:
    """The run with the median kernel time."""
    return sorted(runs, key=total_seconds)[len(runs) // 2]
