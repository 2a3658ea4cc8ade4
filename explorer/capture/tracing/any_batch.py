"""Finds the batch sizes at which a program takes the same steps, by running it with a symbol for the batch."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

import torch

from explorer.capture.call import Call
from explorer.capture.tracing.aot import AotTrace, FlatFn
from explorer.capture.tracing.trace import trace_with
from explorer.graph.cards import Card
from explorer.torch_internals.dynamo import compile_lock
from explorer.torch_internals.symbolic import SymbolicBatch, symbolic_len


def batch_conditions(
    call: Call, batched: Container[int], size: int, *, backward: bool, card: Card | None
) -> tuple[str, ...] | None:
    """What must hold of a `batch` of 2 or more, as Python, for it to be treated as `size` is. None if no other is.

    `batched` has the ids of the call's tensors that lead with the batch. `card` is one to pretend.
    """
    with compile_lock, symbolic_len():
        trace = trace_with(call, functools.partial(_BatchTrace, batched, size, card), backward=backward, card=card)
    assert isinstance(trace, _BatchTrace)
    return trace.conditions


class _BatchTrace(AotTrace):
    """Runs the program with a symbol for the batch, to collect the conditions on it. It makes no graph."""

    def __init__(self, batched: Container[int], size: int, card: Card | None, *traced: Any) -> None:
        super().__init__(*traced, recompute=False, card=card)  # type: ignore[misc]
        self._batched, self._size = batched, size

    def _run_pass(self, flat_fn: FlatFn, *given: torch.Tensor) -> list[torch.Tensor]:
        with torch.set_grad_enabled(self._grad_enabled):
            return flat_fn(*given)

    def _hand_over(self, flat_fn: FlatFn, tensors: Sequence[torch.Tensor]) -> None:
        batch = SymbolicBatch(self._size)
        inputs = [batch.fake(tensor, has_batch=id(tensor) in self._batched) for tensor in tensors]
        sources = [tensor for tensor in inputs if tensor.requires_grad]
        with batch.tracing():
            outputs = [output for output in flat_fn(*inputs) if output.requires_grad]
            if self._backward and outputs and sources:  # a hook or a custom backward can branch too
                torch.autograd.grad(outputs, sources, list(map(torch.empty_like, outputs)), allow_unused=True)
        self.conditions = batch.conditions()
