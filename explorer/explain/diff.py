"""What changes between two partitionings of one program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from explorer.partition.grouping import GroupedGraph
from explorer.wording import counted, format_bytes, format_seconds


@dataclass(frozen=True)
class Diff:
    """Each pair is (before, after). Bytes are predicted. Seconds are measured wall time, if both plans have one."""

    moved: Mapping[str, tuple[str, ...]]
    partitions: tuple[int, int]
    bytes: tuple[int, int]
    seconds: tuple[float, float] | None

    def __str__(self) -> str:
        moved = sum(map(len, self.moved.values()))
        parts = [f"{counted(moved, 'op')} moved" if moved else "no op moved"]
        if self.partitions[0] != self.partitions[1]:
            parts.append(f"partitions {self.partitions[0]:,} → {self.partitions[1]:,}")
        before, after = self.bytes
        if before != after:
            change = f"{'+' if after > before else '−'}{format_bytes(abs(after - before))}"
            parts.append(f"predicted traffic {format_bytes(before)} → {format_bytes(after)} ({change})")
        elif moved:
            parts.append("same predicted traffic")
        if self.seconds:
            parts.append(f"measured time {format_seconds(self.seconds[0])} → {format_seconds(self.seconds[1])}")
        return ", ".join(parts)


def moved_ops(before: GroupedGraph, after: GroupedGraph) -> tuple[str, ...]:
    """The ops that changed place. A partition lives on in the one that keeps most of its ops, whatever its number."""
    places = [
        (new.name, before.partitions_with(old), after.partitions_with(new))
        for old, new in zip(before.graph.ops, after.graph.ops, strict=True)
    ]
    overlaps = Counter((old, new) for _, olds, news in places for old in olds for new in news)
    successor: dict[int, int] = {}
    taken = set()
    for (old, new), _ in overlaps.most_common():
        if old not in successor and new not in taken:
            successor[old] = new
            taken.add(new)
    return tuple(name for name, olds, news in places if {successor.get(old) for old in olds} != set(news))
