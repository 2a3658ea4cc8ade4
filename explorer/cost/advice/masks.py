"""An explicit mask, which keeps attention from skipping what is hidden and from its fastest kernel."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from explorer.cost.advice.attention import WHEN_COMPILED, fused_seconds, unmasked_in_eager
from explorer.cost.advice.item import Advice
from explorer.cost.advice.libraries import library_of
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, Saving
from explorer.cost.dataflow import arguments_of, keeps_values, name_of, readers_of, source_of
from explorer.graph.ops import kind_name, specs_of
from explorer.graph.origin import Origin
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import pytree
from explorer.torch_internals.dispatch import unheard

_SEARCHED = 100  # ops, back from a mask
_LARGEST = 2**26  # elements of a mask that is worked out
_HIDDEN = -1e4  # a score at or below this counts for nothing
_SLOWER = "This attention gets a {shape} mask, so it cannot skip what is hidden or take its fastest kernel."
# By what is known of the mask: the text, and whether attention is causal without it.
_CURES = {
    "causal": (f"{_SLOWER} It is only causal, so drop it and pass `is_causal=True`.", True),
    "empty": (f"{_SLOWER} It hides nothing, so drop it.", False),
    "square": (f"{_SLOWER} If it is only causal, with any padding on the right, pass `is_causal=True` instead.", True),
    "padding": (f"{_SLOWER} Where it hides nothing, as with sequences of one length, pass no mask.", False),
}


def costly_masks(plan: PricedPlan) -> Iterator[Advice]:
    by_line: dict[Origin | None, list[Saving]] = defaultdict(list)
    texts: dict[Origin | None, str] = {}
    kinds: dict[tuple[Origin | None, TensorSpec, int], str | None] = {}  # so that layers work theirs out once
    unmasked = unmasked_in_eager(plan)
    for each, call in plan.forward_calls("attention"):
        graph, op, spec = plan.graph_of(each), each.ops[-1], call.named.get("attn_bias")
        if spec is None or len(op.args) < 4:
            continue
        (q, k, v), line, mask = call.operands[:3], plan.line(graph, [op]), arguments_of(op)[3]
        if line in unmasked:
            text, is_causal = WHEN_COMPILED, unmasked[line]
        else:
            key = line, spec, len(_made_by(mask))
            kinds[key] = kind = kinds[key] if key in kinds else _kind_of(mask, q.shape[-2], k.shape[-2])
            # In eager, transformers drops such a mask itself. Only a trace has it.
            if kind is None or (library_of(line) == "transformers" and plan.is_eager and kind in ("causal", "empty")):
                continue
            text, is_causal = _CURES[kind]
        own = [other for other in plan.groups_with(graph, [op]) if other.group.kind == "attention"]
        after = fused_seconds(plan, [q, k, v], len(own) > 1, is_causal, call.named.get("dropout_p") or 0.0)
        texts.setdefault(line, text.format(shape=list(spec.shape)))
        by_line[line] += [*plan.in_full(own), Saving(each, -after)]
    for line, savings in by_line.items():
        yield plan.advice("mask", savings, texts[line], ROUNDING)


def _kind_of(mask: fx.Node, queries: int, keys: int) -> str | None:
    """A key of `_CURES`, or None for a bias or a mask that is needed."""
    ops, (spec,) = _made_by(mask), specs_of(mask)
    if _is_constant(ops):
        values = _on_host(mask)
        kept, hidden = values == 0, values <= _HIDDEN
        if kept.all():
            return "empty"
        is_causal = (kept | hidden).all() and (kept == kept.new_ones(queries, keys).tril()).all()
        return "causal" if is_causal else None
    made = source_of(mask, lambda op: keeps_values(op) or name_of(op) == "constant_pad_nd")
    filled = [node for node in made.all_input_nodes if specs_of(node)[0].dtype != torch.bool]
    is_filled = all(name_of(source_of(node)) in ("scalar_tensor", "zeros", "zeros_like", "full") for node in filled)
    if name_of(made) not in ("where", "masked_fill") or not is_filled:
        return None
    if spec.shape[-2] == 1 or spec.stride[-2] == 0:
        return "padding"
    # One that is passed in may be anything. One that is made here shows whether it has an order.
    names = set(map(name_of, ops))
    is_ordered = not names & {"arange", "ones"} or bool(names & {"tril", "triu", "le", "lt", "ge", "gt"})
    return "square" if queries == keys and is_ordered else None


def _made_by(node: fx.Node) -> list[fx.Node]:
    """The node, and those whose values it depends on."""
    found = [node]
    for each in found:
        if len(found) < _SEARCHED:
            found += (operand for operand in each.all_input_nodes if operand not in found)
    return found


def _is_constant(ops: list[fx.Node]) -> bool:
    """Whether these ops alone give the value, and quickly. In eager another may write to it through a view."""
    if len(ops) >= _SEARCHED or any(op.op != "call_function" for op in ops):
        return False
    is_random = any(torch.Tag.nondeterministic_seeded in getattr(op.target, "tags", ()) for op in ops)
    is_written = any(kind_name(reader).endswith("_") and reader not in ops for op in ops for reader in readers_of(op))
    return not (is_random or is_written) and all(spec.numel <= _LARGEST for op in ops for spec in specs_of(op))


def _on_host(mask: fx.Node) -> torch.Tensor:
    """The values of a mask that is made from nothing."""

    @functools.cache
    def value(node: fx.Node) -> Any:
        arguments = fx.map_arg((node.args, node.kwargs), value)
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with unheard():
        return value(mask)  # type: ignore[no-any-return]
