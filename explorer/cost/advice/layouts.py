"""Sizes and layouts that keep cuBLAS and cuDNN from their fastest kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, Saving
from explorer.cost.groups import RECURRENT
from explorer.cost.library_work import arithmetic, matrices, misaligned_sizes
from explorer.cost.work import channels_last, is_channels_last, rounded_up
from explorer.graph.spec import TensorSpec

_VOCABULARY = 20_000  # a larger size is taken to be one


def nchw_convolutions(plan: PricedPlan) -> Iterator[Advice]:
    convolutions = [
        plan.saving(each, call.changed(channels_last))
        for each, call in plan.calls("convolution")
        if len(call.operands[0].shape) == 4 and call.operands[0].shape[2] > 1
        if not any(map(is_channels_last, call.operands))
    ]
    if convolutions:
        others = [
            plan.saving(each, call.changed(channels_last))
            for each, call in plan.calls("eager")
            if "pool2d" in call.name or "batch_norm" in call.name
        ]
        text = (
            "These convolutions get NCHW tensors, which cuDNN transposes on the way in and out. Call "
            "`model.to(memory_format=torch.channels_last)`, and the same on the input."
        )
        advice = plan.advice("channels_last", convolutions, text, ROUNDING)
        yield replace(advice, seconds=plan.total(convolutions + others))


def alignment(plan: PricedPlan) -> Iterator[Advice]:
    """Backward's products have the same odd size as forward's, so each size is one piece of advice."""
    by_size: dict[int, list[Saving]] = defaultdict(list)
    pricing = plan.pricing
    for each, call in plan.calls("matmul"):
        if call.kind in RECURRENT:
            continue
        units, _ = arithmetic(pricing.calibration.card, matrices(call)[0].dtype, pricing.matmul_tf32)
        sizes = {size for spec in call.operands for size in spec.shape[-2:]}
        if units != "float" and (odd := misaligned_sizes(call) & sizes):
            by_size[max(odd)].append(plan.saving(each, call.changed(lambda spec, odd=odd: _padded(spec, odd))))  # type: ignore[misc]
    for size, savings in by_size.items():
        text = (
            f"This matrix product has a size of {size}, which is no multiple of 8, so it misses the tensor cores' "
            f"fastest kernels. Pad it to {_aligned(size)}."
        )
        numbers = "The added entries must be masked or dropped, or the results change."
        yield plan.advice("alignment", savings, text, numbers, variant="vocabulary" if size > _VOCABULARY else "")


def _aligned(size: int) -> int:
    return rounded_up(size, 64 if size > 1024 else 8)


def _padded(spec: TensorSpec, odd: set[int]) -> TensorSpec:
    if odd.isdisjoint(spec.shape[-2:]):
        return spec
    shape = (*spec.shape[:-2], *(_aligned(size) if size in odd else size for size in spec.shape[-2:]))
    order = sorted(range(len(shape)), key=lambda dim: -spec.stride[dim])
    return replace(spec, shape=shape, stride=torch.empty_permuted(shape, order, device="meta").stride())
