"""Calls traced graphs, through any implementation of them, with eager's writes, aliasing and autograd."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.capture.graph import Graph
from explorer.capture.plain import Plain, apply_plain
from explorer.torch_internals import Boxed, any_autocast, set_grad_enabled
from explorer.torch_internals.autograd import next_autograd_number, running_autograd_number


class Switch:
    """AOT Autograd is given one forward and one backward. These pass each call on to the plan that made it."""

    def __init__(self) -> None:
        self._calling = threading.local()
        # Backward runs later and on another thread, so it finds its plan by autograd's sequence number.
        self._backwards: deque[tuple[int, Boxed]] = deque(maxlen=256)

    def select(self, runners: Mapping[str, Boxed]) -> None:
        self._calling.forward = runners["forward"]
        backward = runners.get("backward")
        if backward and not (self._backwards and self._backwards[-1][1] is backward):
            self._backwards.append((next_autograd_number(), backward))

    def forward(self, inputs: list[Any]) -> Sequence[Any]:
        return self._calling.forward(inputs)  # type: ignore[no-any-return]

    def backward(self, inputs: list[Any]) -> Sequence[Any]:
        number = running_autograd_number()
        earlier = (run for first, run in reversed(self._backwards) if first <= number)
        return next(earlier, self._backwards[0][1])(inputs)


@dataclass(frozen=True, eq=False)
class Runtime:
    graphs: Mapping[str, Graph]
    has_effects: bool  # it may write to its inputs
    plain: Plain | None  # set if it is differentiable, and needs nothing of AOT Autograd's runtime
    _runtime: Callable[..., Sequence[torch.Tensor]]
    _switch: Switch

    def run(self, tensors: list[torch.Tensor], runners: Mapping[str, Boxed]) -> Sequence[torch.Tensor]:
        differentiable = len(runners) > 1
        grad_was_on = torch.is_grad_enabled()
        set_grad_enabled(differentiable)
        try:
            if self.plain and not any_autocast():
                outputs = apply_plain((self.plain, runners), *tensors)
            elif differentiable or self.has_effects or any_autocast():
                self._switch.select(runners)
                outputs = self._runtime(*tensors)
            else:
                outputs = runners["forward"](tensors)
        finally:
            set_grad_enabled(grad_was_on)
        return outputs
