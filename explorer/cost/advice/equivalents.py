"""Ops that have a much cheaper equivalent."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import fx

from explorer.cost.advice.fusion import is_fusible
from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, Saving
from explorer.cost.dataflow import (
    arguments_of,
    keeps_values,
    name_of,
    passes_on,
    readers_of,
    source_of,
    users_of,
)
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced
from explorer.graph.ops import Graph, specs_of
from explorer.graph.origin import Origin
from explorer.graph.spec import TensorSpec
from explorer.primitives.memory import value_bytes

_PRODUCTS = ("mm", "bmm")
_TRANSPOSES = ("t", "transpose", "permute")
_GELU_FACTOR = 0.044715
_MUCH = 4  # times fewer


class Swap(NamedTuple):
    """What to write in place of `ops`, and its seconds forward and backward. `variant` is as in `Advice`."""

    text: str
    ops: list[fx.Node]
    forward: float
    backward: float
    variant: str = ""


def equivalents(plan: PricedPlan) -> Iterator[Advice]:
    by_line: dict[tuple[Origin | None, str, str], list[Saving]] = defaultdict(list)
    for graph, op in plan.forward_ops():
        for find in _FINDERS.get(name_of(op), ()):
            if (swap := find(plan, graph, op)) and (groups := plan.groups_with(graph, swap.ops)):
                groups = [each for each in groups if each.group.kind != "fused"]  # those have other ops to run
                after = swap.forward + swap.backward * any(map(plan.is_backward, groups))
                savings = [*plan.in_full(groups), *(Saving(each, -after) for each in groups[:1])]
                by_line[plan.line(graph, [op]), swap.text, swap.variant] += savings
                break
    for (line, text, variant), savings in by_line.items():
        if savings:
            yield plan.advice("equivalent", savings, text, ROUNDING, at=line, variant=variant)


def complex_products(plan: PricedPlan) -> Iterator[Advice]:
    """Only a fuser gains by it. In eager the real form is more kernels."""
    text = (
        "This product of complex numbers, as in a rotary embedding, cannot fuse. Write it on the two parts: "
        "`a, b = x.unflatten(-1, (-1, 2)).unbind(-1)`, then "
        "`torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)`."
    )
    by_line: dict[Origin | None, list[Saving]] = defaultdict(list)
    for each, call in () if plan.is_eager else plan.calls("eager"):
        if plan.graph_of(each).is_compiled and call.name == "mul" and call.results[0].dtype.is_complex:
            graph, op = plan.graph_of(each), each.ops[-1]
            passes = plan.grouping.fuser.interleaving_passes
            stack = plan.streaming(passes * value_bytes(op)) if passes else 0.0
            by_line[plan.line(graph, [op])].append(Saving(each, _gain_if_fused(plan, graph, each) - stack))
    for savings in by_line.values():
        yield plan.advice("equivalent", savings, text, ROUNDING)


def _gain_if_fused(plan: PricedPlan, graph: Graph, own: Priced) -> float:
    """If it became one kernel with the fusible ops on both sides."""
    op = own.ops[-1]
    sources = [source for source in map(source_of, op.all_input_nodes) if is_fusible(plan, graph, source)]
    readers = [reader for reader in readers_of(op) if is_fusible(plan, graph, reader)]
    # Tables that every layer reads stay where they are.
    sources = [source for source in sources if set(readers_of(source)) == {op}]
    fewer = 2 * sum(map(value_bytes, sources)) + value_bytes(op) * (bool(readers) + (readers == readers_of(op)))
    groups = {own, *plan.groups_with(graph, [*sources, *readers], backward=False)}
    left = max(sum(each.group.bytes for each in groups) - fewer, 0)
    shared = sum(each.group.kind == "fused" and len(each.ops) > 8 for each in groups)
    return sum(each.seconds for each in groups) - plan.streaming(left) if not shared else plan.streaming(fewer)


def _sorted_for_a_few(plan: PricedPlan, _graph: Graph, sort: fx.Node) -> Swap | None:
    x, picks = specs_of(sort)[0], [user for item in users_of(sort) for user in item.users]
    if not picks or not x.shape or any(name_of(pick) not in ("slice", "select") for pick in picks):
        return None
    dim = OpCall.of(sort, 0).named.get("dim", -1) % len(x.shape)
    kept = max(specs_of(pick)[0].numel for pick in picks) * x.shape[dim] // max(x.numel, 1)
    is_an_end = all(arguments_of(pick)[1] % len(x.shape) == dim and _takes_an_end(pick, x.shape[dim]) for pick in picks)
    if not is_an_end or _MUCH * kept > x.shape[dim]:
        return None
    few = x.changed(shape=(*x.shape[:dim], kept, *x.shape[dim + 1 :]))
    topk = OpCall("aten.topk.default", (x, kept, dim), {}, (few, few), x.nbytes + 2 * few.nbytes)
    text = f"This sorts rows of {x.shape[dim]:,} to keep {kept:,} of each. Use `topk({kept})`."
    return Swap(text, [sort], plan.pricing.seconds(topk), plan.streaming(x.nbytes))


def _takes_an_end(pick: fx.Node, length: int) -> bool:
    if name_of(pick) == "select":
        return arguments_of(pick)[2] in (0, -1, length - 1)
    taken = range(length)[slice(*(*arguments_of(pick)[2:], None, None)[:3])]
    return bool(taken) and taken.step == 1 and (taken.start == 0 or taken.stop == length)


def _one_hot_product(plan: PricedPlan, _graph: Graph, product: fx.Node) -> Swap | None:
    """One-hot columns look alike, but add rows up by group."""
    made = source_of(product.all_input_nodes[0], lambda op: keeps_values(op) and name_of(op) not in _TRANSPOSES)
    ranges = (specs_of(each)[0] for each in made.all_input_nodes if name_of(source_of(each)) == "arange")
    is_compared = name_of(made) == "eq" and any(spec.shape[-1:] == specs_of(made)[0].shape[-1:] for spec in ranges)
    is_scattered = name_of(made) == "scatter" and name_of(source_of(made.all_input_nodes[0])) == "zeros"
    is_scattered = is_scattered and made.args[3:] == (1,) and specs_of(made.all_input_nodes[1])[0].shape[-1] == 1
    if (
        not (is_compared or is_scattered)
        or specs_of(made)[0].shape[-1] != specs_of(arguments_of(product)[0])[0].shape[-1]
    ):
        return None
    text = "This product with one-hot rows only picks rows of the matrix. Use `F.embedding(indices, matrix)`."
    moved = plan.streaming(2 * value_bytes(product))
    return Swap(text, [product, *_only_for(product, product.all_input_nodes[0], made)], moved, 2 * moved)


def _diagonal_product(plan: PricedPlan, _graph: Graph, product: fx.Node) -> Swap | None:
    for operand in product.all_input_nodes:
        if name_of(made := source_of(operand, keeps_values)) == "diag_embed" and not any(made.args[1:2]):
            text = "This multiplies by a diagonal matrix, which only scales rows or columns. Use `*` with the vector."
            moved = plan.streaming(2 * value_bytes(product))
            return Swap(text, [product, *_only_for(product, operand, made)], moved, 2.5 * moved)
    return None


def _product_order(plan: PricedPlan, _graph: Graph, outer: fx.Node) -> Swap | None:
    for side, operand in enumerate(arguments_of(outer)[:2]):
        inner = source_of(operand, lambda op: passes_on(op) and name_of(op) not in _TRANSPOSES)
        is_private = name_of(inner) == name_of(outer) and [r for r in readers_of(inner) if r.op != "output"] == [outer]
        if not is_private or specs_of(inner)[0].shape != specs_of(operand)[0].shape:
            continue
        nodes = (
            (*arguments_of(inner)[:2], arguments_of(outer)[1])
            if side == 0
            else (arguments_of(outer)[0], *arguments_of(inner)[:2])
        )
        a, b, c = (specs_of(node)[0] for node in nodes)
        first = _product(b, c) if side == 0 else _product(a, b)
        second = _product(a, first.results[0]) if side == 0 else _product(first.results[0], c)
        if _MUCH * (first.flops + second.flops) <= sum(OpCall.of(op, 0).flops for op in (inner, outer)):
            old, new = ("(a @ b) @ c", "a @ (b @ c)")[:: 1 - 2 * side]
            text = f"These products make {specs_of(inner)[0]} on the way. Write `{new}` in place of `{old}`."
            seconds = plan.pricing.seconds(first) + plan.pricing.seconds(second)
            return Swap(text, [inner, outer], seconds, 2 * seconds)
    return None


def _patches(plan: PricedPlan, _graph: Graph, convolution: fx.Node) -> Swap | None:
    call = OpCall.of(convolution, 0)
    x, weight, named = call.operands[0], call.operands[1], call.named
    is_plain = named["groups"] == 1 and not (named["transposed"] or any(named["padding"]) or max(named["dilation"]) > 1)
    if len(x.shape) != 5 or x.shape[2:] != weight.shape[2:] or not is_plain:
        return None
    inner = math.prod(weight.shape[1:])
    product = _product(x.changed(shape=(x.shape[0], inner)), weight.changed(shape=(inner, weight.shape[0])))
    text = (
        "This Conv3d's window covers its whole input, so it is a matrix product that cuDNN runs slowly. "
        "Use `F.linear(x.flatten(1), weight.flatten(1), bias)`."
    )
    seconds = plan.pricing.seconds(product)
    return Swap(text, [convolution], seconds, 2 * seconds)


def _rms_norm(plan: PricedPlan, _graph: Graph, root: fx.Node) -> Swap | None:
    """It finds `x * rsqrt(mean(x ** 2) + eps)`, with any casts and weight round it."""
    ops = [root]
    for names in (("add",), ("mean",), ("pow", "mul", "square")):
        ops.append(source_of(ops[-1].all_input_nodes[0]))
        if name_of(ops[-1]) not in names or not ops[-1].all_input_nodes:
            return None
    x, scaled = ops[-1].all_input_nodes[0], users_of(root)
    is_square = len(ops[-1].all_input_nodes) == 1 and ops[-1].args[1:] in ((), (2,), (x,))
    scaled = [op for op in scaled if name_of(op) == "mul" and _has_factor(op, x)]
    if not (
        plan.is_eager and is_square and len(scaled) == 1 and specs_of(x)[0].shape[:-1] == specs_of(root)[0].shape[:-1]
    ):
        return None
    if name_of(source_of(x)) == "sub":  # a layer norm
        return None
    ops += scaled
    for name in ("_to_copy", "mul"):
        ops += [op for op in users_of(ops[-1]) if name_of(op) == name and len(users_of(ops[-1])) == 1]
    ops += [x] if name_of(x) == "_to_copy" else []
    nbytes = value_bytes(source_of(x, keeps_values))
    text = "This RMS norm is written by hand, so eager runs it as many kernels. Use `F.rms_norm` or `nn.RMSNorm`."
    return Swap(text, ops, plan.streaming(2 * nbytes), plan.streaming(5 * nbytes), "rms_norm")


def _has_factor(product: fx.Node, value: fx.Node) -> bool:
    """Whether the value, or a cast of it, is multiplied by this op or by one right before or after it."""
    near = (op for op in (product, *product.all_input_nodes, *users_of(product)) if name_of(op) == "mul")
    factors = (source_of(factor, keeps_values) for op in near for factor in op.all_input_nodes)
    return source_of(value, keeps_values) in factors


def _gelu(plan: PricedPlan, graph: Graph, tanh: fx.Node) -> Swap | None:
    """It finds the pointwise ops of one line that hold a tanh and GELU's constant."""
    ops, origin = [tanh], graph.origins.get(tanh.name)
    for op in ops if plan.is_eager else ():
        near = (each for each in (*op.all_input_nodes, *users_of(op)) if graph.origins.get(each.name) == origin)
        ops += (each for each in near if each not in ops and name_of(each) in ("mul", "add", "pow", "_to_copy"))
    if not any(isinstance(arg, float) and math.isclose(arg, _GELU_FACTOR) for op in ops for arg in op.args):
        return None
    nbytes = min(value_bytes(node) for op in ops for node in (op, *op.all_input_nodes) if specs_of(node)[0].shape)
    text = 'This GELU is written by hand, so eager runs it as many kernels. Use `F.gelu(x, approximate="tanh")`.'
    return Swap(text, ops, plan.streaming(2 * nbytes), plan.streaming(3 * nbytes), "gelu")


def _product(a: TensorSpec, b: TensorSpec) -> OpCall:
    result = a.changed(shape=(*a.shape[:-1], b.shape[-1]))
    op = "aten.mm.default" if len(a.shape) == 2 else "aten.bmm.default"
    return OpCall(op, (a, b), {}, result, a.nbytes + b.nbytes + result.nbytes)


def _only_for(reader: fx.Node, value: fx.Node, first: fx.Node) -> list[fx.Node]:
    """The ops from `value` back to `first`, as far as they serve only `reader`."""
    ops = [reader]
    while ops[-1] is not first and users_of(value) == ops[-1:]:
        ops.append(value)
        value = next(iter(value.all_input_nodes), value)
    return ops[1:]


_FINDERS: dict[str, tuple[Callable[[PricedPlan, Graph, fx.Node], Swap | None], ...]] = {
    "sort": (_sorted_for_a_few,),
    **dict.fromkeys(_PRODUCTS, (_one_hot_product, _diagonal_product, _product_order)),
    "convolution": (_patches,),
    "rsqrt": (_rms_norm,),
    "tanh": (_gelu,),
}
