"""The steps of the replay, ready for JSON."""

from __future__ import annotations

from explorer.view.data.overview import Json
from explorer.view.graph.shown import ShownGraph

OPENING = "The partitioner walks from the last op to the first, and merges each with its users if it can."


def replay_step(shown: ShownGraph, count: int) -> Json:
    """Step `count`, with the tags that every op bears after it."""
    count = min(count, len(shown.steps))
    tags = {op: tags for step in shown.steps[:count] for op, tags in step.tags.items()}
    return step_change(shown, count) | {"count": count, "total": len(shown.steps), "tags": tags}


def step_change(shown: ShownGraph, count: int) -> Json:
    """Step `count`, with only the tags that it changes."""
    if not count:
        return {"kind": None, "text": OPENING, "ops": [], "path": [], "tags": {}}
    step = shown.steps[count - 1]
    text = f"{step.sentence} {step.effect}".strip()
    return {"kind": step.kind, "text": text, "ops": step.ops, "path": step.path, "tags": step.tags}
