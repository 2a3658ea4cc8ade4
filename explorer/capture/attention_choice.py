"""Which kernel the installed torch picks for attention on a card. It follows the rules of torch's sdp_utils.cpp."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from explorer.graph.cards import Card
from explorer.torch_internals import attention_order

ALIGNMENT = 8  # elements
_HALVES = (torch.float16, torch.bfloat16)
_CUDNN_MAX_BATCH = 65535  # and as many heads


class _Attention(NamedTuple):
    card: Card
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query.shape[-1], self.value.shape[-1]

    @property
    def is_half(self) -> bool:
        return self.card.capability >= (8, 0) and self.query.dtype in _HALVES


def needs_gradients(operands: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in operands)


def attention_backend(
    card: Card,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    enable_gqa: bool,
) -> SDPBackend:
    """The first backend that is turned on and takes these operands."""
    call = _Attention(card, query, key, value, mask, dropout, is_causal, enable_gqa)
    for backend in attention_order(prefers_cudnn=_prefers_cudnn(card)):
        if backend == SDPBackend.MATH or (_is_dense(call) and _TAKES[backend](call)):
            return backend
    raise RuntimeError(f"No attention kernel that is turned on takes these operands on the {card}.")


def fused_backend(
    card: Card, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, enable_gqa: bool
) -> SDPBackend | None:
    """The fused backend that would take these operands if all were turned on."""
    call = _Attention(card, query, key, value, mask, dropout, False, enable_gqa)
    able = [backend for backend, takes in _TAKES.items() if _is_dense(call) and takes(call)]
    if SDPBackend.CUDNN_ATTENTION in able and not _prefers_cudnn(card):
        able.remove(SDPBackend.CUDNN_ATTENTION)
    return able[0] if able else None


def _prefers_cudnn(card: Card) -> bool:
    """It takes a cuDNN newer than 9.15, which torch's default build has from 2.11 on."""
    is_deprioritized = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    return card.capability[0] in (9, 10) and torch.__version__ >= "2.11" and not is_deprioritized


def _is_dense(call: _Attention) -> bool:
    """What every fused kernel asks for."""
    query, key, value = call.operands
    ranks = (3, 4) if torch.__version__ >= "2.14" else (4,)
    if not (query.ndim == key.ndim == value.ndim and query.ndim in ranks):
        return False
    return (
        all(each.numel() and (each.stride(-1) == 1 or query.shape[-1] == 1) for each in call.operands)
        and (call.mask is None or call.mask.stride(-1) == 1)
        and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
        and query.dtype == key.dtype == value.dtype
        and _heads_fit(call)
    )


def _heads_fit(call: _Attention) -> bool:
    heads, key_heads, value_heads = (each.shape[-3] for each in call.operands)
    if key_heads != value_heads:
        return False
    if call.enable_gqa:
        return heads % key_heads == 0
    return heads == key_heads or (key_heads == 1 and torch.__version__ >= "2.14")


def _cudnn_takes(call: _Attention) -> bool:
    query, mask = call.query, call.mask
    is_strict = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    return (
        call.is_half
        and not is_strict
        and _cudnn_takes_head_sizes(call)
        and call.key.shape[-2] > 1
        and (query.shape[-2] > 1 or not call.dropout)
        and (call.dropout * 16 % 1 == 0 or torch.__version__ < "2.12")
        and (max(query.shape[:-2]) <= _CUDNN_MAX_BATCH or torch.__version__ < "2.14")
        and (mask is None or (not mask.requires_grad and (mask.ndim in (2, 4) or query.ndim == 3)))
    )


def _cudnn_takes_head_sizes(call: _Attention) -> bool:
    sizes, major = call.head_sizes, call.card.capability[0]
    if any(size % ALIGNMENT for size in sizes):
        return False
    if max(sizes) <= 128 or major not in (9, 10):
        return max(sizes) <= 128
    if torch.__version__ >= "2.14":
        return sizes in ((192, 128), (256, 256)) if needs_gradients(call.operands) else max(sizes) <= 256
    return max(sizes) <= 256 if major == 9 else sizes == (192, 128) and torch.__version__ >= "2.11"


def _flash_takes(call: _Attention) -> bool:
    size, value_size = call.head_sizes
    # Consumer cards have too little shared memory for the widest backward.
    is_consumers = (8, 6) <= call.card.capability < (9, 0) or call.card.capability[0] == 12
    is_too_wide = is_consumers and needs_gradients(call.operands) and size > 192 and (size <= 224 or call.dropout > 0)
    return (
        call.is_half
        and call.mask is None
        and size == value_size <= 256
        and (call.query.shape[-2] == call.key.shape[-2] or not call.is_causal)
        and not is_too_wide
    )


def _efficient_takes(call: _Attention) -> bool:
    dtype = call.query.dtype
    step = 16 // dtype.itemsize if call.card.capability >= (8, 0) or dtype in _HALVES else 1
    return (
        (call.is_half or dtype in (torch.float16, torch.float32))
        and (call.query.shape[-3] == call.key.shape[-3] or torch.__version__ >= "2.14")
        and not any(size % step for size in call.head_sizes)
    )


_TAKES = {
    SDPBackend.CUDNN_ATTENTION: _cudnn_takes,
    SDPBackend.FLASH_ATTENTION: _flash_takes,
    SDPBackend.EFFICIENT_ATTENTION: _efficient_takes,
}
