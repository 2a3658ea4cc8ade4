"""Finds a setting that fuses some ops, in words that hold for the whole step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from torch import fx

from explorer.partition.fuser import Remedies, Remedy
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.partition.lookup import names_repeat
from explorer.partition.rules import in_graph


def remedy_for(grouping: Grouping, p: GroupedGraph, ops: Iterable[fx.Node], remedies: Remedies) -> Remedy:
    """Search with `remedies`. Where other graphs reuse the ops' names, those that it keeps eager are named in full."""
    remedy = remedies.find(sorted(set(ops)))
    if not (remedy.fuser and remedy.change and names_repeat(grouping.graphs)):
        return remedy
    old, new = p.fuser.rules, remedy.fuser.rules
    if not (old and new):
        return remedy
    added = set(new.eager) - set(old.eager)
    settings, word, listing = remedy.change.rpartition('add "')
    listing = word + listing
    for name in added:
        listing = listing.replace(f'"{name}"', f'"{in_graph(p.graph.name, name)}"')
    eager = tuple(in_graph(p.graph.name, name) if name in added else name for name in new.eager)
    change, fuser = settings + listing, remedy.fuser.with_rules(replace(new, eager=eager))
    return Remedy(remedy.sentence.replace(remedy.change, change), fuser, change)
