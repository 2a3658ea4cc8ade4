"""Strides: comparing them, and giving a tensor those that eager would have given it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from explorer.graph.copies import WIDE
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import is_tensor_view

VECTOR_BYTES = 16  # the most that a GPU's thread loads at once
MAX_VECTOR = 8  # elements

Run = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def same_layout(a: TensorSpec, b: TensorSpec) -> bool:
    """Whether the elements lie alike in memory. The stride of a dimension of size 1 says nothing."""
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride, b.stride, strict=True))


def is_packed(spec: TensorSpec) -> bool:
    return same_layout(spec, spec.packed())


def conform(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return tensor if tensor.stride() == spec.stride else _copied(tensor, spec)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, even if they repeat elements."""
    span = TensorSpec.of(tensor).span if tensor.numel() else 0
    if span > tensor.numel() and all(tensor.stride()):  # a slice: what lies in its gaps is not moved
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def wide_clone(given: TensorSpec, made: TensorSpec) -> Callable[..., torch.Tensor]:
    """For an op that `is_wide_copy`."""

    def clone(tensor: torch.Tensor, **settings: torch.memory_format) -> torch.Tensor:
        is_aligned = not (tensor.data_ptr() | int(tensor.storage_offset()) * tensor.itemsize) % WIDE.itemsize
        if not is_aligned or tensor.stride() != given.stride:
            return tensor.clone(**settings)
        copy = made.empty()
        copy.view(WIDE).copy_(tensor.view(WIDE))
        return copy

    return clone


def dimension_order(spec: TensorSpec) -> list[int]:
    """Outermost first. Broadcast and expanded dimensions keep their places."""
    real = [dim for dim, (size, step) in enumerate(zip(spec.shape, spec.stride, strict=True)) if size > 1 and step]
    by_stride = iter(sorted(real, key=lambda dim: -spec.stride[dim]))
    return [next(by_stride) if dim in real else dim for dim in range(len(spec.shape))]


def conforming(run: Run, inputs: Sequence[torch.Tensor], wanted: Sequence[TensorSpec]) -> Run:
    """Runs once, to give a `run` whose outputs are all new tensors laid out as `wanted`.

    A compiler may choose other strides, or hand back an input. What it does once it does always.
    """
    outputs = list(run(inputs))
    owners = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in inputs)}
    repairs = []
    for position, (tensor, spec) in enumerate(zip(outputs, wanted, strict=True)):
        got, storage = TensorSpec.of(tensor), tensor.untyped_storage()
        if (got.shape, got.dtype) != (spec.shape, spec.dtype):
            raise TypeError(f"output {position} is {got}, and eager's is {spec}")
        if id(storage) in owners or tensor.storage_offset() or not same_layout(got, spec):
            repairs.append((position, _copied, spec))
        elif is_tensor_view(tensor):  # autograd would forbid writing to it
            repairs.append((position, _detached, spec))
        elif got.stride != spec.stride:
            repairs.append((position, _relabelled, spec))
        owners[id(storage)] = storage

    def repaired(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = list(results)
        for position, repair, spec in repairs:
            results[position] = repair(results[position], spec)
        return results

    return (lambda tensors: repaired(run(tensors))) if repairs else run


def _copied(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return spec.empty().copy_(tensor)


def _relabelled(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return tensor.as_strided_(spec.shape, spec.stride)


def _detached(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return _relabelled(tensor.data, spec)
