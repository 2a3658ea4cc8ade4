"""The time budget and the advice of a whole program, ready for JSON."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from explorer.cost.advice.item import Advice
from explorer.cost.advice.ranking import advice_for
from explorer.cost.eager_side import eager_side
from explorer.cost.groups import KINDS
from explorer.cost.prediction import KIND_NAMES, LIMITS, predict
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.cost.traffic import as_eager
from explorer.files import PathLike
from explorer.graph.cards import CARDS
from explorer.graph.ops import Graph
from explorer.graph.origin import Origin
from explorer.partition.grouping import Fuser, Grouping
from explorer.partition.launch import CHECK_OF_VALUES
from explorer.primitives.checks import checks_to_run
from explorer.primitives.memory import value_bytes
from explorer.view.data.measured import Measurement, measurements
from explorer.view.data.places import places_of
from explorer.view.data.source.listings import lone_line
from explorer.view.graph.compose import kinds_of
from explorer.view.graph.outline import main_ops
from explorer.view.graph.shown import ShownGraph
from explorer.wording import counted, format_bytes, format_seconds, listed

Json = dict[str, Any]
CARD_NAMES = [card.name for card in CARDS]


@dataclass(frozen=True)
class _Line:
    graph: Graph
    priced: Priced

    @property
    def seconds(self) -> float:
        return self.priced.seconds * self.graph.calls

    @cached_property
    def origin(self) -> Origin | None:
        """The one whose ops would write most."""
        if len(ops := main_ops(self.priced.ops)) == 1:
            return self.graph.origins.get(ops[0].name)
        sizes: Counter[Origin] = Counter()
        for op in ops:
            if op.name in self.graph.origins:
                sizes[self.graph.origins[op.name]] += value_bytes(op)
        return max(sizes, key=sizes.__getitem__, default=None)


def budget(shown: ShownGraph, card: PathLike | None = None) -> Json:
    """A group's `place` is a position in `places`: its module, or its line where the program has no modules."""
    grouping = shown.grouping
    pricing = Pricing.of(grouping, card)
    found, graphs = predict(grouping, pricing), grouping.graphs.values()
    in_eager = eager_side(grouping).graphs.values()
    eager = [_Line(as_eager(p).graph, each) for p in in_eager for each in priced_eager(p, pricing)]
    plan = [_Line(p.graph, each) for p in graphs for each in priced(p, pricing)]
    title, names = places_of([(line.origin, line.seconds) for line in (*eager, *plan)])
    places = list(dict.fromkeys(names.values()))
    measured, eager_measured = (
        next((each for each in measurements(shown) if each.is_eager == is_eager), None) for is_eager in (False, True)
    )

    def rows(lines: Sequence[_Line], times: Measurement | None) -> list[Json]:
        found = [_row(line, grouping, places.index(names[line.origin]), times) for line in lines if line.seconds]
        return sorted(_checks_joined(found, grouping), key=lambda row: -row["predicted"])

    return {
        "card": found.gpu,
        "cards": CARD_NAMES,
        "headline": f"kernel time {found.label}: {format_seconds(found.eager)} → {format_seconds(found.fused)}",
        "facts": [
            ["Launches", f"{found.eager_launches:,} → {found.launches:,}"],
            ["Wall time", f"{format_seconds(found.eager_wall)} → {format_seconds(found.wall)}"],
            ["Limited by", " → ".join(dict.fromkeys([LIMITS[found.eager_limit], LIMITS[found.limit]]))],
            ["Peak memory", f"{format_bytes(found.eager_peak_bytes)} → {format_bytes(found.peak_bytes)}"],
        ],
        "notes": found.notes,
        "kinds": [KIND_NAMES[kind] for kind in KINDS],
        "placeTitle": title,
        "places": places,
        "measured": measured and measured.method,
        "eagerMeasured": eager_measured and eager_measured.method,
        "measuredColumn": "Measured on the CPU" if shown.row and not shown.row.kernel else "Measured",
        "eager": rows(eager, eager_measured),
        "plan": rows(plan, measured),
    }


def advice(
    grouping: Grouping,
    regroup: Callable[[Fuser], Grouping],
    card: PathLike | None = None,
    known: Sequence[Grouping] = (),
) -> Json:
    ranked = advice_for(grouping, Pricing.of(grouping, card), regroup, known)
    items = [item.to_dict() | {"gain": item.gain, "place": _place_of(item, grouping)} for item in ranked]
    return {"headline": ranked.headline, "items": items}


def _place_of(item: Advice, grouping: Grouping) -> Json | None:
    """Its line, as it was captured. For a line of torch's, the Source view goes by the ops."""
    if not (origin := item.origin) or (item.ops and origin.is_internal):
        return None
    captured = (each for graph in grouping.step.graphs.values() for each in graph.origins.values())
    source = next((each.source for each in captured if each.file == origin.file), origin.source)
    return lone_line(replace(origin, source=source))


def _row(line: _Line, grouping: Grouping, place: int, measured: Measurement | None) -> Json:
    group, plain = line.priced.group, grouping.step.plain
    is_drawn = not (plain and any(line.graph.module is graph.module for graph in plain.graphs.values()))
    drawn = grouping.graphs[line.graph.name].graph.origins if is_drawn else {}
    seconds = measured.seconds_of(group) if measured else None
    name = next(iter(group.ops), group.role) if group.partition is None else f"P{group.partition}"
    module = line.origin.module if line.origin else ""
    return {
        "graph": group.graph if is_drawn else next(iter(grouping.graphs)),
        "kind": KINDS.index(group.kind),
        "place": place,
        "partition": group.partition,
        "name": name + (f" ×{line.graph.calls}" if line.graph.calls > 1 else ""),
        "holds": module if group.partition is None else kinds_of(main_ops(line.priced.ops)),
        "ops": [op for op in group.ops if op in drawn] if group.partition is None else group.ops,
        "source": str(line.origin or ""),
        "predicted": line.seconds,
        "measured": None if seconds is None else seconds * line.graph.calls,
    }


def _checks_joined(rows: list[Json], grouping: Grouping) -> list[Json]:
    """The launches that check a graph's values are alike, so they make one row, with the ops that need them."""
    joined, checks = [], defaultdict(list)
    for row in rows:
        if row["name"].startswith(CHECK_OF_VALUES):
            checks[row["graph"]].append(row)
        else:
            joined.append(row)
    for graph, launches in checks.items():
        p = grouping.graphs[graph]
        ops = list(dict.fromkeys(check.op.name for check in checks_to_run(p.primitives, set(p.partition_of))))
        joined.append(
            launches[0]
            | {
                "holds": f"{counted(len(launches), 'kernel')} to refuse bad inputs of {listed(ops)}, as eager does",
                "ops": ops,
                "source": str(p.graph.origins.get(ops[0]) or "") if len(ops) == 1 else "",
                "predicted": sum(row["predicted"] for row in launches),
            }
        )
    return joined
