"""What a Run or a trace measured of the groups of a plan, or of eager's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from explorer.cost.groups import Group
from explorer.trace.measured import Measured
from explorer.trace.slow import Slow
from explorer.view.graph.shown import ShownGraph


class Measurement(NamedTuple):
    """`provenance` is a word or two for a column's head, and `method` says in full how the times were taken.

    seconds_of: the time of one run of a group, if it has one.
    """

    is_eager: bool
    provenance: str
    method: str
    seconds_of: Callable[[Group], float | None]
    slow: Sequence[Slow] = ()


def measurements(shown: ShownGraph) -> list[Measurement]:
    """That of a Run comes before those of traces."""
    return [*filter(None, [_of_run(shown)]), *map(_of_trace, shown.traces())]


def _of_run(shown: ShownGraph) -> Measurement | None:
    row, timings = shown.row, shown.timings
    if not (row and timings):
        return None
    seconds: dict[tuple[str, int | str], float] = {(op.graph, op.name): op.seconds for op in row.ops}
    seconds |= {(each.graph, each.id): each.seconds for each in row.partitions if each.seconds is not None}

    def seconds_of(group: Group) -> float | None:
        return seconds.get((group.graph, next(iter(group.ops), "") if group.partition is None else group.partition))

    provenance, clock = ("measured", "kernel time") if row.kernel else ("measured on the CPU", "wall time")
    method = f"{clock} {timings.provenance} with {row.executor}, {timings.hardware}"
    return Measurement(False, provenance, method, seconds_of) if seconds else None


def _of_trace(measured: Measured) -> Measurement:
    seconds = {share.group: share.priced.seconds for share in measured.shares}
    method = f"kernel time in {measured.trace.name} ({measured.label}), of which {measured.matched:.1%} is placed"
    return Measurement(measured.is_eager, "measured in a trace", method, seconds.get, measured.slow)
