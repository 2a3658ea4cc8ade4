"""Work done in float32 that need not be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import PricedPlan, Saving, source_of
from explorer.cost.fused_work import Body
from explorer.cost.pricing import Priced
from explorer.graph.ops import Graph, dtypes_of, kind_name, specs_of
from explorer.graph.spec import TensorSpec, dtype_name
from explorer.primitives.definition import HALVES

LARGE = 2**18  # elements
_NEED_FLOAT32 = ("softmax", "loss", "complex", "fft", "linalg")


def halved(spec: TensorSpec) -> TensorSpec:
    return spec.changed(dtype=torch.float16) if spec.dtype == torch.float32 else spec


def is_float32(specs: list[TensorSpec]) -> bool:
    return bool(specs) and specs[0].dtype == torch.float32


def float32_products(plan: PricedPlan) -> Iterator[Advice]:
    pricing, card = plan.pricing, plan.pricing.calibration.card
    calls = [
        (each, call) for each, call in plan.calls("matmul", "convolution", "attention") if is_float32(call.results)
    ]
    if not HALVES.isdisjoint(dtypes_of(plan.forward_graphs)):
        calls = [(each, call) for each, call in calls if not plan.is_attentions_own(plan.graph_of(each), each.ops[-1])]
    products = [(each, call) for each, call in calls if each.group.kind == "matmul"]
    if products and card.tf32_flops and not pricing.matmul_tf32:
        with_tf32 = replace(pricing, matmul_tf32=True)
        savings = [Saving(each, each.seconds - with_tf32.seconds(call)) for each, call in products]
        text = (
            "These float32 matrix products do not use the tensor cores. Turn on TF32 with "
            '`torch.set_float32_matmul_precision("high")`.'
        )
        yield plan.advice("tf32", savings, text, "This changes the numbers: operands keep 10 bits of mantissa, not 23.")
    if calls and HALVES.isdisjoint(dtypes_of(plan.forward_graphs)):
        savings = [plan.saving(each, call.changed(halved)) for each, call in calls]
        for each, call in calls:
            weights = [
                spec
                for spec, node in zip(call.operands, each.ops[-1].all_input_nodes, strict=False)
                if source_of(node).op == "placeholder"
            ]
            if not plan.graph_of(each).is_backward:  # each is cast, and so is its gradient
                casts = sum(plan.streaming(1.5 * spec.nbytes) for spec in weights if len(spec.shape) > 1)
                savings.append(Saving(each, -casts * (1 + bool(plan.graph_of(each).saved))))
        dtype = "bfloat16" if card.capability >= (8, 0) else "float16"
        text = f'The model runs in float32. Run its forward under `torch.autocast("cuda", torch.{dtype})`.'
        numbers = "This changes the numbers: products round to 16 bits." + " Use a GradScaler." * (dtype == "float16")
        yield plan.advice("autocast", savings, text, numbers)


def upcasts(plan: PricedPlan) -> Iterator[Advice]:
    """Only where the wide values reach memory or a library: inside a kernel they cost nothing."""
    by_line: dict[str, tuple[str, list[Saving]]] = {}
    charged: set[Priced] = set()
    for graph in plan.forward_graphs:
        covered: set[fx.Node] = set()
        for op in graph.ops:
            if op not in covered and (half := _widens(op)) and not plan.is_attentions_own(graph, op):
                covered |= (wide := _float32_after(op))
                if not any(word in kind_name(each) for each in wide for word in (*_NEED_FLOAT32, "attention")):
                    groups = [each for each in plan.groups_with(graph, wide) if each not in charged]
                    charged.update(groups)
                    savings = by_line.setdefault(plan.source(graph, [op]), (_upcast_text(graph, op, half), []))[1]
                    savings += (_narrowed(plan, each, wide) for each in groups)
    for source, (text, savings) in by_line.items():
        if savings:
            yield plan.advice(
                "upcast", savings, text, "This changes the numbers: they round to 16 bits.", source=source
            )


def _widens(op: fx.Node) -> torch.dtype | None:
    """Its large operands' dtype, if that is a half and its result is float32."""
    results = specs_of(op)
    if not is_float32(results) or results[0].numel < LARGE:
        return None
    large = {spec.dtype for node in op.all_input_nodes for spec in specs_of(node) if spec.numel == results[0].numel}
    return large.pop() if large and large <= HALVES else None


def _float32_after(start: fx.Node) -> set[fx.Node]:
    found, waiting = {start}, [start]
    while waiting:
        for user in waiting.pop().users:
            if user not in found and user.op != "output":
                found.add(user)
                if is_float32(specs_of(user)) and specs_of(user)[0].numel >= LARGE:
                    waiting.append(user)
    return found


def _narrowed(plan: PricedPlan, each: Priced, wide: set[fx.Node]) -> Saving:
    subject, sizes = each.subject, {spec.numel for op in wide for spec in specs_of(op) if spec.numel >= LARGE}
    if isinstance(subject, Body):
        specs = [*subject.inputs, *subject.outputs]
        fewer = sum(spec.nbytes - halved(spec).nbytes for spec in specs if spec.numel in sizes)
        return plan.saving(each, subject.moving(max(subject.bytes - fewer, subject.bytes / 2)))
    if subject.name == "_to_copy":
        return Saving(each, each.seconds)
    return plan.saving(each, subject.changed(halved))


def _upcast_text(graph: Graph, op: fx.Node, half: torch.dtype) -> str:
    what = f"{op.name} turns a large {dtype_name(half)} tensor into {specs_of(op)[0]}, which doubles the bytes after it"
    if kind_name(op) == "aten._to_copy":
        return f"{what}. Drop the cast, or cast back sooner."
    return f"{what}. Its other operand is float32: cast that with `.to(torch.{dtype_name(half)})`."
