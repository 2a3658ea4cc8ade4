"""Records one real call: Dynamo says which ops torch.compile would get, and a listener hears all the rest."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from explorer.capture.call import Call, autocast_state, callable_name, whole_state
from explorer.capture.dynamo.breaks import Break, Breaks
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.dynamo.splitter import Splitter
from explorer.capture.recording.allocations import dense_tensors
from explorer.capture.recording.assumed_backward import with_assumed_backward
from explorer.capture.recording.listener import CallListener, GraphRun, Stretch
from explorer.capture.recording.rewind import Rewind
from explorer.capture.recording.spent_call import SpentCall
from explorer.capture.recording.tape import Tape
from explorer.capture.state.snapshot import PythonState
from explorer.capture.tracing.tracer import MAX_OPS, too_many_ops
from explorer.errors import ExplorerError
from explorer.graph.ops import Graph, device_of, digest
from explorer.graph.origin import Origin
from explorer.graph.runs import Run
from explorer.primitives.lowered import LoweredCapture, Subject, lower
from explorer.primitives.support import UNCOMPILED, Verdict
from explorer.torch_internals.autograd import input_position
from explorer.torch_internals.dispatch import unheard
from explorer.torch_internals.dynamo import optimizers_kept
from explorer.torch_internals.fake_cuda import CUDA

_SHAPES_KEPT = 32  # for each of Dynamo's graphs


class Heard(NamedTuple):
    """The fields of a step that a recording gives."""

    graphs: Mapping[str, Graph]
    verdicts: Mapping[str, Mapping[fx.Node, Verdict]]
    runs: tuple[Run, ...]
    breaks: tuple[Break, ...]
    fingerprint: str


class Recording:
    """Runs the subject's Python under Dynamo, and keeps a capture of each graph that it meets."""

    def __init__(self, subject: Subject, names: Mapping[str, str] | None = None) -> None:
        self.splitter, self._subject = Splitter(subject.fn), subject
        self.autocast, self.grad_enabled = autocast_state(), torch.is_grad_enabled()
        self.names = dict(names or {})  # by the graph's fingerprint, and its place among those that share it
        self._lines: dict[str, list[list[Origin]]] = defaultdict(list)  # what tells those apart
        self.calls_of: dict[str, SpentCall] = {}  # by the name of the forward graph
        self._captures: dict[Any, deque[LoweredCapture]] = defaultdict(lambda: deque(maxlen=_SHAPES_KEPT))

    def call_once(self) -> Heard:
        """Make the one real call. Afterwards `rewind` has the Python state as the call found it."""
        subject = self._subject
        state = whole_state(subject.fn, subject.args, subject.kwargs)
        call = _RecordedCall(self, state)
        try:
            with optimizers_kept(), call.listener:
                result = self.splitter.call(subject.args, subject.kwargs, call.run_graph, call.breaks.add)
                call.listener.allocations.tick()
        finally:
            call.listener.close()
        self.rewind = Rewind(state)
        if call.is_too_large:
            raise ExplorerError(too_many_ops())
        if not call.listener.timeline:
            raise ExplorerError(f"{callable_name(subject.fn)} ran no tensor op that does work, so it has no graph.")
        is_pretended = subject.card and not call.listener.allocations.uses_cuda
        heard = call.heard(CUDA if is_pretended else None)
        del result  # its memory counts to the end
        return heard

    def lower(self, call: Call, *, backward: bool, recompute: bool = True) -> LoweredCapture:
        """The capture of one of Dynamo's graphs that fits `call`. A graph that was not recorded gets a new name."""
        known = self._captures[call.fn]
        for lowered in known:
            if lowered.fits(Call(call.fn, call.args, call.kwargs, lowered.seen)):
                return lowered
        lowered = lower(call, backward=backward, recompute=recompute, card=self._subject.card)
        lines, alike = list(lowered.graphs["forward"].origins.values()), self._lines[lowered.fingerprint]
        if lines not in alike:
            alike.append(lines)
        identity = f"{lowered.fingerprint} {alike.index(lines)}"  # another process may see other lines
        known.append(lowered.named(self.names.setdefault(identity, _numbered("forward", len(self.names)))))
        self.calls_of.setdefault(known[-1].name, SpentCall.of(call, backward, lowered.capture.has_effects))
        return known[-1]


class _RecordedCall:
    """Captures each of Dynamo's graphs as it is reached, and then runs it in eager."""

    def __init__(self, recording: Recording, state: PythonState) -> None:
        self._recording = recording
        self.listener = CallListener(state)
        self._captures: dict[str, LoweredCapture] = {}
        self._passing: dict[str, set[int]] = defaultdict(set)  # the places of the inputs that the call itself made
        self.breaks = Breaks()
        self._captured_ops = 0

    @property
    def is_too_large(self) -> bool:
        return self._captured_ops + self.listener.op_count > MAX_OPS

    def run_graph(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> Any:
        with unheard():  # a call that is too large still goes on to its end: half a step would be damage
            name = None if self.is_too_large else self._capture(graph, inputs)
        if name:
            return self.listener.run_compiled(name, graph, inputs)
        with self.listener.in_uncaptured_graph():
            return graph(*inputs)

    def heard(self, card: torch.device | None) -> Heard:
        """Put together what ran. With a `card`, every tensor is taken to be on it."""
        timeline = self.listener.timeline
        observed = len(timeline)
        if not self.listener.heard_backward:
            differentiable = {name for name, lowered in self._captures.items() if len(lowered.graphs) > 1}
            timeline = with_assumed_backward(timeline, differentiable, end=self.listener.allocations.now)
        graphs, verdicts, names = self._graphs(timeline, card)
        device = device_of(graph.device for graph in graphs.values())
        held = self.listener.allocations.shared_bytes(lambda own: bool(card) or own == device)
        places = {item: at for at, item in enumerate(item for item, name in zip(timeline, names, strict=True) if name)}
        runs = []
        for at, (item, name) in enumerate(zip(timeline, names, strict=True)):
            if isinstance(item, Stretch):
                runs.append(Run(name, max(held[item.start : item.end + 1]), is_assumed=at >= observed))
            elif name:
                forward = places[item.forward] if item.forward else None
                runs.append(Run(name, held[item.start], forward, is_assumed=at >= observed))
        calls, is_on_gpu = Counter(names), device.type == "cuda"
        graphs = {name: replace(graph, calls=calls[name], has_gpu=is_on_gpu) for name, graph in graphs.items()}
        # Only what is compiled counts, so that a first step, which makes its state, is the same plan as a later one.
        described = [f"{lowered.fingerprint} {calls[name]}" for name, lowered in self._captures.items()]
        fingerprint = digest(described or (graph.fingerprint for graph in graphs.values()))
        return Heard(graphs, verdicts, tuple(runs), tuple(self.breaks.in_order()), fingerprint)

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
                name = taped.setdefault(item.tape, _numbered("uncompiled", len(taped)))
                if name not in graphs:
                    graphs[name], causes = item.tape.graph(name, card)
                    verdicts[name] = {op: Verdict(UNCOMPILED, cause) for op, cause in causes.items()}
            elif item.forward is None and item.name not in graphs:
                lowered, passing = self._captures[item.name], self._passing[item.name]
                forward = lowered.graphs[item.name]
                inputs = frozenset(node.name for node in forward.inputs if input_position(node) in passing)
                graphs |= {**lowered.graphs, item.name: replace(forward, passing_inputs=inputs)}
                verdicts |= lowered.verdicts
                name = item.name
            else:
                name = item.name if item.name in graphs else ""  # a backward of views alone has no graph
            names.append(name)
        return graphs, verdicts, names

    def _capture(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> str | None:
        """The name of the graph's capture, or None if it has none."""
        try:
            lowered = self._recording.lower(call := Call(graph, inputs, {}), backward=graph.needs_backward)
        except ExplorerError as error:
            self.breaks.add(graph.uncaptured(error))
            return None
        if lowered.name not in self._captures:
            self._captures[lowered.name] = lowered
            self._captured_ops += sum(len(each.ops) for each in lowered.graphs.values())
        tensors = dense_tensors(call.tensors[: lowered.capture.inputs] + lowered.capture.strays)
        made = (at for at, tensor in enumerate(tensors) if self.listener.allocations.shared(tensor).made)
        self._passing[lowered.name].update(made)
        self.breaks.after_graph(lowered.name, graph.ending)
        return lowered.name


def _numbered(kind: str, number: int) -> str:
    """`forward`, `forward_1`, `forward_2`"""
    return f"{kind}_{number}" if number else kind
