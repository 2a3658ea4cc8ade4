"""What changes from one grouping to another: of other rules, another fuser, or another version of a model."""

from __future__ import annotations

from functools import cached_property

from explorer.cost.differences import Difference, change_in, differences, traffic_change
from explorer.cost.groups import all_groups
from explorer.cost.line_changes import LineChange, LineCost, line_changes
from explorer.cost.lines import lines_of
from explorer.cost.prediction import Prediction, predict
from explorer.cost.pricing import Pricing
from explorer.cost.totals import NOTICEABLE, Cost, Totals
from explorer.cost.traffic import total
from explorer.explain.moves import moved_ops
from explorer.partition.grouping import Grouping
from explorer.wording import counted


class Change:
    """Each pair is (before, after), and figures are predicted. The slower parts are worked out when they are read.

    gpu: the card that both are priced for. By default each has its own.
    """

    def __init__(self, before: Grouping, after: Grouping, gpu: object = None) -> None:
        self.groupings = before, after
        self._sides = [(grouping, Pricing.of(grouping, gpu)) for grouping in self.groupings]
        old, new = total(before), total(after)
        self.partitions = len(old.partitions), len(new.partitions)
        self.bytes = old.fused, new.fused

    @cached_property
    def predictions(self) -> tuple[Prediction, Prediction]:
        return predict(*self._sides[0]), predict(*self._sides[1])

    @property
    def totals(self) -> Totals:
        return Totals.of(*(Cost(each.wall, each.fused, each.peak_bytes) for each in self.predictions))

    @cached_property
    def lines(self) -> list[LineChange]:
        """The source lines whose kernel time differs, largest change first."""
        return line_changes(*([LineCost.of(line) for line in lines_of(*side)] for side in self._sides))

    @cached_property
    def kernels(self) -> tuple[int, int]:
        before, after = self.groupings
        return len(all_groups(before)), len(all_groups(after))

    @cached_property
    def differences(self) -> list[Difference]:
        """The places where the two cut differently. Ops are matched by module and source line."""
        return differences(*self.groupings)

    @cached_property
    def moved(self) -> dict[str, tuple[str, ...]]:
        """For each graph after the change, the ops that run in other company than before."""
        before, after = self.groupings
        if have_same_ops(before, after):
            return {name: moved_ops(p, after.graphs[name]) for name, p in before.graphs.items()}
        regrouped = [group for each in self.differences for group in each.groups[1]]
        return {
            name: tuple(dict.fromkeys(op for group in regrouped if group.graph == name for op in group.ops))
            for name in after.graphs
        }


def have_same_ops(before: Grouping, after: Grouping) -> bool:
    """Whether one kind of fuser grouped the same graphs both times, so that an op's name means the same in both."""

    def names(grouping: Grouping) -> dict[str, tuple[str, ...]]:
        return {name: p.graph.op_names for name, p in grouping.graphs.items()}

    return before.fuser.name == after.fuser.name and names(before) == names(after)


def moves_in_words(change: Change) -> str:
    """`2 ops moved, partitions 1 → 2, predicted traffic 4 MB → 8 MB (+4 MB)`"""
    moved = sum(map(len, change.moved.values()))
    parts = [f"{counted(moved, 'op')} moved" if moved else "no op moved"]
    if change.partitions[0] != change.partitions[1]:
        parts.append(f"partitions {change.partitions[0]:,} → {change.partitions[1]:,}")
    if change.bytes[0] != change.bytes[1]:
        parts.append(traffic_change(change.bytes))
    elif moved:
        parts.append("same predicted traffic")
    return ", ".join(parts)


def time_in_words(change: Change) -> str:
    """`predicted kernel time 4 µs → 8 µs`, or nothing if it stays."""
    kernel = change.totals.kernel
    return f"predicted kernel time {kernel.values}" if abs(kernel.growth) >= NOTICEABLE else ""


def places_in_words(change: Change) -> str:
    """`They cut differently in 2 places: kernels 3 → 4, predicted traffic 4 MB → 8 MB (+4 MB).`"""
    places = sum(each.count for each in change.differences)
    verdict = f"They cut differently in {counted(places, 'place')}" if places else "They cut in the same places"
    return f"{verdict}: {change_in(change.kernels, change.bytes)}."
