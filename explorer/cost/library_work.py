"""The work of cuBLAS, cuDNN and the attention kernels."""

from __future__ import annotations

import math

import torch

from explorer.cost.op_call import OpCall
from explorer.cost.work import Work, is_channels_last, rounded_up
from explorer.graph.cards import Card
from explorer.graph.spec import TensorSpec

ALIGNMENT = 16  # bytes: what the tensor cores' fastest kernels load at once
_CLOCK = 1.7e9


def arithmetic(card: Card, dtype: torch.dtype, tf32: bool) -> tuple[str, float]:
    """Which units do it, and how many FLOPs a second."""
    if dtype in (torch.float64, torch.complex128):
        return "float", card.double_flops
    if dtype == torch.float32 and tf32 and card.tf32_flops:
        return "tf32", card.tf32_flops
    if dtype.itemsize > 2 or (dtype == torch.bfloat16 and card.capability < (8, 0)):
        return "float", card.float_flops
    return "half", card.half_flops * 2 / dtype.itemsize


def matrices(call: OpCall) -> tuple[TensorSpec, TensorSpec]:
    first = int(call.name.lstrip("_").startswith(("add", "badd")))
    return call.operands[first], call.operands[first + 1]


def misaligned_sizes(call: OpCall) -> set[int]:
    """The lengths of its matrices' rows in memory, where they are no multiple of the alignment."""
    specs = (spec for spec in (*matrices(call), call.results[0]) if min(spec.shape[-2:], default=1) > 1)
    steps = ((max(spec.stride[-2:]), spec.dtype.itemsize) for spec in specs if len(spec.shape) > 1)
    return {step for step, width in steps if step * width % ALIGNMENT}


def matmul_work(call: OpCall, card: Card, tf32: bool) -> Work:
    a, b = matrices(call)
    m, k = (1, 1, *a.shape)[-2:]
    n, batch = b.shape[-1] if len(b.shape) > 1 else 1, math.prod(a.shape[:-2])
    units, rate = arithmetic(card, a.dtype, tf32)
    flops = (call.flops or 2 * batch * m * n * k) * (4 if a.dtype.is_complex else 1)
    odd = misaligned_sizes(call) if units != "float" else ()
    alignment = "aligned" if not odd else "odd" if any(size * a.dtype.itemsize % 4 for size in odd) else "even"
    padding = rounded_up(m, 64) * rounded_up(n, 64) / max(m * n, 1)
    words = ["matmul", units, alignment, "batched" if batch > 1 else "single"]
    return Work.of(words, call.bytes / card.bandwidth, flops * padding / rate, k / _CLOCK)


def convolution_work(call: OpCall, card: Card, tf32: bool) -> Work:
    named = call.named
    x, weight = named.get("input") or call.operands[0], named["weight"]
    units, rate = arithmetic(card, x.dtype, tf32)
    is_last = is_channels_last(x) or is_channels_last(weight)
    groups = named.get("groups", 1)
    form = "depthwise" if groups > 1 and weight.shape[1] == 1 else "narrow" if weight.shape[1] % 8 else "dense"
    words = ["convolution", form, "last" if is_last else "first", "backward" if "backward" in call.name else "forward"]
    rate = card.float_flops if form == "depthwise" else rate
    return Work.of([*words, units], call.bytes / card.bandwidth, call.flops / rate)


def attention_work(call: OpCall, card: Card) -> Work:
    is_backward = "backward" in call.name
    query = call.operands[is_backward]
    units, rate = arithmetic(card, query.dtype, tf32=False)
    backend = next((name for name in ("cudnn", "flash", "efficient") if name in call.name), "efficient")
    flops = call.flops / (2 if call.named.get("is_causal") else 1)
    words = ["attention", units, backend, "backward" if is_backward else "forward"]
    return Work.of(words, call.bytes / card.bandwidth, flops / rate)


def scratch_bytes(call: object) -> int:
    """What a library takes for the length of one call."""
    return 0


def attention_calls(card: Card, q: TensorSpec, k: TensorSpec, v: TensorSpec, causal: bool) -> tuple[OpCall, OpCall]:
    """Forward and backward, as the card's usual kernel would run them."""
    is_half = arithmetic(card, q.dtype, tf32=False)[0] == "half" and card.capability >= (8, 0)
    backend = "efficient" if not is_half else "cudnn" if card.capability[0] in (9, 10) else "flash"
    name, nbytes = f"aten._scaled_dot_product_{backend}_attention", 2 * q.nbytes + k.nbytes + v.nbytes
    forward = OpCall(f"{name}.default", (q, k, v), {"is_causal": causal}, q, nbytes)
    return forward, OpCall(f"{name}_backward.default", (q, q, k, v), {"is_causal": causal}, (q, k, v), 2 * nbytes)
