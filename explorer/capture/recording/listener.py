"""Hears every op of one real call, and sorts it into a run of one of Dynamo's graphs or a stretch between them."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from explorer.capture.recording.allocations import Allocation, Allocations, dense_tensors, is_dense
from explorer.capture.recording.owners import Owners
from explorer.capture.recording.tape import ELSEWHERE, Tape
from explorer.capture.state.snapshot import PythonState
from explorer.capture.tracing.frames import origin_on_stack
from explorer.capture.tracing.tracer import MAX_OPS
from explorer.graph.ops import backward_name
from explorer.graph.origin import Origin
from explorer.torch_internals import private_ops
from explorer.torch_internals.dispatch import (
    PlainOps,
    backward_pass_number,
    next_node_number,
    node_number,
    nodes_since,
    running_node,
)
from explorer.torch_internals.dry.placement import is_valueless
from explorer.torch_internals.dynamo import never_compile
from explorer.torch_internals.storages import accumulated_leaf, hearing_resizes

_IN_PYTHON = "it is not compiled, since Dynamo leaves the code around it to Python"
_IN_AUTOGRAD = "it is not compiled, since autograd runs it outside Dynamo's graphs"
_UNCAPTURED = "it is not compiled, since the graph that Dynamo made around it could not be captured"
_NEED_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_SUMS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


@dataclass(eq=False)
class GraphRun:
    """One run of a graph of Dynamo's. `forward` is set if this is the backward of that run."""

    name: str
    start: int
    forward: GraphRun | None = None
    backwards: dict[int, GraphRun] = field(default_factory=dict)  # by the number of the backward pass
    exits_taken: set[int] = field(default_factory=set)  # of a backward: the edges that a gradient has left by
    inputs: Sequence[Allocation | None] = ()  # of a forward: the memory of each distinct tensor that it took
    results: Sequence[Allocation | None] = ()


@dataclass(eq=False)
class Stretch:
    """Ops that ran outside the graphs, from tick `start` to `end`. Equal stretches share one tape, and nothing else."""

    tape: Tape
    start: int
    end: int
    allocations: Sequence[Allocation | None] = ()  # by the number of a value on the tape
    ticks: list[int] = field(default_factory=list)  # by op
    backward_ticks: list[int] = field(default_factory=list)


class CallListener(PlainOps):
    """While it is entered, `timeline` grows. Make it as the call starts. Only names are taken from `state`.

    hears_reads: note each `.item()` on a GPU, for a call that does not run under Dynamo, whose breaks would.
    """

    def __init__(self, state: PythonState, *, hears_reads: bool = False) -> None:
        super().__init__()
        self._hears_reads = hears_reads
        self.allocations = Allocations()
        self.owners = Owners(self.allocations)
        self.timeline: list[GraphRun | Stretch] = []
        self.op_count = 0  # in the distinct tapes
        self.heard_backward = False
        self.busy_seconds = 0.0  # in the ops that it has heard
        self.reading_lines: set[tuple[str, int]] = set()  # those that bring a value or a size back from a GPU
        self._module_names = state.module_names
        self._tensor_names = dict(zip(map(id, state.tensors), state.tensor_names, strict=True))
        self._tapes: dict[str, Tape] = {}
        self._stretch: Stretch | None = None
        self._cause = _IN_PYTHON
        self._origins: dict[int, Origin] = {}  # by the number of the autograd node that an op made
        self._forward_ops: dict[int, tuple[Tape, int]] = {}  # by that number too: the op's tape, and its place there
        self._latest_origin: Origin | None = None
        self._leaving: list[torch.UntypedStorage] = []  # gradients that a graph's node has just handed to others
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(hearing_resizes(self.allocations.note_resized))
        self._lock = threading.RLock()  # autograd has a thread for each device

    def close(self) -> None:
        """Call it when the call has ended, however it ended."""
        self.end_stretch()
        self._leaving.clear()
        self._forward_ops.clear()
        self._undo.close()
        self.allocations.tick()
        self.owners.close()

    def run_compiled(self, name: str, graph: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Run one of Dynamo's graphs in eager. Its ops, and those of its backward, are its capture's to describe."""
        tensors = dense_tensors(inputs)
        self.end_stretch(passed_on=tensors)
        self.owners.look(is_in_backward=running_node() is not None)
        given = list(map(self.allocations.shared, {id(tensor): tensor for tensor in tensors}.values()))
        run, first_node = GraphRun(name, self.allocations.tick(), inputs=given), next_node_number()
        self.timeline.append(run)
        with self.paused():
            outputs = graph(*inputs)
        self.allocations.tick()
        run.results = [self.allocations.shared(tensor, is_new=True) for tensor in dense_tensors(outputs)]
        nodes = set(nodes_since(first_node, [*dense_tensors(outputs), *tensors]))
        exits: dict[Any, int] = {}  # a number for each edge to a node outside the graph
        for node in nodes:
            node.metadata[self] = run
            edges = [(at, edge) for at, edge in enumerate(node.next_functions) if edge[0] and edge[0] not in nodes]
            if edges:
                numbered = [(at, exits.setdefault(edge, len(exits))) for at, edge in edges]
                self._undo.callback(node.register_hook(partial(self._on_leaving, run, numbered)).remove)
        return outputs

    @contextlib.contextmanager
    def in_uncaptured_graph(self) -> Iterator[None]:
        self._cause = _UNCAPTURED
        try:
            with fx_traceback.preserve_node_meta():  # so that each op has its line
                yield
        finally:
            self._cause = _IN_PYTHON

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        result = op(*args, **kwargs)
        if _reads_back(op, args, result) and (origin := origin_on_stack(sys._getframe(), self._module_names.of)):
            self.reading_lines.add((origin.file, origin.line))
        if op is torch.ops.aten.lift_fresh.default and result.is_cuda and not is_valueless(result):
            # torch.tensor() hides its upload from dispatch modes.
            on_host = torch.empty(result.shape, dtype=result.dtype, device="cpu")
            self._hear(private_ops.to_copy.default, (on_host,), {"device": result.device}, result)
        elif self._hears_reads and op is private_ops.read_scalar.default and args[0].is_cuda:
            host = torch.device("cpu")  # it is a download of one number
            self._hear(private_ops.to_copy.default, args, {"device": host}, torch.empty((), device=host))
        else:
            self._hear(op, args, kwargs, result)
        self.busy_seconds += time.perf_counter() - start
        return result

    def _hear(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        with self._lock:
            node, is_in_backward = running_node(), backward_pass_number() >= 0
            self.owners.look(is_in_backward=is_in_backward)
            now = self.allocations.tick()
            self.heard_backward |= node is not None
            run = node.metadata.get(self) if node else None
            if run and not self._is_sum_across_graphs(op, args):
                backward = self._backward_of(run)
                self.allocations.note_inside(backward, dense_tensors((args, kwargs)), dense_tensors(result))
                return
            stretch = self._stretch = self._stretch or Stretch(Tape(self.allocations, self._tensor_names), now, now)
            if self.op_count + len(stretch.tape.ops) <= MAX_OPS:  # past that it is refused, but only once it has ended
                stretch.tape.add(op, args, kwargs, result, self._origin(node), _IN_AUTOGRAD if node else self._cause)
            stretch.end = now
            if len(stretch.ticks) < len(stretch.tape.ops):
                stretch.ticks.append(now)
                self._link_passes(stretch.tape, node)
                if is_in_backward:
                    stretch.backward_ticks.append(now)
            if op is torch.ops.aten.detach.default and (leaf := accumulated_leaf(node)) is not None:
                self.owners.note_gradient(leaf, result)

    def _link_passes(self, tape: Tape, node: Any) -> None:
        """Note the autograd node that the tape's latest op made, or the forward op whose node ran it."""
        if tape.ops[-1].is_tracked:
            self._forward_ops.setdefault(next_node_number() - 1, (tape, len(tape.ops) - 1))
        elif node is not None and not torch.is_grad_enabled():
            forward_tape, place = self._forward_ops.get(node_number(node), (None, ELSEWHERE))
            tape.note_gradient(place if forward_tape is tape else ELSEWHERE)

    def _backward_of(self, run: GraphRun) -> GraphRun:
        """A compiled backward is one call, so the ops that autograd runs in the middle of it are put after it."""
        number = backward_pass_number()
        if number not in run.backwards:
            self.end_stretch()
            run.backwards[number] = GraphRun(backward_name(run.name), self.allocations.now - 1, run)
            self.timeline.append(run.backwards[number])
        return run.backwards[number]

    def _on_leaving(self, run: GraphRun, exits: list[tuple[int, int]], gradients: Any, _given: Any) -> None:
        """A graph sums its own gradients for an input. Autograd adds the first of them to those of other graphs."""
        with self._lock:
            self._leaving.clear()
            taken = self._backward_of(run).exits_taken
            for at, exit_ in exits:
                if is_dense(gradients[at]) and exit_ not in taken:
                    taken.add(exit_)
                    self._leaving.append(gradients[at].untyped_storage())

    def _is_sum_across_graphs(self, op: Any, args: Any) -> bool:
        if op in _SUMS and is_dense(args[1]) and args[1].untyped_storage() in self._leaving:
            self._leaving.remove(args[1].untyped_storage())
            return True
        return False

    def _origin(self, node: Any) -> Origin:
        """A gradient's line is that of the op that it differentiates. A recomputation has its own."""
        if node is not None and not torch.is_grad_enabled() and node_number(node) in self._origins:
            return self._origins[node_number(node)]
        origin = origin_on_stack(sys._getframe(), self._module_names.of)
        if origin is None:  # autograd's thread for a GPU has no Python frames, so it takes the line of backward()
            return self._latest_origin or Origin.at("<unknown>", 0)
        if torch.is_grad_enabled():
            self._origins.setdefault(next_node_number() - 1, origin)
        if node is None:
            self._latest_origin = origin
        return origin

    def end_stretch(self, passed_on: Sequence[torch.Tensor] = ()) -> None:
        """The next op starts a new one."""
        stretch, self._stretch = self._stretch, None
        if stretch and stretch.tape.does_work:
            stretch.allocations = stretch.tape.memory
            own, stretch.tape = stretch.tape, self._tapes.setdefault(stretch.tape.key(), stretch.tape)
            if own is stretch.tape:
                own.note_passed_on(passed_on)
                self.op_count += len(own.ops)
            self.timeline.append(stretch)


def _reads_back(op: Any, args: Any, result: Any) -> bool:
    """Whether the host needs something that a GPU computes before the op can return."""
    if not (args and isinstance(args[0], torch.Tensor) and args[0].is_cuda):
        return False
    is_download = op is private_ops.to_copy.default and not result.is_cuda
    return is_download or not _NEED_VALUES.isdisjoint(getattr(op, "tags", ()))


never_compile(CallListener._on_leaving)  # noqa: SLF001
