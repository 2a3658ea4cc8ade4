"""Every overview and answer that a saved page can need, worked out ahead for each setting of the three main rules."""

from __future__ import annotations

import base64
import itertools
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from explorer.cost.traffic import diff_of
from explorer.explain.reasons import is_barred
from explorer.explain.remedy import shared_partitions
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.results.timings import Timings
from explorer.view.data import answers
from explorer.view.data.code import code_views
from explorer.view.data.figures import PIXELS_PER_INCH, png_of, results_of
from explorer.view.data.overview import Json, change_part, picture_of, plan_part
from explorer.view.data.rule_help import RULE_CHOICES
from explorer.view.data.sequence import sequence_of
from explorer.view.graph.compose import shows_state_at_first
from explorer.view.graph.folding import LEVELS, Folding
from explorer.view.graph.shown import ShownGraph

MAX_STEPS = 400  # of a replay: each one lists every group
MAX_TRACED_CUTS = 40  # finding the path behind a cut can walk the whole graph
MAX_PARTITIONS_WITH_CODE = 200
MAX_OPS_WITH_CODE = 150  # above this, only the plan that was saved has its partitions' code


def archive_of(captured: Captured, grouping: Grouping, timings: Timings | None) -> Json:
    pool = _Pool()
    plans = {}
    for values in itertools.product(*(choices for _, choices in RULE_CHOICES.values())):
        rules = replace(grouping.rules, **dict(zip(RULE_CHOICES, values, strict=True)))
        plans[values] = grouping if rules == grouping.rules else captured.grouping(rules)
    graphs = [ShownGraph(grouping, graph) for graph in grouping.graphs]
    drawn: dict[str, str | None] = {}
    return {
        "controls": [
            [name, title, [[value, *words] for value, words in choices.items()]]
            for name, (title, choices) in RULE_CHOICES.items()
        ],
        "start": _key(getattr(grouping.rules, name) for name in RULE_CHOICES),
        "sequence": sequence_of(graphs[0]),
        "graphs": {
            shown.name: {
                "index": answers.index(shown),
                "ops": {name: answers.op_details(shown, name) for name in shown.ops},
            }
            for shown in graphs
        },
        "plans": {
            _key(values): {
                graph: _graph_entry(
                    ShownGraph(each, graph, timings), pool, drawn, each is grouping, captured.subject.recompute
                )
                for graph in each.graphs
            }
            for values, each in plans.items()
        },
        "changes": _changes(plans, graphs, pool),
        "results": _results(timings) if timings else {},
        "pool": pool.values,
    }


class _Pool:
    """Settings share most of their answers, so each distinct one is stored once and named by its position."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._positions: dict[str, int] = {}

    def add(self, value: Any) -> int:
        position = self._positions.setdefault(json.dumps(value), len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return position


def _key(values: Iterable[Any]) -> str:
    return " ".join(str(value).lower() for value in values)


def _graph_entry(
    shown: ShownGraph, pool: _Pool, drawn: dict[str, str | None], is_saved_plan: bool, recompute: bool
) -> Json:
    foldings = {(folding := Folding.at_level(shown.outline, level)).keys: folding for level in range(LEVELS)}
    ids = range(len(shown.partitioning.partitions))
    has_code = is_saved_plan or shown.row is not None or len(shown.ops) <= MAX_OPS_WITH_CODE
    with_code = ids[:MAX_PARTITIONS_WITH_CODE] if has_code else ()
    has_replay = len(shown.ops) <= MAX_STEPS and len(shown.steps) <= MAX_STEPS
    return {
        "overview": plan_part(shown, recompute),
        "pictures": [pool.add(picture_of(shown, f, shows_state_at_first(shown))) for f in foldings.values()],
        "placements": [pool.add(answers.placement(shown, name)) for name in shown.ops],
        "pairs": {" ".join(pair): pool.add(answer) for pair, answer in _pair_answers(shown).items()},
        "partitions": [pool.add(answers.partition_details(shown, id_)) for id_ in ids],
        "code": [{name: pool.add(view) for name, view in code_views(shown, id_, drawn).items()} for id_ in with_code],
        "steps": [pool.add(answers.replay_step(shown, n)) for n in range(len(shown.steps) + 1)] if has_replay else [],
    }


def _pair_answers(shown: ShownGraph) -> dict[tuple[str, str], Json]:
    """Every pair of a small graph. In a large one, the cuts between two fusible ops: other reasons are an op's own."""
    if shown.outline.is_small:
        return {pair: answers.answer(shown, list(pair), suggest=False) for pair in itertools.combinations(shown.ops, 2)}
    p = shown.partitioning
    found: dict[tuple[str, str], Json] = {}
    for cut in shown.cuts:
        pair = cut.producer, cut.consumer
        ops = [shown.ops[name] for name in pair]
        if pair in found or any(is_barred(p, op) for op in ops) or shared_partitions(p, ops):
            continue
        is_traced = len(found) < MAX_TRACED_CUTS
        plain = {"text": cut.reason, "together": False, "path": list(pair)}
        found[pair] = answers.answer(shown, list(pair), suggest=False) if is_traced else plain
    return found


def _changes(plans: dict[tuple[Any, ...], Grouping], graphs: list[ShownGraph], pool: _Pool) -> Json:
    """For each pair of settings that one toggle joins."""
    changes = {}
    for before, after in itertools.permutations(plans, 2):
        if sum(old != new for old, new in zip(before, after, strict=True)) == 1:
            diff = diff_of(plans[before], plans[after])
            changes[f"{_key(before)} > {_key(after)}"] = {
                shown.name: pool.add(change_part(diff, shown)) for shown in graphs
            }
    return changes


def _results(timings: Timings) -> Json:
    results = {}
    for name, result in results_of(timings).items():
        figures = {theme: result.plot(dark=theme == "dark") for theme in ("light", "dark")}
        results[name] = {theme: base64.b64encode(png_of(figure)).decode() for theme, figure in figures.items()}
        results[name] |= {"width": f"{figures['light'].get_figwidth() * PIXELS_PER_INCH:.0f}", "table": result.table()}
    return results
