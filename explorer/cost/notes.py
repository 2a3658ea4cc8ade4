"""What a reader must know to trust a prediction."""

from __future__ import annotations

import re
from collections.abc import Sequence

from explorer.cost.flex_work import flex_notes
from explorer.cost.pricing import Priced
from explorer.cost.timeline import CUDNN_PLAN_SECONDS, is_planned_at_every_step
from explorer.cost.unpriced import unpriced_in, unpriced_notes
from explorer.graph.ops import kind_name
from explorer.partition.grouping import Grouping
from explorer.step.step import Step
from explorer.wording import counted, format_seconds, listed

_SHARE_NOTED = 0.05
_RECOMPILES_NOTED = 5
_DIFFERS_ON_A_GPU = re.compile("attention|safe_softmax|bernoulli|dropout|_norm")
_NO_CARD = (
    "These ops were not traced for a GPU, where attention, dropout and norms differ. "
    "For a GPU's own ops, capture with gpu=, or record in a dry run or on a GPU."
)
_CUDNN_PLANS = (
    f"The wall time includes {format_seconds(CUDNN_PLAN_SECONDS)} in which cuDNN's attention makes a plan for the "
    "cache's new length. That was measured on an H100's host. A length that it has met before costs nothing."
)
_UNKNOWN_CARD = "The program's own GPU is not a known card. `python -m explorer.calibrate` measures it."


def notes_on(grouping: Grouping, launched: Sequence[Priced]) -> list[str]:
    step = grouping.step
    notes = [*unpriced_notes(unpriced_in(launched)), *_uncompiled(grouping, launched), *_card(grouping)]
    notes += flex_notes(each.subject for each in launched)
    if any(map(is_planned_at_every_step, launched)):
        notes.append(_CUDNN_PLANS)
    if (loading := step.usage.loading) and loading.seconds > _SHARE_NOTED * sum(each.seconds for each in launched):
        notes.append(
            f"Data loading is not in the wall time. It took {format_seconds(loading.seconds)} a step on this machine, "
            "in one process."
        )
    return [*notes, *_recompiles(step), *_stand_ins(step)]


def _uncompiled(grouping: Grouping, launched: Sequence[Priced]) -> list[str]:
    """Says how much of the plan's kernel time no fuser can change, if that is worth knowing."""
    outside = [each for each in launched if not grouping.graphs[each.group.graph].graph.is_compiled]
    share = sum(each.seconds for each in outside) / (sum(each.seconds for each in launched) or 1)
    if share < _SHARE_NOTED:
        return []
    return [
        f"Not compiled: {counted(len(outside), 'op')} outside Dynamo's graphs, with {share:.0%} of the kernel time."
    ]


def _card(grouping: Grouping) -> list[str]:
    graphs = [p.graph for p in grouping.graphs.values()]
    if any(graph.device.type == "cuda" for graph in graphs):
        return [] if grouping.card else [_UNKNOWN_CARD]
    return [_NO_CARD] if any(_DIFFERS_ON_A_GPU.search(kind_name(op)) for graph in graphs for op in graph.ops) else []


def _recompiles(step: Step) -> list[str]:
    notes = [str(each) for each in step.recompiles[:_RECOMPILES_NOTED]]
    if len(step.recompiles) > len(notes):
        notes.append(f"{counted(len(step.recompiles) - len(notes), 'more guard')} made it recompile.")
    return notes


def _stand_ins(step: Step) -> list[str]:
    notes, checks = [], [each for each in step.stand_ins if each.checks_overflow]
    if checks:
        notes.append(
            f"The GradScaler at {checks[0].source} branches on whether gradients overflow. Here none does, as in "
            "nearly every step of a real run."
        )
    for use, outcome in (("branch", "may go the other way"), ("shape", "may have another size")):
        if sources := [each.source for each in step.stand_ins if each.use == use and each not in checks]:
            notes.append(
                f"A {use} rests on a stand-in for a value that was not computed, at {listed(sources)}. "
                f"A real run {outcome}."
            )
    return notes
