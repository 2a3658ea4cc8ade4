"""Finds a setting that fuses some ops and makes the step faster, in words that hold for the whole step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from torch import fx

from explorer.partition.fuser import Payoffs, Remedies, Remedy
from explorer.partition.grouping import Fuser, GroupedGraph, Grouping
from explorer.partition.lookup import names_repeat
from explorer.partition.rules import in_graph


def remedy_for(
    grouping: Grouping, p: GroupedGraph, ops: Iterable[fx.Node], remedies: Remedies, payoffs: Payoffs
) -> Remedy:
    """Search with `remedies`. A setting that would gain no time is told of, and not suggested."""
    ops = sorted(set(ops))
    found = remedies.find(ops, lambda fuser: payoffs(_for_whole_step(grouping, p, fuser)).is_faster)
    if not (found.fuser and found.change):
        return found
    fuser = _for_whole_step(grouping, p, found.fuser)
    change, payoff = found.change, payoffs(fuser)
    if fuser != found.fuser:
        settings, word, listing = change.rpartition('add "')
        listing = word + listing
        for name in _made_eager(p, found.fuser):
            listing = listing.replace(f'"{name}"', f'"{in_graph(p.graph.name, name)}"')
        change = settings + listing
    if payoff.is_faster:
        return Remedy(
            f"{found.sentence.replace(found.change, change)} The step gets faster: {payoff.figures}.", fuser, change
        )
    outcome = "They would share a kernel" if len(ops) == 2 else "It would fuse"
    verdict = "slower" if payoff.is_slower else "no faster"
    return Remedy(
        f"{outcome} if you {change}, but the step would be {verdict}: {payoff.figures}. So leave it as it is."
    )


def _for_whole_step(grouping: Grouping, p: GroupedGraph, fuser: Fuser) -> Fuser:
    """Where other graphs reuse the ops' names, those that a remedy keeps eager are named in full."""
    added = _made_eager(p, fuser)
    if not (fuser.rules and added and names_repeat(grouping.graphs)):
        return fuser
    eager = tuple(in_graph(p.graph.name, name) if name in added else name for name in fuser.rules.eager)
    return fuser.with_rules(replace(fuser.rules, eager=eager))


def _made_eager(p: GroupedGraph, fuser: Fuser) -> set[str]:
    old, new = p.fuser.rules, fuser.rules
    return set(new.eager) - set(old.eager) if old and new else set()
