"""Decompositions of the ops that have a bound or a jump, with the side of it that eager takes.

Eager's kernels differ in whether a bound is first rounded to half precision, and so do a CPU's and a GPU's.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from explorer.primitives.definition import HALVES, widened
from explorer.primitives.numbers import held_as
from explorer.torch_internals import decomposition_table, is_negative_zero

aten = torch.ops.aten
_MEAN = 1


def _on_rounded_operands(op: Any, a: Any, b: Any) -> Any:
    """Eager rounds both operands to their common dtype, where torch's decompositions widen them at once."""
    dtype = torch.result_type(a, b)
    if dtype not in HALVES:
        return NotImplemented
    return decomposition_table[op](*(x.to(dtype) if isinstance(x, Tensor) else held_as(x, dtype) for x in (a, b)))


def _rounded_on_a_gpu(bound: Any, x: Tensor) -> Any:
    """For the kernels that compare halves in float32 on a CPU alone."""
    return bound if x.is_cpu and x.dtype in HALVES else held_as(bound, x.dtype)


def _threshold(x: Tensor, threshold: Any, value: Any) -> Tensor:
    return torch.where(widened(x) <= _rounded_on_a_gpu(threshold, x), held_as(value, x.dtype), x)


def _threshold_backward(grad: Tensor, x: Tensor, threshold: Any) -> Tensor:
    return torch.where(widened(x) <= _rounded_on_a_gpu(threshold, x), 0, grad)


def _hardtanh_backward(grad: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    wide = widened(x)
    return torch.where((wide <= low) | (wide >= high), 0, grad)


def _zero_within(values: Tensor, x: Tensor, bound: Any = 0.5) -> Tensor:
    return torch.where(widened(x).abs() <= held_as(bound, x.dtype), 0, values)


def _softshrink(x: Tensor, bound: Any = 0.5) -> Tensor:
    wide, bound = widened(x), _rounded_on_a_gpu(bound, x)
    return torch.where(wide.abs() <= bound, 0, wide - wide.sign() * bound).to(x.dtype)


def _relu(x: Tensor) -> Any:
    """A CPU keeps -0.0, and a GPU gives 0.0."""
    if not x.is_cpu:
        return NotImplemented
    wide = widened(x)
    return torch.where(wide < 0, 0, wide).to(x.dtype)


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    """Between two zeros a CPU keeps the operand's, and a GPU takes -0.0 for the lesser."""
    if x.is_cpu or not x.is_floating_point():
        return NotImplemented
    raises_zero, lowers_zero = low == 0 and not is_negative_zero(low), is_negative_zero(high)
    if not (raises_zero or lowers_zero):
        return NotImplemented
    wide = widened(x)
    if low is not None:
        wide = wide.relu() if raises_zero else wide.clamp(min=low)
    if high is not None:
        wide = torch.where(wide >= 0, high, wide) if lowers_zero else wide.clamp(max=high)
    return wide.to(x.dtype)


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Any:
    """torch's gives 0 for NaN. Only on a CPU are the bounds rounded."""
    if eps is None or eps < 0:
        return NotImplemented
    wide, low = widened(x), held_as(eps, x.dtype) if x.is_cpu else eps
    high = held_as(1 - low, x.dtype) if x.is_cpu else 1 - held_as(eps, wide.dtype)
    return torch.where((wide < low) | (wide > high), 0, widened(grad) / (wide * (1 - wide))).to(x.dtype)


def _smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    """torch's gives 0 for NaN."""
    if not beta:
        return NotImplemented
    slope = ((widened(x) - widened(target)) / beta).clamp(-1, 1)
    return slope * (widened(grad) / x.numel() if reduction == _MEAN else widened(grad))


def _frac(x: Tensor) -> Any:
    """Torch 2.10's keeps the sign of -0.0."""
    if not x.is_floating_point():
        return NotImplemented
    wide = widened(x)
    return (wide - wide.trunc()).to(x.dtype)


def _truncated_quotient(a: Tensor, b: Any, *, rounding_mode: str | None) -> Any:
    """Eager rounds a quotient of halves before it truncates, unless the divisor is one number on the host."""
    dtype = torch.result_type(a, b)
    if rounding_mode != "trunc" or dtype not in HALVES or not isinstance(b, Tensor):
        return NotImplemented
    if b.is_cpu and all(size == 1 or not step for size, step in zip(b.shape, b.stride(), strict=True)):
        return NotImplemented
    return (a.to(dtype) / b.to(dtype)).trunc()


BOUNDS: dict[Any, Callable[..., Any]] = {
    **{
        op: partial(_on_rounded_operands, op)
        for packet in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.fmod, aten.remainder)
        for op in (packet.Tensor, packet.Scalar)
    },
    aten.threshold.default: _threshold,
    aten.threshold_backward.default: _threshold_backward,
    aten.hardtanh_backward.default: _hardtanh_backward,
    aten.hardshrink.default: lambda x, bound=0.5: _zero_within(x, x, bound),
    aten.hardshrink_backward.default: _zero_within,
    aten.softshrink.default: _softshrink,
    aten.softshrink_backward.default: _zero_within,
    aten.relu.default: _relu,
    aten.clamp.default: _clamp,
    aten.logit_backward.default: _logit_backward,
    aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
    aten.frac.default: _frac,
    aten.div.Tensor_mode: _truncated_quotient,
}
