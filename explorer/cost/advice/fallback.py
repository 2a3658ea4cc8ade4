"""Why scaled_dot_product_attention took its unfused path, found by trying cures against torch's own rules."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from explorer.capture.attention_choice import ALIGNMENT, fused_backend
from explorer.cost.advice.priced_plan import ROUNDING
from explorer.cost.dataflow import name_of, passes_on, source_of
from explorer.cost.op_call import meta_tensor
from explorer.graph.cards import Card
from explorer.graph.ops import Graph, specs_of
from explorer.graph.spec import TensorSpec, dtype_name
from explorer.primitives.definition import HALVES

_TURNED_OFF = (
    "A fused kernel would take these operands, so they were turned off, by `sdpa_kernel` or "
    "`torch.backends.cuda.enable_flash_sdp(False)` and its like. Turn them on."
)


class Fallback(NamedTuple):
    """`operands` are q, k and v once cured. `ops` only prepare them for the unfused path."""

    cure: str
    numbers: str
    operands: list[TensorSpec]
    is_causal: bool
    ops: list[fx.Node]
    is_turned_off: bool


class _Call(NamedTuple):
    operands: list[Tensor]
    mask: Tensor | None
    is_grouped: bool

    def each(self, change: Callable[[Tensor], Tensor]) -> _Call:
        return self._replace(operands=list(map(change, self.operands)))


def fallback_of(card: Card, graph: Graph, chain: list[fx.Node]) -> Fallback | None:
    """`chain` runs from the product of q and k to the product with v. None if no cure is known."""
    own: list[fx.Node] = []
    given = [_given(graph, node, own) for node in (*chain[0].all_input_nodes[-2:], chain[-1].all_input_nodes[-1])]
    added = next((op.args[1] for op in chain if name_of(op) == "add" and isinstance(op.args[1], fx.Node)), None)
    is_causal = added is not None and name_of(source_of(added, lambda op: name_of(op) == "where")) == "tril"
    if added is not None and name_of(added) == "where":  # the kernel is chosen for the booleans, as they were given
        added = added.all_input_nodes[0]
    mask = None if added is None or is_causal else meta_tensor(specs_of(added)[0])
    operands = [meta_tensor(specs_of(node)[0]) for node in given]
    call = _Call(operands, mask, is_grouped=any(name_of(op) == "unsqueeze" for op in own))
    if len(operands) != 3 or min(each.ndim for each in operands) < 2:
        return None
    for count in range(len(_CURES) + 1):
        for cures in itertools.combinations(_CURES, count):
            cured, sentences = call, []
            for cure in cures:
                cured, sentence = cure(cured)
                sentences.append(sentence)
            q, k, v = cured.operands
            if fused_backend(card, q, k, v, cured.mask, 0.0, cured.is_grouped):
                numbers = "This changes the numbers: they have fewer bits." if _narrowed in cures else ROUNDING
                specs = [TensorSpec.of(each) for each in cured.operands]
                return Fallback(" ".join(sentences) or _TURNED_OFF, numbers, specs, is_causal, own, not cures)
    return None


def _given(graph: Graph, node: fx.Node, own: list[fx.Node]) -> fx.Node:
    """The tensor that the user passed, back through what the unfused path does to it. `own` gains those ops."""
    origin = graph.origins.get(node.name)

    def undo(node: fx.Node, *names: tuple[str, ...]) -> fx.Node:
        """Back through these ops, if it came through all of them."""
        path = [node]
        for choices in names:
            if name_of(path[-1]) not in choices or graph.origins.get(path[-1].name) != origin:
                return node
            path.append(path[-1].all_input_nodes[0])
        own.extend(path[:-1])
        return path[-1]

    reshape = ("view", "_unsafe_view", "reshape")
    node = undo(undo(undo(node, reshape), ("clone",)), ("expand",))  # matmul's own
    if name_of(node) == "mul" and node.target is torch.ops.aten.mul.Scalar:
        node = undo(node, ("mul",))
        if passes_on(node) and node.args[1:] == (-2, -1):
            node = undo(node, ("transpose",))
    node = undo(node, reshape, ("clone",), ("expand",), ("unsqueeze",))  # enable_gqa's repeat
    is_widened = name_of(node) == "_to_copy" and specs_of(node.all_input_nodes[0])[0].dtype in HALVES
    return undo(node, ("_to_copy",)) if is_widened else node


def _four_dimensional(call: _Call) -> tuple[_Call, str]:
    def reshaped(x: Tensor) -> Tensor:
        return x.flatten(0, -4) if x.ndim >= 4 else x[(None,) * (4 - x.ndim)]

    rank = next((each.ndim for each in call.operands if each.ndim != 4), 4)
    sentence = f"Its operands have {rank} dimensions. Reshape them, and any mask, to [batch, heads, length, size]."
    return call.each(reshaped)._replace(mask=None if call.mask is None else reshaped(call.mask)), sentence


def _repeated(call: _Call) -> tuple[_Call, str]:
    q, k, _ = call.operands
    if not call.is_grouped:
        return call, ""
    sentence = (
        f"The only kernel for these operands ({dtype_name(q.dtype)}, heads of size {q.shape[-1]}"
        f"{'' if call.mask is None else ', a mask'}) does not take `enable_gqa`. Drop that, and repeat k and v with "
        f"`repeat_interleave({q.shape[-3] // k.shape[-3]}, dim=-3)`."
    )
    return _Call([x.new_empty(*q.shape[:-2], *x.shape[-2:]) for x in call.operands], call.mask, False), sentence


def _expanded(call: _Call) -> tuple[_Call, str]:
    kept = 3 if call.is_grouped else 2
    if len({each.ndim for each in call.operands}) > 1:
        return call, ""
    leading = torch.broadcast_shapes(*(each.shape[:-kept] for each in call.operands))
    sentence = "The fused kernels do not broadcast. `expand` q, k and v to the same batch and number of heads."
    return call.each(lambda x: x.expand(*leading, *x.shape[-kept:])), sentence


def _contiguous(call: _Call) -> tuple[_Call, str]:
    named = zip(("q", "k", "v", "the mask"), (*call.operands, call.mask), strict=True)
    names = " and ".join(name for name, x in named if x is not None and x.stride(-1) != 1)
    sentence = f"The last dimension of {names} is not contiguous. Call `.contiguous()` there."
    return call.each(Tensor.contiguous)._replace(mask=None if call.mask is None else call.mask.contiguous()), sentence


def _padded(call: _Call) -> tuple[_Call, str]:
    size = next((each.shape[-1] for each in call.operands if each.shape[-1] % ALIGNMENT), 0)
    sentence = (
        f"Its heads have a size of {size}. Pad q, k and v with zeros to {size + -size % ALIGNMENT}, pass the old "
        "`scale`, and slice the result."
    )
    return call.each(lambda x: F.pad(x, (0, -x.shape[-1] % ALIGNMENT))), sentence


def _narrowed(call: _Call) -> tuple[_Call, str]:
    dtype = call.operands[0].dtype
    instead = torch.float32 if dtype == torch.float64 else torch.float16
    sentence = f"This card has none for {dtype_name(dtype)}. Cast q, k and v to {dtype_name(instead)}."
    return call.each(lambda x: x.to(instead)), sentence


_CURES = (_four_dimensional, _repeated, _expanded, _contiguous, _padded, _narrowed)
