"""The grouping that Inductor gives a program under each set of options, worked out once."""

from __future__ import annotations

import itertools
import threading
import warnings

from explorer.capture.call import Call, autocasting
from explorer.capture.recording.spent_call import SpentCall
from explorer.capture.tracing.inductor_trace import through_inductor
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.partition.inductor.grouped import grouped_graphs
from explorer.partition.inductor_options import Options
from explorer.partition.partitioner import collector_paused, partition
from explorer.partition.rules import Rules
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.lowered import lower_subject
from explorer.progress import Progress
from explorer.step.step import Step

_REPORTS, _BACKWARD_REPORTS = 6, 3  # how often one compilation reports


class InductorPlans:
    def __init__(self, step: Step) -> None:
        self._step = step
        self.known: dict[Options, Grouping] = {}
        self._lock = threading.Lock()

    def grouping(self, options: Options, progress: Progress | None = None) -> Grouping:
        with self._lock:
            if options not in self.known:
                self.known[options] = self._scheduled(options, progress)
            return self.known[options]

    @collector_paused()
    def _scheduled(self, options: Options, progress: Progress | None) -> Grouping:
        step, reports, graphs = self._step, itertools.count(), dict[str, GroupedGraph]()
        if step.device.type == "meta":
            raise ExplorerError('Inductor compiles for a device, and meta is none. Capture with a card: gpu="H100".')
        compiled = [graph for graph in step.graphs.values() if graph.is_compiled]
        total = sum(_BACKWARD_REPORTS if graph.is_backward else _REPORTS for graph in compiled)

        def report(text: str) -> None:
            if progress:
                progress(min(next(reports), total), total, f"Inductor: {text[0].lower()}{text[1:]}")

        for name, spent in self._calls().items():
            with autocasting(spent.autocast):
                traced = through_inductor(
                    spent.again(),
                    backward=spent.backward,
                    card=step.subject.card,
                    options=dict(options),
                    report=report,
                )
            sides = {side: name.replace("forward", side) for side in ("forward", "backward")}
            unfused = {side: self._unfused(each) for side, each in sides.items() if each in step.graphs}
            graphs |= grouped_graphs(traced, unfused, options, lambda name, other: self.grouping(other).graphs[name])
        in_order = {
            name: graphs[name] if graph.is_compiled else partition(graph, step.verdicts[name], Rules())
            for name, graph in step.graphs.items()
            if name in graphs or not graph.is_compiled
        }
        return Grouping(step, Rules(), in_order, inductor=options)

    def _calls(self) -> dict[str, SpentCall]:
        step, lowered, subject = self._step, self._step.whole, self._step.subject
        if step.recording:
            return {name: spent for name, spent in step.recording.calls_of.items() if name in step.graphs}
        assert lowered
        with autocasting(lowered.autocast), warnings.catch_warnings(action="ignore", category=ExplorerWarning):
            call = Call(subject.fn, subject.args, subject.kwargs, lowered.seen)
            if call.key != lowered.key and lower_subject(subject).fingerprint != lowered.fingerprint:
                raise ExplorerError(
                    "The program no longer gives the ops that were captured, and Inductor has to trace it again. "
                    "Its code, mode (train or eval), inputs or torch's settings have changed since. Capture it again."
                )
        return {"forward": SpentCall(subject.fn, subject.args, subject.kwargs, subject.backward, lowered.autocast)}

    def _unfused(self, name: str) -> GroupedGraph:
        return GroupedGraph(PrimitiveGraph(self._step.graphs[name], {}), self._step.verdicts[name], Rules(), ())
