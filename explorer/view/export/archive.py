"""The overviews and answers of a saved page, worked out ahead for each setting of the three main rules."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Hashable

from explorer.cost.change import Change
from explorer.cost.pricing import Pricing
from explorer.explored import Explored
from explorer.files import PathLike
from explorer.fusers.offered import RULE_CHOICES, under_rules
from explorer.partition.grouping import Grouping
from explorer.partition.rules import Rules
from explorer.progress import Progress
from explorer.results.timings import Timings
from explorer.view.data import answers
from explorer.view.data.changes import change_part
from explorer.view.data.figures import PIXELS_PER_INCH, Result, png_of, results_of
from explorer.view.data.overview import Json, fuser_entry, picture_of, plan_part
from explorer.view.data.replay import step_change
from explorer.view.data.runs import Runs
from explorer.view.data.sequence import sequence_of
from explorer.view.data.source.listings import listings_of
from explorer.view.data.source.rows import Rows
from explorer.view.export.code import StoredCode
from explorer.view.export.limits import OTHER_CARDS
from explorer.view.export.pool import Pool
from explorer.view.export.predictions import predictions_of
from explorer.view.export.questions import Questions
from explorer.view.export.settings import Saving, Settings
from explorer.view.export.whys import whys_of
from explorer.view.graph.compose import shows_state_at_first
from explorer.view.graph.folding import LEVELS, Folding
from explorer.view.graph.shown import ShownGraph

MAX_OPS_WITH_REPLAY = 2000
_STAGES = ("partitions", "predictions", "pictures", "answers")


def archive_of(
    explored: Explored, grouping: Grouping, runs: Runs, gpu: PathLike | None, progress: Progress | None
) -> Json:
    """The archive of a grouping, with one in `others` for our partitioner and for each plan of a slow fuser's."""

    def report(stage: str) -> None:
        if progress:
            progress(_STAGES.index(stage), len(_STAGES), f"Saving the page: {stage}")

    saving = Saving(explored, runs, gpu, report)
    Pricing.of(grouping, gpu)  # a slip in the card should not wait for the rest
    archives = {grouping: _archive(saving, grouping, is_saved=True)}
    others = [other for other in explored.known() if other.fuser.is_slow]
    if not grouping.fuser.rules:
        others.append(explored.grouping(under_rules(Rules())))
    archives |= {other: _archive(saving, other, is_saved=False) for other in others if other is not grouping}
    for before, after in itertools.permutations(archives, 2):
        change = Change(before, after, gpu)
        old_traces, traces = explored.measurements_of(before), explored.measurements_of(after)
        for name, graph in archives[after]["graphs"].items():
            earlier = saving.shown(before, name, old_traces) if name in before.graphs else None
            graph["changesFrom"][archives[before]["key"]] = len(archives[after]["pool"])
            archives[after]["pool"].append(change_part(change, earlier, saving.shown(after, name, traces)))
    return archives.pop(grouping) | {"others": list(archives.values())}


def _archive(saving: Saving, grouping: Grouping, *, is_saved: bool) -> Json:
    """What depends on the rules is a list with an entry for each of `settings`, and the grouping's own is first."""
    saving.report("partitions")
    settings, pool, rows = Settings(saving, grouping), Pool(), Rows(grouping)
    own, timings = settings.all[0], saving.runs.timings
    listings, budgets = listings_of(grouping, rows), predictions_of(settings, rows, pool)
    graphs = {name: _graph(settings, name, pool) for name in grouping.graphs}

    code = StoredCode(pool)
    for at, setting in enumerate(settings.all):
        for name, stored in code.under(setting).items():
            graphs[name]["plans"][at]["code"] = stored

    moves = settings.moves_of_one_rule()
    marks = [pool.values[next(iter(by_card.values()))["marks"]] for by_card in budgets]
    may_take_long = not own.limits.is_large and (is_saved or not grouping.fuser.is_slow)
    for name, graph in graphs.items():
        questions = Questions(grouping.graphs[name].graph, listings["links"][name].values())
        asked = [
            questions.under(each.graphs[name], [pool.values[at] for at in plan["pictures"]], marked, each.limits.pairs)
            for each, plan, marked in zip(settings.all, graph["plans"], marks, strict=True)
        ]
        if not own.limits.is_large:  # so that a pair keeps its answer through any toggle
            asked = [[*asked[0], *each] for each in asked]
        is_thorough = may_take_long and own.graphs[name].outline.is_small
        graph["answers"], applied = whys_of(settings, name, asked, pool, is_thorough=is_thorough)
        graph["roles"] = questions.roles
        moves |= applied

    for old, new in sorted(moves):
        before, after = settings.all[old], settings.all[new]
        change = Change(before.twin, after.twin)
        for name, graph in graphs.items():
            graph["plans"][new]["changes"][old] = pool.add(change_part(change, before.graphs[name], after.graphs[name]))
    return {
        "controls": [
            [name, title, [[value, *words] for value, words in choices.items()]]
            for name, (title, choices) in RULE_CHOICES.items()
        ],
        "key": grouping.title,
        "fuser": fuser_entry(grouping.fuser),
        "settings": [each.rules for each in settings.all],
        "start": 0,
        "sequence": sequence_of(own.first_graph),
        "graphs": graphs,
        "results": _results(timings, [each.first_graph for each in settings.all], pool) if timings else [],
        "source": listings,
        "cards": list(dict.fromkeys([*budgets[0], *OTHER_CARDS])),
        "budgets": budgets,
        "pool": pool.values,
    }


def _graph(settings: Settings, name: str, pool: Pool) -> Json:
    """One graph's ops, and its plan under each setting."""
    versions = [each.graphs[name] for each in settings.all]
    pictures: dict[Hashable, list[int]] = {}
    plans = []
    for setting, shown in zip(settings.all, versions, strict=True):
        settings.saving.report("pictures")
        key = setting.twin.graphs[name], shown.row and shown.grouping.digest  # a run's times are drawn in
        if key not in pictures:
            pictures[key] = list(map(pool.add, _pictures(shown, setting.limits.depths)))
        plans.append(_plan(shown, pool, has_replay=setting.limits.has_replay) | {"pictures": pictures[key]})
    return {
        "index": answers.index(versions[0]),
        "ops": {op: answers.op_details(versions[0], op) for op in versions[0].ops},
        "placements": {op: [pool.add(answers.placement(each, op)) for each in versions] for op in versions[0].ops},
        "changesFrom": {},  # by the key of the archive before
        "plans": plans,
    }


def _pictures(shown: ShownGraph, depths: int) -> list[Json]:
    foldings = {(folding := Folding.at_level(shown.outline, level)).keys: folding for level in range(LEVELS)}
    return [picture_of(shown, folding, shows_state_at_first(shown)) for folding in list(foldings.values())[:depths]]


def _plan(shown: ShownGraph, pool: Pool, *, has_replay: bool) -> Json:
    p = shown.partitioning
    has_replay = has_replay and p.fuser.has_replay and len(shown.ops) <= MAX_OPS_WITH_REPLAY
    steps = range(len(shown.steps) + 1) if has_replay else ()
    return {
        "overview": plan_part(shown),
        "changes": {},  # by the setting before
        "partitions": [pool.add(answers.partition_details(shown, id_)) for id_ in range(len(p.partitions))],
        "steps": [pool.add(step_change(shown, count)) for count in steps],
    }


def _results(timings: Timings, shown: list[ShownGraph], pool: Pool) -> list[dict[str, int]]:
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
