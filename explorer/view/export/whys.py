"""A saved page's answers to why, each with its remedy."""

from __future__ import annotations

from collections import defaultdict, deque

from explorer.cost.payoff import payoffs_for
from explorer.partition.grouping import Search
from explorer.view.data.answers import answer
from explorer.view.data.overview import editable
from explorer.view.data.remedies import found_by
from explorer.view.export.pool import Pool
from explorer.view.export.questions import Question
from explorer.view.export.settings import Move, Settings


def whys_of(
    settings: Settings, graph: str, asked: list[list[Question]], pool: Pool, *, is_thorough: bool
) -> tuple[dict[str, list[int | None]], set[Move]]:
    """Each answer's position in the pool, by its ops and then by setting, and the moves that Apply offers.

    What is `asked` under one setting is also answered under the one that its Apply leads to.
    """
    saving, versions = settings.saving, [each.graphs[graph] for each in settings.all]
    known = {each.grouping.fuser: each.partitioning for each in versions}
    stored = [editable(fuser.rules) for fuser in known if fuser.rules]
    search = Search(lambda fuser: saving.explored.grouping(fuser).graphs[graph], known, is_thorough)
    searches = [each.partitioning.fuser.remedies(each.partitioning, search) for each in versions]
    payoffs = [payoffs_for(each.twin, settings.twin_under, saving.gpu) for each in settings.all]

    positions: dict[str, list[int | None]] = defaultdict(lambda: [None] * len(versions))
    moves = set()
    waiting = deque((ops, setting) for setting, questions in enumerate(asked) for ops in questions)
    while waiting:
        ops, setting = waiting.popleft()
        if (own := positions[" ".join(ops)])[setting] is not None:
            continue
        saving.report("answers")
        found = answer(versions[setting], list(ops))
        remedy = {} if found["together"] else found_by(searches[setting], payoffs[setting], versions[setting], ops)
        if remedy.get("rules") in stored:
            moves.add((setting, applied := stored.index(remedy["rules"])))
            waiting.append((ops, applied))
        else:
            remedy.pop("rules", None)  # the page has no such plan to apply
        own[setting] = pool.add(found | {"remedy": remedy})
    return dict(positions), moves
