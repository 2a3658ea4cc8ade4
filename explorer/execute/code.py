"""What a partition is made of, at each level down to nvFuser's definition."""

from __future__ import annotations

from dataclasses import dataclass

from explorer.errors import ExplorerError
from explorer.execute.algebra import simplified
from explorer.execute.executors import choose
from explorer.execute.extract import extract
from explorer.execute.nvfuser.rewrites.arrangements import arrangements
from explorer.execute.repro import repro_script
from explorer.graph.recipe import Recipe
from explorer.partition.grouping import GroupedGraph

_ONLY_VIEWS = "# This partition holds only views. They move no data, so nothing is compiled.\n"


@dataclass(frozen=True, repr=False)
class PartitionCode:
    """`recipe` is what is compiled: the primitives, after needless casts and copies have gone."""

    ops: tuple[str, ...]
    recipe: Recipe

    @property
    def primitives(self) -> str:
        return str(self.recipe) if self.recipe.outputs else _ONLY_VIEWS

    @property
    def definition(self) -> str:
        return next(arrangements(self.recipe)).source() if self.recipe.outputs else _ONLY_VIEWS

    @property
    def repro(self) -> str:
        """A standalone script, for the executor that "auto" takes here."""
        if not self.recipe.outputs:
            return _ONLY_VIEWS
        device = self.recipe.device
        return repro_script(self.recipe, "aten" if device.type == "meta" else choose("auto", device).name)

    def __repr__(self) -> str:
        return self.primitives


def partition_number(grouped: GroupedGraph, number: object) -> int:
    """`number` is 0 or "P0"."""
    count = len(grouped.partitions)
    text = str(number).strip().upper().removeprefix("P")
    if not (text.isdecimal() and int(text) < count):
        has = f"P0 to P{count - 1}" if count > 1 else "only P0" if count else "none"
        raise ExplorerError(f"There is no partition {number!r}: the {grouped.graph.name} graph has {has}.")
    return int(text)


def code_of(grouped: GroupedGraph, number: object) -> PartitionCode:
    members = grouped.partitions[partition_number(grouped, number)]
    ops = tuple(op.name for op in grouped.ops_in(members))
    return PartitionCode(ops, simplified(extract(grouped.primitives, members).recipe))
