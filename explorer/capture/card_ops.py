"""The ops that torch picks in C++ when its operands are on CUDA, for a card that is not there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend

from explorer.capture.attention_choice import ALIGNMENT, attention_backend, needs_gradients
from explorer.graph.cards import Card
from explorer.torch_internals import private_ops

aten = torch.ops.aten


def card_ops(card: Card) -> dict[Any, Callable[..., Any]]:
    return {
        aten.scaled_dot_product_attention.default: functools.partial(_attention, card),
        aten.softmax.int: functools.partial(_softmax, private_ops.softmax),
        aten.log_softmax.int: functools.partial(_softmax, private_ops.log_softmax),
        aten.lstm_cell.default: _lstm_cell,
    }


def is_math_attention(op: fx.Node) -> bool:
    """Whether an op is the softmax that only attention's fallback has."""
    return op.target is private_ops.safe_softmax.default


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
    backend = attention_backend(card, *operands, mask, dropout_p, is_causal, enable_gqa)
    if backend == SDPBackend.MATH:  # on the meta device, that is what torch's own choice is
        whole = aten.scaled_dot_product_attention.default
        return whole.decompose(*operands, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if query.ndim == 3:
        batched = [each.unsqueeze(0) for each in operands]
        mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
        return _fused_attention(backend, batched, mask, dropout_p, is_causal, scale).squeeze(0)
    return _fused_attention(backend, operands, mask, dropout_p, is_causal, scale)


def _fused_attention(
    backend: SDPBackend,
    operands: Sequence[Tensor],
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Any:
    query, key, _ = operands
    if mask is not None and mask.dtype == torch.bool:
        hidden, kept = (torch.scalar_tensor(n, dtype=query.dtype, device="meta") for n in (-math.inf, 0.0))
        mask = torch.where(mask, kept, hidden)
    trains = needs_gradients(operands)
    if backend == SDPBackend.CUDNN_ATTENTION:
        return private_ops.cudnn_attention(*operands, mask, trains, dropout_p, is_causal, scale=scale)[0]
    if backend == SDPBackend.FLASH_ATTENTION:
        size = query.shape[-1]
        scale = 1 / math.sqrt(size) if scale is None else scale
        padded = (F.pad(each, (0, -size % ALIGNMENT)) if size % ALIGNMENT else each for each in operands)
        result = private_ops.flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return result[..., :size] if size % ALIGNMENT else result
    if mask is not None:
        if any(step % ALIGNMENT for step in mask.stride()[:-1]):
            mask = F.pad(mask, (0, ALIGNMENT - mask.shape[-1] % ALIGNMENT))[..., : mask.shape[-1]]
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    return private_ops.efficient_attention(*operands, mask, trains, dropout_p, is_causal, scale=scale)[0]


def _lstm_cell(x: Tensor, state: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, *biases: Tensor | None) -> Any:
    if not biases or biases[0] is None:  # torch's meta kernel fails without them
        biases = (w_ih.new_empty(w_ih.shape[0]),) * 2
    return private_ops.lstm_cell(x @ w_ih.t(), state[0] @ w_hh.t(), state[1], *biases)[:2]


def _softmax(kernel: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    widens = (x.dtype, dtype) == (torch.float16, torch.float32)
    return kernel(x if widens or dtype is None else x.to(dtype), dim, widens)
