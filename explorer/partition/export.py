"""A partitioning as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from torch import fx

from explorer.capture.breaks import Break
from explorer.capture.graph import Graph, is_view, producer, specs_of, target_name
from explorer.partition.cuts import cuts
from explorer.partition.partitioner import Partitioning
from explorer.partition.reasons import primitive_names, reason_for
from explorer.partition.traffic import traffic
from explorer.partition.wording import format_bytes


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


def break_dict(graph_break: Break) -> dict[str, Any]:
    return {"source": graph_break.source, "reason": graph_break.reason, "after": graph_break.after}


def graph_dict(p: Partitioning) -> dict[str, Any]:
    predicted = traffic(p)
    return {
        "inputs": [
            {"name": node.name, "label": p.graph.input_labels[node.name], "shapes": _shapes(node)}
            for node in p.graph.inputs
        ],
        "ops": [_op_dict(p, op) for op in p.graph.ops],
        "partitions": [{"id": id_, "ops": [op.name for op in ops]} for id_, ops in enumerate(p.partition_ops)],
        "cuts": [asdict(cut) for cut in cuts(p)],
        "predicted_bytes": {
            "eager": predicted.eager,
            "fused": predicted.fused,
            "floor": predicted.floor,
            "partitions": [{"eager": eager, "fused": fused} for eager, fused in predicted.partitions.values()],
        },
    }


def _op_dict(p: Partitioning, op: fx.Node) -> dict[str, Any]:
    origin = p.graph.origins.get(op.name)
    entry = {
        "name": op.name,
        "target": target_name(op),
        "support": p.verdicts[op].support,
        "partitions": p.partitions_with(op),
        "reason": reason_for(p, op),
        "source": str(origin) if origin else None,
        "module": origin.module if origin else "",
        "inputs": list(dict.fromkeys(producer(node).name for node in op.all_input_nodes)),
        "shapes": _shapes(op),
        "is_view": is_view(op),
        "primitives": primitive_names(p, op),
    }
    return entry | {"forward_op": p.graph.forward_ops.get(op.name)} if p.graph.is_backward else entry


def _shapes(node: fx.Node) -> list[str]:
    return [str(spec) for spec in specs_of(node)]
