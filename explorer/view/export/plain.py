"""A grouping as plain data."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.cost.saved import all_saved
from explorer.cost.traffic import traffic
from explorer.explain.cuts import cuts
from explorer.graph.ops import is_view, producer, specs_of, target_name
from explorer.partition.grouping import GroupedGraph, Grouping


def grouping_dict(grouping: Grouping) -> dict[str, Any]:
    return {
        "format": 1,
        "name": grouping.name,
        **{"rules": None, "inductor": None} | grouping.fuser.described(),
        "gpu": grouping.card and grouping.card.name,
        "grouping": grouping.digest,
        "graphs": {name: graph_dict(p) for name, p in grouping.graphs.items()},
        "breaks": list(map(break_dict, grouping.breaks)),
        "saved": [asdict(tensor) for tensor in all_saved(grouping)],
    }


def break_dict(graph_break: Break) -> dict[str, Any]:
    return {"source": graph_break.source, "reason": graph_break.reason, "after": graph_break.after}


def graph_dict(p: GroupedGraph) -> dict[str, Any]:
    predicted = traffic(p)
    return {
        "inputs": [
            {"name": node.name, "label": p.graph.input_labels[node.name], "shapes": _shapes(node)}
            for node in p.graph.inputs
        ],
        "ops": [_op_dict(p, op) for op in p.graph.ops],
        "partitions": [_partition_dict(p, id_) for id_ in range(len(p.partitions))],
        "cuts": [asdict(cut) for cut in cuts(p)],
        "predicted_bytes": {
            "eager": predicted.eager,
            "fused": predicted.fused,
            "floor": predicted.floor,
            "partitions": [{"eager": eager, "fused": fused} for eager, fused in predicted.partitions.values()],
        },
    }


def _partition_dict(p: GroupedGraph, id_: int) -> dict[str, Any]:
    return {"id": id_, "ops": [op.name for op in p.partition_ops[id_]], **p.fuser.partition_entries(p, id_)}


def _op_dict(p: GroupedGraph, op: fx.Node) -> dict[str, Any]:
    origin = p.graph.origins.get(op.name)
    entry = {
        "name": op.name,
        "target": target_name(op),
        "support": p.verdicts[op].support,
        "partitions": list(p.partitions_with(op)),
        "reason": p.fuser.reason_for(p, op),
        "source": str(origin) if origin else None,
        "module": origin.module if origin else "",
        "inputs": list(dict.fromkeys(producer(node).name for node in op.all_input_nodes)),
        "shapes": _shapes(op),
        "is_view": is_view(op),
        "primitives": p.fuser.primitive_names(p, op),
    }
    return entry | {"forward_op": p.graph.forward_ops.get(op.name)} if p.graph.is_backward else entry


def _shapes(node: fx.Node) -> list[str]:
    return [str(spec) for spec in specs_of(node)]
