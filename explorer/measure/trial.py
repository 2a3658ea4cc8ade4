"""Calls the user's program again and again, and leaves no trace of it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch

from explorer.capture.call import Call
from explorer.measure.identity import Identity, autocasting
from explorer.primitives.lowered import Subject
from explorer.torch_internals import pytree, versions_kept

Step = Callable[[], Any]
Results = dict[tuple[str, str], torch.Tensor]  # by group ("outputs", "gradients" or "updates") and name


@contextlib.contextmanager
def trial_of(subject: Subject, identity: Identity, strays: Sequence[torch.Tensor] = ()) -> Iterator[Trial]:
    """On exit, tensors, attributes and random state are as they were. `strays` are tensors that no walk can find."""
    call = Call(subject.fn, subject.args, subject.kwargs)
    tensors = [*call.tensors, *strays]
    cards = sorted(
        {device.index or 0 for device in (identity.device, *(t.device for t in tensors)) if device.type == "cuda"}
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(subject.backward))
        stack.enter_context(autocasting(()))
        stack.enter_context(torch.random.fork_rng(cards, device_type="cuda"))
        if identity.device.type == "cuda":
            stack.enter_context(torch.cuda.device(identity.device))
        stack.enter_context(versions_kept(tensors))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(call.state.restore)
        storages = dict.fromkeys(t.untyped_storage() for t in tensors) if identity.has_effects else {}
        backups = {storage: storage.clone() for storage in storages}
        stack.callback(_put_back, backups)
        # Backward must stop at the inputs, and not run on into the graph that made them.
        leaves = {id(t): t.detach().requires_grad_() for t in call.tensors if not t.is_leaf}
        yield Trial(_with_stand_ins(subject, call, leaves), identity, strays, backups, cards)


class Trial:
    """One step is a call and, if backward was captured, the gradient of every input and parameter."""

    def __init__(
        self,
        subject: Subject,
        identity: Identity,
        strays: Sequence[torch.Tensor],
        backups: Mapping[torch.UntypedStorage, torch.UntypedStorage],
        cards: Sequence[int],
    ) -> None:
        self.subject, self.identity = subject, identity
        self._call = Call(subject.fn, subject.args, subject.kwargs)
        self._tensors = [*self._call.tensors, *strays]
        self._names = [*self._call.tensor_names(), *(f"constant{index}" for index in range(len(strays)))]
        self._cards = cards
        self._written = dict(backups)
        self._copies_arguments = False
        self._seeds: dict[int, torch.Tensor] = {}  # the gradient that each differentiable output receives

        random_state = self._random_state()
        outputs = self._first_eager_call()
        self.is_random = not all(map(torch.equal, random_state, self._random_state()))
        self._written = {storage: old for storage, old in backups.items() if not _same_bytes(storage, old)}
        if identity.backward:
            self._seeds = {at: _seed_for(output, at) for at, output in enumerate(outputs) if _needs_grad(output)}
        self.reset()

    @property
    def writes_to_inputs(self) -> bool:
        return bool(self._written)

    def reset(self) -> None:
        """Undo what the steps so far did to the inputs and the Python state."""
        self._call.state.restore()
        _put_back(self._written)

    def synchronize(self) -> None:
        for card in self._cards:
            torch.cuda.synchronize(card)

    def fresh_subject(self) -> Subject:
        """The subject as one step sees it."""
        if not self._copies_arguments:
            return self.subject
        copies = {id(leaf): leaf.clone() for leaf in self._call.leaves if _needs_grad(leaf)}
        args, kwargs = self._call.rebuild(copies)
        return replace(self.subject, args=args, kwargs=kwargs)

    def step(self, fn: Callable[..., Any]) -> Step:
        """What is timed: `fn` in place of the user's function. It returns the result and the gradients."""
        args, kwargs, autocast = self.subject.args, self.subject.kwargs, self.identity.autocast
        positions, seeds = list(self._seeds), list(self._seeds.values())
        inputs = [tensor for tensor in self._tensors if tensor.requires_grad]

        def plain() -> Any:
            return fn(*args, **kwargs), ()

        def prepared() -> Any:
            subject = self.fresh_subject()
            with autocasting(autocast):
                return fn(*subject.args, **subject.kwargs), ()

        forward = prepared if autocast or self._copies_arguments else plain

        def both() -> Any:
            result, _ = forward()
            leaves = [result] if isinstance(result, torch.Tensor) else pytree.tree_leaves(result)
            return result, torch.autograd.grad([leaves[at] for at in positions], inputs, seeds, allow_unused=True)

        return both if seeds else forward

    def results(self, fn: Callable[..., Any]) -> Results:
        """Every tensor that one step gives or changes."""
        self.reset()
        result, gradients = self.step(fn)()
        found = {
            ("outputs", f"output{pytree.keystr(path)}"): leaf for path, leaf in pytree.tree_flatten_with_path(result)[0]
        }
        named = list(zip(self._names, self._tensors, strict=True))
        differentiated = [(name, tensor) for name, tensor in named if tensor.requires_grad]
        for (name, tensor), gradient in zip(differentiated, gradients, strict=False):
            dense = torch.zeros_like(tensor) if gradient is None else gradient.to_dense()
            found["gradients", f"the gradient of {name}"] = dense
        found |= {
            ("updates", f"the new value of {name}"): t for name, t in named if t.untyped_storage() in self._written
        }
        for place, tensor in self._call.state.changes({})[0].items():
            found["updates", f"the tensor assigned to {place[1]} of object {place[0]}"] = tensor
        tensors = {key: value.detach() for key, value in found.items() if isinstance(value, torch.Tensor)}
        kept = {
            key: t.clone() if t.layout == torch.strided and t.untyped_storage() in self._written else t
            for key, t in tensors.items()
        }
        self.reset()
        return kept

    def precise_results(self, dtype: torch.dtype) -> Results:
        """Eager's results with the floating-point inputs widened to `dtype`."""

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            wide = torch.promote_types(tensor.dtype, dtype) if tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(wide, copy=True).requires_grad_(tensor.requires_grad)

        self.reset()
        try:
            subject = _with_stand_ins(self.subject, self._call, {id(t): widened(t) for t in self._call.tensors})
            strays = self._tensors[len(self._call.tensors) :]
            with trial_of(subject, replace(self.identity, autocast=()), strays) as precise:
                precise._seeds = self._seeds
                return precise.results(subject.fn)
        finally:
            self.reset()

    def _first_eager_call(self) -> list[Any]:
        try:
            result, _ = self.step(self.subject.fn)()
        except RuntimeError as error:
            if "leaf Variable" in str(error):  # it writes in place to an argument that needs a gradient
                self._copies_arguments = True
            elif "does not require grad" in str(error):  # it calls autograd itself
                torch.set_grad_enabled(True)
            else:
                raise
            self.reset()
            result, _ = self.step(self.subject.fn)()
        return pytree.tree_leaves(result)  # type: ignore[no-any-return]

    def _random_state(self) -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._cards)]


def _with_stand_ins(subject: Subject, call: Call, stand_ins: Mapping[int, torch.Tensor]) -> Subject:
    if not stand_ins:
        return subject
    call.state.install(stand_ins)
    args, kwargs = call.rebuild(stand_ins)
    return replace(subject, args=args, kwargs=kwargs)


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
