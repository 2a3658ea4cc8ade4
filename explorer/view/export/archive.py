"""Every frame and answer that a saved page can need, worked out ahead for each setting of the three main rules."""

from __future__ import annotations

import base64
import itertools
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from explorer.explain.remedy import shared_partitions
from explorer.results.timings import Timings
from explorer.view.data import cards
from explorer.view.data.code import code_views
from explorer.view.data.figures import PIXELS_PER_INCH, png_of, results_of
from explorer.view.data.frame import Json, change_part, picture_of, plan_part
from explorer.view.data.rule_help import RULE_CHOICES
from explorer.view.data.sequence import sequence_of
from explorer.view.graph.compose import shows_state_at_first
from explorer.view.graph.folding import LEVELS, Folding
from explorer.view.graph.survey import Survey

if TYPE_CHECKING:
    from explorer.plan import Plan

MAX_STEPS = 400  # of a replay: each one lists every group
MAX_TRACED_CUTS = 40  # finding the path behind a cut can walk the whole graph
MAX_PARTITIONS_WITH_CODE = 200
MAX_OPS_WITH_CODE = 150  # above this, only the plan that was saved has its partitions' code


def archive_of(plan: Plan, timings: Timings | None) -> Json:
    pool = _Pool()
    plans = {}
    for values in itertools.product(*(choices for _, choices in RULE_CHOICES.values())):
        rules = replace(plan.rules, **dict(zip(RULE_CHOICES, values, strict=True)))
        plans[values] = plan if rules == plan.rules else plan.program._plan(rules)
    surveys = [Survey(plan, graph) for graph in plan._grouping.graphs]
    drawn: dict[str, str | None] = {}
    return {
        "controls": [
            [name, title, [[value, *words] for value, words in choices.items()]]
            for name, (title, choices) in RULE_CHOICES.items()
        ],
        "start": _key(getattr(plan.rules, name) for name in RULE_CHOICES),
        "sequence": sequence_of(surveys[0]),
        "graphs": {
            survey.name: {
                "index": cards.index(survey),
                "ops": {name: cards.op_card(survey, name) for name in survey.ops},
            }
            for survey in surveys
        },
        "plans": {
            _key(values): {
                graph: _graph_entry(Survey(each, graph, timings), pool, drawn, each is plan)
                for graph in each._grouping.graphs
            }
            for values, each in plans.items()
        },
        "changes": _changes(plans, surveys, pool),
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


def _graph_entry(survey: Survey, pool: _Pool, drawn: dict[str, str | None], is_saved_plan: bool) -> Json:
    foldings = {(folding := Folding.at_level(survey.outline, level)).keys: folding for level in range(LEVELS)}
    ids = range(len(survey.partitioning.partitions))
    has_code = is_saved_plan or survey.row is not None or len(survey.ops) <= MAX_OPS_WITH_CODE
    with_code = ids[:MAX_PARTITIONS_WITH_CODE] if has_code else ()
    has_replay = len(survey.ops) <= MAX_STEPS and len(survey.steps) <= MAX_STEPS
    return {
        "frame": plan_part(survey),
        "pictures": [pool.add(picture_of(survey, f, shows_state_at_first(survey))) for f in foldings.values()],
        "placements": [pool.add(cards.placement(survey, name)) for name in survey.ops],
        "pairs": {" ".join(pair): pool.add(answer) for pair, answer in _pair_answers(survey).items()},
        "partitions": [pool.add(cards.partition_card(survey, id_)) for id_ in ids],
        "code": [{name: pool.add(view) for name, view in code_views(survey, id_, drawn).items()} for id_ in with_code],
        "steps": [pool.add(cards.replay_step(survey, n)) for n in range(len(survey.steps) + 1)] if has_replay else [],
    }


def _pair_answers(survey: Survey) -> dict[tuple[str, str], Json]:
    """Every pair of a small graph. In a large one, the cuts between two fusible ops: other reasons are an op's own."""
    if survey.outline.is_small:
        return {pair: cards.answer(survey, list(pair), suggest=False) for pair in itertools.combinations(survey.ops, 2)}
    p = survey.partitioning
    answers: dict[tuple[str, str], Json] = {}
    for cut in survey.cuts:
        pair = cut.producer, cut.consumer
        ops = [survey.ops[name] for name in pair]
        if pair in answers or any(op in p.log.barred for op in ops) or shared_partitions(p, ops):
            continue
        is_traced = len(answers) < MAX_TRACED_CUTS
        plain = {"text": cut.reason, "together": False, "path": list(pair)}
        answers[pair] = cards.answer(survey, list(pair), suggest=False) if is_traced else plain
    return answers


def _changes(plans: dict[tuple[Any, ...], Plan], surveys: list[Survey], pool: _Pool) -> Json:
    """For each pair of settings that one toggle joins."""
    changes = {}
    for before, after in itertools.permutations(plans, 2):
        if sum(old != new for old, new in zip(before, after, strict=True)) == 1:
            diff = plans[before].diff(plans[after])
            changes[f"{_key(before)} > {_key(after)}"] = {
                survey.name: pool.add(change_part(diff, survey)) for survey in surveys
            }
    return changes


def _results(timings: Timings) -> Json:
    results = {}
    for name, result in results_of(timings).items():
        figures = {theme: result.plot(dark=theme == "dark") for theme in ("light", "dark")}
        results[name] = {theme: base64.b64encode(png_of(figure)).decode() for theme, figure in figures.items()}
        results[name] |= {"width": f"{figures['light'].get_figwidth() * PIXELS_PER_INCH:.0f}", "table": result.table()}
    return results
