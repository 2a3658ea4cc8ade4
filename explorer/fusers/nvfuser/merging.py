"""Groups of nodes that stay acyclic as they merge.

The groups keep a topological order. A cycle can only pass through groups that lie between the two being
merged, so the search is local. It runs from both ends at once, and stops when either side runs out.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from explorer.primitives.graph import Edge, Node

_LONG_SEARCH = 256  # groups. A shorter one is done again, since it finds the most direct path


class Trail(NamedTuple):
    """A path as a linked list, last edge first. Paths share their starts, so each costs little to record."""

    edge: Edge
    before: Trail | None


def edges_of(trail: Trail | None) -> list[Edge]:
    edges = []
    while trail:
        edges.append(trail.edge)
        trail = trail.before
    return edges[::-1]


class Cluster:
    __slots__ = ("after", "before", "exports", "imports", "members", "position", "size")

    def __init__(self, number: int, node: Node) -> None:
        self.members = [number]
        self.position: tuple[int, ...] = (number,)
        self.before: dict[Cluster, Edge] = {}
        self.after: dict[Cluster, Edge] = {}
        # The getitem of an eager op leaves its group in the end, so it counts as an import of its users.
        self.size = int(node.step is not None and not node.is_getitem)
        self.imports = set(node.inputs) if node.step else set()
        uses = len(node.users) + node.is_returned
        self.exports = {number: uses} if node.step and uses else {}  # uses outside the group


Reached = dict[Cluster, Trail | None]


class Clusters:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._moves = 0
        self.of = [Cluster(number, node) for number, node in enumerate(nodes)]
        for consumer, node in enumerate(nodes):
            for source in node.inputs:
                self.of[source].after[self.of[consumer]] = self.of[consumer].before[self.of[source]] = source, consumer

    def arguments_if_merged(self, a: Cluster, b: Cluster) -> int:
        """How many tensors would enter or leave."""
        inner = self._inner_uses(a, b)
        absorbed = sum(self.of[source].exports[source] == uses for source, uses in inner.items())
        return len(a.imports | b.imports) - len(inner) + len(a.exports) + len(b.exports) - absorbed

    def merge(self, a: Cluster, b: Cluster, reached: Reached) -> Trail | None:
        """Merge, or return a path through other groups that forbids it.

        `reached` holds what is known to follow `a`. Sharing it among the merges into `a` keeps a tensor
        that every layer reads from costing a walk through the whole model for each layer.
        """
        first, last = (a, b) if a.position < b.position else (b, a)
        if first is b:
            reached = {}
        forward: Reached = {first: None}
        backward: dict[Cluster, Edge | None] = {last: None}
        searches = self._search_forward(first, last, forward), self._search_back(first, last, backward, reached)
        while True:
            for search, seen in zip(searches, (forward, backward), strict=True):
                step = next(search, False)
                if step is False:
                    between = [group for group in seen if group not in (a, b)]  # type: ignore[attr-defined]
                    self._join(first, last, between, seen is forward)
                    reached.pop(b, None)
                    return None
                if isinstance(step, Trail):
                    if seen is forward and len(forward) > _LONG_SEARCH:
                        self._note_reached(step, reached)
                    return step

    def _note_reached(self, trail: Trail | None, reached: Reached) -> None:
        """Lets the next search back stop at this path. Each slice of a sequence would walk from its first step."""
        while trail:
            reached.setdefault(self.of[trail.edge[1]], trail)
            trail = trail.before

    def _search_forward(self, first: Cluster, last: Cluster, seen: Reached) -> Iterator[Trail | None]:
        queue = deque([first])
        while queue:
            group = queue.popleft()
            for following, edge in group.after.items():
                if following is last and group is not first:
                    yield Trail(edge, seen[group])
                elif following.position < last.position and following not in seen:
                    seen[following] = Trail(edge, seen[group])
                    queue.append(following)
                yield None

    def _search_back(
        self, first: Cluster, last: Cluster, seen: dict[Cluster, Edge | None], reached: Reached
    ) -> Iterator[Trail | None]:
        queue = deque([last])
        while queue:
            group = queue.popleft()
            for preceding, edge in group.before.items():
                if preceding is first and group is last:
                    continue
                if preceding is first or preceding in reached:
                    trail = reached[group] = Trail(edge, None if preceding is first else reached[preceding])
                    while onward := seen[group]:
                        group = self.of[onward[1]]
                        trail = reached[group] = Trail(onward, trail)
                    yield trail
                elif preceding.position > first.position and preceding not in seen:
                    seen[preceding] = edge
                    queue.append(preceding)
                yield None

    def _join(self, first: Cluster, last: Cluster, between: list[Cluster], they_follow: bool) -> None:
        """Merge at one end's position, and move the groups tied to the other end out of the way."""
        position = last.position if they_follow else first.position
        if between:
            self._moves += 1
            position = (*position, -self._moves)  # ahead of whatever was put there earlier
            for rank, group in enumerate(sorted(between, key=lambda group: group.position), 1):
                group.position = (*position, rank)
            position = (*position, 0 if they_follow else len(between) + 1)

        kept, gone = (first, last) if len(first.members) >= len(last.members) else (last, first)
        inner = self._inner_uses(kept, gone)
        kept.position = position
        kept.members += gone.members
        kept.size += gone.size
        kept.imports |= gone.imports
        kept.imports.difference_update(inner)
        kept.exports.update(gone.exports)
        for source, uses in inner.items():
            kept.exports[source] -= uses
            if not kept.exports[source]:
                del kept.exports[source]
        for number in gone.members:
            self.of[number] = kept
        for side, opposite in (("after", "before"), ("before", "after")):
            for neighbour, edge in getattr(gone, side).items():
                del getattr(neighbour, opposite)[gone]
                if neighbour is not kept:
                    getattr(neighbour, opposite).setdefault(kept, edge)
                    getattr(kept, side).setdefault(neighbour, edge)

    def _inner_uses(self, a: Cluster, b: Cluster) -> dict[int, int]:
        """The values that pass between the two groups, and how often each is used."""
        small, large = (a, b) if len(a.members) < len(b.members) else (b, a)
        uses: dict[int, int] = {}
        for number in small.members:
            node = self._nodes[number]
            if node.step is None:
                continue
            for source in node.inputs:
                if self.of[source] is large and self._nodes[source].step:
                    uses[source] = uses.get(source, 0) + 1
            if count := sum(self.of[user] is large for user in node.users):
                uses[number] = count
        return uses
