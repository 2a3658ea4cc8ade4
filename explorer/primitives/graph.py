"""The graph that is partitioned: lowered ops stand as their primitives, and the rest as themselves."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from torch import fx

from explorer.graph.ops import Graph, is_getitem, is_view, producer, specs_of
from explorer.graph.recipe import RecipeStep
from explorer.graph.spec import TensorSpec
from explorer.primitives.support import Verdict
from explorer.primitives.table import PRIMITIVES

Edge = tuple[int, int]  # producer and consumer nodes


def is_view_primitive(name: str) -> bool:
    """Another fuser's primitives are not in our table, apart from its views."""
    return name in PRIMITIVES and PRIMITIVES[name].is_view


@dataclass(slots=True, eq=False)
class Node:
    op: fx.Node  # the aten op, getitem or input that it belongs to
    step: RecipeStep | None  # its primitive, whose refs are node numbers
    inputs: tuple[int, ...]
    users: list[int] = field(default_factory=list)
    is_result: bool = False  # the aten graph has this value too
    is_returned: bool = False

    @property
    def is_getitem(self) -> bool:
        return self.step.primitive == "getitem" if self.step else is_getitem(self.op)

    @property
    def is_view(self) -> bool:
        return is_view_primitive(self.step.primitive) if self.step else is_view(producer(self.op))

    @property
    def spec(self) -> TensorSpec:
        return self.step.spec if self.step else specs_of(self.op)[0]


class PrimitiveGraph:
    """Nodes are numbered in graph order."""

    takes_over: frozenset[int] = frozenset()  # the nodes that a kernel writes over an operand that it no longer needs

    def __init__(self, graph: Graph, lowered: Mapping[fx.Node, Verdict]) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.members: dict[fx.Node, Sequence[int]] = {}
        self.value: dict[fx.Node, int] = {}  # the node that holds an aten value
        self.results: dict[fx.Node, dict[int | None, int]] = {}  # for a lowered op: node by position
        # In a `part`: the nodes that do not run, those of them that are read as zeros, and the values that are None.
        self.skipped: Collection[int] = ()
        self.zeros: Collection[int] = ()
        self.absent: Collection[fx.Node] = ()
        for op in graph.nodes:
            first = len(self.nodes)
            if op.op == "output":
                for returned in op.all_input_nodes:
                    self.nodes[self.value[returned]].is_returned = True
            elif op in lowered:
                self._add_primitives(op, lowered[op])
            elif is_getitem(op) and op.args[0] in lowered:
                self.value[op] = self.results[op.args[0]][op.args[1]]  # type: ignore[index]
            else:
                self.value[op] = first
                self._add(Node(op, None, tuple(self.value[arg] for arg in op.all_input_nodes), is_result=True))
            self.members[op] = range(first, len(self.nodes))

    def is_written(self, number: int, kernel: Set[int]) -> bool:
        """Whether a kernel of these nodes has to write one of them to memory."""
        node = self.nodes[number]
        return node.is_returned or any(user not in kernel for user in node.users)

    def part(
        self, kept: Collection[fx.Node], zeros: Collection[fx.Node], absent: Collection[fx.Node]
    ) -> PrimitiveGraph:
        """This graph with the same numbers, of which only the `kept` ops run."""
        part = copy.copy(self)
        part.skipped = {number for op, numbers in self.members.items() if op not in kept for number in numbers}
        part.zeros, part.absent = {self.value[node] for node in zeros}, absent
        part.results = {op: results for op, results in self.results.items() if op in kept}
        returned = {self.value[node] for node in self.graph.nodes[-1].all_input_nodes if node not in absent}
        part.nodes = [
            replace(node, users=[user for user in node.users if user not in part.skipped], is_returned=at in returned)
            for at, node in enumerate(self.nodes)
        ]
        return part

    def _add_primitives(self, op: fx.Node, verdict: Verdict) -> None:
        recipe = verdict.recipe
        assert recipe is not None
        operands = [self.value[arg] for arg in op.all_input_nodes]
        numbers = [*operands, *range(len(self.nodes), len(self.nodes) + len(recipe.steps))]
        # An operand that gives only its shape, as in ones_like, is still needed if the op runs eagerly.
        read = {ref for step in recipe.steps for ref in step.refs}
        unread = [number for ref, number in enumerate(operands) if ref not in read]
        for step in recipe.steps:
            step = step.renumbered(numbers.__getitem__)
            self._add(Node(op, step, tuple(dict.fromkeys([*map(int, step.refs), *unread]))))
            unread = []
        self.results[op] = {at: numbers[ref] for at, ref in zip(verdict.positions, recipe.outputs, strict=True)}
        for position, number in self.results[op].items():
            self.nodes[number].is_result = True
            if position is None:
                self.value[op] = number

    def _add(self, node: Node) -> None:
        for number in node.inputs:
            self.nodes[number].users.append(len(self.nodes))
        self.nodes.append(node)
