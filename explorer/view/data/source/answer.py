"""All that the Source view shows of one plan."""

from __future__ import annotations

from typing import Any

from explorer.cost.lines import shares_of
from explorer.cost.pricing import Pricing
from explorer.files import PathLike
from explorer.view.data.measured import measurements
from explorer.view.data.source.listings import listings_of
from explorer.view.data.source.marks import marks_of
from explorer.view.data.source.rows import Rows
from explorer.view.data.source.times import measured_column, predicted_column
from explorer.view.graph.shown import ShownGraph

Json = dict[str, Any]


def source(shown: ShownGraph, card: PathLike | None = None) -> Json:
    rows = Rows(shown.grouping)
    return {"text": listings_of(shown.grouping, rows), **figures(shown, rows, card)}


def figures(shown: ShownGraph, rows: Rows, card: PathLike | None) -> Json:
    """What depends on the rules or on the card."""
    grouping, pricing = shown.grouping, Pricing.of(shown.grouping, card)
    shares = {is_eager: list(shares_of(grouping, pricing, eager=is_eager)) for is_eager in (True, False)}
    columns = [predicted_column(rows, own, pricing, is_eager=is_eager) for is_eager, own in shares.items()]
    columns += (measured_column(rows, shares[each.is_eager], each) for each in measurements(shown))
    return {"marks": marks_of(grouping, rows, shares[False]), "columns": columns}
