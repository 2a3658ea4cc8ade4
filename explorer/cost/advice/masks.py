"""An explicit mask, which keeps attention from skipping what is hidden and from its fastest kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import fx

from explorer.cost.advice.attention import fused_seconds
from explorer.cost.advice.dataflow import keeps_values, name_of, source_of
from explorer.cost.advice.item import Advice
from explorer.cost.advice.libraries import library_of
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, Saving
from explorer.graph.ops import Graph, specs_of
from explorer.graph.origin import Origin

_SEARCHED = 200  # ops, back from a mask
_TRIANGLES = frozenset({"tril", "triu"})
_ORDERINGS = frozenset({"le", "lt", "ge", "gt"})
_SLOWER = "This attention gets a {mask} mask, so it cannot skip what is hidden or take its fastest kernel."
_IF_CAUSAL = (
    f"{_SLOWER} If the mask is only causal, drop it and pass `is_causal=True`. Padding on the right needs none."
)
_IF_FULL = f"{_SLOWER} Where nothing is hidden, as with sequences of one length, pass no mask."
_WHEN_COMPILED = (
    "Inside torch.compile, transformers gives this attention a {mask} mask, where eager needs none. "
    "Compile the layers one by one, so that the mask is left out of the graph: "
    "`for layer in model.model.layers: layer.compile()`."
)


def costly_masks(plan: PricedPlan) -> Iterator[Advice]:
    by_line: dict[Origin | None, list[Saving]] = defaultdict(list)
    texts: dict[Origin | None, str] = {}
    unmasked = {} if plan.is_eager else _unmasked_lines(plan.other_side)
    for each, call in plan.forward_calls("attention"):
        graph, op, mask = plan.graph_of(each), each.ops[-1], call.named.get("attn_bias")
        if mask is None or len(op.args) < 4 or not isinstance(op.args[3], fx.Node) or not _only_hides(op.args[3]):
            continue
        line, made_by = plan.line(graph, [op]), _ancestors(op.args[3])
        is_transformers = library_of(line) == "transformers"
        if is_transformers and plan.is_eager and _is_made_from_nothing(graph, made_by):
            continue  # only the trace made it
        q, k, v = call.operands[:3]
        names = set(map(name_of, made_by))
        has_rows = mask.shape[-2] > 1 and mask.stride[-2] != 0
        # A mask that is passed in or kept in a buffer may be anything. One that is made here shows its order.
        is_given = not names & {"arange", "ones", "full"}
        may_be_causal = (
            has_rows and q.shape[-2] == k.shape[-2] and (is_given or bool(names & (_TRIANGLES | _ORDERINGS)))
        )
        if is_transformers and line in unmasked:
            text, may_be_causal = _WHEN_COMPILED, unmasked[line]
        elif may_be_causal or not has_rows:
            text = _IF_CAUSAL if may_be_causal else _IF_FULL
        else:
            continue
        own = [other for other in plan.groups_with(graph, [op]) if other.group.kind == "attention"]
        dropout = call.named.get("dropout_p") or 0.0
        after = fused_seconds(plan, [q, k, v], len(own) > 1, may_be_causal, dropout)
        texts.setdefault(line, text.format(mask=list(mask.shape)))
        by_line[line] += [*plan.in_full(own), Saving(each, -after)]
    for line, savings in by_line.items():
        yield plan.advice("mask", savings, texts[line], ROUNDING)


def _unmasked_lines(eager: PricedPlan) -> dict[Origin | None, bool]:
    """Where eager's attention has no mask, and whether it is causal there."""
    return {
        eager.line(eager.graph_of(each), each.ops[-1:]): bool(call.named.get("is_causal"))
        for each, call in eager.forward_calls("attention")
        if call.named.get("attn_bias") is None
    }


def _only_hides(mask: fx.Node) -> bool:
    """Whether it is made from booleans or from a triangle, and so is no learned or relative bias."""
    made = source_of(mask, lambda op: keeps_values(op) or name_of(op) == "constant_pad_nd")
    if name_of(made) in ("where", "masked_fill"):
        values = [node for node in made.all_input_nodes if specs_of(node)[0].dtype != torch.bool]
        return all(name_of(source_of(node)) in ("scalar_tensor", "zeros", "zeros_like", "full") for node in values)
    return name_of(made) in _TRIANGLES


def _ancestors(node: fx.Node) -> list[fx.Node]:
    found = [node]
    for each in found:
        if len(found) < _SEARCHED and not name_of(each).startswith("new_"):
            found += (operand for operand in each.all_input_nodes if operand not in found)
    return found


def _is_made_from_nothing(graph: Graph, ancestors: list[fx.Node]) -> bool:
    return graph.is_compiled and not any(node.op == "placeholder" for node in ancestors)
