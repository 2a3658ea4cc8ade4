"""Which ops, and which pairs of ops, a saved page holds a why for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, islice

from explorer.explain.paths import consumers
from explorer.graph.modules import layer_pattern
from explorer.graph.ops import Graph
from explorer.view.data.overview import Json
from explorer.view.graph.shown import ShownGraph

MAX_LED_TO = 400  # pairs in one graph
Question = tuple[str, ...]  # an op that stays eager, or two ops in alphabetical order


class Questions:
    """Those about one graph. Ops have the same number in `roles` if repeated layers or a loop made them alike."""

    def __init__(self, graph: Graph, links: Iterable[Sequence[str]]) -> None:
        """`links` are the ops that pass data between two rows of the Source view."""
        self.roles = _roles(graph)
        self._links = list(links)
        self._edges = [(op.name, user.name) for op in graph.ops for user in consumers(op)]
        self._distinct_edges = self._distinct(self._edges)

    def under(self, shown: ShownGraph, pictures: Sequence[Json], marks: Sequence[Json], count: int) -> list[Question]:
        """What a click in these `pictures` or on the Source view's `marks` asks, and others until `count` pairs."""
        drawn = {op for item in pictures[-1]["items"] if item["kind"] in ("op", "eager") for op in item["ops"]}
        cuts = [(cut.producer, cut.consumer) for cut in shown.cuts]
        marked = (cut for each in marks for own in each["cuts"].values() for cut in own)
        led_to = chain(
            (cut["ops"] for cut in marked if cut["graph"] == shown.name),
            self._links,
            (cut for picture in pictures for cut in picture["cuts"] if cut),
            self._distinct(cuts),
            self._distinct_edges,
            (edge for edge in self._edges if not drawn.isdisjoint(edge)),
        )
        pairs: dict[Question, None] = {}
        self._fill(pairs, led_to, max(count, MAX_LED_TO))
        self._fill(pairs, chain(cuts, self._edges), count)
        names = list(self.roles)
        for gap in range(1, len(names)):  # the ops that run closest in time, a whole distance at once
            if len(pairs) < count:
                self._fill(pairs, zip(names, names[gap:], strict=False), count + len(names))

        eager = [(name,) for name, op in shown.ops.items() if not shown.partitioning.partitions_with(op)]
        ops = chain((each for each in eager if each[0] in drawn), self._distinct(eager), islice(eager, count))
        return [*dict.fromkeys(ops), *pairs]

    def _fill(self, pairs: dict[Question, None], more: Iterable[Sequence[str]], count: int) -> None:
        for a, b in more:
            if len(pairs) >= count:
                return
            if a != b and a in self.roles and b in self.roles:
                pairs[min(a, b), max(a, b)] = None

    def _distinct(self, questions: Iterable[Question]) -> list[Question]:
        """The first of those that are alike."""
        firsts: dict[Hashable, Question] = {}
        for ops in questions:
            firsts.setdefault(tuple(map(self.roles.get, ops)), ops)
        return list(firsts.values())


def _roles(graph: Graph) -> dict[str, int]:
    numbers: dict[Hashable, int] = {}
    roles = {}
    for op in graph.ops:
        origin = graph.origins.get(op.name)
        place = origin and (origin.file, origin.line, layer_pattern(f"{origin.module}."))
        roles[op.name] = numbers.setdefault((op.target, place), len(numbers))
    return roles
