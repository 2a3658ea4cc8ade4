"""Gives each kernel of Inductor's plan its time, from the kernels that torch.compile was seen to launch."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace

from explorer.results.values import OpTiming, PartitionTiming, Row, TimedKernel, ratio
from explorer.trace.events import MICROSECOND, Kernel
from explorer.trace.expected import Expected
from explorer.trace.placing import place

_NEARLY_ALL = 0.95


def with_kernel_times(
    row: Row, expected: Sequence[Expected], calls: Sequence[Sequence[TimedKernel]], bandwidth: float | None
) -> tuple[Row, list[str]]:
    """The row with the median time of each generated kernel and library call, and a note if much fits none."""
    placement = place([list(map(_as_traced, call)) for call in calls], expected)
    runs, partitions, ops = placement.by_group(), [], dict[tuple[str, str], float]()
    for group in dict.fromkeys(each.group for each in expected):
        own = sorted(runs.get(group, []), key=lambda run: run.seconds)
        seconds = statistics.median(run.seconds for run in own) if own else None
        if group.partition is not None:
            kernels = tuple(map(_as_timed, own[len(own) // 2].kernels)) if own else ()
            share = ratio(ratio(group.bytes, seconds), bandwidth)
            timing = PartitionTiming(group.graph, group.partition, group.ops, "fused", group.bytes, seconds)
            partitions.append(replace(timing, kernels=kernels, bandwidth_share=share))
        elif seconds is not None and group.ops:
            key = group.graph, group.ops[0]
            ops[key] = ops.get(key, 0.0) + seconds
    notes = []
    if expected and placement.matched < _NEARLY_ALL:
        notes.append(f"Only {placement.matched:.0%} of the kernel time of {row.label} fits a kernel of its plan.")
    timed = tuple(OpTiming(*op, seconds) for op, seconds in ops.items())
    return replace(row, partitions=tuple(partitions), ops=timed), notes


def _as_traced(kernel: TimedKernel) -> Kernel:
    return Kernel(kernel.name, kernel.start / MICROSECOND, (kernel.start + kernel.seconds) / MICROSECOND)


def _as_timed(kernel: Kernel) -> TimedKernel:
    return TimedKernel(kernel.name, kernel.start * MICROSECOND, kernel.seconds)
