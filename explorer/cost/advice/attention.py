"""Attention that does not reach the fused half-precision kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.advice.precision import halved, is_float32
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, Saving, passes_on, results_of, source_of
from explorer.cost.groups import kind_named
from explorer.cost.library_work import attention_calls
from explorer.graph.ops import Graph, kind_name, specs_of
from explorer.graph.spec import TensorSpec
from explorer.primitives.definition import HALVES

# What scaled_dot_product_attention can do to the scores: a scale, a mask or bias, and dropout.
_ON_SCORES = frozenset(
    f"aten.{name}"
    for name in ("mul", "div", "add", "sub", "masked_fill", "where", "_to_copy", "clone", "native_dropout")
)
_PRODUCTS = ("aten.bmm", "aten.baddbmm", "aten.mm")
_BY_HAND = (
    "This attention is written by hand, so its {scores} scores go through memory. Use "
    "`F.scaled_dot_product_attention(q, k, v)`, with its `attn_mask`, `is_causal`, `dropout_p` and `scale` as needed."
)
_MATH = (
    "scaled_dot_product_attention found no fused kernel here, and writes its {scores} scores to memory. Give it "
    "4-dimensional operands of one batch size and dtype, with a contiguous last dimension that is a multiple of 8."
)
_FLOAT32 = (
    "This attention gets float32 operands that were made from 16-bit ones, and so misses the fast kernels. "
    "Cast q, k, v and any float mask back to 16 bits before the call."
)


def unfused_attention(plan: PricedPlan) -> Iterator[Advice]:
    by_line: dict[tuple[str, str], list[Saving]] = defaultdict(list)
    texts: dict[tuple[str, str], str] = {}
    for graph in plan.forward_graphs:
        for op in graph.ops:
            # Off a GPU, torch's own attention takes this path whatever its operands are.
            is_math = kind_name(op) == "aten._safe_softmax" and graph.device.type == "cuda"
            if (is_math or kind_name(op) == "aten._softmax") and (chain := _chain_round(graph, op)):
                key = plan.source(graph, [op]), _MATH if is_math else _BY_HAND
                texts.setdefault(key, key[1].format(scores=specs_of(op)[0]))
                by_line[key] += _savings(plan, graph, chain)
    for key, savings in by_line.items():
        if savings:
            yield plan.advice("attention", savings, texts[key], ROUNDING, source=key[0])


def float32_attention(plan: PricedPlan) -> Iterator[Advice]:
    by_line: dict[str, list[Saving]] = defaultdict(list)
    for each, call in plan.calls("attention"):
        graph, op = plan.graph_of(each), each.ops[-1]
        if not graph.is_backward and is_float32(call.operands) and any(map(_was_half, op.all_input_nodes[:3])):
            own = [other for other in plan.groups_with(graph, [op]) if other.group.kind == "attention"]
            operands = [halved(spec) for spec in call.operands[:3]]
            after = _fused_seconds(plan, operands, len(own) > 1, bool(call.named.get("is_causal")))
            by_line[plan.source(graph, [op])] += [
                *(Saving(other, other.seconds) for other in own),
                Saving(each, -after),
            ]
    for savings in by_line.values():
        yield plan.advice("float32 attention", savings, _FLOAT32, "This changes the numbers: they round to 16 bits.")


def _chain_round(graph: Graph, softmax: fx.Node) -> list[fx.Node] | None:
    """The ops from the product of q and k to the product with v."""
    shape = specs_of(softmax)[0].shape
    if len(shape) < 2 or softmax.args[1] not in (-1, len(shape) - 1):
        return None
    before, after = (_path(softmax, side, specs_of(softmax)[0].numel) for side in ("all_input_nodes", "users"))
    if not before or not after or after[-1].all_input_nodes[-2] is not after[-2]:
        return None
    chain = [*before[::-1], *after[1:]]
    returned = set(map(source_of, results_of(graph)))
    return chain if returned.isdisjoint(chain[:-1]) else None  # the fused kernel keeps no scores


def _path(start: fx.Node, side: str, numel: int) -> list[fx.Node] | None:
    for node in getattr(start, side):
        if kind_name(node) in _PRODUCTS:
            return [start, node]
        is_scores = node.op == "call_function" and specs_of(node) and specs_of(node)[0].numel == numel
        if is_scores and (passes_on(node) or kind_name(node) in _ON_SCORES) and (rest := _path(node, side, numel)):
            return [start, *rest]
    return None


def _savings(plan: PricedPlan, graph: Graph, chain: list[fx.Node]) -> list[Saving]:
    groups = plan.groups_with(graph, chain)
    if not groups or any(each.group.kind == "attention" for each in groups):  # Inductor has rewritten it
        return []
    nodes = [*chain[0].all_input_nodes[-2:], chain[-1].all_input_nodes[-1]]
    q, k, v = (specs_of(node)[0] for node in (nodes[0], nodes[-2], nodes[-1]))
    dtype = torch.float16 if any(map(_was_half, nodes)) else q.dtype
    shapes = q.shape[-2:], k.shape[-2:][::-1], v.shape[-2:]
    operands = [
        q.changed(shape=(q.numel // max(q.shape[-1] * q.shape[-2], 1), 1, *each), dtype=dtype) for each in shapes
    ]
    after = _fused_seconds(plan, operands, any(plan.graph_of(each).is_backward for each in groups), causal=False)
    return [*(Saving(each, each.seconds) for each in groups), Saving(groups[0], -after)]


def _fused_seconds(plan: PricedPlan, operands: list[TensorSpec], backward: bool, causal: bool) -> float:
    q, k, v = operands
    calls = attention_calls(plan.pricing.calibration.card, q, k, v, causal)
    return sum(map(plan.pricing.seconds, calls[: 1 + backward]))


def _was_half(node: fx.Node) -> bool:
    """Whether it is 16-bit, or comes from such values with no library call between."""
    seen, waiting = {node}, [node]
    while waiting and len(seen) < 64:
        node = waiting.pop(0)
        if any(spec.dtype in HALVES for spec in specs_of(node)):
            return True
        if node.op == "call_function" and kind_named(kind_name(node)) == "eager":
            waiting += [operand for operand in node.all_input_nodes if operand not in seen]
            seen.update(waiting)
    return False
