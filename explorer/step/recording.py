"""Records one real call: Dynamo says which ops torch.compile would get, and a listener hears all the rest."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from explorer.capture.call import Call, autocast_state, callable_name, whole_state
from explorer.capture.dry.reads import StandIn
from explorer.capture.dry.run import DryRun
from explorer.capture.dynamo.as_written import OwnCompiles
from explorer.capture.dynamo.breaks import Breaks
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.dynamo.recompiles import Recompiles
from explorer.capture.dynamo.splitter import Splitter
from explorer.capture.recording.allocations import dense_tensors
from explorer.capture.recording.listener import CallListener
from explorer.capture.recording.plain_update import plain_update
from explorer.capture.recording.rewind import Rewind
from explorer.capture.recording.spent_call import SpentCall
from explorer.capture.state.snapshot import PythonState
from explorer.capture.tracing.tracer import MAX_OPS, too_many_ops
from explorer.errors import ExplorerError
from explorer.graph.origin import Origin
from explorer.graph.target import is_dry
from explorer.primitives.lowered import LoweredCapture, Subject, lower
from explorer.step.assembly import Assembly, Heard, numbered
from explorer.torch_internals.dispatch import unheard
from explorer.torch_internals.dynamo import optimizers_kept, traced_optimizers
from explorer.torch_internals.fake_cuda import CUDA
from explorer.torch_internals.recompiles import NumberGuards, recompiles_heard
from explorer.torch_internals.triton_kernels import triton_launches_as_ops

_SHAPES_KEPT = 32  # for each of Dynamo's graphs


class Recording:
    """Runs the subject's Python under Dynamo, and keeps a capture of each graph that it meets."""

    def __init__(self, subject: Subject, names: Mapping[str, str] | None = None) -> None:
        self.subject, self.uses_cuda = subject, False
        self.autocast, self.grad_enabled = autocast_state(), torch.is_grad_enabled()
        self.names = dict(names or {})  # by the graph's fingerprint, and its place among those that share it
        self._lines: dict[str, list[list[Origin]]] = defaultdict(list)  # what tells those apart
        self.calls_of: dict[str, SpentCall] = {}  # by the name of the forward graph
        self._captures: dict[Any, deque[LoweredCapture]] = defaultdict(lambda: deque(maxlen=_SHAPES_KEPT))

    @functools.cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.subject.fn)

    def call_once(self) -> Heard:
        """Make the one real call. Afterwards `rewind` has the Python state as the call found it."""
        subject = self.subject
        state = whole_state(subject.fn, subject.args, subject.kwargs)
        numbers = NumberGuards(state.numbers)
        with optimizers_kept(), RecordedCall(self, state) as call, numbers.noting():
            result = call.under_dynamo(subject.args, subject.kwargs)
        self.rewind = Rewind(state)
        for guard in numbers.failing():
            call.recompiles.add(guard)
        heard = call.heard()
        del result  # its memory counts to the end
        return heard

    def lower(self, call: Call, *, backward: bool, recompute: bool = True) -> LoweredCapture:
        """The capture of one of Dynamo's graphs that fits `call`. A graph that was not recorded gets a new name."""
        known = self._captures[call.fn]
        for lowered in known:
            if lowered.fits(Call(call.fn, call.args, call.kwargs, lowered.seen)):
                return lowered
        lowered = lower(call, backward=backward, recompute=recompute, card=self.subject.card)
        lines, alike = list(lowered.graphs["forward"].origins.values()), self._lines[lowered.fingerprint]
        if lines not in alike:
            alike.append(lines)
        identity = f"{lowered.fingerprint} {alike.index(lines)}"  # another process may see other lines
        known.append(lowered.named(self.names.setdefault(identity, numbered("forward", len(self.names)))))
        self.calls_of.setdefault(known[-1].name, SpentCall.of(call, backward, lowered.capture.has_effects))
        return known[-1]


class RecordedCall:
    """Hears all that runs while it is entered. It captures each of Dynamo's graphs, and then runs it in eager."""

    def __init__(self, recording: Recording, state: PythonState, *, hears_reads: bool = False) -> None:
        self._recording = recording
        self.listener, self.breaks = CallListener(state, hears_reads=hears_reads), Breaks()
        self.assembly = Assembly(self.listener, self.breaks)
        self._captured_ops = 0
        self._own, self._dry_run = OwnCompiles.current, DryRun.current
        self.recompiles = Recompiles(self._own.recompiles.in_order() if self._own else ())
        self._earlier_reads = len(self._dry_run.stand_ins) if self._dry_run else 0
        self._reads: Sequence[StandIn] = ()
        self._changes = contextlib.ExitStack()

    def __enter__(self) -> RecordedCall:
        self._changes.callback(self.listener.close)
        self._changes.enter_context(triton_launches_as_ops())
        self._changes.enter_context(self.listener)
        if self._own:
            self._changes.enter_context(mock.patch.object(self._own, "run_graph", self._run_own_graph))
        return self

    def __exit__(self, *_error: object) -> None:
        self.listener.allocations.tick()
        self._changes.close()
        self._reads = self._dry_run.stand_ins[self._earlier_reads :] if self._dry_run else ()

    def under_dynamo(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call the subject as torch.compile would."""
        with recompiles_heard(self.recompiles.add):
            return self._recording.splitter.call(args, kwargs, self.run_graph, self.breaks.add)

    def heard(self, *, assumes_backward: bool = True) -> Heard:
        """`assumes_backward`: if no backward pass ran, the caller is taken to run one."""
        subject = self._recording.subject
        if self.is_too_large:
            raise ExplorerError(too_many_ops())
        if not self.listener.timeline:
            raise ExplorerError(f"{callable_name(subject.fn)} ran no tensor op that does work, so it has no graph.")
        self._recording.uses_cuda = self.listener.allocations.uses_cuda
        is_pretended = subject.card and not (is_dry(subject.card) or self._recording.uses_cuda)
        heard = self.assembly.heard(CUDA if is_pretended else None, assumes_backward=assumes_backward)
        return heard._replace(recompiles=self.recompiles.in_order(), stand_ins=tuple(dict.fromkeys(self._reads)))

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

    def _run_own_graph(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> Any:
        """Run a graph of the script's own `torch.compile`, which may have met its breaks on an earlier call."""
        for found in self._own.breaks if self._own else ():
            self.breaks.add(found)
        return self.run_graph(graph, inputs)

    def _capture(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> str | None:
        """The name of the graph's capture, or None if it has none."""
        try:
            lowered = self._recording.lower(call := Call(graph, inputs, {}), backward=graph.needs_backward)
        except ExplorerError as error:
            self.breaks.add(graph.uncaptured(error))
            return None
        tensors = dense_tensors(call.tensors[: lowered.capture.inputs] + lowered.capture.strays)
        if lowered.name not in self.assembly.captures:
            self.assembly.captures[lowered.name] = lowered
            if update := plain_update(lowered.graphs[lowered.name], tensors, traced_optimizers()):
                self.assembly.updates[lowered.name] = update
            self._captured_ops += sum(len(each.ops) for each in lowered.graphs.values())
        made = (at for at, tensor in enumerate(tensors) if self.listener.allocations.shared(tensor).made)
        self.assembly.passing[lowered.name].update(made)
        self.breaks.after_graph(lowered.name, graph.ending)
        return lowered.name
