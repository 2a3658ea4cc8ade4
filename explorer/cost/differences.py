"""Where two groupings cut differently, and what that changes in kernels and bytes."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product

from torch import fx

from explorer.cost.groups import Group, all_groups
from explorer.cost.line_words import place_of
from explorer.explain.matching import PlacedOp, matched, own_ops
from explorer.explain.paths import consumers, producers, reached
from explorer.files import shortest_path
from explorer.graph.modules import merged_modules
from explorer.graph.ops import Graph, is_view
from explorer.partition.grouping import Grouping
from explorer.wording import format_bytes, listed, wrapped

SIDES = "ab"
_CUTS_EXPLAINED = 3

Member = tuple[int, int]  # a side, and a position among its groups


@dataclass(frozen=True, repr=False)
class Difference:
    """The same work, as each plan groups it. Each pair is (a, b).

    count: how many modules, such as a model's layers, differ in just this way. The rest is the first one's.
    cuts: for the first few edges that one plan cuts and the other fuses, why.
    reason: the first of those, with its ops called by their kinds. path: of the first line, for an editor.
    """

    graph: str
    sources: tuple[str, ...]
    modules: tuple[str, ...]
    groups: tuple[tuple[Group, ...], tuple[Group, ...]]
    bytes: tuple[int, int]
    count: int = 1
    cuts: tuple[str, ...] = ()
    reason: str = ""
    path: str = field(default="", compare=False)

    @property
    def place(self) -> str:
        times = f", and {self.count - 1} more like it" if self.count > 1 else ""
        sources = listed([self.path, *self.sources[1:]]) or "no source line"
        return f"{self.graph}: {place_of(sources, merged_modules(self.modules))}{times}"

    @property
    def change(self) -> str:
        return change_in((len(self.groups[0]), len(self.groups[1])), self.bytes)

    def brief(self) -> str:
        """It as text, with no op's name."""
        return "\n".join(
            [wrapped(self.place), *(wrapped(text, "  ", "  ") for text in (self.change, self.reason) if text)]
        )

    def __repr__(self) -> str:
        sides = (
            f"  {name}: {' | '.join(map(group_text, own)) or 'nothing'}"
            for name, own in zip(SIDES, self.groups, strict=True)
        )
        return "\n".join([self.place, f"  {self.change}", *sides, *(f"  {cut}" for cut in self.cuts)])


def group_text(group: Group) -> str:
    return f"{group.name}: {listed(group.ops)}"


def change_in(kernels: tuple[int, int], nbytes: tuple[int, int]) -> str:
    return f"kernels {kernels[0]:,} → {kernels[1]:,}, {traffic_change(nbytes)}"


def traffic_change(nbytes: tuple[int, int]) -> str:
    before, after = nbytes
    step = f" ({'+' if after > before else '−'}{format_bytes(abs(after - before))})" if before != after else ""
    return f"predicted traffic {format_bytes(before)} → {format_bytes(after)}{step}"


def differences(a: Grouping, b: Grouping) -> list[Difference]:
    """Largest change in bytes first."""
    sides = _Sides(a, b)
    alike: dict[Hashable, list[list[Member]]] = defaultdict(list)
    for region in sides.regions():
        if not sides.is_same(region):
            alike[sides.shape(region)].append(region)
    found = [replace(sides.difference(regions[0]), count=len(regions)) for regions in alike.values()]
    return sorted(found, key=lambda each: -abs(each.bytes[1] - each.bytes[0]) * each.count)


def _past_views(start: PlacedOp, step: Callable[[fx.Node], Iterable[fx.Node]]) -> list[PlacedOp]:
    ops = reached(step(start.op), lambda op: step(op) if is_view(op) else ())
    return [PlacedOp(start.graph, op) for op in sorted(ops)]


def _by_kind(text: str, graph: Graph) -> str:
    """With `mul` for `mul_55`."""
    names = {op.name for op in graph.ops}
    return re.sub(r"\b(\w+)_\d+\b", lambda found: found[1] if found[0] in names else found[0], text)


class _Sides:
    def __init__(self, a: Grouping, b: Grouping) -> None:
        self._groupings, self._groups = (a, b), (all_groups(a), all_groups(b))
        pairs = matched(a, b)
        self._twins = pairs, {right: left for left, right in pairs.items()}
        self._ops: dict[Member, list[PlacedOp]] = {}
        self._homes: tuple[dict[PlacedOp, list[Member]], ...] = (defaultdict(list), defaultdict(list))
        for side, grouping in enumerate(self._groupings):
            own = {(each.graph.name, each.op.name): each for each in own_ops(grouping)}
            for at, group in enumerate(self._groups[side]):
                self._ops[side, at] = [own[group.graph, name] for name in group.ops if (group.graph, name) in own]
                for each in self._ops[side, at]:
                    self._homes[side][each].append((side, at))

    def regions(self) -> Iterator[list[Member]]:
        """Groups that hold the same op go together. So do those of one module whose ops the other side lacks."""
        links: dict[Hashable, list[Member]] = defaultdict(list)
        keys = {member: list(self._links_of(member)) for member in self._ops}
        for member, own in keys.items():
            for key in own:
                links[key].append(member)
        seen: set[Member] = set()
        for member in self._ops:
            if member not in seen:
                region = reached([member], lambda each: (other for key in keys[each] for other in links.pop(key, ())))
                seen |= region
                yield sorted(region)

    def _links_of(self, member: Member) -> Iterator[Hashable]:
        side, is_one_program = member[0], self._groupings[0].fingerprint == self._groupings[1].fingerprint
        for each in self._ops[member]:
            if twin := self._twins[side].get(each):
                yield twin if side else each
            elif not is_one_program:
                yield each.graph.is_backward, each.module
                yield from self._parted_by(side, each)
        if not self._ops[member]:  # it only recomputes, or copies a view
            yield self._group(member).graph, self._group(member).ops

    def _parted_by(self, side: int, new: PlacedOp) -> Iterator[PlacedOp]:
        """Where an op that only one side has stands between two that the other side fuses, the first of them in a."""
        twins = self._twins[side]
        for first, second in product(_past_views(new, producers), _past_views(new, consumers)):
            if self._are_together(1 - side, twins.get(first), twins.get(second)):
                yield twins[first] if side else first

    def is_same(self, region: list[Member]) -> bool:
        found: tuple[Counter[Hashable], ...] = Counter(), Counter()
        for side, at in region:
            ops = frozenset(self._twins[1].get(each, each) if side else each for each in self._ops[side, at])
            found[side][self._group((side, at)).kind.replace("eager", "fused"), ops] += 1  # one kernel either way
        return found[0] == found[1]

    def shape(self, region: list[Member]) -> Hashable:
        """Equal for the same difference in another layer."""
        groups = [(member[0], self._group(member), self._ops[member]) for member in region]
        return tuple((side, g.graph, g.kind, g.bytes, *(str(op.origin) for op in ops)) for side, g, ops in groups)

    def difference(self, region: list[Member]) -> Difference:
        ops = [each for member in region for each in self._ops[member]]
        a, b = (tuple(self._group(member) for member in region if member[0] == side) for side in (0, 1))
        edges = list(self._edges_cut_on_one_side(region))[:_CUTS_EXPLAINED]
        cuts = tuple(self._cut(*edge) for edge in edges)
        return Difference(
            (a or b)[0].graph,
            tuple(dict.fromkeys(str(each.origin) for each in ops if each.origin)),
            tuple(dict.fromkeys(each.module for each in ops if each.module)),
            (a, b),
            (self._bytes(0, a), self._bytes(1, b)),
            cuts=cuts,
            reason=_by_kind(cuts[0], edges[0][1].graph) if cuts else "",
            path=next((shortest_path(each.origin.path) for each in ops if each.origin), ""),
        )

    def _edges_cut_on_one_side(self, region: list[Member]) -> Iterator[tuple[int, PlacedOp, PlacedOp]]:
        for side, first in dict.fromkeys((member[0], each) for member in region for each in self._ops[member]):
            for second in _past_views(first, consumers):
                twins = self._twins[side].get(first), self._twins[side].get(second)
                if self._are_apart(side, first, second) and self._are_together(1 - side, *twins):
                    yield side, first, second

    def _are_together(self, side: int, first: PlacedOp | None, second: PlacedOp | None) -> bool:
        return first is not None and second is not None and bool(self._mains(side, first) & self._mains(side, second))

    def _mains(self, side: int, each: PlacedOp) -> set[Member]:
        """Its groups, but for kernels that only serve its library call."""
        is_fused = bool(self._groupings[side].graphs[each.graph.name].fused_in(each.op))
        return {member for member in self._homes[side].get(each, ()) if is_fused or self._group(member).kind != "fused"}

    def _are_apart(self, side: int, first: PlacedOp, second: PlacedOp) -> bool:
        return second in self._homes[side] and not self._are_together(side, first, second)

    def _cut(self, side: int, first: PlacedOp, second: PlacedOp) -> str:
        p = self._groupings[side].graphs[first.graph.name]
        own = [p.fuser.reason_for(p, each.op) for each in (first, second) if not p.fused_in(each.op)]
        reasons = own or p.fuser.why_apart(p, first.op, second.op)[0]
        return f"Only {SIDES[side]} cuts {first.op.name} → {second.op.name}. {' '.join(reasons)}".rstrip()

    def _group(self, member: Member) -> Group:
        return self._groups[member[0]][member[1]]

    def _bytes(self, side: int, groups: Iterable[Group]) -> int:
        return sum(group.bytes * self._groupings[side].graphs[group.graph].graph.calls for group in groups)
