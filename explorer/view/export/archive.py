"""Every overview and answer that a saved page can need, worked out ahead for each setting of the three main rules."""

from __future__ import annotations

import base64
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from explorer.cost.change import Change
from explorer.cost.payoff import payoffs_for
from explorer.cost.pricing import Pricing
from explorer.explain.paths import consumers
from explorer.explored import Explored
from explorer.files import PathLike
from explorer.fusers.offered import RULE_CHOICES, under_rules
from explorer.partition.grouping import Grouping, Search
from explorer.partition.rules import Rules
from explorer.progress import Progress
from explorer.results.timings import Timings
from explorer.trace.measured import Measured
from explorer.view.data import answers, memory
from explorer.view.data.budget import advice, budget
from explorer.view.data.changes import change_part
from explorer.view.data.code import code_views
from explorer.view.data.figures import PIXELS_PER_INCH, Result, png_of, results_of
from explorer.view.data.overview import Json, editable, fuser_entry, picture_of, plan_part
from explorer.view.data.remedies import found_by
from explorer.view.data.replay import step_change
from explorer.view.data.runs import Runs
from explorer.view.data.sequence import sequence_of
from explorer.view.data.source.answer import figures
from explorer.view.data.source.listings import listings_of
from explorer.view.data.source.rows import Rows
from explorer.view.graph.compose import shows_state_at_first
from explorer.view.graph.folding import LEVELS, Folding
from explorer.view.graph.shown import ShownGraph

OTHER_CARDS = ("T4", "L4", "RTX 4090", "A100", "H100", "H200", "B200")
MIN_PAIRS = 780  # every pair of 40 ops
MAX_PAIRS = 2000
MAX_OPS_WITH_REPLAY = 2000
MAX_PARTITIONS_WITH_CODE = 200
MAX_OPS_WITH_CODE = 150  # above this, only the plan that was saved has its partitions' code
MAX_OPS_WITH_CARDS = 40  # above this, only the plan that was saved is priced for other cards
_STAGES = ("partitions", "answers", "pictures", "predictions")


@dataclass(frozen=True)
class _Source:
    """What all archives of a page are made from. `report` is told what is being worked out, and may raise to stop."""

    explored: Explored
    runs: Runs
    gpu: PathLike | None
    report: Callable[[str], None]

    def shown(self, grouping: Grouping, graph: str, traces: Sequence[Measured] = ()) -> ShownGraph:
        """A page has no controls for options, so it also shows a plan that ran with others, and names them."""
        shown = ShownGraph(grouping, graph, self.runs.timings_of(grouping), lambda: traces)
        if shown.row:
            return shown
        return ShownGraph(grouping, graph, replace(self.runs, options=None).timings_of(grouping), shown.traces)


def archive_of(
    explored: Explored, grouping: Grouping, runs: Runs, gpu: PathLike | None, progress: Progress | None
) -> Json:
    """The archive of a grouping, with one in `others` for our partitioner and for each plan of a slow fuser's."""

    def report(stage: str) -> None:
        if progress:
            progress(_STAGES.index(stage), len(_STAGES), f"Saving the page: {stage}")

    source = _Source(explored, runs, gpu, report)
    Pricing.of(grouping, gpu)  # a slip in the card should not wait for the rest
    archives = {grouping: _archive(source, grouping, is_saved=True)}
    others = [other for other in explored.known() if other.fuser.is_slow]
    if not grouping.fuser.rules:
        others.append(explored.grouping(under_rules(Rules())))
    archives |= {other: _archive(source, other, is_saved=False) for other in others if other is not grouping}
    for before, after in itertools.permutations(archives, 2):
        change = Change(before, after, gpu)
        old_traces, traces = explored.measurements_of(before), explored.measurements_of(after)
        for name, graph in archives[after]["graphs"].items():
            earlier = source.shown(before, name, old_traces) if name in before.graphs else None
            graph["changesFrom"][archives[before]["key"]] = len(archives[after]["pool"])
            archives[after]["pool"].append(change_part(change, earlier, source.shown(after, name, traces)))
    return archives.pop(grouping) | {"others": list(archives.values())}


def _archive(source: _Source, grouping: Grouping, *, is_saved: bool) -> Json:
    """What depends on the rules is a list with an entry for each of `settings`, and the grouping's own is first."""
    explored, timings = source.explored, source.runs.timings
    source.report("partitions")
    groupings = [grouping, *map(explored.grouping, grouping.fuser.variants()[1:])]
    settings = [_main_rules(each.fuser.rules) for each in groupings]
    pool = _Pool()
    own = explored.measurements_of(grouping)
    in_eager = [each for each in own if each.is_eager]  # no rule changes these, so they are placed once
    traces = {each: own if each is grouping else in_eager for each in groupings}
    shown = {name: [source.shown(each, name, traces[each]) for each in groupings] for name in grouping.graphs}
    drawn: dict[str, str | None] = {}
    # The changes of setting that a person can make: those of one rule, and those that `_answers` adds for Apply.
    moves = {
        (old, new)
        for old, new in itertools.permutations(range(len(settings)), 2)
        if len(settings[old].items() - settings[new].items()) == 1
    }
    rows = Rows(grouping)
    listings = listings_of(grouping, rows)
    graphs: dict[str, Json] = {
        name: {
            "index": answers.index(versions[0]),
            "ops": {op: answers.op_details(versions[0], op) for op in versions[0].ops},
            "placements": {op: [pool.add(answers.placement(each, op)) for each in versions] for op in versions[0].ops},
            "answers": _answers(
                source, versions, _questions(versions, listings["links"][name].values()), moves, pool, is_saved
            ),
            "changesFrom": {},  # by the key of the archive before
            "plans": [_plan(each, pool, drawn, each is versions[0], source) for each in versions],
        }
        for name, versions in shown.items()
    }
    for old, new in sorted(moves):
        change = Change(groupings[old], groupings[new])
        for name, graph in graphs.items():
            graph["plans"][new]["changes"][old] = pool.add(change_part(change, shown[name][old], shown[name][new]))
    first = next(iter(shown.values()))
    return {
        "controls": [
            [name, title, [[value, *words] for value, words in choices.items()]]
            for name, (title, choices) in RULE_CHOICES.items()
        ],
        "key": grouping.title,
        "fuser": fuser_entry(grouping.fuser),
        "settings": settings,
        "start": 0,
        "sequence": sequence_of(first[0]),
        "graphs": graphs,
        "results": _results(timings, first, pool) if timings else [],
        "source": listings,
        "budgets": [_budgets(each, groupings, source, rows, pool, each is first[0]) for each in first],
        "pool": pool.values,
    }


def _main_rules(rules: Rules | None) -> Json:
    return {name: getattr(rules, name) for name in RULE_CHOICES} if rules else {}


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


def _plan(shown: ShownGraph, pool: _Pool, drawn: dict[str, str | None], is_saved: bool, source: _Source) -> Json:
    source.report("pictures")
    foldings = {(folding := Folding.at_level(shown.outline, level)).keys: folding for level in range(LEVELS)}
    ids = range(len(shown.partitioning.partitions))
    has_code = is_saved or shown.row is not None or len(shown.ops) <= MAX_OPS_WITH_CODE
    with_code = ids[:MAX_PARTITIONS_WITH_CODE] if has_code else ()
    has_replay = len(shown.ops) <= MAX_OPS_WITH_REPLAY and shown.partitioning.fuser.has_replay
    steps = range(len(shown.steps) + 1) if has_replay else ()
    return {
        "overview": plan_part(shown),
        "changes": {},  # by the setting before
        "pictures": [pool.add(picture_of(shown, f, shows_state_at_first(shown))) for f in foldings.values()],
        "partitions": [pool.add(answers.partition_details(shown, id_)) for id_ in ids],
        "code": [{name: pool.add(view) for name, view in code_views(shown, id_, drawn).items()} for id_ in with_code],
        "steps": [pool.add(step_change(shown, count)) for count in steps],
    }


def _budgets(
    shown: ShownGraph, known: list[Grouping], source: _Source, rows: Rows, pool: _Pool, is_saved: bool
) -> Json:
    """By card, the page's own first: the budget, eager's groups, the advice, the memory and the lines' figures."""
    stored: Json = {}
    is_small = sum(len(p.graph.ops) for p in shown.grouping.graphs.values()) <= MAX_OPS_WITH_CARDS
    sides = list(map(pool.add, memory.sides(shown.grouping, source.gpu).values()))
    for card in (source.gpu, *(OTHER_CARDS if is_saved or is_small else ())):
        if card not in stored:
            source.report("predictions")
            found = budget(shown, card)
            parts = (
                found | {"eager": None},
                found["eager"],
                advice(shown.grouping, source.explored.grouping, card, known),
                memory.fit(shown.grouping, card),
            )
            lines = figures(shown, rows, card)
            stored[found["card"]] = [*map(pool.add, parts), *sides, *map(pool.add, (lines["marks"], *lines["columns"]))]
    return stored


def _questions(versions: list[ShownGraph], links: Iterable[list[str]]) -> list[tuple[str, ...]]:
    """The same under every setting, so that Apply leads to an answer. A pair is in alphabetical order.

    Pairs are the `links` between lines, the cuts, costliest first, then the other edges, and if those are few, the ops
    that run closest in time.
    """
    ops, names = versions[0].ops, list(versions[0].ops)
    edges = [(giver, taker) for giver, taker in links]
    edges += ((cut.producer, cut.consumer) for cut in versions[0].cuts)
    edges += ((name, user.name) for name, op in ops.items() for user in consumers(op))
    pairs = dict.fromkeys(tuple(sorted(edge)) for edge in edges if len(ops.keys() & edge) == 2)
    for gap in range(1, len(names)):
        if len(pairs) < MIN_PAIRS:
            pairs |= dict.fromkeys(tuple(sorted(pair)) for pair in zip(names, names[gap:], strict=False))
    eager = [(name,) for name, op in ops.items() if not all(each.partitioning.partitions_with(op) for each in versions)]
    return [*eager, *list(pairs)[:MAX_PAIRS]]


def _answers(
    source: _Source,
    versions: list[ShownGraph],
    questions: list[tuple[str, ...]],
    moves: set[tuple[int, int]],
    pool: _Pool,
    is_saved: bool,
) -> dict[str, list[int]]:
    known = {each.grouping.fuser: each.partitioning for each in versions}
    stored = [editable(fuser.rules) for fuser in known if fuser.rules]
    first = versions[0]
    is_thorough = first.outline.is_small and (is_saved or not first.grouping.fuser.is_slow)
    search = Search(lambda fuser: source.explored.grouping(fuser).graphs[first.name], known, is_thorough)
    searches = [each.partitioning.fuser.remedies(each.partitioning, search) for each in versions]
    payoffs = [payoffs_for(each.grouping, source.explored.grouping, source.gpu) for each in versions]

    def answer(ops: tuple[str, ...], setting: int) -> int:
        source.report("answers")
        found = answers.answer(versions[setting], list(ops))
        remedy = {} if found["together"] else found_by(searches[setting], payoffs[setting], versions[setting], ops)
        if remedy.get("rules") in stored:
            moves.add((setting, stored.index(remedy["rules"])))
        else:
            remedy.pop("rules", None)  # the page has no such plan to apply
        return pool.add(found | {"remedy": remedy})

    return {" ".join(ops): [answer(ops, setting) for setting in range(len(versions))] for ops in questions}


def _results(timings: Timings, shown: list[ShownGraph], pool: _Pool) -> list[dict[str, int]]:
    """For each setting. A plot that several settings share is drawn once."""
    drawn: list[tuple[Result, int]] = []

    def position(result: Result) -> int:
        for other, at in drawn:
            if other == result:
                return at
        figures = {theme: result.plot(dark=theme == "dark") for theme in ("light", "dark")}
        entry = {theme: base64.b64encode(png_of(figure)).decode() for theme, figure in figures.items()}
        entry |= {"width": f"{figures['light'].get_figwidth() * PIXELS_PER_INCH:.0f}", "table": result.table()}
        drawn.append((result, pool.add(entry)))
        return drawn[-1][1]

    return [{name: position(result) for name, result in results_of(timings, each).items()} for each in shown]
