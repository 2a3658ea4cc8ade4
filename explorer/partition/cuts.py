"""The edges at which a partition ends, and what each costs."""

from __future__ import annotations

from dataclasses import dataclass

from explorer.capture.graph import producer, specs_of
from explorer.partition.partitioner import Partitioning
from explorer.partition.reasons import edge_reason
from explorer.partition.traffic import regions_of
from explorer.partition.wording import format_bytes


@dataclass(frozen=True)
class Cut:
    """`bytes` go through memory because of this cut. A view of an input costs none: it is in memory already."""

    graph: str
    producer: str
    consumer: str
    tensor: str
    bytes: int
    reason: str

    def __str__(self) -> str:
        return f"{self.producer} → {self.consumer}, {self.tensor}, {format_bytes(self.bytes)}. {self.reason}"


def cuts(p: Partitioning) -> list[Cut]:
    """Every edge between two ops that enters or leaves a partition, costliest first."""
    nodes, regions = p.primitives.nodes, regions_of(p)
    found: dict[tuple[int, str], Cut] = {}
    for user, node in enumerate(nodes):
        for source in node.inputs:
            if p.partition_of.get(source) == p.partition_of.get(user) or (source, node.op.name) in found:
                continue
            op = producer(nodes[source].op)
            if op is node.op or op.op != "call_function":
                continue
            reason, nbytes = edge_reason(p, source, user), regions[source].nbytes
            if nodes[regions[source].base].op.op != "call_function":
                reason, nbytes = f"{reason} The cut costs nothing, since the tensor is a view of an input.", 0
            tensor = str(nodes[source].spec) if nodes[source].step or specs_of(nodes[source].op) else "no dense tensor"
            found[source, node.op.name] = Cut(p.graph.name, op.name, node.op.name, tensor, nbytes, reason)
    return sorted(found.values(), key=lambda cut: -cut.bytes)
