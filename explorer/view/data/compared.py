"""What a comparison leads with, in the widget, in its own page and in print: predicted and measured totals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from explorer.cost.change import Change
from explorer.cost.totals import Total
from explorer.results.timings import Timings
from explorer.results.values import is_unreliable
from explorer.trace.measured import Measured
from explorer.view.data.runs import how_it_ran
from explorer.wording import format_bytes


class Table(NamedTuple):
    title: str
    totals: list[Total]


def tables_of(change: Change, timings: Sequence[Timings | None], traced: Sequence[Sequence[Measured]]) -> list[Table]:
    """The prediction, and then the benchmarks and the traces, where each of the two plans has its own."""
    a, b = (prediction.label for prediction in change.predictions)
    label = a if a == b else f"with a {a} and b {b}"
    tables = [Table(f"b is {change.totals.verdict}, {label}:", list(change.totals))]
    before, after = timings
    if before and after:
        tables.append(_benchmarked(before, after))
    if all(traced):
        old, new = (min(side, key=lambda each: each.is_eager) for side in traced)  # one that ran the plan, if any did
        if old.trace is not new.trace:
            tables.append(_traced(old, new))
    return tables


def _traced(before: Measured, after: Measured) -> Table:
    a, b = (f"{each.trace.name} ({each.label})" for each in (before, after))
    totals = [Total("wall time", before.wall, after.wall), Total("kernel time", before.kernel, after.kernel)]
    return Table(f"A step of a's trace, {a}, and of b's, {b}:", totals)


def _benchmarked(before: Timings, after: Timings) -> Table:
    old, new = before.fused, after.fused
    totals = [Total("wall time", old.wall.median, new.wall.median)]
    if old.kernel and new.kernel:
        totals.append(Total("kernel time", old.kernel.median, new.kernel.median))
    if old.peak_bytes and new.peak_bytes:
        totals.append(Total("peak memory", old.peak_bytes, new.peak_bytes, format_bytes))
    if before.fingerprint == after.fingerprint and old.baseline != new.baseline:  # it shows how the machine drifted
        totals.append(Total("eager's wall time", before.eager.wall.median, after.eager.wall.median))
    a, b = _how_run(before), _how_run(after)
    return Table(f"Both were {a}:" if a == b else f"a was {a}, and b {b}:", totals)


def _how_run(timings: Timings) -> str:
    """`measured on the H100 with nvfuser, tune`"""
    row = timings.fused
    doubt = " (WRONG values)" if row.is_wrong else " (unreliable)" if is_unreliable(timings) else ""
    return f"{timings.provenance} on {timings.hardware} with {how_it_ran(row)}{doubt}"
