"""Calls traced graphs, through any implementation of them, with eager's writes, aliasing and autograd."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from explorer.capture.runtime.overlaps import Merger
from explorer.capture.runtime.plain import PlainOutputs, apply_plain
from explorer.graph.ops import Graph, specs_of
from explorer.torch_internals import Boxed, any_autocast, set_grad_enabled
from explorer.torch_internals.autograd import (
    compiled_node,
    copy_each,
    next_autograd_number,
    running_autograd_number,
    view_again,
)


class Switch:
    """Passes each call of AOT Autograd's one forward and one backward on to the plan that made it."""

    def __init__(self) -> None:
        self._calling = threading.local()
        # Backward runs later and on another thread, so it finds its plan by autograd's sequence number.
        self._backwards: deque[tuple[int, Boxed]] = deque(maxlen=256)
        self.tangents: Mapping[int, int] = {}  # from backward's inputs to the outputs that they are the gradients of

    def select(self, runners: Mapping[str, Boxed]) -> None:
        self._calling.forward = runners["forward"]
        backward = runners.get("backward")
        if backward and not (self._backwards and self._backwards[-1][1] is backward):
            self._backwards.append((next_autograd_number(), backward))

    def forward(self, inputs: list[Any]) -> Sequence[Any]:
        return self._calling.forward(inputs)  # type: ignore[no-any-return]

    def note_gradients(self, gradients: Sequence[Any]) -> None:
        """Notes which gradients are None. It is a hook that runs before zeros take their places."""
        self._calling.unused = [at for at, output in self.tangents.items() if gradients[output] is None]

    def backward(self, inputs: list[Any]) -> Sequence[Any]:
        for at in vars(self._calling).pop("unused", ()):
            inputs[at] = None
        number = running_autograd_number()
        earlier = (run for first, run in reversed(self._backwards) if first <= number)
        return next(earlier, self._backwards[0][1])(inputs)


class WriteBack:
    """Stores the new values that a forward graph returns first, in one call for each kind of tensor."""

    def __init__(self, forward: Graph, written: Sequence[int], in_place: Container[int]) -> None:
        self._count = len(written)
        self._in_place = [(at, output) for output, at in enumerate(written) if at in in_place]
        kinds: dict[Hashable, list[tuple[int, int]]] = {}
        for output, (at, value) in enumerate(zip(written, forward.outputs, strict=False)):
            if at not in in_place:
                [old], [new] = specs_of(forward.inputs[at]), specs_of(value)
                # One pair with gaps or unlike strides would make its whole batch take a kernel each.
                kinds.setdefault((old.device, old.dtype, old == new == new.packed()), []).append((at, output))
        self._batches = list(kinds.values())

    def run(self, tensors: list[torch.Tensor], forward: Boxed) -> Sequence[torch.Tensor]:
        outputs = forward(list(tensors))
        for at, output in self._in_place:
            tensors[at].copy_(outputs[output])  # onto itself, this moves nothing and counts as a write
        for batch in self._batches:
            copy_each([tensors[at] for at, _ in batch], [outputs[output] for _, output in batch])
        return outputs[self._count :]


@dataclass(frozen=True)
class Aliasing:
    """Restores eager's aliasing around a graph: it merges inputs that overlap, and returns inputs and their views."""

    merger: Merger | None
    inputs_returned: Mapping[int, int]  # output to merged input. The graph gives only a view that equals it
    views_returned: Mapping[int, int]  # output to the graph's input, if only that view needs a gradient

    def run(self, tensors: list[torch.Tensor], run: Callable[..., Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        given = self.merger.merged(tensors) if self.merger else tensors
        outputs = list(run(list(given)))
        set_grad_enabled(True)
        for output, at in self.views_returned.items():
            outputs[output] = view_again(outputs[output], given[at])
        for output, at in self.inputs_returned.items():
            outputs[output] = tensors[at]
        return outputs


@dataclass(frozen=True, eq=False)
class Runtime:
    """Runs a trace's graphs by the cheapest way that gives eager's results."""

    graphs: Mapping[str, Graph]
    has_effects: bool  # it may write to its inputs
    plain: PlainOutputs | None  # set if it is differentiable, and needs nothing of AOT Autograd's runtime
    write_back: WriteBack | None  # set if it writes to inputs, and needs nothing else of that runtime
    aliasing: Aliasing | None
    leaves_grad: bool | None  # the grad mode that the program leaves behind, if it changes it
    unread: tuple[int, ...]  # inputs that need a gradient and play no part. Backward must not enter their history
    untracked_writes: tuple[int, ...] | None  # if it was traced without backward, the inputs that it writes to
    _runtime: Callable[..., Sequence[torch.Tensor]]
    _switch: Switch

    def run(self, tensors: list[torch.Tensor], runners: Mapping[str, Boxed]) -> Sequence[torch.Tensor]:
        """Calls the graphs. With a backward among `runners` the results are differentiable, in any grad mode."""
        for at in self.unread:
            tensors[at] = tensors[at].detach()
        grad_after = torch.is_grad_enabled()
        set_grad_enabled(len(runners) > 1)
        try:
            if self.aliasing:
                outputs: Sequence[torch.Tensor] = self.aliasing.run(tensors, lambda given: self._run(given, runners))
            elif self.plain and not any_autocast():
                if self.write_back:
                    runners = {**runners, "forward": partial(self.write_back.run, forward=runners["forward"])}
                outputs = apply_plain((self.plain, runners), *tensors)
            else:
                outputs = self._run(tensors, runners)
            if self.leaves_grad is not None:
                grad_after = self.leaves_grad
        finally:
            set_grad_enabled(grad_after)
        return outputs

    def _run(self, tensors: list[torch.Tensor], runners: Mapping[str, Boxed]) -> Sequence[torch.Tensor]:
        if len(runners) == 1 and not any_autocast():
            if not self.has_effects:
                return runners["forward"](tensors)
            if self.write_back:
                return self.write_back.run(tensors, runners["forward"])
        self._switch.select(runners)
        since = next_autograd_number()
        outputs = self._runtime(*tensors)
        if len(runners) > 1 and (node := compiled_node((*tensors, *outputs), since)):
            node.register_prehook(self._switch.note_gradients)
        return outputs
