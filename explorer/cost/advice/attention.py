"""Attention that does not reach the fused half-precision kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import fx
from torch.nn.attention import SDPBackend

from explorer.capture.attention_choice import fused_backend
from explorer.cost.advice.fallback import fallback_of
from explorer.cost.advice.item import Advice
from explorer.cost.advice.libraries import library_of
from explorer.cost.advice.precision import halved, is_float32
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, Saving
from explorer.cost.dataflow import is_gradient, name_of, passes_on, results_of, source_of
from explorer.cost.groups import kind_named
from explorer.cost.library_work import attention_calls
from explorer.cost.op_call import meta_tensor
from explorer.graph.ops import Graph, kind_name, specs_of
from explorer.graph.origin import Origin
from explorer.graph.spec import TensorSpec
from explorer.primitives.definition import HALVES

# What scaled_dot_product_attention can do to the scores: a scale, a mask or bias, and dropout.
_ON_SCORES = ("mul", "div", "add", "sub", "masked_fill", "where", "_to_copy", "clone", "native_dropout")
_PRODUCTS = ("bmm", "baddbmm", "mm")
_BY_HAND = (
    "This attention is written by hand, so its {scores} scores go through memory. Use "
    "`F.scaled_dot_product_attention(q, k, v)`, with its `attn_mask`, `is_causal`, `dropout_p` and `scale` as needed."
)
_WITH_WEIGHTS = (
    "nn.MultiheadAttention returns its weights unless it is told not to, so its {scores} scores go through memory. "
    "Pass `need_weights=False`."
)
_MATH = "scaled_dot_product_attention found no fused kernel here, and writes its {scores} scores to memory. {cure}"
WHEN_COMPILED = (
    "Inside torch.compile, transformers gives this attention a mask, where eager needs none. Compile the model's "
    "layers one by one, so that the mask is left out of the graph: `for layer in layers: layer.compile()`."
)
_FLOAT32 = (
    "This attention gets float32 operands that were made from 16-bit ones, and so misses the fast kernels. "
    "Cast q, k, v and any float mask back to 16 bits before the call."
)


def unfused_attention(plan: PricedPlan) -> Iterator[Advice]:
    by_line: dict[Origin | None, list[Saving]] = defaultdict(list)
    words: dict[Origin | None, tuple[str, str, str]] = {}  # the text, the numbers and the variant
    unmasked = unmasked_in_eager(plan)
    for graph, op in plan.forward_ops():
        # Off a GPU, torch's own attention takes this path whatever its operands are.
        is_math = name_of(op) == "_safe_softmax" and graph.device.type == "cuda"
        if not ((is_math or name_of(op) == "_softmax") and (chain := _chain_round(graph, op))):
            continue
        line, scores = plan.line(graph, [op]), specs_of(op)[0]
        if not is_math:
            text = _WITH_WEIGHTS if line and line.layer == "MultiheadAttention" else _BY_HAND
            words.setdefault(line, (text.format(scores=scores), ROUNDING, "by hand"))
            by_line[line] += _savings(plan, graph, chain, _operands_of(chain), causal=False)
        elif found := fallback_of(plan.card, graph, chain):
            cure, variant = found.cure, "turned off" if found.is_turned_off else ""
            if line in unmasked:
                cure, variant = WHEN_COMPILED, "when compiled"
            words.setdefault(line, (_MATH.format(scores=scores, cure=cure), found.numbers, variant))
            is_causal = unmasked.get(line, found.is_causal)
            by_line[line] += _savings(plan, graph, [*found.ops, *chain], found.operands, causal=is_causal)
    for line, savings in by_line.items():
        if savings:
            text, numbers, variant = words[line]
            yield plan.advice("attention", savings, text, numbers, at=line, variant=variant)


def unmasked_in_eager(plan: PricedPlan) -> dict[Origin | None, bool]:
    """For a plan: the lines of transformers where eager's attention has no mask, and whether it is causal there."""
    eager = plan.other_side
    calls = () if plan.is_eager else eager.forward_calls("attention")
    lines = ((eager.line(eager.graph_of(each), each.ops[-1:]), call.named) for each, call in calls)
    return {
        line: bool(named.get("is_causal"))
        for line, named in lines
        if named.get("attn_bias") is None and library_of(line) == "transformers"
    }


def float32_attention(plan: PricedPlan) -> Iterator[Advice]:
    by_line: dict[Origin | None, list[Saving]] = defaultdict(list)
    for each, call in plan.forward_calls("attention"):
        graph, op = plan.graph_of(each), each.ops[-1]
        if is_float32(call.operands) and any(map(_was_half, op.all_input_nodes[:3])):
            own = [other for other in plan.groups_with(graph, [op]) if other.group.kind == "attention"]
            operands = [halved(spec) for spec in call.operands[:3]]
            after = fused_seconds(plan, operands, len(own) > 1, bool(call.named.get("is_causal")))
            by_line[plan.line(graph, [op])] += [*plan.in_full(own), Saving(each, -after)]
    for savings in by_line.values():
        yield plan.advice("float32 attention", savings, _FLOAT32, "This changes the numbers: they round to 16 bits.")


def fused_seconds(
    plan: PricedPlan, operands: list[TensorSpec], backward: bool, causal: bool, dropout: float = 0.0
) -> float:
    """The time of the kernel that the card would take for q, k and v with no mask."""
    q, k, v = operands
    query, key, value = (meta_tensor(spec.changed(shape=spec.shape)) for spec in operands)
    backend = fused_backend(plan.card, query, key, value, None, dropout, enable_gqa=True)
    calls = attention_calls(backend or SDPBackend.EFFICIENT_ATTENTION, q, k, v, causal, dropout)
    return sum(map(plan.pricing.seconds, calls[: 1 + backward]))


def _chain_round(graph: Graph, softmax: fx.Node) -> list[fx.Node] | None:
    """The ops from the product of q and k to the product with v."""
    shape = specs_of(softmax)[0].shape
    if len(shape) < 2 or softmax.args[1] not in (-1, len(shape) - 1):
        return None
    before, after = (_path(softmax, side, specs_of(softmax)[0].numel) for side in ("all_input_nodes", "users"))
    if not before or not after or after[-1].all_input_nodes[-2] is not after[-2]:
        return None
    chain = [*before[::-1], *after[1:]]
    returned = {source_of(out) for out in results_of(graph) if specs_of(out) and specs_of(out)[0].dtype != torch.bool}
    return chain if returned.isdisjoint(chain[:-1]) else None  # the fused kernel keeps no scores


def _path(start: fx.Node, side: str, numel: int) -> list[fx.Node] | None:
    for node in getattr(start, side):
        if is_gradient(node):
            continue
        if name_of(node) in _PRODUCTS:
            return [start, node]
        is_scores = node.op == "call_function" and specs_of(node) and specs_of(node)[0].numel == numel
        if is_scores and (passes_on(node) or name_of(node) in _ON_SCORES) and (rest := _path(node, side, numel)):
            return [start, *rest]
    return None


def _operands_of(chain: list[fx.Node]) -> list[TensorSpec]:
    nodes = [*chain[0].all_input_nodes[-2:], chain[-1].all_input_nodes[-1]]
    q, k, v = (specs_of(node)[0] for node in (nodes[0], nodes[-2], nodes[-1]))
    dtype = torch.float16 if any(map(_was_half, nodes)) else q.dtype
    shapes = q.shape[-2:], k.shape[-2:][::-1], v.shape[-2:]
    return [q.changed(shape=(q.numel // max(q.shape[-1] * q.shape[-2], 1), 1, *each), dtype=dtype) for each in shapes]


def _savings(
    plan: PricedPlan, graph: Graph, ops: list[fx.Node], operands: list[TensorSpec], *, causal: bool
) -> list[Saving]:
    groups = plan.groups_with(graph, ops)
    if not groups or any(each.group.kind == "attention" for each in groups):  # Inductor has rewritten it
        return []
    after = fused_seconds(plan, operands, any(map(plan.is_backward, groups)), causal)
    return [*plan.in_full(groups), Saving(groups[0], -after)]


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
