"""The graphs of one real call, each captured where Dynamo ran it, and the breaks between them."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from explorer.capture.call import Call, autocast_state, callable_name, whole_state
from explorer.capture.dynamo.breaks import Break, Breaks
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.dynamo.splitter import Splitter
from explorer.capture.recording.residents import Residents
from explorer.capture.recording.rewind import Rewind
from explorer.capture.recording.spent_call import SpentCall
from explorer.capture.tracing.tracer import MAX_OPS, too_many_ops
from explorer.errors import ExplorerError
from explorer.graph.ops import Graph, digest
from explorer.graph.origin import Origin
from explorer.primitives.lowered import Lowered, Subject, lower
from explorer.primitives.support import Verdict
from explorer.torch_internals import pytree
from explorer.torch_internals.dynamo import optimizers_kept

_SHAPES_KEPT = 32  # for each of Dynamo's graphs


class Recorded:
    """Making one calls the subject. With the `names` of an earlier recording, the same graphs keep their names."""

    __deepcopy__ = Graph.__deepcopy__

    def __init__(self, subject: Subject, names: Mapping[str, str] | None = None) -> None:
        self.splitter, self._card = Splitter(subject.fn), subject.card
        self.autocast, self.grad_enabled = autocast_state(), torch.is_grad_enabled()
        self.names = dict(names or {})  # by the graph's fingerprint, and its place among those that share it
        self._lines: dict[str, list[list[Origin]]] = defaultdict(list)  # what tells those apart
        self.calls_of: dict[str, SpentCall] = {}  # by the name of the forward graph
        self._captures: dict[Any, deque[Lowered]] = defaultdict(lambda: deque(maxlen=_SHAPES_KEPT))
        run, state = _Run(self), whole_state(subject.fn, subject.args, subject.kwargs)
        try:
            with optimizers_kept():
                self.splitter.call(run, subject.args, subject.kwargs)
        finally:
            for hook in run.hooks:
                hook.remove()
        self.rewind = Rewind(state)
        self.breaks, self.calls_backward = run.breaks.in_order(), run.calls_backward
        if run.is_too_large:
            raise ExplorerError(too_many_ops())
        if not run.parts:
            causes = "".join(f"\n  {found}" for found in self.breaks)
            raise ExplorerError(f"{callable_name(subject.fn)} ran, and Dynamo found no graph of tensor ops.{causes}")
        self.graphs: Mapping[str, Graph] = {
            name: replace(run.residents.marked(graph), calls=run.calls[part.name])
            for part in run.parts.values()
            for name, graph in part.graphs.items()
        }
        self.verdicts: Mapping[str, Mapping[fx.Node, Verdict]] = {
            name: verdicts for part in run.parts.values() for name, verdicts in part.verdicts.items()
        }
        self.fingerprint = digest(f"{part.fingerprint} {run.calls[name]}" for name, part in run.parts.items())

    @property
    def device(self) -> torch.device:
        devices = (graph.device for graph in self.graphs.values())
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def lower(self, call: Call, *, backward: bool, recompute: bool = True) -> Lowered:
        """The capture of one of Dynamo's graphs that fits `call`. A graph that was not recorded gets a new name."""
        known = self._captures[call.fn]
        if part := next((part for part in known if part.fits(Call(call.fn, call.args, call.kwargs, part.seen))), None):
            return part
        part = lower(call, backward=backward, recompute=recompute, card=self._card)
        lines, alike = list(part.graphs["forward"].origins.values()), self._lines[part.fingerprint]
        alike += [lines] * (lines not in alike)
        identity = f"{part.fingerprint} {alike.index(lines)}"  # another process may see other lines
        known.append(part.named(self.names.setdefault(identity, f"forward_{len(self.names)}".removesuffix("_0"))))
        self.calls_of.setdefault(known[-1].name, SpentCall.of(call, backward, part.capture.has_effects))
        return known[-1]


class _Run:
    """Captures each graph, and then runs it in eager."""

    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        self.parts: dict[str, Lowered] = {}
        self.calls: Counter[str] = Counter()
        self.breaks = Breaks()
        self.residents = Residents()
        self.hooks: list[Any] = []
        self.calls_backward = False
        self._ops = 0

    @property
    def is_too_large(self) -> bool:
        return self._ops > MAX_OPS

    def note_break(self, found: Break) -> None:
        self.breaks.add(found)

    def run_graph(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> Any:
        if not self.is_too_large:  # the call goes on to its end even so: half a step would be damage
            self._capture(graph, inputs)
        outputs = graph(*inputs)
        self.residents.note_outputs(pytree.tree_leaves(outputs))
        nodes = (getattr(output, "grad_fn", None) for output in pytree.tree_leaves(outputs))
        self.hooks += [node.register_prehook(self._note_backward) for node in nodes if node]
        return outputs

    def _capture(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> None:
        try:
            part = self._recorded.lower(call := Call(graph, inputs, {}), backward=graph.needs_backward)
        except ExplorerError as error:
            self.breaks.add(graph.uncaptured(error))
            return
        if self.parts.setdefault(part.name, part) is part and not self.calls[part.name]:
            self._ops += sum(len(each.ops) for each in part.graphs.values())
        self.calls[part.name] += 1
        self.residents.note_inputs(part.name, call.tensors[: part.capture.inputs] + part.capture.strays)
        self.breaks.after_graph(part.name, graph.ending)

    def _note_backward(self, _gradients: Any) -> None:
        self.calls_backward = self.residents.backward_ran = True
