"""The ops that torch picks in C++ when its operands are on CUDA, for a card that is not there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend

from explorer.graph.cards import Card
from explorer.torch_internals import attention_order, private_ops

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8


def card_ops(card: Card) -> dict[Any, Callable[..., Any]]:
    return {
        aten.scaled_dot_product_attention.default: functools.partial(_attention, card),
        aten.softmax.int: functools.partial(_softmax, private_ops.softmax),
        aten.log_softmax.int: functools.partial(_softmax, private_ops.log_softmax),
    }


def is_math_attention(op: fx.Node) -> bool:
    """Whether an op is the softmax that only attention's fallback has."""
    return op.target is private_ops.safe_softmax.default


def attention_backend(
    card: Card, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool
) -> SDPBackend:
    """The first backend that is turned on and takes these operands."""
    operands, major = (query, key, value), card.capability[0]
    size, widest = query.shape[-1], max(query.shape[-1], value.shape[-1])
    is_dense = (
        all(each.ndim == 4 and each.numel() and (each.stride(-1) == 1 or size == 1) for each in operands)
        and (mask is None or mask.stride(-1) == 1)
        and query.shape[0] == key.shape[0] == value.shape[0]
        and key.shape[1] == value.shape[1]
        and query.dtype == key.dtype == value.dtype
    )
    is_half = is_dense and major >= 8 and query.dtype in _HALVES
    is_square, trains = query.shape[-2] == key.shape[-2], any(each.requires_grad for each in operands)
    # Consumer Ampere and Ada have too little shared memory for flash attention's widest backward.
    is_too_wide = (8, 6) <= card.capability < (9, 0) and trains and size > 192 and (size <= 224 or dropout > 0)
    dtypes = (torch.float32, *(_HALVES if major >= 8 else [torch.float16]))
    step = 16 // query.dtype.itemsize if major >= 8 or query.dtype in _HALVES else 1
    takes = {
        SDPBackend.CUDNN_ATTENTION: is_half
        and widest <= (256 if major == 9 else 128)
        and not (size % _ALIGNMENT or value.shape[-1] % _ALIGNMENT)
        and key.shape[-2] > 1
        and (query.shape[-2] > 1 or not dropout)
        and not (mask is not None and mask.requires_grad),
        SDPBackend.FLASH_ATTENTION: is_half
        and mask is None
        and size == value.shape[-1] <= 256
        and (is_square or not is_causal)
        and not is_too_wide,
        SDPBackend.EFFICIENT_ATTENTION: is_dense
        and query.dtype in dtypes
        and query.shape[1] == key.shape[1]
        and not (size % step or value.shape[-1] % step),
        SDPBackend.MATH: True,
    }
    # Torch prefers cuDNN on these cards once it is newer than 9.15, which its default build has from 2.11 on.
    for backend in attention_order(prefers_cudnn=major in (9, 10) and torch.__version__ >= "2.11"):
        if takes.get(backend):
            return backend
    raise RuntimeError(f"No attention kernel that is turned on takes these operands on the {card}.")


def _attention(
    card: Card,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands, mask = (query, key, value), attn_mask
    backend = attention_backend(card, *operands, mask, dropout_p, is_causal)
    is_broadcast = not enable_gqa and query.shape[:-2] != key.shape[:-2]
    if backend == SDPBackend.MATH or is_broadcast:  # on the meta device, that is what torch's own choice is
        whole = aten.scaled_dot_product_attention.default
        return whole.decompose(*operands, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if mask is not None and mask.dtype == torch.bool:
        hidden, kept = (torch.scalar_tensor(n, dtype=query.dtype, device="meta") for n in (-math.inf, 0.0))
        mask = torch.where(mask, kept, hidden)
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    if backend == SDPBackend.CUDNN_ATTENTION:
        return private_ops.cudnn_attention(*operands, mask, trains, dropout_p, is_causal, scale=scale)[0]
    if backend == SDPBackend.FLASH_ATTENTION:
        size = query.shape[-1]
        scale = 1 / math.sqrt(size) if scale is None else scale
        padded = (F.pad(each, (0, -size % _ALIGNMENT)) if size % _ALIGNMENT else each for each in operands)
        result = private_ops.flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return result[..., :size] if size % _ALIGNMENT else result
    if mask is not None:
        if any(step % _ALIGNMENT for step in mask.stride()[:-1]):
            mask = F.pad(mask, (0, _ALIGNMENT - mask.shape[-1] % _ALIGNMENT))[..., : mask.shape[-1]]
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    return private_ops.efficient_attention(*operands, mask, trains, dropout_p, is_causal, scale=scale)[0]


def _softmax(kernel: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    widens = (x.dtype, dtype) == (torch.float16, torch.float32)
    return kernel(x if widens or dtype is None else x.to(dtype), dim, widens)
