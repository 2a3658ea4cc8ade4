"""The edges at which a partition ends, and what each costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from explorer.graph.ops import producer, specs_of
from explorer.partition.grouping import GroupedGraph
from explorer.primitives.graph import Edge
from explorer.primitives.memory import regions_of
from explorer.remembered import remembered
from explorer.wording import format_bytes


@dataclass(frozen=True)
class Cut:
    """`bytes` go through memory because of this cut. A view of an input costs none: it is in memory already.

    Where the cut runs through one op, that op is both `producer` and `consumer`.
    """

    graph: str
    producer: str
    consumer: str
    tensor: str
    bytes: int
    reason: str

    def __str__(self) -> str:
        return f"{self.producer} → {self.consumer}, {self.tensor}, {format_bytes(self.bytes)}. {self.reason}"


class Crossing(NamedTuple):
    """The value of node `edge[0]` goes through memory to node `edge[1]`.

    `source` and `user` are the same two, unless one is a view that its op left outside the partition. Then it is the
    node beyond that view. A node that fills several buffers crosses once for each, and `buffer` tells them apart.
    """

    edge: Edge
    source: int
    user: int
    producer: str
    consumer: str
    buffer: str
    tensor: str
    nbytes: int


def cuts(p: GroupedGraph) -> list[Cut]:
    """Every edge that enters or leaves a partition, but for the graph's inputs and outputs, costliest first."""
    found: dict[tuple[int, str, str], Cut] = {}
    for _, source, user, giver, taker, buffer, tensor, nbytes in crossings(p):
        if (source, buffer, taker) in found:
            continue
        reason = p.fuser.cut_reason(p, source, user)
        if _is_input(p, source):
            reason = f"{reason} The cut costs nothing, since the tensor is a view of an input."
        found[source, buffer, taker] = Cut(p.graph.name, giver, taker, tensor, nbytes, reason)
    return sorted(found.values(), key=lambda cut: -cut.bytes)


@remembered
def crossings(p: GroupedGraph) -> tuple[Crossing, ...]:
    """The cuts, the picture and the Source view all read these, so they are found once."""
    return tuple(_crossings(p))


def _crossings(p: GroupedGraph) -> Iterator[Crossing]:
    nodes = p.primitives.nodes
    for number, node in enumerate(nodes):
        for given in node.inputs:
            if p.partition_of.get(given) == p.partition_of.get(number) or node.op in p.removed:
                continue
            for source, user in _ends(p, given, number):
                if (op := producer(nodes[source].op)).op == "call_function":
                    for carried in _carried(p, source, user):
                        yield Crossing((given, number), source, user, op.name, nodes[user].op.name, *carried)


def _carried(p: GroupedGraph, source: int, user: int) -> list[tuple[str, str, int]]:
    """The name, description and bytes of each buffer that takes a node's value to its user."""
    if buffers := p.fuser.buffers_between(p, source, user):
        return [(name, str(spec), spec.nbytes) for name, spec in buffers.items()]
    node = p.primitives.nodes[source]
    tensor = str(node.spec) if node.step or specs_of(node.op) else "no dense tensor"
    return [("", tensor, 0 if _is_input(p, source) else regions_of(p.primitives)[source].nbytes)]


def _is_input(p: GroupedGraph, number: int) -> bool:
    """Or a view of one."""
    return p.primitives.nodes[regions_of(p.primitives)[number].base].op.op != "call_function"


def _ends(p: GroupedGraph, source: int, user: int) -> list[Edge]:
    """Where a boundary runs between an op and its own views, the cut is between that op and what lies beyond them."""
    nodes, op = p.primitives.nodes, p.primitives.nodes[user].op
    if nodes[source].op is not op:
        return [(source, user)]

    def beyond(number: int, side: str) -> list[int]:
        node = nodes[number]
        if node.op is op and number not in p.partition_of and node.step and node.is_view:
            return [far for near in getattr(node, side) for far in beyond(near, side)]
        return [number]

    # An edge between those views and another op's partition is a crossing itself, and must not count twice.
    if source in p.partition_of:
        return [(source, far) for far in beyond(user, "users") if nodes[far].op is op or far not in p.partition_of]
    return [(far, user) for far in beyond(source, "inputs") if far not in p.partition_of]
