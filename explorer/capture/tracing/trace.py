"""Traces a call through AOT Autograd, and leaves the user's tensors and state as they were."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import nn

from explorer.capture.call import Call, callable_name, name_and_place, start_of
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.refusals import NotOneGraph, Refusal, failure, would_go_stale
from explorer.capture.runtime.calling import Runtime
from explorer.capture.runtime.outputs import Outputs, Result
from explorer.capture.state.changes import Changes
from explorer.capture.state.copies import Copies
from explorer.capture.state.holders import Holder, Owner
from explorer.capture.state.natives import RANDOM, why_opaque
from explorer.capture.state.outside import GRAD_MODE_WORDS
from explorer.capture.state.questions import Questions
from explorer.capture.state.random_state import NUMPYS_GLOBAL, random_state_of, set_random_state
from explorer.capture.state.snapshot import PythonState, Untouchable
from explorer.capture.state.walk import Seen
from explorer.capture.state.watcher import Interrupts, Watcher
from explorer.capture.tracing.aot import AotTrace
from explorer.capture.tracing.no_backward import History, HistoryTrace
from explorer.capture.tracing.on_card import as_on
from explorer.capture.tracing.tensor_facts import TensorFacts
from explorer.capture.tracing.tracer import MAX_OPS, Retrace, SharedTensors, Tracer, too_many_ops
from explorer.errors import ExplorerError, warn
from explorer.graph.cards import Card
from explorer.graph.ops import Graph
from explorer.graph.origin import Origin
from explorer.graph.target import is_dry
from explorer.stack_room import with_stack_room
from explorer.torch_internals import Boxed, is_tensor_view, is_traced, mark_as_parameter, pytree
from explorer.torch_internals.dynamo import compile_lock, pretend_compiling
from explorer.torch_internals.threads import around_backward, function_inputs_mapped, tracing_alone
from explorer.torch_internals.torchscript import scripts_as_python

_MAX_ATTEMPTS = 8


@dataclass(frozen=True, eq=False)
class Capture:
    """A traced call: its graphs, and all that is needed to run them in its place."""

    graphs: Mapping[str, Graph]
    outputs: Outputs
    inputs: int  # how many of a call's tensors it takes. The rest were found while tracing, and no op uses them
    strays: list[torch.Tensor]
    runtime: Runtime
    values: list[tuple[int, Any, Any]]  # the plain values that a call assigns: a holder's number, a key, the value
    questions: Questions
    unwatched: Mapping[str, Origin]  # why it may not run
    is_outdated: bool  # another thread changed the state while it was traced
    _history: list[History] = field(default_factory=list)  # from its first call with gradients on and no backward

    @property
    def has_effects(self) -> bool:
        return self.runtime.has_effects

    def needs_only(self, call: Call) -> bool:
        """Whether all that it reads and writes is in the state that `call` has found."""
        has_holders = all(at < len(call.state.holders) for at, _, _ in self.values)
        is_within = has_holders and self.outputs.is_within(call.state)
        return not self.strays and self.inputs == len(call.tensors) and is_within

    def holds_for(self, call: Call) -> bool:
        """Whether all else that the trace read is as it was, for a call that has its key."""
        return not self.is_outdated and self.questions.have_same_answers(call.tensors)

    def check_runnable(self) -> None:
        if self.unwatched:
            raise ExplorerError(would_go_stale(self.unwatched))

    def run(self, call: Call, runners: Mapping[str, Boxed]) -> Any:
        results = self._results(call, runners)
        for at, key, value in self.values:
            call.state.holders[at].write(key, value)
        return self.outputs.deliver(call.state, results)

    def _results(self, call: Call, runners: Mapping[str, Boxed]) -> Sequence[torch.Tensor]:
        tensors, written = call.tensors[: self.inputs] + self.strays, self.runtime.untracked_writes
        if written is None or not torch.is_grad_enabled():
            return self.runtime.run(tensors, runners)
        if not self._history:
            with_gradients = functools.partial(trace_with, call, HistoryTrace, backward=True, card=None)
            self._history.append(History.of(tensors, written, with_gradients))
        return self._history[0].attach(call.fn, tensors, self.runtime.run(list(tensors), runners))


def trace(call: Call, *, backward: bool, recompute: bool = True, card: Card | None = None) -> tuple[Capture, Call]:
    """The capture, and the call again with all the state that its code turned out to reach. `card` is pretended."""
    with compile_lock:  # or another thread's trace could be seen in the state
        attempt = _settled(call, functools.partial(AotTrace, recompute=recompute, card=card), backward, card)
        call = attempt.wider_call()
        return attempt.capture(call), call


def trace_as_compiled(call: Call, make: Callable[..., AotTrace], *, backward: bool, card: Card | None) -> AotTrace:
    """Runs the trace that `make` gives on what torch.compile would see: libraries build other graphs for it."""
    return _settled(call, make, backward, card, for_torch_compile=True).aot


def trace_with(call: Call, make: Callable[..., AotTrace], *, backward: bool, card: Card | None) -> AotTrace:
    """Runs the trace that `make` gives on what a capture sees."""
    return _settled(call, make, backward, card).aot


@with_stack_room
def _settled(
    call: Call, make: Callable[..., AotTrace], backward: bool, card: Card | None, *, for_torch_compile: bool = False
) -> _Attempt:
    """Traces again until an attempt needs no state, tensor or mode that it did not start with."""
    call.check_tensors()
    with compile_lock, Interrupts() as interrupts:
        tracer = Tracer(interrupts, is_on_card=bool(card), keeps_masks=for_torch_compile)
        as_compiled, sharing = for_torch_compile, _Sharing()
        for _ in range(_MAX_ATTEMPTS):
            attempt = _Attempt(call, tracer, backward, make, sharing)
            try:
                attempt.run(as_compiled=as_compiled)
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
            sharing.code |= attempt.watcher.shared_code
            call = attempt.wider_call()
    raise ExplorerError(
        f"{callable_name(call.fn)} uses a tensor that is made anew on each call, outside torch's view "
        "(torch.from_numpy does this). Pass it as an input, make it with torch.tensor(...), or use explorer.record."
    )


@dataclass
class _Sharing:
    """What the attempts so far have learned about the state that cannot be copied."""

    code: dict[int, Seen] = field(default_factory=dict)  # it runs with its real globals
    everything: bool = False  # the program knows objects by their ids


class _Attempt:
    """One run of AOT Autograd, which calls `flat_fn` more than once. Each pass has its own copy of the state."""

    def __init__(
        self, call: Call, tracer: Tracer, backward: bool, make: Callable[..., AotTrace], sharing: _Sharing
    ) -> None:
        self.state = PythonState(call.roots(), call.seen)  # its own, since it grows
        call = Call(call.fn, call.args, call.kwargs, call.seen, state=self.state)
        self.call, self.tracer, self.backward, self.sharing = call, tracer, backward, sharing
        self.watcher = Watcher(self.state, call.seen, self._before_line)
        self.outside = self.watcher.outside
        found = set(map(id, call.tensors))
        self.strays = [tensor for key, tensor in tracer.strays.items() if key not in found]
        self.tensors = call.tensors + self.strays
        self.names = call.tensor_names() + [f"constant{index}" for index in range(len(self.strays))]
        self.aot = make(self.tensors, self.names, call.arguments(), tracer.origins)
        self.start = start_of(call.fn) or Origin.at("<unknown>", 0)
        self.swapper = SharedTensors({})
        self.copies: Copies | None = None
        self.caller_has_grad = torch.is_grad_enabled()
        self.passes = 0
        self.changes: Changes
        self.result: Result

    def run(self, *, as_compiled: bool) -> None:
        try:
            with (
                tracing_alone(),
                scripts_as_python(),
                pretend_compiling() if as_compiled else contextlib.nullcontext(),
                function_inputs_mapped(lambda value: self.swapper.swapped(value)),
                around_backward(self._in_backward),
                self._numpy_state_kept(),
            ):
                self.aot.run(self.flat_fn, self.backward, grad_enabled=self.backward or self.tracer.needs_grad)
            self._check_private()
            self._note_unrepeatable_changes()
        finally:
            self._undo()

    def wider_call(self) -> Call:
        """The call again, with the state that all the code seen so far can reach."""
        call = self.call
        seen = call.seen if len(self.watcher.seen) == len(call.seen) else tuple(self.watcher.seen)
        return Call(call.fn, call.args, call.kwargs, seen)

    def capture(self, call: Call) -> Capture:
        runtime = self.aot.runtime(len(self.result.tensors) + len(self.changes.assigned))
        if sum(len(graph.ops) for graph in runtime.graphs.values()) > MAX_OPS:
            raise ExplorerError(too_many_ops())
        questions, unwatched = self.outside.questions, self.outside.unwatched
        questions.read_settings()
        if isinstance(call.fn, DynamoGraph):  # Dynamo guards the Python around it
            unwatched.clear()
        else:
            self.outside.note_objects(self.watcher.footprint, call.state, self.start)
            self.outside.note_modes(self.watcher.footprint, self.backward)
        if unwatched and not is_dry(self.aot.card):  # it could not run anyway
            warn(would_go_stale(unwatched))
        has_changed = self._has_changed(call)
        is_outdated = has_changed and not self._has_key_of(call)
        state = self.state if has_changed else call.state
        outputs = Outputs.of(self.result, self.pickled, list(self.changes.assigned), state)
        numbers = state.holder_numbers(holder for holder, _ in self.changes.values)
        values = [(at, key, value) for at, ((_, key), value) in zip(numbers, self.changes.values.items(), strict=True)]
        inputs = len(self.call.tensors)
        capture = Capture(
            runtime.graphs, outputs, inputs, self.strays, runtime, values, questions, unwatched, is_outdated
        )
        self.tracer.end()
        for owner in (self, self.aot):  # AOT Autograd holds on to both, and the example inputs must be free to go
            vars(owner).clear()
        return capture

    def flat_fn(self, *traced: torch.Tensor) -> list[torch.Tensor]:
        """Runs the program once on `traced` and a copy of its state. Gives the tensors that it returns or assigns."""
        self.passes += 1
        copies = self._copy_state(traced)
        args, kwargs = self.call.rebuild(copies.replacements)
        passed = pytree.tree_leaves((args, kwargs))
        # What only the first pass does, such as a library's look at its installation, no later call does.
        is_watched = self.passes == 1 or bool(self.outside.unwatched) or self.watcher.own_writes.has_appended
        self.outside.unwatched.clear()
        context = contextvars.copy_context()
        try:
            with as_on(self.aot.card), self.tracer, self.watcher.watching() if is_watched else contextlib.nullcontext():
                result = context.run(copies.of(self.call.fn), *args, **kwargs)
            self._check_private()
            self._check_grad_mode()
            self._take_apart(result, copies)
            tensors = [self.tracer.traced(tensor) for tensor in (*self.result.tensors, *self.changes.assigned.values())]
        except Exception:
            self._check_private()  # a pass that is no trace may fail for that reason alone
            self.tracer.finish()
            raise
        self.tracer.finish()

        after = pytree.tree_leaves((args, kwargs))
        if len(after) != len(passed) or not all(map(operator.is_, after, passed)):
            self.outside.unwatched.setdefault("changes a list or dict among its arguments", self.start)
        for variable, value in context.items():
            if id(variable) in self.state.numbers and variable.get(None) is not value:
                self.outside.unwatched.setdefault(f"sets the context variable {variable.name}", self.start)
        if self.backward:
            self._check_history(tensors)
            return tensors
        inputs = set(map(id, traced))
        return [
            t.detach() if t.grad_fn is not None and id(t) not in inputs and not is_tensor_view(t) else t
            for t in tensors
        ]

    def _copy_state(self, traced: Sequence[torch.Tensor]) -> Copies:
        """Makes a pass's copy of the state. It outlives the pass, as checkpoints and custom backwards run later."""
        self._undo()
        stand_ins: dict[int, Any] = {id(iterator): Untouchable(self._takes_item) for iterator in self.state.iterators}
        for real, stand_in in zip(self.tensors, traced, strict=True):
            stand_ins[id(real)] = stand_in
            vars(stand_in).update(vars(real) | vars(stand_in))
            if isinstance(real, nn.Parameter):
                mark_as_parameter(stand_in)
        copies = Copies(self.state, stand_ins, self.sharing.code.values(), copies=not self.sharing.everything)
        self.copies = copies
        self.swapper = SharedTensors(stand_ins)
        facts = TensorFacts(
            self.tensors, traced, len(self.call.tensors), self.outside, self.watcher.is_called_by_program
        )
        self.tracer.begin(stand_ins, facts, lambda module: self.state.module_names.of(copies.original(module)))
        return copies

    def _check_private(self) -> None:
        """Starts again if the program could tell a copy from its original."""
        needs_ids = self.watcher.asks_identity and not self.sharing.everything
        self.sharing.code |= self.watcher.shared_code
        self.sharing.everything |= needs_ids
        if needs_ids or (self.copies and not self.copies.are_private(self.sharing.code.values())):
            raise Retrace

    def _check_grad_mode(self) -> None:
        """Starts again with gradients on, if the program can tell that a trace without backward has them off."""
        differs = self.caller_has_grad and not (self.backward or self.tracer.needs_grad)
        if differs and self.watcher.footprint.users_line(GRAD_MODE_WORDS):
            self.tracer.needs_grad = True
            raise Retrace

    def _check_history(self, outputs: Sequence[torch.Tensor]) -> None:
        """Refuses a gradient that goes to a real tensor in place of its stand-in. The graph would lack it."""
        if not (self.watcher.has_python_backward and self._meets_real_tensors):
            return
        pending: list[Any] = [output.grad_fn for output in outputs]
        met = set()
        while pending:
            if (node := pending.pop()) is None or node in met:
                continue
            met.add(node)
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor) and not is_traced(leaf):
                cause = "passes a shared weight to an autograd function's `apply` that was given another name"
                raise Refusal(NotOneGraph(self.start, cause, "Call it as TheFunction.apply(...)"))
            pending += (following for following, _ in node.next_functions)

    @property
    def _meets_real_tensors(self) -> bool:
        return bool(self.strays or (self.copies and self.copies.shares_stand_ins))

    @contextlib.contextmanager
    def _in_backward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.watcher.has_python_backward:
                if self._meets_real_tensors:
                    stack.enter_context(self.swapper)
                stack.enter_context(self.watcher.watching())
            yield

    def _before_line(self, names: frozenset[str]) -> None:
        """Refuses a line that names a shared iterator, which has no stand-in to refuse for it."""
        if self.copies and (shared := [each for each in self.state.iterators if self.copies.of(each) is each]):
            keys = set(map(id, shared))
            if any(name in names and id(part) in keys for links in self.state.links.values() for name, part in links):
                raise self._takes_item()

    def _takes_item(self) -> Refusal:
        return Refusal(NotOneGraph(self.tracer.origin(), "takes an item from an iterator", "Pass the item as an input"))

    def _shared_holders(self) -> list[Holder]:
        return [holder for holder in self.state.writable() if not (self.copies and holder in self.copies.twins)]

    def _undo(self) -> None:
        if self.copies:
            self.watcher.own_writes.undo(self._shared_holders())
            self.outside.undo()

    def _changes(self) -> Changes:
        assert self.copies
        changes = Changes(self.state, self.copies.original, self.watcher.footprint)
        own = self.watcher.own_writes.find(self._shared_holders())
        for holder in self.state.writable():
            if twin := self.copies.twins.get(holder):
                changes.add(holder, twin, twin.before)
            elif holder in own:
                changes.add(holder, holder, holder.before, own[holder])
        return changes

    def _note_unrepeatable_changes(self) -> None:
        """Notes each change that a compiled call would not make. Among them is all that backward changed."""
        now = self._changes()
        late = now.assigned.keys() - self.changes.assigned.keys()
        late |= now.values.keys() - self.changes.values.keys()
        by_name = {holder.name(key): (holder, key) for holder, key in late} | now.others
        for name, (holder, key) in by_name.items():
            self.outside.unwatched.setdefault(f"changes {name or 'a Python object'}", self._line_of(holder, key))

    def _line_of(self, holder: Holder, key: Any) -> Origin:
        """The line that most likely changed this entry."""
        footprint = self.watcher.footprint
        if holder.is_by_name:
            for ran in footprint.mentioning(key):
                if key in ran.line.stored:
                    return ran.origin
        _, naming = footprint.touched(self.state).get(holder.parent, (None, None))
        return naming.origin if naming else self.start

    def _has_key_of(self, call: Call) -> bool:
        """Whether the trace's state gives the key of `call`. New tensors in old places make no other program."""
        return Call(call.fn, call.args, call.kwargs, call.seen, state=self.state).key == call.key

    def _has_changed(self, call: Call) -> bool:
        """Whether `call`, which was made after the trace, has found another state than the trace did."""
        if not all(map(operator.is_, call.tensors, self.call.tensors)) or len(call.tensors) < len(self.call.tensors):
            return True
        holders = (holder for holder in self.state.writable() if holder.owner is not Owner.LIBRARY)
        return any(holder.differences(holder.before) for holder in holders)

    def _take_apart(self, result: Any, copies: Copies) -> None:
        self.changes = changes = self._changes()
        # Frozen, such an object would go on as if the call had not happened, in ways that only its library knows.
        if objects := [name for name, (holder, _) in changes.others.items() if holder.owner is Owner.OBJECT]:
            lines = (self.tracer.made_at.get(id(t)) for t in (*changes.assigned.values(), *changes.stored))
            origin = next(filter(None, lines), None) or start_of(self.call.fn) or self.tracer.origin()
            raise Refusal(NotOneGraph(origin, f"is part of a change to a Python object ({objects[0]})"))
        self.result = Result(result, lambda value: id(copies.original(value)) in self.state.numbers)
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
        self.result.shared = list(map(copies.original, self.result.shared))

    @contextlib.contextmanager
    def _numpy_state_kept(self) -> Iterator[None]:
        """Undoes and notes the program's draws from NumPy's global generator.

        No event shows one. It is the program's if no other thread runs, or if the program names the module.
        """
        before = random_state_of(NUMPYS_GLOBAL)
        try:
            yield
        finally:
            if random_state_of(NUMPYS_GLOBAL) != before:
                touched = self.watcher.footprint.touched(self.state).values()
                lines = [ran for value, ran in touched if value is numpy.random or why_opaque(value) == RANDOM]
                if lines or threading.active_count() == 1:
                    set_random_state(NUMPYS_GLOBAL, before)
                    self.outside.unwatched.setdefault(RANDOM, lines[0].origin if lines and lines[0] else self.start)
