"""Runs many like ops at a graph's ends as one kernel, such as autocast's casts and batch norm's counts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import fx

from explorer.graph.ops import specs_of
from explorer.torch_internals import TO_COPY
from explorer.torch_internals.autograd import add_each, copy_each

MOST_BYTES = 32 << 20  # of a batch's results, which are made sooner than needed or from operands kept longer
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)

Tensors = list[torch.Tensor]


def batch_key(op: fx.Node) -> Hashable:
    """Gives a key that is equal for ops that can run together, or None for an op that must run alone.

    Ops with one key cannot depend on each other: they all read inputs, or are all read only by the caller.
    """
    if op.target not in (TO_COPY, torch.ops.aten.add.Tensor) or op.all_input_nodes != list(op.args[:1]):
        return None
    specs = [*specs_of(op.all_input_nodes[0]), *specs_of(op)]
    if len(specs) < 2 or not (reads_input(op) or all(user.op == "output" for user in op.users)):
        return None
    given, made = specs
    if op.target is TO_COPY:
        fits = given.dtype in _FLOATS and made.dtype in _FLOATS and not op.kwargs.get("pin_memory")
    else:
        fits = given.dtype == made.dtype == torch.int64 and not op.kwargs
    # One tensor with gaps would make its whole batch take a kernel each.
    if not fits or not (made == replace(given, dtype=made.dtype) == made.packed()):
        return None
    return reads_input(op), op.target, repr(op.args[1:]), given.dtype, made.dtype, made.device


def reads_input(op: fx.Node) -> bool:
    return op.all_input_nodes[0].op == "placeholder"


def batches(ops: Iterable[fx.Node]) -> Iterator[list[fx.Node]]:
    """Groups ops by their `batch_key`, and starts a new group where one would pass `MOST_BYTES`."""
    growing: dict[Hashable, tuple[list[fx.Node], int]] = {}
    for op in ops:
        key, nbytes = batch_key(op), specs_of(op)[0].nbytes
        batch, total = growing.get(key, ([], 0))
        if batch and total + nbytes > MOST_BYTES:
            yield batch
            batch, total = [], 0
        growing[key] = [*batch, op], total + nbytes
    yield from (batch for batch, _ in growing.values())


def batched(op: fx.Node) -> Callable[[Tensors], Tensors]:
    """Gives a function that does what `op` does to each of many tensors."""
    if op.target is TO_COPY:
        return partial(_cast_each, specs_of(op)[0].dtype)
    return lambda tensors: add_each(tensors, op.args[1])


def _cast_each(dtype: torch.dtype, tensors: Tensors) -> Tensors:
    results = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy_each(results, tensors)
    return results
