"""Answers what a program asks about a tensor beyond its shape, strides and type, such as its offset in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.capture.state.outside import Locate, Outside
from explorer.torch_internals import version_of, without_torch_function
from explorer.torch_internals.modes import no_modes
from explorer.torch_internals.settings import (
    BASE,
    HISTORY_QUESTIONS,
    PRESENCE_QUESTIONS,
    REAL_QUESTIONS,
    UNANSWERED_QUESTIONS,
    VERSION,
    VIEW_QUESTIONS,
)

_USE_OFFSETS = frozenset(("storage_offset", "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"))
ASKED = _USE_OFFSETS | REAL_QUESTIONS | PRESENCE_QUESTIONS | HISTORY_QUESTIONS | VIEW_QUESTIONS | UNANSWERED_QUESTIONS
_UNKNOWN = object()


class TensorFacts:
    """Answers a program's questions as its real tensors would, and has each call ask again.

    `traced` stand in for `tensors`, of which a call has the first `inputs`.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        traced: Sequence[torch.Tensor],
        inputs: int,
        outside: Outside,
        is_programs: Callable[[str], bool],
    ) -> None:
        self._tensors, self._inputs, self._outside, self._is_programs = tensors, inputs, outside, is_programs
        self._traced = traced
        self._positions = {id(tensor): at for at, tensor in enumerate(traced)}
        self._first_versions = list(map(version_of, traced))

    def answer(self, name: str, tensor: Any, ask_traced: Callable[[], Any], locate: Locate) -> Any:
        """Answers one of `ASKED`. A stand-in may be a clone, so a given tensor's answer is the real tensor's."""
        if name in _USE_OFFSETS:
            inputs = self._inputs
            self._ask("offsets", lambda tensors: list(map(torch.Tensor.storage_offset, tensors[:inputs])))
            return ask_traced()
        if not self._is_programs(name):
            return ask_traced()
        at = self._positions.get(id(tensor))
        found = self._of_made(name, tensor, ask_traced, locate) if at is None else self._of_given(name, at)
        if found is _UNKNOWN:
            self._outside.refuse(f"reads a tensor's {name}", locate)
            return ask_traced()
        return found

    def _of_given(self, name: str, at: int) -> Any:
        if name in REAL_QUESTIONS:
            return self._ask_real(name, at, lambda real: _value(real, name))
        if name in PRESENCE_QUESTIONS and self._ask_real(name, at, lambda real: getattr(real, name) is None):
            return None
        if name == VERSION:
            return self._ask_real(name, at, version_of) + version_of(self._traced[at]) - self._first_versions[at]
        return _UNKNOWN

    def _of_made(self, name: str, tensor: Any, ask_traced: Callable[[], Any], locate: Locate) -> Any:
        """Answers for a tensor that the program made. Only what it shares with a given one can change."""
        if name in HISTORY_QUESTIONS:  # these follow from what the key holds
            return ask_traced()
        if name in ("is_shared", "is_pinned"):
            if (at := self._owner_of_memory(tensor)) is not None:
                return self._of_given(name, at)
            if tensor.device.type != "cpu":
                return name == "is_shared" and tensor.is_cuda
            return False if name == "is_shared" else _UNKNOWN  # a copy from a GPU may be pinned without being told to
        if name not in VIEW_QUESTIONS:
            return _UNKNOWN
        # Inference tensors keep no record of views or writes, and a trace has none.
        self._outside.note_inference_matters(f"reads a tensor's {name} in inference mode", locate)
        if (at := self._owner_of_memory(tensor)) is None:
            return ask_traced()
        if self._of_given("is_inference", at):
            return True if name == "is_inference" else _UNKNOWN
        found, base = ask_traced(), getattr(tensor, BASE)
        if name == VERSION:
            return self._of_given(name, at) if base is self._traced[at] else _UNKNOWN
        if name == BASE and base is not None:  # a view of a view has the base of the first
            return base if base is self._traced[at] and self._of_given(name, at) is None else _UNKNOWN
        return found

    def _owner_of_memory(self, tensor: torch.Tensor) -> int | None:
        """The position of the given tensor whose memory this one shares."""
        storage = tensor.untyped_storage()
        return next((at for at, given in enumerate(self._traced) if given.untyped_storage() is storage), None)

    def _ask_real(self, name: str, at: int, read: Callable[[torch.Tensor], Any]) -> Any:
        if at < self._inputs:
            return self._ask((name, at), lambda tensors: read(tensors[at]))
        stray = self._tensors[at]
        return self._ask((name, at), lambda _: read(stray))

    def _ask(self, topic: Any, ask: Callable[[Sequence[torch.Tensor]], Any]) -> Any:
        with no_modes(), without_torch_function():
            return self._outside.questions.add_about_tensors(topic, ask, self._tensors)


def _value(tensor: torch.Tensor, name: str) -> Any:
    found = getattr(tensor, name)
    return found() if callable(found) else found
