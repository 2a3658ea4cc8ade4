"""Runs of small kernels, one after another, that a compiler could fuse."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from explorer.trace.events import Events, Kernel
from explorer.trace.names import kind_of, label_of, outer_op
from explorer.trace.steps import MARK, Window

SMALL_SECONDS = 50e-6
SHORTEST_RUN = 3  # ops
_CANNOT_FUSE = re.compile(r"multi_tensor_apply|cub::|[sS]ort|[tT]op[kK]|Memcpy (HtoD|DtoH)")


@dataclass(frozen=True)
class SmallRun:
    """The same ops in a row, `count` times in a step. `launches` and `seconds` are those of all of them.

    where: the module, function or annotation around them, if the trace shows one.
    """

    ops: tuple[str, ...]
    where: str
    count: float
    launches: float
    seconds: float


def small_runs(events: Events, windows: Sequence[Window]) -> list[SmallRun]:
    """Longest in all first."""
    found: dict[tuple[str, ...], list[list[Kernel]]] = defaultdict(list)
    for window in windows:
        for run in _runs(window.kernels):
            calls = (next(own) for _, own in groupby(run, lambda kernel: outer_op(kernel) or kernel))
            ops = tuple(label_of(kernel).removeprefix("aten::") for kernel in calls)
            if len(ops) >= SHORTEST_RUN:
                found[ops].append(run)
    steps, summed = len(windows), []
    for ops, runs in found.items():
        launches, seconds = sum(map(len, runs)), sum(kernel.seconds for run in runs for kernel in run)
        summed.append(SmallRun(ops, _where(events, runs[0]), len(runs) / steps, launches / steps, seconds / steps))
    return sorted(summed, key=lambda run: -run.seconds)


def _runs(kernels: Sequence[Kernel]) -> Iterator[list[Kernel]]:
    streams = defaultdict(list)
    for kernel in kernels:
        if not kernel.name.startswith("Memset"):  # it only prepares the next
            streams[kernel.stream].append(kernel)
    for own in streams.values():
        yield from (list(run) for is_small, run in groupby(own, _is_small) if is_small)


def _is_small(kernel: Kernel) -> bool:
    return kernel.seconds < SMALL_SECONDS and not _CANNOT_FUSE.search(kernel.name) and kind_of(kernel) == "eager"


def _where(events: Events, run: Sequence[Kernel]) -> str:
    call = run[len(run) // 2].call
    if not call:
        return ""
    if frame := events.frames.at(call.thread, call.start):
        return frame.name.removeprefix("nn.Module: ")
    outer = next((op.name for op in call.stack()[:-1] if not op.name.startswith(MARK)), "")
    return "backward" if outer.startswith("autograd::") else "" if "::" in outer else outer
