"""What a fuser writes down as it works. Only explanations read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import fx

from explorer.partition.merging import Trail


class Merge(NamedTuple):
    """While visiting node `at`, the group of node `into` was to absorb the group of node `other`."""

    at: int
    into: int
    other: int
    refused: str | None = None  # "cycle", "primitives" or "arguments"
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
    def removals(self) -> dict[int, Drop | Trim]:
        """For each node that a rule sent back to eager, the decision that did."""
        removals = (decision for decision in self.decisions if not isinstance(decision, Merge))
        return {number: removal for removal in removals for number in removal.nodes}


@dataclass(frozen=True, eq=False)
class InductorLog:
    """Launches are given by their positions, and nodes by their numbers."""

    options: tuple[tuple[str, bool | int], ...]
    under: Callable[[Any], Any]  # the same graph, grouped under other options
    places: tuple[int | None, ...]  # each node's launch
    refusals: Mapping[tuple[int, int], str]  # the scheduler's last word on each pair that it looked at
    buffers: tuple[frozenset[str], ...]  # what each launch reads and writes
    stored: Mapping[int, str]  # the check that gave a node's value a buffer
    recomputed: frozenset[int]  # nodes whose value another kernel works out too
    removed: Mapping[fx.Node, str]  # "decomposition", "rewrite", "split", or "forward" for an op that runs there
    guessed_padding: frozenset[str]
    no_source: str | None
