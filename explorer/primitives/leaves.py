"""The calls at which decomposition stops, each read as a primitive of the table.

A reader takes the call's arguments. It returns the primitive's name and arguments, or None when this
call must be decomposed further.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from explorer.graph.recipe import Cast
from explorer.primitives.float8 import FLOAT8
from explorer.primitives.lookups import Positions
from explorer.torch_internals import UNCHECKED_INDEX, private_ops

aten, prims = torch.ops.aten, torch.ops.prims
Leaf = tuple[Any, ...] | None


def _view(x: Tensor, shape: Sequence[int]) -> Leaf:
    return ("view_of" if tuple(shape) == x.shape else "view", x)


def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Leaf:
    kept = range(x.shape[dim])[start:end:step]
    if step != 1 and len(kept) > 1:
        return ("strided_slice", x, dim % x.ndim, kept.start, step, x.shape[dim])
    return ("view_of", x) if len(kept) == x.shape[dim] else ("slice", x, dim % x.ndim, kept.start)


def _pad(x: Tensor, widths: Sequence[int], value: Any = 0) -> Leaf:
    if min(widths, default=0) < 0:
        return None
    return ("pad", x, tuple(widths), value) if any(widths) else ("clone", x)


def _to_copy(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Leaf:
    if dtype in (None, x.dtype):
        return ("clone", x)
    if not FLOAT8 & {x.dtype, dtype}:
        return ("convert_element_type", x, Cast.PROMOTION)
    return ("to_float8" if dtype in FLOAT8 else "from_float8", x) if torch.float32 in (x.dtype, dtype) else None


def _index_select(table: Tensor, dim: int, index: Tensor, rule: Positions = Positions.FROM_START) -> Leaf:
    if not table.ndim or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        return None
    return ("index_select", table, index, dim % table.ndim, table.shape[dim], rule)


def _index(rule: Positions, table: Tensor, indices: Sequence[Tensor | None]) -> Leaf:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return _index_select(table, *given[0], rule) if len(given) == 1 else None


def _gather(table: Tensor, dim: int, index: Tensor, **_: Any) -> Leaf:
    if not table.ndim or table.ndim != index.ndim:
        return None
    dim %= table.ndim
    fits = all(axis == dim or size == table.shape[axis] for axis, size in enumerate(index.shape))
    return ("gather", table, index, dim, table.shape[dim], Positions.FROM_START) if fits else None


def _var_mean(x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False) -> Leaf:
    if keepdim or x.dtype.itemsize < 4:
        return None
    dims = sorted(axis % x.ndim for axis in dim) if dim and x.ndim else range(x.ndim)
    return ("var_mean", x, tuple(dims), 1 if correction is None else correction)


def _draw(name: str) -> Callable[..., Leaf]:
    return lambda *_, **__: (name,)


LEAVES: dict[Any, Callable[..., Leaf]] = {
    aten.view.default: _view,
    private_ops.unsafe_view.default: _view,
    aten.slice.Tensor: _slice,
    aten.index_select.default: _index_select,
    aten.index.Tensor: partial(_index, Positions.FROM_EITHER_END),
    UNCHECKED_INDEX: partial(_index, Positions.OWN),
    aten.gather.default: _gather,
    aten.constant_pad_nd.default: _pad,
    private_ops.to_copy.default: _to_copy,
    aten.var_mean.correction: _var_mean,
    prims.convert_element_type.default: lambda x, dtype: _to_copy(x, dtype=dtype),
    prims.cat.default: lambda parts, dim: ("cat", dim % parts[0].ndim, *parts) if len(parts) > 1 else ("clone", *parts),
    prims.erf_inv.default: lambda x: ("erfinv", x),
    prims.iota.default: lambda length, *, start, step, **_: ("iota", start, step),
    prims.var.default: lambda x, dims, correction=1, **_: ("var", x, tuple(dims) if x.ndim else (), correction),
    **dict.fromkeys((aten.rand.default, aten.rand_like.default), _draw("rand_like")),
    **dict.fromkeys((aten.randn.default, aten.randn_like.default), _draw("normal")),
    prims.normal.default: lambda shape, *, mean, std, **_: ("normal",) if (mean, std) == (0, 1) else ("scaled normal",),
    aten.alias.default: lambda x: ("view_of", x),
    **dict.fromkeys(
        (aten.clone.default, aten.lift_fresh_copy.default, prims.clone.default, prims.copy_strided.default),
        lambda x, *_, **__: ("clone", x),
    ),
    **dict.fromkeys(
        (prims.reshape.default, prims.split_dim.default, prims.collapse_view.default, prims.collapse.default),
        lambda x, *_: ("view", x),
    ),
    **dict.fromkeys(
        (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default), lambda *_, **__: ("full", 0)
    ),
    **dict.fromkeys((aten.ones.default, aten.ones_like.default, aten.new_ones.default), lambda *_, **__: ("full", 1)),
    **dict.fromkeys(
        (
            aten.full.default,
            aten.full_like.default,
            aten.new_full.default,
            aten.fill.Scalar,
            aten.scalar_tensor.default,
        ),
        lambda *args, **_: ("full", args[-1]),
    ),
    **dict.fromkeys(
        (prims.full.default, prims.full_like.default, prims.fill.default, prims.scalar_tensor.default),
        lambda *args, **_: ("full", args[-1]),
    ),
}
