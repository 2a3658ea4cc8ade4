"""The time budget, the memory, the Source view's figures and the advice of a saved page."""

from __future__ import annotations

from collections.abc import Hashable

from explorer.files import PathLike
from explorer.view.data import memory
from explorer.view.data.budget import advice, budget
from explorer.view.data.overview import Json
from explorer.view.data.source.answer import figures
from explorer.view.data.source.rows import Rows
from explorer.view.export.pool import Pool
from explorer.view.export.settings import Setting, Settings
from explorer.view.graph.shown import ShownGraph


def predictions_of(settings: Settings, rows: Rows, pool: Pool) -> list[dict[str, Json]]:
    """By setting and then by card, the page's own first: each part's position in the pool."""
    saving, known = settings.saving, [each.grouping for each in settings.all]
    shared: dict[Hashable, Json] = {}

    def by_card(setting: Setting) -> dict[str, Json]:
        stored: dict[str, Json] = {}
        own = setting.first_graph
        for card in (saving.gpu, *setting.limits.other_cards):
            if card in stored:
                continue
            saving.report("predictions")
            key = setting.twin, len(own.traces()), str(card)
            if key not in shared:
                shared[key] = _figures(ShownGraph(setting.twin, own.name, own.timings, own.traces), rows, card, pool)
            parts = stored[pool.values[shared[key]["budget"]]["card"]] = dict(shared[key])
            if setting.limits.has_advice:
                parts["advice"] = pool.add(advice(setting.grouping, settings.twin_under, card, known))
        return stored

    return list(map(by_card, settings.all))


def _figures(shown: ShownGraph, rows: Rows, card: PathLike | None, pool: Pool) -> Json:
    """What no rule changes, or no card, is a part by itself, so that it is stored once."""
    found, lines, sides = budget(shown, card), figures(shown, rows, card), memory.sides(shown.grouping, card)
    return {
        "budget": pool.add(found | {"eager": None}),
        "eagerGroups": pool.add(found["eager"]),
        "fit": pool.add(memory.fit(shown.grouping, card)),
        "eagerMemory": pool.add(sides["eager"]),
        "planMemory": pool.add(sides["plan"]),
        "marks": pool.add(lines["marks"]),
        "columns": list(map(pool.add, lines["columns"])),
    }
