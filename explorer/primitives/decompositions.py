"""Decompositions used in place of torch's, where those leave the op sets, make slow kernels or differ from eager."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from explorer.primitives.bounds import BOUNDS
from explorer.primitives.definition import widened as _widened
from explorer.primitives.float8 import CASTS
from explorer.primitives.indexing import INDEXING
from explorer.primitives.losses import LOSSES
from explorer.primitives.table import slice_window
from explorer.torch_internals import FMA, private_ops

aten, prims = torch.ops.aten, torch.ops.prims
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = INDEXING | LOSSES | CASTS | BOUNDS


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(decomposition: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(ops, decomposition))
        return decomposition

    return register


# Views and copies


@_decomposes(aten.select.int)
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return aten.slice(x, dim, index, index + 1).squeeze(dim)  # type: ignore[no-any-return]


@_decomposes(aten.split_with_sizes.default)
def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@_decomposes(aten.split.Tensor)
def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, start, start + size) for start in range(0, x.shape[dim], size)]


@_decomposes(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@_decomposes(aten.repeat.default)
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    sizes = [1] * (len(repeats) - x.ndim) + list(x.shape)
    pairs = [size for pair in zip(repeats, sizes, strict=True) for size in pair]
    tiled = prims.broadcast_in_dim(x, pairs, range(1, len(pairs), 2)[len(repeats) - x.ndim :])
    return tiled.clone().reshape([times * size for times, size in zip(repeats, sizes, strict=True)])  # type: ignore


@_decomposes(aten.copy.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


@_decomposes(aten.constant_pad_nd.default)
def _pad_that_also_crops(x: Tensor, widths: Sequence[int], value: Any = 0) -> Tensor:
    for back, (left, right) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        x = aten.slice(x, -back, max(-left, 0), x.shape[-back] - max(-right, 0))
    return aten.constant_pad_nd(x, [max(width, 0) for width in widths], value)  # type: ignore[no-any-return]


@_decomposes(aten.slice_backward.default)
def _slice_backward(grad: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    kept = range(sizes[dim])[start:end:step]
    dim, first = dim % len(sizes), kept.start
    later_dims = [0, 0] * (len(sizes) - 1 - dim)
    if step != 1 and len(kept) > 1:
        first, before = slice_window(kept.start, step, len(kept), sizes[dim])
        spaced = aten.constant_pad_nd(grad.unsqueeze(dim + 1), [*later_dims, before, step - 1 - before])
        grad = spaced.flatten(dim, dim + 1)
    return aten.constant_pad_nd(grad, [*later_dims, first, sizes[dim] - first - grad.shape[dim]])


@_decomposes(aten.select_backward.default)
def _select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Any:
    index %= sizes[dim]
    return _slice_backward(grad.unsqueeze(dim), sizes, dim, index, index + 1, 1)


# Reductions


@_decomposes(aten.max.default)
def _max(x: Tensor) -> Tensor:
    return x.amax()


@_decomposes(aten.min.default)
def _min(x: Tensor) -> Tensor:
    return x.amin()


@_decomposes(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, ...]:
    results = torch.var_mean(_widened(x), dim, correction=correction)
    if keepdim and x.ndim:
        reduced = {axis % x.ndim for axis in dim or range(x.ndim)}
        shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
        kept = [axis for axis in range(x.ndim) if axis not in reduced]
        results = tuple(prims.broadcast_in_dim(result, shape, kept) for result in results)
    return tuple(result.to(x.dtype) for result in results)


@_decomposes(private_ops.softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = _widened(x)
    raised = (wide - wide.amax(dim, keepdim=True)).exp()
    result = raised * raised.sum(dim, keepdim=True).reciprocal()  # one division a row
    return result if half_to_float else result.to(x.dtype)


# Normalisation. Per-channel factors are folded first, so each element costs one multiply-add or two.


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return prims.broadcast_in_dim(values, x.shape, [1])  # type: ignore[no-any-return]


def _normalized(x: Tensor, wide: Tensor, mean: Tensor, rstd: Tensor, weight: Any, bias: Any) -> Tensor:
    scale = rstd if weight is None else rstd * _widened(weight)
    result = (wide - _per_channel(mean, x)) * _per_channel(scale, x)
    return (result if bias is None else result + _per_channel(_widened(bias), x)).to(x.dtype)


@_decomposes(private_ops.batch_norm_functional.default)
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> Any:
    if not training:
        return NotImplemented
    wide = _widened(x)
    var, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
    rstd = (var + eps).rsqrt()
    results = _normalized(x, wide, mean, rstd, weight, bias), mean, rstd
    if running_mean is None:
        return results
    count = x.numel() // x.shape[1]
    pairs = (running_mean, mean), (running_var, var * (count / (count - 1)))
    return *results, *((_widened(old) * (1 - momentum) + new * momentum).to(old.dtype) for old, new in pairs)


@_decomposes(private_ops.batch_norm.no_stats)
def _batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *settings)


@_decomposes(private_ops.batch_norm_no_training.default)
def _batch_norm_in_eval(
    x: Tensor, weight: Any, bias: Any, running_mean: Tensor, running_var: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    mean, rstd = _widened(running_mean), (_widened(running_var) + eps).rsqrt()
    saved = (x.new_zeros(0), x.new_zeros(0)) if x.is_cpu else (mean, rstd)
    return _normalized(x, _widened(x), mean, rstd, weight, bias), *saved


def _per_sample_and_channel(values: Tensor, x: Tensor) -> Tensor:
    return prims.broadcast_in_dim(values.view(x.shape[:2]), x.shape, [0, 1])  # type: ignore[no-any-return]


def _by_group(values: Any, x: Tensor, groups: int) -> Tensor:
    """A weight or a bias as [groups, channels of a group]. With no weight it is ones."""
    return x.new_ones(groups, x.shape[1] // groups) if values is None else _widened(values).view(groups, -1)


@_decomposes(aten.native_group_norm.default)
def _group_norm(x: Tensor, weight: Any, bias: Any, n: int, c: int, area: int, groups: int, eps: float) -> Any:
    """Statistics for each channel first, so that only small tensors are reshaped."""
    wide = _widened(x)
    if area > 1:
        variances, means = (t.view(n, groups, -1) for t in torch.var_mean(wide, [*range(2, x.ndim)], correction=0))
    else:
        variances, means = None, wide.reshape(n, groups, -1)
    mean = means.mean(2)
    spread = (apart := means - mean.unsqueeze(2)) * apart
    rstd = ((spread if variances is None else spread + variances).mean(2) + eps).rsqrt()
    scale = rstd.unsqueeze(2) * _by_group(weight, wide, groups)
    shift = -mean.unsqueeze(2) * scale
    shift = shift if bias is None else shift + _by_group(bias, wide, groups)
    return (wide * _per_sample_and_channel(scale, x) + _per_sample_and_channel(shift, x)).to(x.dtype), mean, rstd


@_decomposes(aten.native_group_norm_backward.default)
def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, n: int, c: int, area: int, groups: int, _: Any
) -> Any:
    if area == 1:
        return NotImplemented
    dims, wide_grad, wide = [*range(2, x.ndim)], _widened(grad), _widened(x)
    mean, rstd = _widened(mean).unsqueeze(2), _widened(rstd).unsqueeze(2)
    plain, with_x = (t.sum(dims).view(n, groups, -1) for t in (wide_grad, wide_grad * wide))
    centred, scale = (with_x - plain * mean) * rstd, rstd * _by_group(weight, wide, groups)
    # Spread over the channels by a product, since nvFuser would leave a broadcast for torch to copy.
    share = _by_group(None, wide, groups) * (-groups / (c * area))
    slope = (centred * scale).sum(2, keepdim=True) * rstd * share
    shift = (plain * scale).sum(2, keepdim=True) * share - slope * mean
    scale, slope, shift = (_per_sample_and_channel(t, x) for t in (scale, slope, shift))
    return (wide_grad * scale + wide * slope + shift).to(x.dtype), centred.sum(0).view(c), plain.sum(0).view(c)


@_decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    if not training:
        return NotImplemented
    dims, share = [0, *range(2, x.ndim)], x.shape[1] / x.numel()
    wide, rstd = _widened(grad), _widened(rstd)
    centred = _widened(x) - _per_channel(_widened(mean), x)
    grad_bias, grad_weight = wide.sum(dims), (wide * centred).sum(dims) * rstd
    scale = rstd if weight is None else rstd * _widened(weight)
    inner = wide - centred * _per_channel(grad_weight * rstd * share, x) - _per_channel(grad_bias * share, x)
    return (inner * _per_channel(scale, x)).to(x.dtype), grad_weight, grad_bias


# Pointwise


@_decomposes(FMA)
def _fma(a: Tensor, b: Any, c: Tensor) -> Tensor:
    """Dynamo writes an optimizer's `addcmul_` and `add_` with it."""
    return a * b + c  # type: ignore[no-any-return]


@_decomposes(aten.exponential.default)
def _exponential(x: Tensor, rate: float = 1, **_: Any) -> Tensor:
    """torch's takes the logarithm of a draw that can be 0. Eager's result is neither infinite nor 0."""
    draw = torch.rand_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    least = torch.finfo(draw.dtype).eps / 2
    return (torch.where(draw < least, -least, -draw).log1p() * (-1 / rate)).to(x.dtype)


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 < p < 1:
        return NotImplemented
    # The draw is float32 for every input: a half-precision one would round the probability.
    keep = torch.rand_like(x, dtype=torch.float32) > p
    wide = _widened(x)
    return (keep.to(wide.dtype) * wide * (1 / (1 - p))).to(x.dtype), keep


@_decomposes(aten.native_dropout_backward.default)
def _dropout_backward(grad: Tensor, keep: Tensor, scale: float) -> Tensor:
    wide = _widened(grad)
    return (keep.to(wide.dtype) * wide * scale).to(grad.dtype)


@_decomposes(aten.lerp.Scalar)
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    low, high = _widened(start), _widened(end)
    # Measured from the nearer end, as in eager, so that a weight of 0 or 1 is exact.
    base, share = (low, weight) if abs(weight) < 0.5 else (high, weight - 1)
    return (base + (high - low) * share).to(start.dtype)  # type: ignore[no-any-return]


@_decomposes(aten.pow.Tensor_Scalar)
def _pow(x: Tensor, exponent: Any) -> Any:
    """The exponents that eager also computes without pow()."""
    if x.is_cpu and x.dtype == torch.float16 and exponent in (0.5, -0.5):  # no root: -0.0 and -inf lose their signs
        wide = x.float()
        return wide.pow(torch.full_like(wide, exponent)).half()
    if not x.is_floating_point() or exponent not in _POWERS:
        return NotImplemented
    return _POWERS[exponent](_widened(x)).to(x.dtype)


_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    3: lambda x: x * x * x,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda x: (x * x).reciprocal(),
}


@_decomposes(aten.gelu.default)
def _gelu(x: Tensor, *, approximate: str = "none") -> Any:
    if approximate != "tanh":
        return NotImplemented
    wide = _widened(x)
    return (wide * 0.5 * (_gelu_tanh(wide, wide * wide) + 1)).to(x.dtype)


@_decomposes(aten.gelu_backward.default)
def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    if approximate != "tanh":
        return NotImplemented
    wide = _widened(x)
    square = wide * wide
    tanh = _gelu_tanh(wide, square)
    slope = (square * (1.5 * _GELU_CUBIC) + 0.5 * _GELU_LINEAR) * wide
    return (_widened(grad) * (slope * (1 - tanh * tanh) + (tanh + 1) * 0.5)).to(x.dtype)


_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_tanh(x: Tensor, square: Tensor) -> Tensor:
    return (x * (square * _GELU_CUBIC + _GELU_LINEAR)).tanh()
