"""The partitions that one set of rules gives a program, and all that can be asked of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from explorer.partition.partitioner import Partitioning
from explorer.partition.rules import Rules

if TYPE_CHECKING:
    from explorer.program import Program


class Plan:
    """Made by `Program.partition`."""

    def __init__(self, program: Program, rules: Rules, partitionings: Mapping[str, Partitioning]) -> None:
        self.program, self.rules = program, rules
        self._partitionings = partitionings
