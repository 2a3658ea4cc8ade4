"""Traces a call through AOT Autograd, and leaves the user's tensors and state as they were."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import nn

from explorer.capture.aot import AotTrace
from explorer.capture.call import Call, callable_name, name_and_place, start_of
from explorer.capture.holders import Owner
from explorer.capture.no_backward import History, HistoryTrace
from explorer.capture.on_card import OnCard
from explorer.capture.outputs import Outputs, Result
from explorer.capture.refusals import NotOneGraph, Refusal, failure
from explorer.capture.runtime import Runtime
from explorer.capture.state import Place, PythonState, Untouchable
from explorer.capture.tracer import MAX_OPS, Retrace, Tracer, too_many_ops
from explorer.capture.watcher import Interrupts, Watcher
from explorer.errors import ExplorerError, warn
from explorer.graph.cards import Card
from explorer.graph.ops import Graph
from explorer.torch_internals import Boxed, is_tensor_view, mark_as_parameter, pytree
from explorer.torch_internals.dynamo import pretend_compiling

_MAX_ATTEMPTS = 8


@dataclass(frozen=True, eq=False)
class Capture:
    graphs: Mapping[str, Graph]
    outputs: Outputs
    inputs: int  # how many of a call's tensors it takes. The rest were found while tracing, and no op uses them
    strays: list[torch.Tensor]
    runtime: Runtime
    _history: list[History] = field(default_factory=list)  # from its first call with gradients on and no backward

    @property
    def has_effects(self) -> bool:
        return self.runtime.has_effects

    def needs_only(self, call: Call) -> bool:
        """Whether all that it reads and writes is in the state that `call` has found."""
        return not self.strays and self.inputs == len(call.tensors) and self.outputs.is_within(call.state)

    def run(self, call: Call, runners: Mapping[str, Boxed]) -> Any:
        tensors, written = call.tensors[: self.inputs] + self.strays, self.runtime.untracked_writes
        if written is None or not torch.is_grad_enabled():
            return self.outputs.deliver(call.state, self.runtime.run(tensors, runners))
        if not self._history:
            self._history.append(History.of(tensors, written, lambda: _settled(call, HistoryTrace, True, None).aot))
        results = self.runtime.run(list(tensors), runners)
        return self.outputs.deliver(call.state, self._history[0].attach(call.fn, tensors, results))


def trace(call: Call, *, backward: bool, recompute: bool = True, card: Card | None = None) -> tuple[Capture, Call]:
    """The capture, and the call again with all the state that its code turned out to reach. `card` is pretended."""
    attempt = _settled(call, functools.partial(AotTrace, recompute=recompute, card=card), backward, card)
    call = attempt.wider_call()
    return attempt.capture(call), call


def trace_as_compiled(call: Call, make: Callable[..., AotTrace], *, backward: bool, card: Card | None) -> AotTrace:
    """Runs the trace that `make` gives on what torch.compile would see: libraries build other graphs for it."""
    return _settled(call, make, backward, card, for_torch_compile=True).aot


def _settled(
    call: Call, make: Callable[..., AotTrace], backward: bool, card: Card | None, *, for_torch_compile: bool = False
) -> _Attempt:
    call.check_tensors()
    with Interrupts() as interrupts:
        tracer = Tracer(call.state.module_paths, interrupts, is_on_card=bool(card), keeps_masks=for_torch_compile)
        as_compiled = for_torch_compile
        for _ in range(_MAX_ATTEMPTS):
            attempt = _Attempt(call, tracer, backward, make)
            try:
                with pretend_compiling() if as_compiled else contextlib.nullcontext():
                    attempt.run()
            except Retrace:
                pass
            except Refusal as refusal:
                # Libraries often check their inputs' values in eager only. The eager path goes first, being the truth.
                if as_compiled or not refusal.reads_data:
                    raise refusal.error from None
                as_compiled = True
            except Exception as error:
                raise failure(error, call.args, attempt.tensors, attempt.names) from error
            else:
                return attempt
            call = attempt.wider_call()
    raise ExplorerError(
        f"{callable_name(call.fn)} uses a tensor that is made anew on each call, outside torch's view "
        "(torch.from_numpy does this). Pass it as an input, make it with torch.tensor(...), or use explorer.record."
    )


class _Attempt:
    """One run of AOT Autograd, which calls `flat_fn` more than once."""

    def __init__(self, call: Call, tracer: Tracer, backward: bool, make: Callable[..., AotTrace]) -> None:
        self.call, self.tracer, self.backward = call, tracer, backward
        self.state = PythonState(call.roots(), call.seen)  # its own, since it grows
        self.watcher = Watcher(self.state, call.seen)
        tracer.module_paths = self.state.module_paths
        found = set(map(id, call.tensors))
        self.strays = [tensor for key, tensor in tracer.strays.items() if key not in found]
        self.tensors = call.tensors + self.strays
        self.names = call.tensor_names() + [f"constant{index}" for index in range(len(self.strays))]
        self.frozen: dict[str, None] = {}
        self.aot = make(self.tensors, self.names, call.arguments(), tracer.origins)
        self.stand_ins: dict[int, Any] = {}
        self.assigned: dict[Place, torch.Tensor] = {}
        self.passes = 0
        self.result: Result

    def run(self) -> None:
        try:
            with self._random_state_kept():
                self.aot.run(self.flat_fn, self.backward, grad_enabled=self.backward or self.tracer.needs_grad)
            late = self.state.changes(self.stand_ins)  # hooks and custom backwards have run since
            self.frozen |= {holder.name(key): None for holder, key in late.assigned.keys() - self.assigned.keys()}
            self.frozen |= dict.fromkeys(late.others) | self.watcher.outside
        finally:
            self.state.restore()

    def wider_call(self) -> Call:
        call = self.call
        is_same = len(self.watcher.seen) == len(call.seen)
        return call if is_same else Call(call.fn, call.args, call.kwargs, tuple(self.watcher.seen))

    def capture(self, call: Call) -> Capture:
        runtime = self.aot.runtime(len(self.result.tensors) + len(self.assigned))
        if sum(len(graph.ops) for graph in runtime.graphs.values()) > MAX_OPS:
            raise ExplorerError(too_many_ops())
        if self.frozen:
            warn(
                f"{callable_name(call.fn)} changes or depends on state outside its tensors: {', '.join(self.frozen)}. "
                "That state is frozen at capture, and the compiled callable will not change it. "
                "Keep it in a tensor or a buffer, update it outside the function, or use explorer.record.",
            )
        outputs = Outputs.of(self.result, self.pickled, list(self.assigned), call.state)
        capture = Capture(runtime.graphs, outputs, len(self.call.tensors), self.strays, runtime)
        for owner in (self, self.aot):  # AOT Autograd holds on to both, and the example inputs must be free to go
            vars(owner).clear()
        return capture

    def flat_fn(self, *traced: torch.Tensor) -> list[torch.Tensor]:
        self.passes += 1
        self._install(traced)
        args, kwargs = self.call.rebuild(self.stand_ins)
        passed = pytree.tree_leaves((args, kwargs))
        self.tracer.begin(self.stand_ins)
        try:
            on_card = OnCard() if self.tracer.is_on_card else contextlib.nullcontext()
            with on_card, self.tracer, self.watcher.watching() if self.passes == 1 else contextlib.nullcontext():
                result = contextvars.copy_context().run(self.call.fn, *args, **kwargs)
            self._take_apart(result)
            tensors = [self.tracer.traced(tensor) for tensor in (*self.result.tensors, *self.assigned.values())]
        except Exception:
            self.tracer.finish()  # a pass that is no trace may fail for that reason alone
            raise
        self.tracer.finish()

        after = pytree.tree_leaves((args, kwargs))
        if len(after) != len(passed) or not all(map(operator.is_, after, passed)):
            self.frozen["a list or dict among its arguments"] = None
        if self.backward:
            return tensors
        inputs = set(map(id, traced))
        return [
            t.detach() if t.grad_fn is not None and id(t) not in inputs and not is_tensor_view(t) else t
            for t in tensors
        ]

    def _install(self, traced: Sequence[torch.Tensor]) -> None:
        """The stand-ins stay after the pass: checkpointing and custom backwards run user code later."""
        self.stand_ins = {id(iterator): Untouchable(self._takes_item) for iterator in self.state.iterators}
        for real, stand_in in zip(self.tensors, traced, strict=True):
            self.stand_ins[id(real)] = stand_in
            vars(stand_in).update(vars(real) | vars(stand_in))
            if isinstance(real, nn.Parameter):
                mark_as_parameter(stand_in)
        self.state.restore()
        self.state.install(self.stand_ins)

    def _takes_item(self) -> Refusal:
        return Refusal(NotOneGraph(self.tracer.origin(), "takes an item from an iterator", "Pass the item as an input"))

    def _take_apart(self, result: Any) -> None:
        changes = self.state.changes(self.stand_ins)
        # Frozen, such an object would go on as if the call had not happened, in ways that only its library knows.
        if objects := [name for name, owner in changes.others.items() if owner is Owner.OBJECT]:
            lines = (self.tracer.made_at.get(id(t)) for t in (*changes.assigned.values(), *changes.stored))
            origin = next(filter(None, lines), None) or start_of(self.call.fn) or self.tracer.origin()
            raise Refusal(NotOneGraph(origin, f"is part of a change to a Python object ({objects[0]})"))
        self.assigned, self.result = changes.assigned, Result(result, lambda value: id(value) in self.state.numbers)
        try:
            self.pickled = self.result.pickled()
        except Result.ERRORS as error:
            kinds = ", ".join(dict.fromkeys(type(item).__name__ for item in self.result.objects))
            raise Refusal(
                ExplorerError(
                    f"{name_and_place(self.call.fn)} returns a {kinds}, which cannot be taken apart into tensors "
                    f"({error}). Return them in a tuple, list or dict, or use explorer.record."
                )
            ) from None

    @contextlib.contextmanager
    def _random_state_kept(self) -> Iterator[None]:
        python, array = random.getstate(), numpy.random.get_state()
        cards = sorted({tensor.device.index for tensor in self.tensors if tensor.is_cuda and torch.cuda.is_available()})
        seed = torch.initial_seed()
        try:
            with torch.random.fork_rng(cards, device_type="cuda"):
                yield
                if torch.initial_seed() != seed:
                    self.frozen["torch's seed"] = None
            if random.getstate() != python or not all(map(numpy.array_equal, numpy.random.get_state(), array)):
                self.frozen["the random numbers of Python or NumPy"] = None
        finally:
            random.setstate(python)
            numpy.random.set_state(array)
