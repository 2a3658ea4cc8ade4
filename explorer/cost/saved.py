"""The memory that forward keeps for backward."""

from __future__ import annotations

from dataclasses import dataclass

from explorer.graph.ops import Graph, is_view, producer, specs_of
from explorer.partition.grouping import Grouping
from explorer.wording import format_bytes


@dataclass(frozen=True)
class Saved:
    """A tensor that `graph` keeps for backward. `is_input` marks an input or a view of one, which adds no memory."""

    name: str
    spec: str
    bytes: int
    is_input: bool
    graph: str = "forward"

    def __str__(self) -> str:
        name = self.name if self.graph == "forward" else f"{self.name} in {self.graph}"
        return f"{name}: {self.spec}, {format_bytes(self.bytes)}{' (an input)' if self.is_input else ''}"


def saved_tensors(forward: Graph) -> list[Saved]:
    saved = []
    for node in forward.saved:
        base = op = producer(node)
        while is_view(base):
            base = producer(base.all_input_nodes[0])
        name = forward.input_labels.get(op.name, op.name)
        is_input = base.op != "call_function"
        saved += [Saved(name, str(spec), spec.nbytes, is_input, forward.name) for spec in specs_of(node)]
    return saved


def all_saved(grouping: Grouping) -> list[Saved]:
    return [tensor for p in grouping.graphs.values() if not p.graph.is_backward for tensor in saved_tensors(p.graph)]
