"""The work of cuBLAS, cuDNN and the attention kernels."""

from __future__ import annotations

import math

import torch
from torch.nn.attention import SDPBackend

from explorer.cost.op_call import OpCall
from explorer.cost.work import CLOCK, Work, is_channels_last, rounded_up
from explorer.graph.cards import Card
from explorer.graph.spec import TensorSpec

ALIGNMENT = 16  # bytes: what the tensor cores' fastest kernels load at once
_STEP = 1e-5  # seconds: about what one step of a recurrent layer takes at the least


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
    loads = min((math.gcd(size * a.dtype.itemsize, ALIGNMENT) for size in odd), default=ALIGNMENT)
    tiles = batch * math.prod(rounded_up(size, 16 if batch > 1 and size <= 32 else 64) for size in (m, n)) / 64**2
    padding = tiles * 64**2 / max(batch * m * n, 1)
    words = ["matmul", units, "misaligned" if odd else "aligned", f"by {loads}", "batched" if batch > 1 else "single"]
    terms = (
        call.bytes / card.bandwidth,
        flops * padding / rate,
        tiles / card.sms / CLOCK,
        (k if batch > 1 else math.sqrt(k)) / CLOCK,
    )
    if call.name == "_grouped_mm":
        words[2:] = ["grouped"]
    return Work.of([*words, "vector" if min(m, n) == 1 else "thin" if min(m, n) <= 8 else "wide"], *terms)


def convolution_work(call: OpCall, card: Card, tf32: bool) -> list[Work]:
    """cuDNN's own kernels, the transposes that NCHW operands need round them, and the bias."""
    named, is_backward = call.named, "backward" in call.name
    x, y, weight = call.operands[is_backward], call.operands[0] if is_backward else call.results[0], named["weight"]
    *wanted, has_bias = named["output_mask"] if is_backward else (True, named.get("bias") is not None)
    groups, window, inner = named["groups"], math.prod(weight.shape[2:]), weight.shape[1]
    side, stride = "backward" if is_backward else "forward", "strided" if max(named["stride"]) > 1 else "plain"
    layout = "last" if is_channels_last(x) or is_channels_last(weight) else "first"
    # Torch's counter takes a grouped convolution's weight gradient for a dense one's, so forward's count is used.
    forward = OpCall("aten.convolution.default", (x, weight, None, [], [], [], named["transposed"]), {}, y, 0)
    flops, moved = sum(wanted) * forward.flops, sum(wanted) * (x.nbytes + y.nbytes + weight.nbytes) / card.bandwidth
    bias = [Work.of(["bias", side, layout], y.nbytes / card.bandwidth, y.numel / card.float_flops)] * has_bias
    if groups > 1 and inner == 1:
        library = "cudnn" if layout == "last" or x.dtype == torch.float16 else "native"
        words = ["convolution", "depthwise", layout, side, library, stride]
        inputs = (x if is_backward and wanted[0] else y).numel * window / card.float_flops
        return [Work.of(words, moved, flops / card.float_flops, inputs, y.numel / y.shape[1] / CLOCK), *bias]

    units, rate = arithmetic(card, x.dtype, tf32)
    form = "grouped" if groups > 1 else "stem" if inner < 8 else "1x1" if (window, stride) == (1, "plain") else "dense"
    outer = weight.shape[0] // groups
    flops *= rounded_up(outer, 64) / outer * rounded_up(inner, 64 if is_backward and wanted[0] else 8) / inner
    elements = (sum(wanted) * y.numel + is_backward * x.numel) / card.float_flops
    terms = moved, flops / rate, elements, math.sqrt(inner * window) / CLOCK
    is_product = form == "1x1" and not math.prod(x.shape[2:]) * x.dtype.itemsize % ALIGNMENT
    variant = stride if form != "1x1" else "aligned" if is_product or layout == "last" else "misaligned"
    own = Work.of(["convolution", form, side, units, layout, variant], *terms)
    transposes = [Work.of(["transposes", side, form, units, stride], 2 * moved, elements)] * (
        layout == "first" and not is_product
    )
    return [own, *transposes, *bias]


def recurrent_steps(call: OpCall) -> int:
    """How many times cuDNN goes from one hidden state to the next, over all layers and directions."""
    named = call.named
    length = len(named["batch_sizes"]) or named["input"].shape[named["batch_first"]]
    return length * named["num_layers"] * (1 + named["bidirectional"])  # type: ignore[no-any-return]


def recurrent_work(call: OpCall, card: Card, tf32: bool) -> Work:
    """Each step reads the recurrent weights again, and waits for the one before it."""
    named, is_backward = call.named, "backward" in call.name
    x, weights, steps = named["input"], named["weight"], recurrent_steps(call)
    units, rate = arithmetic(card, x.dtype, tf32)
    flops = 2 * (1 + is_backward) * x.numel / x.shape[-1] * sum(weight.numel for weight in weights)
    memory = steps * weights[1].nbytes / card.bandwidth
    return Work.of(
        ["matmul", "recurrent", "backward" if is_backward else "forward", units], memory, flops / rate, 0, steps * _STEP
    )


def attention_work(call: OpCall, card: Card) -> Work:
    named, is_backward = call.named, "backward" in call.name
    query, key = call.operands[is_backward:][:2]
    units, rate = arithmetic(card, query.dtype, tf32=False)
    backend = next((name for name in ("cudnn", "flash", "efficient") if name in call.name), "efficient")
    (queries, width), keys = query.shape[-2:], key.shape[-2]
    share = min(0.5 + 64 / keys, 1) if named.get("is_causal") else 1
    padding = rounded_up(queries, 64) / queries * rounded_up(keys, 64) / keys * share
    counted = _ungrouped(call, query, key).flops or 4 * query.numel * keys * (2.5 if is_backward else 1)
    flops = counted * padding * rounded_up(width, 32) / width
    is_masked = named.get("attn_bias", named.get("attn_mask")) is not None
    extra = "masked" if is_masked else "dropout" if named.get("dropout_p") else "plain"
    scores = query.numel / width * keys * padding * (1 + is_masked + 2 * bool(named.get("dropout_p")))
    words = ["attention", backend, "backward" if is_backward else "forward", units, extra]
    return Work.of(words, call.bytes / card.bandwidth, flops / rate, scores / card.float_flops, keys * width / CLOCK)


def _ungrouped(call: OpCall, query: TensorSpec, key: TensorSpec) -> OpCall:
    """With keys and values for each query head. The FLOPs are the same, and torch 2.10 counts no other form."""
    if "scaled_dot_product" not in call.name:
        return call
    heads, shared = query.shape[:-2], key.shape[:-2]
    return call.changed(lambda x: x.changed(shape=heads + x.shape[-2:]) if x.shape[:-2] == shared else x)


def scratch_bytes(call: object) -> int:
    """What an op takes for the length of its own run, beyond its results."""
    if not (isinstance(call, OpCall) and call.overload and call.operands and call.results):
        return 0
    if call.name == "_softmax_backward_data":
        return call.results[0].nbytes
    if "attention_backward" in call.name:  # q's gradient is summed in float32
        return 4 * call.operands[0].numel
    if "convolution" in call.name and not any(map(is_channels_last, call.operands)):
        x, y = call.operands[:2] if "backward" in call.name else (call.operands[0], call.results[0])
        weight = call.named["weight"]
        return (x.nbytes + y.nbytes) * (weight.shape[1] > 1 and weight.numel > math.prod(weight.shape[:2]))
    return 0


def attention_calls(
    backend: SDPBackend, q: TensorSpec, k: TensorSpec, v: TensorSpec, causal: bool, dropout: float
) -> tuple[OpCall, OpCall]:
    """Forward and backward, as a fused backend would run them."""
    kernel = backend.name.lower()
    name, nbytes = f"aten._scaled_dot_product_{kernel}", 2 * q.nbytes + k.nbytes + v.nbytes
    settings = {"is_causal": causal, "dropout_p": dropout}
    forward = OpCall(f"{name}.default", (q, k, v), settings, q, nbytes)
    return forward, OpCall(f"{name}_backward.default", (q, q, k, v), settings, (q, k, v), 2 * nbytes)
