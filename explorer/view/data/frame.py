"""A frame: all that the canvas shows before anything is selected, ready for JSON."""

from __future__ import annotations

from collections import Counter
from typing import Any

from explorer.cost.saved import saved_tensors
from explorer.explain.cuts import Cut
from explorer.explain.diff import Diff
from explorer.graph.ops import producer
from explorer.partition.rules import SELECTORS, Rules, settings_of
from explorer.view.data.summary import legend_of, summary_of
from explorer.view.graph.compose import compose, kinds_of
from explorer.view.graph.folding import Folding
from explorer.view.graph.layout import lay_out
from explorer.view.graph.outline import main_ops
from explorer.view.graph.scene import Box, Node, Scene
from explorer.view.graph.survey import Survey
from explorer.view.graph.svg import draw
from explorer.wording import counted, format_bytes, format_seconds

MAX_CUTS = 100
MAX_SAVED = 300

Json = dict[str, Any]


def plan_part(survey: Survey) -> Json:
    """What does not depend on the folding."""
    plan, row = survey.plan, survey.row
    clock = "kernel time" if row and row.kernel else "wall time"
    return {
        "name": plan.program.name,
        "graph": survey.name,
        "forward": survey.graph.forward_name,
        "settings": editable(plan.rules),
        "expression": repr(plan.rules),
        "summary": summary_of(survey),
        "hasTimings": survey.timings is not None,
        "legend": legend_of(survey),
        "isSmall": survey.outline.is_small,
        "hasState": any(end.is_state for end in survey.outline.flow.ends),
        "partitions": [_partition_row(survey, id_) for id_ in range(len(survey.partitioning.partitions))],
        "cuts": [cut_entry(cut) for cut in survey.cuts[:MAX_CUTS]],
        "cutCount": len(survey.cuts),
        "saved": _saved(survey),
        "measured": f"Each partition's {clock}: {row.executor} executor, {survey.timings.hardware}"
        if survey.timings and row and survey.measured
        else None,
    }


def change_part(diff: Diff | None, survey: Survey) -> Json:
    if diff is None:
        return {"change": None, "moved": []}
    scope = f", {survey.scope}" if survey.scope else ""
    return {"change": f"Since the last change{scope}: {diff}", "moved": list(diff.moved[survey.name])}


def picture_of(survey: Survey, folding: Folding, shows_state: bool) -> Json:
    scene = compose(survey, folding, shows_state)
    layout = lay_out(scene)
    return {
        "svg": draw(scene, layout, interactive=True),
        "width": layout.width,
        "height": layout.height,
        "items": _items(scene),
        "cuts": [edge.cut for edge in scene.edges],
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


def modules_of(survey: Survey, partition: int) -> list[str]:
    """The one with the most ops first."""
    origins = (survey.graph.origins.get(op.name) for op in main_ops(survey.partitioning.partition_ops[partition]))
    return [name for name, _ in Counter(origin.module for origin in origins if origin and origin.module).most_common()]


def _items(scene: Scene) -> list[Json]:
    parents = {child: box.key for box in scene.boxes for child in box.children}
    items = []
    for item in scene.root.walk():
        own: Json = {"key": item.key, "kind": item.kind, "title": item.title, "partition": item.partition}
        own |= {"parent": parents.get(item), "isBox": isinstance(item, Box), "ops": [], "partitions": []}
        if isinstance(item, Node):
            ids = item.partitions or ([] if item.partition is None else [item.partition])
            own |= {"ops": item.ops, "partitions": ids, "far": item.far, "hint": item.kind == "end" and item.hint}
        items.append(own)
    return items


def _partition_row(survey: Survey, id_: int) -> Json:
    ops, seconds = survey.partitioning.partition_ops[id_], survey.seconds(id_)
    eager, fused = survey.plan.traffic().partitions[survey.name, id_]
    return {
        "id": id_,
        "ops": [op.name for op in ops],
        "count": len(ops),
        "kinds": kinds_of(ops),
        "module": next(iter(modules_of(survey, id_)), ""),
        "saves": eager - fused,
        "savesText": format_bytes(eager - fused),
        "seconds": seconds or 0,
        "secondsText": format_seconds(seconds) if seconds else "",
        "fellBack": survey.fell_back(id_),
    }


def _saved(survey: Survey) -> Json | None:
    forward = survey.forward.graph
    if not any(
        p.graph.is_backward and p.graph.forward_name == forward.name for p in survey.plan._grouping.graphs.values()
    ):
        return None
    pairs = zip(saved_tensors(forward), forward.saved, strict=True)
    saved = sorted(pairs, key=lambda pair: (pair[0].is_input, -pair[0].bytes))
    extra = sum(tensor.bytes for tensor, _ in saved if not tensor.is_input)
    recompute = survey.plan.program._captured.subject.recompute
    keeper, tensors = forward.name.capitalize(), counted(len(saved), "tensor")
    kept = f"{keeper} keeps {tensors} for backward, {format_bytes(extra)} beyond its inputs."
    rest = "Backward recomputes what is cheap; recompute=False saves that too." if recompute else "None is recomputed."
    return {
        "summary": f"{kept} {rest}",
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
