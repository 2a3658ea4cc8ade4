"""Decompositions of nll_loss. A class that is out of range gives NaN in the kernel, and `checks.py` raises for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from explorer.graph.ops import is_view, kind_name
from explorer.primitives.definition import widened
from explorer.primitives.indexing import rows_at

aten = torch.ops.aten
_NO_REDUCTION, _MEAN = 0, 1
_FORWARDS = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)


def _class_dim(x: Tensor) -> int:
    return min(x.ndim - 1, 1)


def _is_target(x: Tensor, target: Tensor) -> Tensor:
    classes = torch.arange(x.shape[_class_dim(x)], device=x.device)
    classes = torch.ops.prims.broadcast_in_dim(classes, x.shape, [1]) if x.ndim > 2 else classes
    return classes == target.unsqueeze(_class_dim(x))


def _per_row(x: Tensor, target: Tensor) -> Tensor:
    return target.long() if x.ndim > 1 or not target.ndim else target.long().squeeze(0)


def _by_mask(x: Tensor, target: Tensor) -> Tensor:
    """One more reduction along the rows that a softmax has just reduced."""
    dim = _class_dim(x)
    picked = torch.where(_is_target(x, target), widened(x), 0.0).sum(dim)
    return torch.where((target >= 0) & (target < x.shape[dim]), picked, math.nan)


def _by_lookup(x: Tensor, target: Tensor) -> Tensor:
    dim = _class_dim(x)
    return widened(x.gather(dim, target.unsqueeze(dim)).squeeze(dim))


def _forward(
    pick: Callable[..., Tensor], x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    target = _per_row(x, target)
    counts, losses = target != ignored, -pick(x, target)
    if weight is None:
        shares = counts.to(losses.dtype)
    else:
        shares = torch.where(counts, widened(rows_at(weight, 0, target)), 0.0)
        losses = losses * shares
    losses = torch.where(counts, losses, 0.0)
    if reduction == _NO_REDUCTION and x.ndim > 1:
        return losses.to(x.dtype), x.new_zeros(())
    loss, total = (losses.sum(), shares.sum()) if x.ndim > 1 else (losses, shares)
    return (loss / total if reduction == _MEAN else loss).to(x.dtype), total.to(x.dtype)


def _backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """A comparison in place of a scatter, so that the gradient is never written out."""
    target = _per_row(x, target)
    per_row = -(grad / total if reduction == _MEAN else grad)
    if weight is not None:
        per_row = per_row * rows_at(weight, 0, target)
    per_row = torch.where(target != ignored, per_row, 0.0)
    return torch.where(_is_target(x, target), per_row.unsqueeze(_class_dim(x)), 0.0)


def loss_by_lookup(op: fx.Node) -> Callable[..., Any] | None:
    """Another decomposition, for a loss with no softmax before it. There the mask would read every class in vain."""
    if op.target not in _FORWARDS:
        return None
    source = op.all_input_nodes[0]
    while is_view(source) or kind_name(source) in ("aten._to_copy", "aten.clone"):
        source = source.all_input_nodes[0]
    return None if kind_name(source) == "aten._log_softmax" else partial(_forward, _by_lookup)


LOSSES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_FORWARDS, partial(_forward, _by_mask)),
    **dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _backward),
}
