"""Inductor's nodes as the parts of the program's ops. A node that several kernels compute is there once for each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import fx

from explorer.capture.runtime.writes import memory_of
from explorer.graph.ops import Graph, is_getitem, is_op, is_view, kind_name, producer, specs_of
from explorer.graph.recipe import RecipeStep
from explorer.graph.spec import TensorSpec
from explorer.primitives.graph import Node, PrimitiveGraph
from explorer.torch_internals import pytree
from explorer.torch_internals.dispatch import written_arguments
from explorer.torch_internals.scheduler.schedule import Schedule
from explorer.torch_internals.triton_kernels import written_by_kernel

Place = int | None  # a position among the launches
_NOTHING = TensorSpec((0,), (1,), torch.uint8, torch.device("cpu"))


class Parts(PrimitiveGraph):
    """`place` gives each node's launch, and `sources` the node of Inductor's that it stands for."""

    def __init__(self, graph: Graph, schedule: Schedule, owners: Mapping[fx.Node, tuple[fx.Node, ...]]) -> None:
        self.graph, self.nodes, self.value, self.results = graph, [], {}, {}
        self._schedule, self._launches = schedule, schedule.launches
        self.place: list[Place] = []
        self.sources: list[fx.Node | None] = []
        self.recomputed: set[int] = set()
        self._members: dict[fx.Node, list[int]] = {op: [] for op in graph.nodes}
        self._numbers: dict[fx.Node, dict[Place, int]] = defaultdict(dict)
        self._writer = {node: at for at, launch in enumerate(schedule.launches) for node in launch.results}
        # The call that last wrote a value in place, and whose own result nothing reads.
        self._overwriter: dict[fx.Node, int] = {}
        places = _places(schedule)
        placed = {op for node in places for op in owners.get(node, ())}
        for node in schedule.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._numbers[node][None] = self.value[owners[node][0]] = self._new(
                    owners[node][0], None, (), None, node
                )
            elif node.op == "call_function":
                self._add_node(node, owners[node], places.get(node) or ([] if owners[node][-1] in placed else [None]))
        for op in graph.ops:
            if not self._members[op]:
                known = (self._members[each] for each in map(producer, op.all_input_nodes))
                self._new(op, None, tuple(dict.fromkeys(numbers[-1] for numbers in known if numbers)), None, None)
        returned: Any = schedule.graph.output_node().args[0]
        for ours, theirs in zip(graph.outputs, returned, strict=True):
            if isinstance(ours, fx.Node) and ours not in self.value:
                self.value[ours] = next(iter(self._read(theirs, None)), self._members[producer(ours)][-1])
                self.nodes[self.value[ours]].is_returned = True
        self.members = dict(self._members)
        reusing = (
            each.node for launch in schedule.launches for each in launch.stores if each.name in schedule.in_place
        )
        self.takes_over = frozenset(number for number in map(self.stored_at, reusing) if number is not None)

    def is_written(self, number: int, kernel: Set[int]) -> bool:
        """An op that Inductor removed reads nothing."""
        node = self.nodes[number]
        return node.is_returned or any(user not in kernel and self.sources[user] for user in node.users)

    def stored_at(self, node: fx.Node) -> int | None:
        """The number of the node that writes the value of one of Inductor's to memory."""
        return self._numbers[node].get(self._writer[node]) if node in self._writer else None

    def buffers_between(self, source: int, user: int) -> dict[str, TensorSpec]:
        """By name, the buffers that carry a node's value to a user in another launch. A mere view has none."""
        place, node = self.place[source], self.sources[source]
        if place is None or node is None:
            return {}
        stored = [buffer for buffer in self._launches[place].stores if buffer.node is node]
        # A buffer that is written straight into a larger one, as for a cat, is read under that one's name.
        read = [buffer for buffer in stored if buffer.name in self._buffers_used(user)] or stored
        return {each.name: _spec(node).changed(shape=each.shape, dtype=each.dtype) for each in read}

    def _buffers_used(self, number: int) -> frozenset[str]:
        if (place := self.place[number]) is not None:
            return self._launches[place].buffers
        return frozenset().union(*map(self._buffers_used, self.nodes[number].users))

    def is_removed(self, op: fx.Node) -> bool:
        return self.sources[self.members[op][0]] is None

    def _add_node(self, node: fx.Node, ops: tuple[fx.Node, ...], places: list[Place]) -> None:
        is_alias = is_view(node) and bool(node.all_input_nodes)
        call = next((at for at in places if at is not None and self._launches[at].is_call_for(node)), None)
        for place in sorted(places, key=lambda place: place or 0):
            operands, value = _operands(self._schedule, node, place), node
            if place is not None and call is not None and place < call:  # it copies an operand for the call
                size = math.prod(self._launches[place].sizes)
                operands = [each for each in operands if _spec(each).numel == size][:1] or operands
                value = operands[0] if operands else node
            inputs = [number for operand in operands for number in self._read(operand, place)]
            earlier = [] if is_alias or value is not node else list(self._numbers[node].values())
            is_again = bool(earlier) and call is None and not self._goes_on(node, place)
            if earlier and not is_again:
                inputs += earlier if place == call else earlier[-1:]
            elif is_alias and self._is_read_from_memory(node, place):
                inputs = [self._numbers[node][self._writer[node]]]
            step = RecipeStep("view" if is_alias and inputs else kind_name(node), (), _spec(value))
            if not (is_alias or place is None):
                inputs += [self._new(op, step, (), place, node) for op in ops[:-1] if not self._is_in(op, place)]
            self._numbers[node][place] = self._new(ops[-1], step, tuple(dict.fromkeys(inputs)), place, node)
            self.recomputed.update([*earlier, self._numbers[node][place]] if is_again else ())
        if call is not None and not node.users:
            for operand in _written_by(node):
                self._overwriter[memory_of(operand)] = self._numbers[node][call]

    def _goes_on(self, node: fx.Node, place: Place) -> bool:
        """Whether it starts from what an earlier launch stored, as the second half of a split reduction does."""
        before, here = self._launches[list(self._numbers[node])[-1] or 0], self._launches[place or 0]
        return bool(here.role or before.role) or here.reads_stored(node, before)

    def _is_read_from_memory(self, view: fx.Node, place: Place) -> bool:
        """Whether a launch reads a buffer that an earlier one laid out as this view, in place of the view's base."""
        if place is None or self._writer.get(view, -1) not in self._numbers[view]:
            return False
        return self._launches[place].reads_stored(view, self._launches[self._writer[view]])

    def _is_in(self, op: fx.Node, place: Place) -> bool:
        return any(self.place[number] == place for number in self._members[op])

    def _read(self, node: fx.Node, place: Place) -> list[int]:
        """Where a reader in `place` gets a value: from its own kernel, or else from the one that writes it."""
        if node in self._overwriter:
            return [self._overwriter[node]]
        numbers = self._numbers.get(node)
        if not numbers:
            operands = node.all_input_nodes[:1] if is_view(node) or is_getitem(node) else node.all_input_nodes
            return [number for operand in operands for number in self._read(operand, place)]
        if place in numbers:
            return [numbers[place]]
        if self._writer.get(node, -1) in numbers:
            return [numbers[self._writer[node]]]
        if None in numbers:
            return [numbers[None]]
        return self._read(node.all_input_nodes[0], place) if is_view(node) else []

    def _new(
        self, op: fx.Node, step: RecipeStep | None, inputs: tuple[int, ...], place: Place, source: fx.Node | None
    ) -> int:
        self._members[op].append(len(self.nodes))
        self._add(Node(op, step, inputs, is_result=True))
        self.place.append(place)
        self.sources.append(source)
        return len(self.nodes) - 1


def _written_by(call: fx.Node) -> list[fx.Node]:
    written = [written_arguments(call.target, call.args, dict(call.kwargs)), written_by_kernel(call)]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, fx.Node)]


def _spec(node: fx.Node) -> TensorSpec:
    return next(iter(specs_of(node)), _NOTHING)


def _operands(schedule: Schedule, node: fx.Node, place: Place) -> list[fx.Node]:
    """The operands that a node reads in one launch. Where several launches share its work, each reads only some."""
    if place is None or node not in schedule.shared:
        return node.all_input_nodes
    launch = schedule.launches[place]

    def is_read(value: fx.Node) -> bool:
        if value.op == "get_attr" or value in launch.nodes or schedule.names.get(value, set()) & launch.buffers:
            return True
        return (is_view(value) or is_getitem(value)) and is_read(value.all_input_nodes[0])

    return list(filter(is_read, node.all_input_nodes))


def _places(schedule: Schedule) -> dict[fx.Node, list[Place]]:
    """A view has no loop of its own. It is part of the indexing of each kernel that reads through it."""
    places: dict[fx.Node, dict[Place, None]] = defaultdict(dict)
    for at, launch in enumerate(schedule.launches):
        pending = list(launch.nodes)
        while pending:
            node = pending.pop()
            if at not in places[node]:
                places[node][at] = None
                if launch.language:
                    pending += [each for each in _operands(schedule, node, at) if is_view(producer(each))]
    return {node: list(found) for node, found in places.items() if is_op(node)}
