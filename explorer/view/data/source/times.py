"""The Source view's columns of times, ready for JSON. Each has the seconds forward and backward of every row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from explorer.cost.lines import Share
from explorer.cost.prediction import label_of
from explorer.cost.pricing import Pricing
from explorer.view.data.measured import Measurement
from explorer.view.data.source.rows import Rows

Json = dict[str, Any]
_TITLES = {True: "Eager", False: "This plan"}


def predicted_column(rows: Rows, shares: Sequence[Share], pricing: Pricing, *, is_eager: bool) -> Json:
    label = label_of(pricing.calibration.card.name, pricing.calibration.is_measured)
    times = _sums(rows, ((share, share.seconds) for share in shares))
    return {"title": _TITLES[is_eager], "provenance": "predicted", "method": f"kernel time {label}", "times": times}


def measured_column(rows: Rows, shares: Sequence[Share], measurement: Measurement) -> Json:
    """A group's measured time is shared among its lines as its predicted time is. `slow` flags some rows."""
    times = ((share, measurement.seconds_of(share.group)) for share in shares)
    known = ((share, seconds * share.fraction * share.calls) for share, seconds in times if seconds is not None)
    slow_ops = {(each.graph, op): each for each in measurement.slow for op in each.ops}
    slow = {}
    for share in shares:
        row = rows.row_of(share.origin)
        if row and (found := slow_ops.get((share.group.graph, share.ops[0]))):
            slow[f"{row.id} {int(share.is_backward)}"] = str(found)
    heads = {"title": _TITLES[measurement.is_eager], "provenance": measurement.provenance}
    return heads | {"method": measurement.method, "times": _sums(rows, known), "slow": slow}


def _sums(rows: Rows, times: Iterable[tuple[Share, float]]) -> dict[int, list[float]]:
    sums: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for share, seconds in times:
        for id_ in rows.ids_of(share.origin):
            sums[id_][share.is_backward] += seconds
    return {id_: [float(f"{seconds:.5g}") for seconds in passes] for id_, passes in sums.items()}
