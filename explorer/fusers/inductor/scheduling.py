"""Has Inductor schedule each compiled graph of a step."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

from explorer.capture.call import Call, autocasting
from explorer.capture.dry.run import dry_run_again
from explorer.capture.recording.spent_call import SpentCall
from explorer.collector import collector_paused
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.fusers.inductor.grouped import grouped_graphs
from explorer.fusers.inductor.trace import through_inductor
from explorer.fusers.uncompiled import uncompiled
from explorer.graph.ops import backward_name
from explorer.partition.grouping import Fuser, GroupedGraph
from explorer.progress import Progress
from explorer.step.step import Step

_REPORTS, _BACKWARD_REPORTS = 6, 3  # how often one compilation reports


@collector_paused()
def scheduled(
    step: Step, fuser: Fuser, config: Mapping[str, Any], progress: Progress | None
) -> dict[str, GroupedGraph]:
    if step.device.type == "meta":
        raise ExplorerError('Inductor compiles for a device, and meta is none. Capture with a card: gpu="H100".')
    compiled = [graph for graph in step.graphs.values() if graph.is_compiled]
    reports, total = itertools.count(), sum(_BACKWARD_REPORTS if each.is_backward else _REPORTS for each in compiled)

    def report(text: str) -> None:
        if progress:
            progress(min(next(reports), total), total, f"Inductor: {text[0].lower()}{text[1:]}")

    graphs: dict[str, GroupedGraph] = {}
    for name, graph in step.graphs.items():
        if not graph.is_compiled:
            graphs[name] = uncompiled(graph, step.verdicts[name])
        elif not graph.is_backward:
            with dry_run_again(step.subject.card), autocasting((spent := _call_of(step, name)).autocast):
                traced = through_inductor(
                    spent.again(), backward=spent.backward, card=step.subject.card, options=config, report=report
                )
            sides = {"forward": name, "backward": backward_name(name)}
            unfused = {
                side: GroupedGraph.without_partitions(step.graphs[each], step.verdicts[each], fuser)
                for side, each in sides.items()
                if each in step.graphs
            }
            graphs |= grouped_graphs(traced, unfused, fuser)
    return graphs


def _call_of(step: Step, forward: str) -> SpentCall:
    """The call that gave a graph, which Inductor traces again in its own way."""
    if step.recording:
        return step.recording.calls_of[forward]
    subject, lowered = step.subject, step.whole
    assert lowered
    with autocasting(step.autocast), warnings.catch_warnings(action="ignore", category=ExplorerWarning):
        call = Call(subject.fn, subject.args, subject.kwargs, lowered.seen)
        if call.key != lowered.key and Step.capture(subject).fingerprint != step.fingerprint:
            raise ExplorerError(
                "The program no longer gives the ops that were captured, and Inductor has to trace it again. "
                "Its code, mode (train or eval), inputs or torch's settings have changed since. Capture it again."
            )
    return SpentCall(subject.fn, subject.args, subject.kwargs, subject.backward, step.autocast)
