"""Calls the user's program again and again, and leaves no trace of it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch

from explorer.capture.call import Call, autocasting, whole_state
from explorer.capture.runtime.outputs import Result
from explorer.capture.state.snapshot import PythonState, Untouchable
from explorer.errors import ExplorerError
from explorer.measure.generators import RandomGenerators, ReadFiles, holds_for_good
from explorer.measure.recapture import CaptureFacts
from explorer.primitives.lowered import LoweredCapture, Subject
from explorer.torch_internals import pytree, version_of, versions_kept
from explorer.torch_internals.modes import autocast_frozen

Repeatable = Callable[[], Any]
Results = dict[tuple[str, str], torch.Tensor]  # by group ("outputs", "gradients" or "updates") and name


@contextlib.contextmanager
def sandbox_for(subject: Subject, facts: CaptureFacts, known: LoweredCapture | None = None) -> Iterator[Sandbox]:
    """On exit, tensors, attributes and random state are as they were. A `known` capture points to more of them."""
    call, state, named = _holdings(subject, facts, known)
    tensors = list(named.values())
    cards = sorted(
        {device.index or 0 for device in (facts.device, *(t.device for t in tensors)) if device.type == "cuda"}
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(subject.backward or facts.grad_enabled))
        stack.enter_context(autocasting(()))
        stack.enter_context(torch.random.fork_rng(cards, device_type="cuda"))
        if facts.device.type == "cuda":
            stack.enter_context(torch.cuda.device(facts.device))
        stack.enter_context(versions_kept(tensors))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(RandomGenerators(state.objects).rewind)
        stack.callback(ReadFiles(state.objects).rewind)
        stack.callback(state.restore)
        storages = dict.fromkeys(t.untyped_storage() for t in tensors) if facts.has_effects else {}
        backups = {storage: storage.clone() for storage in storages}
        stack.callback(_put_back, backups)
        # Backward must stop at the inputs, and not run on into the graph that made them.
        leaves = {id(t): t.detach().requires_grad_() for t in tensors if not t.is_leaf}
        yield Sandbox(_with_stand_ins(subject, call, state, leaves), facts, known, backups, cards)


def _holdings(
    subject: Subject, facts: CaptureFacts, known: LoweredCapture | None
) -> tuple[Call, PythonState, dict[str, torch.Tensor]]:
    """The call, the state that it may change, and its tensors by name."""
    call = Call(subject.fn, subject.args, subject.kwargs, known.seen if known else ())
    state = whole_state(subject.fn, subject.args, subject.kwargs) if facts.is_recorded else call.state
    strays = known.capture.strays if known else []
    names = [*call.tensor_names(), *state.tensor_names, *(f"constant{index}" for index in range(len(strays)))]
    named: dict[str, torch.Tensor] = {}
    found: set[int] = set()
    for name, tensor in zip(names, [*call.tensors, *state.tensors, *strays], strict=True):
        if id(tensor) not in found:
            found.add(id(tensor))
            named[f"{name} ({len(named)})" if name in named else name] = tensor
    return call, state, named


class Sandbox:
    """One step is a call and, if backward was captured, the gradient of every input and parameter."""

    def __init__(
        self,
        subject: Subject,
        facts: CaptureFacts,
        known: LoweredCapture | None,
        backups: Mapping[torch.UntypedStorage, torch.UntypedStorage],
        cards: Sequence[int],
    ) -> None:
        self.subject, self.facts = subject, facts
        self._known, self._backups = known, backups
        self._call, self._state, self._named = _holdings(subject, facts, known)
        self._cards = cards
        self._files, self._generators = ReadFiles(self._state.objects), RandomGenerators(self._state.objects)
        self.after_reset: Callable[[], None] = lambda: None  # it may raise, to stop the run
        self._written = dict(backups)
        self._counts = _step_counts_on_card(self._state)
        self._copies_arguments = False
        self._untouchables: dict[int, Any] = {}  # during the first call
        self.seeds: dict[int, torch.Tensor] = {}  # the gradient that each differentiable output receives

        random_state = self._random_state()
        versions = [(tensor, version_of(tensor)) for tensor in self._named.values()]
        outputs = self._first_eager_call()
        self._changes_state = not self._state.is_current() or bool(self._files.moved())
        self.is_random = not all(map(torch.equal, random_state, self._random_state()))
        # A write can leave the bytes as they were, and one through .data leaves the version.
        bumped = {tensor.untyped_storage() for tensor, version in versions if version_of(tensor) != version}
        self._written = {new: old for new, old in backups.items() if new in bumped or not _same_bytes(new, old)}
        self._written |= {count.untyped_storage(): count.untyped_storage().clone() for _, count in self._counts}
        if facts.backward:
            self.seeds = {at: _seed_for(output, at) for at, output in enumerate(outputs) if _needs_grad(output)}
        self.reset()

    @property
    def writes_to_inputs(self) -> bool:
        return bool(self._written) or self._changes_state

    def reset(self) -> None:
        """Undo what the steps so far did to the inputs and the Python state."""
        self._state.restore()
        self._files.rewind()
        self._generators.rewind()
        _put_back(self._written)
        self.after_reset()

    def synchronize(self) -> None:
        for card in self._cards:
            torch.cuda.synchronize(card)

    def fresh_subject(self) -> Subject:
        """The subject as one step sees it."""
        if not self._copies_arguments:
            return self.subject
        copies = {id(leaf): leaf.clone() for leaf in self._call.leaves if _needs_grad(leaf)}
        args, kwargs = self._call.rebuild(copies | self._untouchables)
        return replace(self.subject, args=args, kwargs=kwargs)

    def forward(self, fn: Callable[..., Any]) -> Repeatable:
        args, kwargs, autocast = self.subject.args, self.subject.kwargs, self.facts.autocast
        counts = [] if fn is self.subject.fn else self._counts

        def plain() -> Any:
            return fn(*args, **kwargs), ()

        def prepared() -> Any:
            for state, count in counts:
                state["step"] = count
            subject = self.fresh_subject()
            with autocasting(autocast):
                return fn(*subject.args, **subject.kwargs), ()

        return prepared if autocast or counts or self._copies_arguments else plain

    def step(self, fn: Callable[..., Any]) -> Repeatable:
        """What is timed: `fn` in place of the user's function. It returns the result and the gradients."""
        positions, seeds = list(self.seeds), list(self.seeds.values())
        inputs = [tensor for tensor in self._named.values() if tensor.requires_grad]
        forward = self.forward(fn)

        def both() -> Any:
            result, _ = forward()
            leaves = _differentiable_leaves(result)
            return result, torch.autograd.grad([leaves[at] for at in positions], inputs, seeds, allow_unused=True)

        return both if seeds else forward

    def results(self, fn: Callable[..., Any]) -> Results:
        """Every tensor that one step gives or changes."""
        self.reset()
        on_card = {id(state["step"]): count for state, count in self._counts if fn is not self.subject.fn}
        result, gradients = self.step(fn)()
        found = {}
        for path, leaf in pytree.tree_flatten_with_path(result)[0]:
            for at, tensor in enumerate(_tensors_in(leaf)):
                name = f"output{pytree.keystr(path)}"
                found["outputs", name if tensor is leaf else f"tensor {at} of {name}"] = tensor
        differentiated = [(name, tensor) for name, tensor in self._named.items() if tensor.requires_grad]
        for (name, tensor), gradient in zip(differentiated, gradients, strict=False):
            dense = torch.zeros_like(tensor) if gradient is None else gradient.to_dense()
            found["gradients", f"the gradient of {name}"] = dense
        written = self._written | {
            new: old for new, old in self._backups.items() if new not in self._written and not _same_bytes(new, old)
        }
        for name, tensor in self._named.items():
            if tensor.untyped_storage() in written:
                found["updates", f"the new value of {name}"] = on_card.get(id(tensor), tensor).to(tensor.device)
        for (holder, key), tensor in self._state.changes(on_card).assigned.items():
            found["updates", f"the tensor assigned to {holder.name(key)}"] = tensor
        kept = {
            key: t.detach().clone() if t.layout == torch.strided and t.untyped_storage() in written else t.detach()
            for key, t in found.items()
        }
        _put_back(written)
        self.reset()
        return kept

    def precise_results(self, dtype: torch.dtype) -> Results:
        """Eager's results with floating-point inputs widened to `dtype`, and no autocast, even the program's own."""

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            wide = torch.promote_types(tensor.dtype, dtype) if tensor.is_floating_point() else tensor.dtype
            copy = tensor.detach().to(wide, copy=True).requires_grad_(tensor.requires_grad)
            if self.facts.is_recorded and tensor.is_leaf and tensor.grad is not None:
                copy.grad = tensor.grad.to(wide, copy=True)
            return copy

        self.reset()
        try:
            strays = self._known.capture.strays if self._known else []
            gradients = [t.grad for t in self._named.values() if t.is_leaf and self.facts.is_recorded]
            left = set(map(id, (*strays, *gradients)))
            wide = {id(tensor): widened(tensor) for tensor in self._named.values() if id(tensor) not in left}
            subject = _with_stand_ins(self.subject, self._call, self._state, wide)
            facts = replace(self.facts, autocast=())
            with autocasting(()), autocast_frozen(), sandbox_for(subject, facts, self._known) as precise:
                precise.seeds = self.seeds
                return precise.results(subject.fn)
        finally:
            self.reset()

    def _first_eager_call(self) -> list[Any]:
        try:
            result = self._call_without_iterators()
        except RuntimeError as error:
            if "leaf Variable" in str(error):  # it writes in place to an argument that needs a gradient
                self._copies_arguments = True
            elif "does not require grad" in str(error):  # it calls autograd itself
                torch.set_grad_enabled(True)
            else:
                raise
            self.reset()
            result = self._call_without_iterators()
        return _differentiable_leaves(result)

    def _call_without_iterators(self) -> Any:
        """It is refused if it takes an item from one, since that could not be undone."""
        iterators = [*self._state.iterators, *self._files.one_way]
        if self.facts.is_recorded and holds_for_good(self._state.objects, iterators):
            raise _takes_item()
        self._untouchables = {id(iterator): Untouchable(_takes_item) for iterator in iterators}
        subject = self.subject
        self.subject = _with_stand_ins(subject, self._call, self._state, self._untouchables)
        try:
            return self.step(subject.fn)()[0]
        finally:
            self.subject, self._untouchables = subject, {}

    def _random_state(self) -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._cards)]


def _with_stand_ins(subject: Subject, call: Call, state: PythonState, stand_ins: Mapping[int, torch.Tensor]) -> Subject:
    if not stand_ins:
        return subject
    state.install(stand_ins)
    args, kwargs = call.rebuild(stand_ins)
    return replace(subject, args=args, kwargs=kwargs)


def _step_counts_on_card(state: PythonState) -> list[tuple[dict[str, Any], torch.Tensor]]:
    """Eager keeps an optimizer's counts on the CPU and Dynamo beside the weights, so each runner gets its own."""
    optimizers = [item for item in state.objects if isinstance(item, torch.optim.Optimizer)]
    return [
        (entries, entries["step"].to(weight.device))
        for optimizer in optimizers
        for weight, entries in optimizer.state.items()
        if torch.is_tensor(entries.get("step")) and entries["step"].device != weight.device
    ]


def _takes_item() -> ExplorerError:
    return ExplorerError(
        "The program takes an item from an iterator, so its call cannot be repeated. Pass the item as an input."
    )


def _tensors_in(result: Any) -> list[torch.Tensor]:
    """Those inside objects too, unless they cannot be taken apart."""
    parts = Result(result)
    with contextlib.suppress(*Result.ERRORS):
        parts.pickled()
    return parts.tensors


def _differentiable_leaves(result: Any) -> list[Any]:
    """A cache that comes with a loss gets no gradient, but a dataclass that holds the loss does."""
    leaves = [result] if isinstance(result, torch.Tensor) else pytree.tree_leaves(result)
    return leaves if any(map(_needs_grad, leaves)) else _tensors_in(result)


def _needs_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _seed_for(output: torch.Tensor, position: int) -> torch.Tensor:
    """One for a loss. Random otherwise, since ones would give softmax and the norms a gradient of zero."""
    if output.ndim == 0:
        return torch.ones_like(output)
    return torch.empty_like(output).normal_(generator=torch.Generator(output.device).manual_seed(position + 1234567))


def _put_back(backups: Mapping[torch.UntypedStorage, torch.UntypedStorage]) -> None:
    for storage, old in backups.items():
        storage.copy_(old)


def _same_bytes(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
    return torch.equal(*(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in (a, b)))
