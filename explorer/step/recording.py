"""Records one real call: Dynamo says which ops torch.compile would get, and a listener hears all the rest."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import torch

from explorer.capture.call import Call, autocast_state, callable_name, whole_state
from explorer.capture.dynamo.breaks import Breaks
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.dynamo.splitter import Splitter
from explorer.capture.recording.allocations import dense_tensors
from explorer.capture.recording.listener import CallListener
from explorer.capture.recording.rewind import Rewind
from explorer.capture.recording.spent_call import SpentCall
from explorer.capture.state.snapshot import PythonState
from explorer.capture.tracing.tracer import MAX_OPS, too_many_ops
from explorer.errors import ExplorerError
from explorer.graph.origin import Origin
from explorer.primitives.lowered import LoweredCapture, Subject, lower
from explorer.step.assembly import Assembly, Heard, numbered
from explorer.torch_internals.dispatch import unheard
from explorer.torch_internals.dynamo import optimizers_kept
from explorer.torch_internals.fake_cuda import CUDA

_SHAPES_KEPT = 32  # for each of Dynamo's graphs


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
        heard = call.assembly.heard(CUDA if is_pretended else None)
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
        known.append(lowered.named(self.names.setdefault(identity, numbered("forward", len(self.names)))))
        self.calls_of.setdefault(known[-1].name, SpentCall.of(call, backward, lowered.capture.has_effects))
        return known[-1]


class _RecordedCall:
    """Captures each of Dynamo's graphs as it is reached, and then runs it in eager."""

    def __init__(self, recording: Recording, state: PythonState) -> None:
        self._recording = recording
        self.listener, self.breaks = CallListener(state), Breaks()
        self.assembly = Assembly(self.listener, self.breaks)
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

    def _capture(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> str | None:
        """The name of the graph's capture, or None if it has none."""
        try:
            lowered = self._recording.lower(call := Call(graph, inputs, {}), backward=graph.needs_backward)
        except ExplorerError as error:
            self.breaks.add(graph.uncaptured(error))
            return None
        if lowered.name not in self.assembly.captures:
            self.assembly.captures[lowered.name] = lowered
            self._captured_ops += sum(len(each.ops) for each in lowered.graphs.values())
        tensors = dense_tensors(call.tensors[: lowered.capture.inputs] + lowered.capture.strays)
        made = (at for at, tensor in enumerate(tensors) if self.listener.allocations.shared(tensor).made)
        self.assembly.passing[lowered.name].update(made)
        self.breaks.after_graph(lowered.name, graph.ending)
        return lowered.name
