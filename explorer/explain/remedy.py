"""What a search for a setting that fuses some ops has found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from explorer.partition.grouping import GroupedGraph
from explorer.partition.rules import Rules, in_graph


class Remedy(NamedTuple):
    """All but `sentence` are None if none was found. `sentence` claims no more than was tried or proved.

    Our partitioner's remedy has `rules`, and Inductor's has `options`.
    """

    sentence: str
    rules: Rules | None = None
    change: str | None = None
    options: Mapping[str, bool | int] | None = None


def confined(remedy: Remedy, p: GroupedGraph) -> Remedy:
    """`remedy`, where the ops that it keeps eager are named with their graph, since other graphs reuse the names."""
    if remedy.rules is None or remedy.change is None:
        return remedy
    added = set(remedy.rules.eager) - set(p.rules.eager)
    settings, word, listing = remedy.change.rpartition('add "')
    listing = word + listing
    for name in added:
        listing = listing.replace(f'"{name}"', f'"{in_graph(p.graph.name, name)}"')
    eager = tuple(in_graph(p.graph.name, name) if name in added else name for name in remedy.rules.eager)
    change = settings + listing
    return Remedy(remedy.sentence.replace(remedy.change, change), replace(remedy.rules, eager=eager), change)
