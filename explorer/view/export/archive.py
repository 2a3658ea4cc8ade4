"""Every overview and answer that a saved page can need, worked out ahead for each setting of the three main rules."""

from __future__ import annotations

import base64
import itertools
import json
from dataclasses import replace
from typing import Any

from explorer.cost.traffic import diff_of
from explorer.explain.paths import consumers
from explorer.explain.reasons import Remedies
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.results.timings import Timings
from explorer.results.values import Row
from explorer.view.data import answers
from explorer.view.data.code import code_views
from explorer.view.data.figures import PIXELS_PER_INCH, png_of, results_of
from explorer.view.data.overview import Json, change_part, editable, picture_of, plan_part
from explorer.view.data.replay import step_change
from explorer.view.data.rule_help import RULE_CHOICES
from explorer.view.data.sequence import sequence_of
from explorer.view.graph.compose import shows_state_at_first
from explorer.view.graph.folding import LEVELS, Folding
from explorer.view.graph.shown import ShownGraph

MIN_PAIRS = 780  # every pair of 40 ops
MAX_PAIRS = 2000
MAX_OPS_WITH_REPLAY = 2000
MAX_PARTITIONS_WITH_CODE = 200
MAX_OPS_WITH_CODE = 150  # above this, only the plan that was saved has its partitions' code


def archive_of(captured: Captured, grouping: Grouping, timings: Timings | None) -> Json:
    """What depends on the rules is a list with an entry for each of `settings`."""
    settings = [
        dict(zip(RULE_CHOICES, values, strict=True))
        for values in itertools.product(*(choices for _, choices in RULE_CHOICES.values()))
    ]
    rules = [replace(grouping.rules, **setting) for setting in settings]
    groupings = [grouping if each == grouping.rules else captured.grouping(each) for each in rules]
    start, pool = groupings.index(grouping), _Pool()
    shown = {name: [ShownGraph(each, name, timings) for each in groupings] for name in grouping.graphs}
    drawn: dict[str, str | None] = {}
    graphs = {
        name: {
            "index": answers.index(versions[start]),
            "ops": {op: answers.op_details(versions[start], op) for op in versions[start].ops},
            "placements": {op: [pool.add(answers.placement(each, op)) for each in versions] for op in versions[0].ops},
            "answers": _answers(versions, start, pool),
            "plans": [_plan(each, pool, drawn, each is versions[start], captured) for each in versions],
        }
        for name, versions in shown.items()
    }
    return {
        "controls": [
            [name, title, [[value, *words] for value, words in choices.items()]]
            for name, (title, choices) in RULE_CHOICES.items()
        ],
        "settings": settings,
        "start": start,
        "sequence": sequence_of(next(iter(shown.values()))[start]),
        "graphs": graphs,
        "changes": [[_change(old, new, shown, pool) for new in groupings] for old in groupings],
        "results": _results(timings, ShownGraph(grouping, next(iter(grouping.graphs)), timings).row or timings.fused)
        if timings
        else {},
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


def _plan(shown: ShownGraph, pool: _Pool, drawn: dict[str, str | None], is_saved: bool, captured: Captured) -> Json:
    foldings = {(folding := Folding.at_level(shown.outline, level)).keys: folding for level in range(LEVELS)}
    ids = range(len(shown.partitioning.partitions))
    has_code = is_saved or shown.row is not None or len(shown.ops) <= MAX_OPS_WITH_CODE
    with_code = ids[:MAX_PARTITIONS_WITH_CODE] if has_code else ()
    steps = range(len(shown.steps) + 1) if len(shown.ops) <= MAX_OPS_WITH_REPLAY else ()
    return {
        "overview": plan_part(shown, captured.subject.recompute),
        "call": f"program.partition(explorer.{shown.grouping.rules!r})",
        "pictures": [pool.add(picture_of(shown, f, shows_state_at_first(shown))) for f in foldings.values()],
        "partitions": [pool.add(answers.partition_details(shown, id_)) for id_ in ids],
        "code": [{name: pool.add(view) for name, view in code_views(shown, id_, drawn).items()} for id_ in with_code],
        "steps": [pool.add(step_change(shown, count)) for count in steps],
    }


def _answers(versions: list[ShownGraph], start: int, pool: _Pool) -> dict[str, list[int]]:
    """`why`, by its ops in alphabetical order. All settings have the same questions, so Apply leads to an answer."""
    known = {each.grouping.rules: each.partitioning for each in versions}
    searches = [Remedies(each.partitioning, known, may_fence=each.outline.is_small) for each in versions]
    what_ifs = [item for item in editable(versions[start].grouping.rules).items() if item[0] not in RULE_CHOICES]

    def answer(ops: tuple[str, ...], shown: ShownGraph, remedies: Remedies) -> int:
        found = answers.answer(shown, list(ops), remedies)
        if "rules" in found and any(found["rules"].get(name) != value for name, value in what_ifs):
            del found["rules"]  # the page has no such plan to apply
        return pool.add(found)

    questions = [*((op,) for op in versions[start].ops), *_pairs(versions[start])]
    return {" ".join(ops): [answer(ops, *each) for each in zip(versions, searches, strict=True)] for ops in questions}


def _pairs(shown: ShownGraph) -> list[tuple[str, ...]]:
    """The cuts, costliest first, and the other edges. If those are few, then also the ops that run closest in time."""
    names = list(shown.ops)
    edges = [(cut.producer, cut.consumer) for cut in shown.cuts]
    edges += ((name, user.name) for name, op in shown.ops.items() for user in consumers(op))
    pairs = dict.fromkeys(tuple(sorted(edge)) for edge in edges if len(shown.ops.keys() & edge) == 2)
    for gap in range(1, len(names)):
        if len(pairs) >= MIN_PAIRS:
            break
        pairs |= dict.fromkeys(tuple(sorted(pair)) for pair in zip(names, names[gap:], strict=False))
    return list(pairs)[:MAX_PAIRS]


def _change(old: Grouping, new: Grouping, shown: dict[str, list[ShownGraph]], pool: _Pool) -> dict[str, int]:
    diff = None if old is new else diff_of(old, new)
    return {name: pool.add(change_part(diff, versions[0])) for name, versions in shown.items()}


def _results(timings: Timings, row: Row | None) -> Json:
    results = {}
    for name, result in results_of(timings, row).items():
        figures = {theme: result.plot(dark=theme == "dark") for theme in ("light", "dark")}
        results[name] = {theme: base64.b64encode(png_of(figure)).decode() for theme, figure in figures.items()}
        results[name] |= {"width": f"{figures['light'].get_figwidth() * PIXELS_PER_INCH:.0f}", "table": result.table()}
    return results
