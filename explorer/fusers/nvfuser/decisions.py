"""What the partitioner writes down as it works, which its reasons and its replay read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import fx

from explorer.fusers.nvfuser.merging import Trail
from explorer.partition.rules import Rules


class Merge(NamedTuple):
    """While visiting node `at`, the group of node `into` was to absorb the group of node `other`."""

    at: int
    into: int
    other: int
    refused: str | None = None  # "cycle", "primitives", "arguments" or "checkpoints"
    trail: Trail | None = None


class Drop(NamedTuple):
    """The single-op rule sent a group back to eager."""

    nodes: tuple[int, ...]
    score: int


class Trim(NamedTuple):
    """The trim rule sent the views at a group's edge back to eager."""

    nodes: tuple[int, ...]


Decision = Merge | Drop | Trim


@dataclass(frozen=True, eq=False)
class Log:
    rules: Rules
    # Ops that were never offered, for "support", "ops", "eager", "supported_by" or "views".
    barred: Mapping[fx.Node, str] = field(default_factory=dict)
    decisions: tuple[Decision, ...] = ()
    group_of: tuple[int, ...] = ()  # for each node, its group when merging ended
    scores: tuple[int, ...] = ()  # what each node adds to its group's score

    @cached_property
    def refusals(self) -> dict[tuple[int, int], Merge]:
        """By the node being visited, and the final group of the node that it could not absorb."""
        merges = (decision for decision in self.decisions if isinstance(decision, Merge))
        return {(merge.at, self.group_of[merge.other]): merge for merge in merges if merge.refused}

    @cached_property
    def refused_links(self) -> dict[int, dict[int, Merge]]:
        """A refusal between each two groups that have one."""
        links: dict[int, dict[int, Merge]] = {}
        for merge in self.refusals.values():
            a, b = self.group_of[merge.into], self.group_of[merge.other]
            links.setdefault(a, {}).setdefault(b, merge)
            links.setdefault(b, {}).setdefault(a, merge)
        return links

    @cached_property
    def removals(self) -> dict[int, Drop | Trim]:
        """For each node that a rule sent back to eager, the decision that did."""
        removals = (decision for decision in self.decisions if not isinstance(decision, Merge))
        return {number: removal for removal in removals for number in removal.nodes}
