"""The overview: all that the canvas shows before anything is selected, ready for JSON."""

from __future__ import annotations

from collections import Counter
from typing import Any

from explorer.cost.saved import saved_tensors
from explorer.cost.traffic import traffic
from explorer.explain.cuts import Cut
from explorer.graph.ops import Graph, producer
from explorer.partition.grouping import Fuser
from explorer.partition.rules import SELECTORS, Rules, settings_of
from explorer.remembered import remembered
from explorer.view.data.summary import legend_of, summary_of
from explorer.view.graph.compose import compose, kinds_of
from explorer.view.graph.diagram import Box, Diagram, Node
from explorer.view.graph.folding import Folding
from explorer.view.graph.layout import lay_out
from explorer.view.graph.outline import main_ops
from explorer.view.graph.shown import ShownGraph
from explorer.view.graph.svg import draw
from explorer.wording import counted, format_bytes, format_seconds

MAX_CUTS = 100
MAX_SAVED = 300

Json = dict[str, Any]


def plan_part(shown: ShownGraph) -> Json:
    """What does not depend on the folding."""
    grouping, row = shown.grouping, shown.row
    clock = "kernel time" if row and row.kernel else "wall time"
    return {
        "name": grouping.name,
        "graph": shown.name,
        "forward": shown.graph.forward_name,
        "partitionCounts": {name: len(p.partitions) for name, p in grouping.graphs.items()},
        "settings": editable(grouping.fuser.rules or Rules()),
        "expression": grouping.fuser.expression,
        "fuser": fuser_entry(grouping.fuser) | {"title": grouping.title},
        "graphFuser": fuser_entry(shown.partitioning.fuser),  # another, where the graph is not compiled
        "digest": grouping.digest,
        "summary": summary_of(shown),
        "hasTimings": shown.timings is not None,
        "run": row and row.wall.median,  # tells one run from the next, whose rounded times may be the same
        "legend": legend_of(shown),
        "isSmall": shown.outline.is_small,
        "hasState": any(end.is_state for end in shown.outline.flow.ends),
        "partitions": [_partition_row(shown, id_) for id_ in range(len(shown.partitioning.partitions))],
        "cuts": [cut_entry(cut) for cut in shown.cuts[:MAX_CUTS]],
        "cutCount": len(shown.cuts),
        "saved": _saved(shown),
        "measured": f"Each partition's {clock}: {row.executor} executor, {shown.timings.hardware}"
        if shown.timings and row and shown.measured
        else None,
    }


def fuser_entry(fuser: Fuser) -> Json:
    abilities = {"hasRules": fuser.rules is not None, "hasReplay": fuser.has_replay}
    toggles = [{"name": name, **toggle._asdict()} for name, toggle in fuser.toggles.items()]
    return {
        "name": fuser.name,
        "options": fuser.options,
        "labels": fuser.labels._asdict(),
        "toggles": toggles,
        **abilities,
    }


def picture_of(shown: ShownGraph, folding: Folding, shows_state: bool) -> Json:
    diagram = compose(shown, folding, shows_state)
    layout = lay_out(diagram)
    return {
        "svg": draw(diagram, layout, interactive=True),
        "width": layout.width,
        "height": layout.height,
        "items": _items(diagram),
        "cuts": [edge.cut for edge in diagram.edges],
    }


def editable(rules: Rules) -> Json:
    return {name: [] for name in SELECTORS} | settings_of(rules)


def cut_entry(cut: Cut) -> Json:
    size = format_bytes(cut.bytes)
    return {
        "producer": cut.producer,
        "consumer": cut.consumer,
        "tensor": cut.tensor,
        "size": size,
        "reason": cut.reason,
    }


def modules_of(shown: ShownGraph, partition: int) -> list[str]:
    """The one with the most ops first."""
    origins = (shown.graph.origins.get(op.name) for op in main_ops(shown.partitioning.partition_ops[partition]))
    return [name for name, _ in Counter(origin.module for origin in origins if origin and origin.module).most_common()]


def _items(diagram: Diagram) -> list[Json]:
    parents = {child: box.key for box in diagram.boxes for child in box.children}
    items = []
    for item in diagram.root.walk():
        own: Json = {"key": item.key, "kind": item.kind, "title": item.title, "partition": item.partition}
        own |= {"parent": parents.get(item), "isBox": isinstance(item, Box), "ops": [], "partitions": []}
        if isinstance(item, Node):
            ids = item.partitions or ([] if item.partition is None else [item.partition])
            own |= {"ops": item.ops, "partitions": ids, "far": item.far, "hint": item.kind == "end" and item.hint}
        items.append(own)
    return items


def _partition_row(shown: ShownGraph, id_: int) -> Json:
    ops, seconds = shown.partitioning.partition_ops[id_], shown.seconds(id_)
    eager, fused = traffic(shown.partitioning).partitions[id_]
    return {
        "id": id_,
        "ops": [op.name for op in ops],
        "count": len(ops),
        "kinds": kinds_of(ops),
        "module": next(iter(modules_of(shown, id_)), ""),
        "saves": eager - fused,
        "savesText": format_bytes(eager - fused),
        "seconds": seconds or 0,
        "secondsText": format_seconds(seconds) if seconds else "",
        "fellBack": shown.fell_back(id_),
    }


def _saved(shown: ShownGraph) -> Json | None:
    forward = shown.forward.graph
    if not any(p.graph.is_backward and p.graph.forward_name == forward.name for p in shown.grouping.graphs.values()):
        return None
    kept = _kept_by(forward)
    return kept | {"summary": f"{kept['summary']} {shown.grouping.fuser.saving_note(shown.grouping.step)}"}


@remembered
def _kept_by(forward: Graph) -> Json:
    pairs = zip(saved_tensors(forward), forward.saved, strict=True)
    saved = sorted(pairs, key=lambda pair: (pair[0].is_input, -pair[0].bytes))
    extra = sum(tensor.bytes for tensor, _ in saved if not tensor.is_input)
    keeper, tensors = forward.name.capitalize(), counted(len(saved), "tensor")
    return {
        "summary": f"{keeper} keeps {tensors} for backward, {format_bytes(extra)} beyond its inputs.",
        "count": len(saved),
        "tensors": [
            {
                "name": tensor.name,
                "op": producer(node).name if producer(node).op == "call_function" else None,
                "spec": str(tensor.spec),
                "size": "input" if tensor.is_input else format_bytes(tensor.bytes),
            }
            for tensor, node in saved[:MAX_SAVED]
        ],
    }
