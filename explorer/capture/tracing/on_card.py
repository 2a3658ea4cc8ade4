"""Tracing as a card would, on a machine that may have none. Every tensor is taken to be on that card."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from numbers import Number
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from explorer.capture.card_ops import card_ops
from explorer.capture.dry.run import dry_run_again
from explorer.graph.cards import Card
from explorer.graph.ops import STAYS_ON_HOST
from explorer.graph.target import is_dry
from explorer.torch_internals.dry.placement import is_valueless
from explorer.torch_internals.dynamo import compile_lock
from explorer.torch_internals.fake_cuda import CUDA, cuda_autocast, fakes_on_cuda, never_moved, with_tensors

_ANSWERS = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_meta": False}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


@contextlib.contextmanager
def pretending(card: Card | None) -> Iterator[None]:
    """Makes fake tensors act as on the card. That affects every thread, so no other trace may run meanwhile."""
    with compile_lock, contextlib.ExitStack() as stack:
        if is_dry(card):
            stack.enter_context(dry_run_again(card))
        elif card:
            stack.enter_context(fakes_on_cuda(card, card_ops(card)))
            stack.enter_context(cuda_autocast())
        yield


class OnCard(TorchFunctionMode):
    """Shows the user's code CUDA tensors, and puts `actual` in place of any device that it names."""

    def __init__(self, actual: str = "meta") -> None:
        super().__init__()
        self._actual = actual

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__" and getattr(func.__self__, "__name__", "") in _ANSWERS:
            return _ANSWERS[func.__self__.__name__]
        if func in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0]
        if func is torch.Tensor.to and args[1:] and isinstance(args[1], (str, int, torch.device)):
            args = (args[0], self._actual, *args[2:])
        if name in ("__getitem__", "__setitem__"):
            with never_moved():
                args = (args[0], with_tensors(args[1]), *args[2:])
            if args[2:] and not torch.is_tensor(args[2]):
                with fx_traceback.annotate({STAYS_ON_HOST: True}):
                    return func(*args, **kwargs)
        data = args[1:] if func is torch.Tensor.new_tensor else args
        if func in _FROM_DATA and not any(map(torch.is_tensor, data)):
            is_number = func is not torch.Tensor.new_tensor and any(isinstance(each, Number) for each in data)
            stays = is_number and torch.device(kwargs.get("device") or "cpu").type == "cpu"
            kwargs["device"] = "cpu"  # on the meta device it would lose its values
            with never_moved(), fx_traceback.annotate({STAYS_ON_HOST: stays}):
                return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs["device"] = self._actual
        return func(*args, **kwargs)


class OnDryCard(TorchFunctionMode):
    """Shows the user's code CUDA tensors where a dry run would. The host's stay the host's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and getattr(func.__self__, "__name__", "") in _ANSWERS and is_valueless(args[0]):
            return _ANSWERS[func.__self__.__name__]
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], with_tensors(args[1]), *args[2:])
        return func(*args, **(kwargs or {}))


def as_on(card: Card | None) -> contextlib.AbstractContextManager[Any]:
    """The mode for the user's code while it is traced for a card."""
    if card is None:
        return contextlib.nullcontext()
    return OnDryCard() if is_dry(card) else OnCard()
