"""How much a saved page holds of one plan."""

from __future__ import annotations

from typing import NamedTuple

from explorer.partition.grouping import Grouping
from explorer.view.graph.folding import LEVELS
from explorer.view.graph.outline import SMALL_GRAPH

LARGE_PROGRAM = 150  # ops, in all of its graphs
ALL_PAIRS = SMALL_GRAPH * (SMALL_GRAPH - 1) // 2
OTHER_CARDS = ("T4", "L4", "RTX 4090", "A100", "H100", "H200", "B200")


class Limits(NamedTuple):
    """Reasons and predictions are held for every plan, and so have no limit here.

    depths: how many pictures of each graph, starting with the most folded.
    pairs: how many in each graph get a why, unless the page itself leads to more.
    other_cards: those that it is priced for, beside the page's own.
    """

    is_large: bool
    depths: int
    pairs: int
    other_cards: tuple[str, ...]
    has_advice: bool
    has_code: bool
    has_replay: bool


def limits_of(grouping: Grouping, *, distance: int, has_run: bool) -> Limits:
    """`distance` is the number of rules in which it differs from the plan that its archive opens on."""
    ops = sum(len(p.graph.ops) for p in grouping.graphs.values())
    is_large = ops > LARGE_PROGRAM
    is_first = distance == 0
    is_whole = is_first or not is_large
    return Limits(
        is_large=is_large,
        depths=LEVELS if is_whole or has_run or distance == 1 else LEVELS - 1,
        pairs=ALL_PAIRS if is_whole else 0,
        other_cards=OTHER_CARDS if ops <= SMALL_GRAPH or (is_first and not is_large) else (),
        has_advice=is_whole,
        has_code=is_whole or has_run,
        has_replay=is_whole,
    )
