"""The work of eager's own kernels, which mostly wait for memory, and how well depends on the layout."""

from __future__ import annotations

import torch

from explorer.cost.op_call import OpCall
from explorer.cost.work import Work, inner_dim, is_channels_last, is_dense
from explorer.graph.cards import Card

_COPIES = frozenset({"_to_copy", "clone", "copy", "masked_fill", "where"})


def eager_work(call: OpCall, card: Card) -> Work:
    specs = [*call.operands, *call.results]
    elements = max((spec.numel for spec in specs), default=0)
    name = call.name.rstrip("_")
    words = ["pointwise", _access(call), name] if is_pointwise(call) else ["other", name]
    if not is_pointwise(call) and any(map(is_channels_last, specs)):
        words.append("last")
    return Work.of(["eager", *words], call.bytes / card.bandwidth, elements / card.float_flops)


def is_pointwise(call: OpCall) -> bool:
    return call.name.rstrip("_") in _COPIES or torch.Tag.pointwise in getattr(call.overload, "tags", ())


def _access(call: OpCall) -> str:
    specs = [spec for spec in (*call.results, *call.operands) if spec.numel > 1]
    large = [spec for spec in specs if 4 * spec.span >= specs[0].numel]
    if len({inner_dim(spec) for spec in large}) > 1:
        return "transposed"
    if any(spec.shape != specs[0].shape or spec.stride != specs[0].stride or not is_dense(spec) for spec in specs):
        return "strided"
    return "cast" if len({spec.dtype for spec in specs} - {torch.bool}) > 1 else "dense"
