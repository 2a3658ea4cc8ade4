"""Runs a backward graph, or only the part of it that the gradients of one call reach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from explorer.execute.building.compiled_partition import CompiledPartition, Setting
from explorer.partition.grouping import GroupedGraph
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.reach import reach_of
from explorer.torch_internals import Boxed

MakeRunner = Callable[[PrimitiveGraph, list[CompiledPartition]], Boxed]


class Backward:
    """An input is None for each output of forward's that has no gradient.

    Partitions keep their numbers, and one that loses no op keeps its kernel. `listed` is the list that the user sees,
    in which those of the latest call take the places of the whole graph's.
    """

    def __init__(
        self,
        grouped: GroupedGraph,
        partitions: list[CompiledPartition],
        listed: list[CompiledPartition],
        setting: Setting,
        make_runner: MakeRunner,
    ) -> None:
        self._grouped, self._whole, self._setting, self._make_runner = grouped, partitions, setting, make_runner
        self._listed, self._first_listed = listed, len(listed)
        self._gradients = range(len(grouped.graph.saved), len(grouped.graph.inputs))
        self._parts = {tuple[int, ...](): (make_runner(grouped.primitives, partitions), partitions)}
        self._latest = partitions

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        unused = tuple(at for at in self._gradients if inputs[at] is None)
        if unused and len(unused) == len(self._gradients):
            return [None] * len(self._grouped.graph.outputs)
        if unused not in self._parts:
            self._parts[unused] = self._part(unused)
        run, partitions = self._parts[unused]
        if partitions is not self._latest:
            self._listed[self._first_listed :] = self._latest = partitions
        for at in reversed(unused):
            del inputs[at]
        return run(inputs)

    def _part(self, unused: tuple[int, ...]) -> tuple[Boxed, list[CompiledPartition]]:
        graph = self._grouped.graph
        reach = reach_of(graph, unused)
        primitives = self._grouped.primitives.part(reach.kept, reach.zeros, reach.absent)
        members = (tuple(n for n in numbers if n not in primitives.skipped) for numbers in self._grouped.partitions)
        grouped = replace(self._grouped, primitives=primitives, partitions=tuple(members))
        listed, running = list(self._whole), []
        for number, whole in enumerate(self._whole):
            if grouped.partitions[number]:
                own = CompiledPartition(grouped, number, self._setting)
                if (own.piece.members, own.piece.outputs) != (whole.piece.members, whole.piece.outputs):
                    listed[number] = own
                running.append(listed[number])
        return self._make_runner(primitives, running), listed
