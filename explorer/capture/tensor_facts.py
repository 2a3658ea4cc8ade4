"""Answers what a program asks about a tensor beyond its shape, strides and type, such as its offset in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.capture.outside import Locate, Outside
from explorer.torch_internals import without_torch_function
from explorer.torch_internals.modes import no_modes
from explorer.torch_internals.settings import PRESENCE_QUESTIONS, REAL_QUESTIONS, UNANSWERED_QUESTIONS

_USE_OFFSETS = frozenset(("storage_offset", "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"))
ASKED = _USE_OFFSETS | REAL_QUESTIONS | PRESENCE_QUESTIONS | UNANSWERED_QUESTIONS


class TensorFacts:
    """`traced` stand in for `tensors`, of which a call has the first `inputs`."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        traced: Sequence[torch.Tensor],
        inputs: int,
        outside: Outside,
        is_programs: Callable[[str], bool],
    ) -> None:
        self._tensors, self._inputs, self._outside, self._is_programs = tensors, inputs, outside, is_programs
        self._positions = {id(tensor): at for at, tensor in enumerate(traced[:inputs])}

    def answer(self, name: str, tensor: Any, ask_traced: Callable[[], Any], locate: Locate) -> Any:
        """`name` is one of `ASKED`. A stand-in may be a clone, so an input's answer is the real tensor's."""
        if name in _USE_OFFSETS:
            inputs = self._inputs
            self._ask("offsets", lambda tensors: list(map(torch.Tensor.storage_offset, tensors[:inputs])))
            return ask_traced()
        if not self._is_programs(name):
            return ask_traced()
        at = self._positions.get(id(tensor))
        if name in REAL_QUESTIONS and at is not None:
            return self._ask((name, at), lambda tensors: _value(tensors[at], name))
        if name in PRESENCE_QUESTIONS and at is not None:
            if self._ask((name, at), lambda tensors: getattr(tensors[at], name) is None):
                return None
        elif name in ("is_leaf", "grad_fn", "retains_grad"):  # these follow from what the key holds
            return ask_traced()
        self._outside.refuse(f"reads a tensor's {name}", locate)
        return ask_traced()

    def _ask(self, topic: Any, ask: Callable[[Sequence[torch.Tensor]], Any]) -> Any:
        with no_modes(), without_torch_function():
            return self._outside.questions.add_about_tensors(topic, ask, self._tensors)


def _value(tensor: torch.Tensor, name: str) -> Any:
    found = getattr(tensor, name)
    return found() if callable(found) else found
