"""Works out the backward pass of a call that leaves it to its caller. Nothing real is run."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch

from explorer.capture.call import autocasting
from explorer.capture.recording.allocations import Allocations, dense_tensors
from explorer.capture.recording.listener import GraphRun, Stretch
from explorer.capture.recording.tape import ELSEWHERE, Tape, Value, values_in
from explorer.errors import warn
from explorer.graph.ops import backward_name
from explorer.graph.origin import Origin
from explorer.torch_internals import FakeTensorMode, TorchDispatchMode, pytree
from explorer.torch_internals.dispatch import next_node_number, node_number, running_node

_CAUSE = "it is not compiled, since it is part of the gradient of an op that is not"


def with_assumed_backward(
    timeline: Sequence[GraphRun | Stretch], differentiable: Container[str], end: int
) -> list[GraphRun | Stretch]:
    """`timeline`, and then the backward of each of its items, last to first. They all start at the tick `end`."""
    backward: list[GraphRun | Stretch] = []
    tapes: dict[Tape, Tape | None] = {}
    for item in reversed(timeline):
        if isinstance(item, GraphRun):
            if item.name in differentiable:
                backward.append(GraphRun(backward_name(item.name), end, item))
            continue
        if item.tape not in tapes:
            tapes[item.tape] = _differentiated(item.tape)
        if tape := tapes[item.tape]:
            backward.append(Stretch(tape, end, end))
    return [*timeline, *backward]


def _differentiated(forward: Tape) -> Tape | None:
    """Replay a tape on fake tensors, and write down what autograd then runs."""
    tracked = [op for op in forward.ops if op.is_tracked]
    if not tracked:
        return None
    recorder = _GradientRecorder(tracked[0].origin)
    try:
        # Autocast's casts are on the tape already.
        with FakeTensorMode(), torch.inference_mode(False), torch.enable_grad(), autocasting(()):
            leaves, values = _replayed(forward, recorder.origins)
            ends = [values[value] for value in forward.results() if value in values and values[value].requires_grad]
            seeds = [torch.empty_like(end) for end in ends]
            if ends:
                with recorder:
                    torch.autograd.grad(ends, leaves, seeds, allow_unused=True)
    except Exception as error:  # a custom op may raise anything for a tensor with no values
        warn(
            f"The call runs no backward pass, and that of the ops from {tracked[0].origin} on could not be worked out "
            f"({type(error).__name__}), so the totals lack it. Record a function that calls backward()."
        )
        return None
    return recorder.tape if recorder.tape.does_work else None


def _replayed(tape: Tape, origins: dict[int, Origin]) -> tuple[list[torch.Tensor], dict[Value, torch.Tensor]]:
    """Fake stand-ins for the inputs that need gradients, and for every dense value. `origins` gains each node's."""
    values: dict[Value, torch.Tensor] = {}

    def tensor_of(value: Value) -> torch.Tensor:
        if value not in values:
            spec = tape.specs[value.number]
            if spec is None:
                raise NotImplementedError("a tensor that is not dense")
            values[value] = spec.empty()
        return values[value]

    leaves = [tensor_of(value).requires_grad_() for value in tape.inputs if value in tape.needs_grad]
    values |= {value: values[value].clone() for value in tape.needs_grad}  # a leaf could not be written to
    for op in tape.ops:
        if op.is_tracked:
            args, kwargs = pytree.tree_map_only(Value, tensor_of, (op.args, op.kwargs))
            first = next_node_number()
            result = op.target(*args, **kwargs)
            values.update(zip(values_in(op.gives), dense_tensors(result), strict=False))
            origins.update(dict.fromkeys(range(first, next_node_number()), op.origin))
    return leaves, values


class _GradientRecorder(TorchDispatchMode):
    def __init__(self, first_origin: Origin) -> None:
        super().__init__()
        self.tape = Tape(Allocations(), {})
        self.origins: dict[int, Origin] = {}  # by the number of an autograd node
        self._first_origin = first_origin

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if node := running_node():
            origin = self.origins.get(node_number(node), self._first_origin)
            count = len(self.tape.ops)
            self.tape.add(func, args, kwargs or {}, result, origin, _CAUSE)
            if len(self.tape.ops) > count:
                self.tape.note_gradient(ELSEWHERE)
        return result
