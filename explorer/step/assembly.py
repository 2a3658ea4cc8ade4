"""Puts what a listener heard together with the captures of Dynamo's graphs, as the graphs and runs of a step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx

from explorer.capture.dry.reads import StandIn
from explorer.capture.dynamo.breaks import Break, Breaks
from explorer.capture.dynamo.recompiles import Recompile
from explorer.capture.recording.assumed_backward import with_assumed_backward
from explorer.capture.recording.listener import CallListener, GraphRun, Stretch
from explorer.capture.recording.tape import Tape
from explorer.graph.ops import Graph, device_of, digest
from explorer.graph.runs import Run
from explorer.primitives.lowered import LoweredCapture
from explorer.primitives.support import UNCOMPILED, Verdict
from explorer.step.runs import recorded_runs
from explorer.torch_internals.autograd import input_position


class Heard(NamedTuple):
    """The fields of a step that a recording gives."""

    graphs: Mapping[str, Graph]
    verdicts: Mapping[str, Mapping[fx.Node, Verdict]]
    runs: tuple[Run, ...]
    breaks: tuple[Break, ...]
    fingerprint: str
    recompiles: tuple[Recompile, ...] = ()
    stand_ins: tuple[StandIn, ...] = ()


class Assembly:
    """Whoever records the call fills `captures`, `updates` and `passing`, all by the name of a forward graph."""

    def __init__(self, listener: CallListener, breaks: Breaks) -> None:
        self._listener, self._breaks = listener, breaks
        self.captures: dict[str, LoweredCapture] = {}
        self.updates: dict[str, Graph] = {}  # what eager runs in place of an optimizer's graph
        self.passing: dict[str, set[int]] = defaultdict(set)  # the places of the inputs that the call itself made

    def heard(self, card: torch.device | None, *, assumes_backward: bool) -> Heard:
        """Put together what ran. With a `card`, every tensor is taken to be on it."""
        timeline = self._listener.timeline
        if assumes_backward and not self._listener.heard_backward:
            differentiable = {name for name, lowered in self.captures.items() if len(lowered.graphs) > 1}
            timeline = with_assumed_backward(timeline, differentiable, end=self._listener.allocations.now)
        graphs, verdicts, names = self._graphs(timeline, card)
        device = device_of(graph.device for graph in graphs.values())
        ran = [(item, graphs[name]) for item, name in zip(timeline, names, strict=True) if name]
        runs = recorded_runs(self._listener, ran, None if card else device)
        calls, is_on_gpu = Counter(names), device.type == "cuda"
        graphs = {name: replace(graph, calls=calls[name], has_gpu=is_on_gpu) for name, graph in graphs.items()}
        # Only what is compiled counts, so that a first step, which makes its state, is the same plan as a later one.
        described = [f"{lowered.fingerprint} {calls[name]}" for name, lowered in self.captures.items()]
        fingerprint = digest(described or (graph.fingerprint for graph in graphs.values()))
        return Heard(graphs, verdicts, runs, tuple(map(self._placed, self._breaks.in_order())), fingerprint)

    def _placed(self, found: Break) -> Break:
        """A step that uses no GPU is priced as if all of it were on one."""
        reads_back = (found.origin.file, found.origin.line) in self._listener.reading_lines
        return replace(found, is_on_host=self._listener.allocations.uses_cuda and not reads_back)

    def _graphs(
        self, timeline: list[GraphRun | Stretch], card: torch.device | None
    ) -> tuple[dict[str, Graph], dict[str, Mapping[fx.Node, Verdict]], list[str]]:
        """The graphs in the order that they first ran, their verdicts, and the graph of each item of the timeline."""
        graphs: dict[str, Graph] = {}
        verdicts: dict[str, Mapping[fx.Node, Verdict]] = {}
        taped: dict[Tape, str] = {}
        names = []
        for item in timeline:
            if isinstance(item, Stretch):
                name = taped.setdefault(item.tape, numbered("uncompiled", len(taped)))
                if name not in graphs:
                    graphs[name], causes = item.tape.graph(name, card)
                    verdicts[name] = {op: Verdict(UNCOMPILED, cause) for op, cause in causes.items()}
            elif item.forward is None and item.name not in graphs:
                lowered, passing = self.captures[item.name], self.passing[item.name]
                forward = lowered.graphs[item.name]
                inputs = frozenset(node.name for node in forward.inputs if input_position(node) in passing)
                eager = self.updates.get(item.name, forward.eager)
                graphs |= {**lowered.graphs, item.name: replace(forward, passing_inputs=inputs, eager=eager)}
                verdicts |= lowered.verdicts
                name = item.name
            else:
                name = item.name if item.name in graphs else ""  # a backward of views alone has no graph
            names.append(name)
        return graphs, verdicts, names


def numbered(kind: str, number: int) -> str:
    """`forward`, `forward_1`, `forward_2`"""
    return f"{kind}_{number}" if number else kind
