"""What can be drawn of one partitioned graph: pieces of ops, the graph's ends, and the links between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from explorer.graph.ops import is_op, producer
from explorer.partition.grouping import GroupedGraph


@dataclass(frozen=True, eq=False, slots=True)
class OpPiece:
    """An op, or the share of it that lies in one partition."""

    op: fx.Node
    partition: int | None
    primitives: tuple[str, ...] = ()  # given only where the op is split

    @property
    def key(self) -> str:
        return f"op:{self.op.name}" + (f":{self.partition}" if self.primitives else "")


@dataclass(frozen=True, eq=False, slots=True)
class End:
    """A tensor that enters or leaves the graph."""

    key: str
    label: str
    role: str  # "input", "parameter", "constant", "saved", "output", "gradient" or "kept"
    value: fx.Node
    is_state: bool  # hidden along with the parameters


class Link(NamedTuple):
    source: OpPiece | End
    target: OpPiece | End
    value: int  # a node of the primitive graph


class Flow:
    def __init__(self, partitioning: GroupedGraph, forward: GroupedGraph) -> None:
        self.partitioning = partitioning
        self.pieces: list[OpPiece] = []
        self.ends: list[End] = []
        self.links: list[Link] = []
        primitives = partitioning.primitives
        owners: dict[int, OpPiece | End] = {}
        for op, numbers in primitives.members.items():
            if is_op(op):
                owners |= self._add_pieces(op, numbers)
            elif op.op in ("placeholder", "get_attr") and numbers:
                owners[numbers[0]] = self._add_source(op)
            elif numbers:  # the getitem of an op that was not lowered
                owners[numbers[0]] = owners[primitives.nodes[numbers[0]].inputs[0]]
        for number, node in enumerate(primitives.nodes):
            self.links += [Link(owners[n], owners[number], n) for n in node.inputs if owners[n] is not owners[number]]
        for end in self._sinks(forward):
            self.ends.append(end)
            number = primitives.value[end.value]
            self.links.append(Link(owners[number], end, number))

    def _add_pieces(self, op: fx.Node, numbers: Sequence[int]) -> dict[int, OpPiece]:
        shares: dict[int | None, list[int]] = {}
        for number in numbers:
            shares.setdefault(self.partitioning.partition_of.get(number), []).append(number)
        owners: dict[int, OpPiece] = {}
        for partition, share in shares.items():
            steps = (self.partitioning.primitives.nodes[number].step for number in share if len(shares) > 1)
            self.pieces.append(OpPiece(op, partition, tuple(step.primitive for step in steps if step)))
            owners |= dict.fromkeys(share, self.pieces[-1])
        return owners

    def _add_source(self, node: fx.Node) -> End:
        graph = self.partitioning.graph
        if node.op == "get_attr":
            role = "constant"
        elif node.name in graph.state_inputs:
            role = "parameter"
        elif graph.is_backward and not node.name.startswith("tangents_"):
            role = "saved"
        else:
            role = "input"
        self.ends.append(
            End(f"in:{node.name}", graph.input_labels.get(node.name, "constant"), role, node, role != "input")
        )
        return self.ends[-1]

    def _sinks(self, forward: GroupedGraph) -> list[End]:
        graph = self.partitioning.graph
        if graph.is_backward:
            labels, state = forward.graph.input_labels, forward.graph.state_inputs
            return [
                End(f"out:{given.name}", f"grad {labels[given.name]}", "gradient", value, given.name in state)
                for given, value in zip(forward.graph.inputs, graph.outputs, strict=False)
                if isinstance(value, fx.Node)
            ]
        returned = [v for v in graph.outputs[: len(graph.outputs) - len(graph.saved)] if isinstance(v, fx.Node)]
        ends = [
            End(f"out:{index}", f"output {index}" if len(returned) > 1 else "output", "output", value, False)
            for index, value in enumerate(returned)
        ]
        # A saved input costs forward nothing, so only computed values are shown as kept.
        computed = [value for value in graph.saved if is_op(producer(value))]
        return ends + [End(f"kept:{value.name}", "saved", "kept", value, True) for value in computed]
