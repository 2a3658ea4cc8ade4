"""Work done in a dtype that is wider than it need be, or that the card lacks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import PricedPlan, Saving
from explorer.cost.dataflow import name_of, source_of, users_of
from explorer.cost.fused_work import Body
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced
from explorer.graph.ops import Graph, dtypes_of, kind_name, specs_of
from explorer.graph.origin import Origin
from explorer.graph.spec import TensorSpec, dtype_name
from explorer.primitives.definition import HALVES

LARGE = 2**18  # elements
_NEED_FLOAT32 = ("softmax", "loss", "complex", "fft", "linalg", "sqrt", "norm", ".mean", ".var", ".sum")
_CAST = re.compile(r"float|type|\.to\(")  # in a line that casts, and does not leave it to autocast


def halved(spec: TensorSpec) -> TensorSpec:
    return spec.changed(dtype=torch.float16) if spec.dtype == torch.float32 else spec


def is_float32(specs: list[TensorSpec]) -> bool:
    return bool(specs) and specs[0].dtype == torch.float32


def float32_products(plan: PricedPlan) -> Iterator[Advice]:
    pricing, card = plan.pricing, plan.pricing.calibration.card
    calls = [
        (each, call) for each, call in plan.calls("matmul", "convolution", "attention") if is_float32(call.results)
    ]
    has_halves = not HALVES.isdisjoint(dtypes_of(plan.forward_graphs))
    if plan.usage.autocasts and not has_halves:  # it ran on the host, where CUDA's autocast does nothing
        return
    if has_halves:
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
    if calls and not has_halves and not (plan.is_eager and plan.is_launch_bound):  # its casts are more launches
        savings = [plan.saving(each, call.changed(halved)) for each, call in calls]
        trains = any(plan.is_backward(each) for each, _ in calls)
        for each, call in calls:
            weights = [
                spec
                for spec, node in zip(call.operands, each.ops[-1].all_input_nodes, strict=False)
                if source_of(node).op == "placeholder"
            ]
            if not plan.is_backward(each):  # each is cast, and so is its gradient
                casts = sum(plan.streaming(1.5 * spec.nbytes) for spec in weights if len(spec.shape) > 1)
                savings.append(Saving(each, -casts * (1 + trains)))
        savings += _halved_between(plan)
        dtype = "bfloat16" if card.capability >= (8, 0) else "float16"
        text = f'The model runs in float32. Run its forward under `torch.autocast("cuda", torch.{dtype})`.'
        numbers = "This changes the numbers: products round to 16 bits." + " Use a GradScaler." * (dtype == "float16")
        yield plan.advice("autocast", savings, text, numbers)


def _halved_between(plan: PricedPlan) -> list[Saving]:
    """Under autocast, the ops that follow a convolution work on its 16-bit result too."""
    if not any(plan.calls("convolution")):
        return []
    calls = ((each, call) for each, call in plan.calls("eager") if not call.takes_lists)
    return [plan.saving(each, call.changed(halved)) for each, call in calls if len(call.results[0].shape) >= 4]


def slow_dtypes(plan: PricedPlan) -> Iterator[Advice]:
    card, kinds = plan.card, ("matmul", "convolution", "attention")
    if savings := _recast(plan, torch.float64, torch.float32):
        text = (
            "This work is in float64, which has twice the bytes and slower arithmetic. NumPy's arrays are float64 "
            "by default. Cast to float32 where the values come in."
        )
        yield plan.advice("dtype", savings, text, "This changes the numbers: they round to 32 bits.")
    calls = [(each, call) for each, call in plan.calls(*kinds) if call.results[0].dtype == torch.bfloat16]
    if calls and card.capability < (8, 0):
        savings = [plan.saving(each, _with_dtype(call, torch.bfloat16, torch.float16)) for each, call in calls]
        text = f"The {card}'s tensor cores do not take bfloat16, so these products run at float32's speed. Use float16."
        numbers = "This changes the numbers: float16 overflows sooner. To train, use a GradScaler."
        yield plan.advice("dtype", savings, text, numbers)


def failing_dtypes(plan: PricedPlan) -> Iterator[Advice]:
    card = plan.card
    scaled = [each for each, call in plan.calls("matmul") if call.name == "_scaled_mm"]
    if scaled and card.capability < (8, 9):
        text = f"The {card} has no float8 arithmetic, so this product would fail there. Use 16 bits."
        yield plan.advice_at(plan.origin(plan.graph_of(scaled[0]), scaled[0].ops), "dtype", text, 0.0)


def _recast(plan: PricedPlan, old: torch.dtype, new: torch.dtype) -> list[Saving]:
    """For each group that moves large tensors of the `old` dtype."""
    savings = []
    for each in plan.groups:
        subject = each.subject
        specs = (
            [*subject.inputs, *subject.outputs] if isinstance(subject, Body) else [*subject.operands, *subject.results]
        )
        wide = sum(spec.nbytes for spec in specs if spec.dtype == old and spec.numel >= LARGE)
        if wide and each.kernels and isinstance(subject, Body):
            savings.append(plan.saving(each, subject.moving(max(subject.bytes - wide / 2, subject.bytes / 2))))
        elif wide and each.kernels and not isinstance(subject, Body):
            savings.append(plan.saving(each, _with_dtype(subject, old, new)))
    return savings


def _with_dtype(call: OpCall, old: torch.dtype, new: torch.dtype) -> OpCall:
    return call.changed(lambda spec: spec.changed(dtype=new) if spec.dtype == old else spec)


def upcasts(plan: PricedPlan) -> Iterator[Advice]:
    """Only where the wide values reach memory or a library: inside a kernel they cost nothing."""
    by_line: dict[Origin | None, tuple[str, list[Saving]]] = {}
    charged: set[Priced] = set()
    covered: set[fx.Node] = set()
    for graph, op in plan.forward_ops():
        if op not in covered and (half := _widens(op)) and not plan.is_attentions_own(graph, op):
            covered |= (wide := _float32_after(op))
            needs_it = any(word in kind_name(each) for each in wide for word in (*_NEED_FLOAT32, "attention"))
            if not (needs_it or _is_autocasts(graph, op)):
                groups = [each for each in plan.groups_with(graph, wide) if each not in charged]
                charged.update(groups)
                savings = by_line.setdefault(plan.line(graph, [op]), (_upcast_text(op, half), []))[1]
                savings += (_narrowed(plan, each, wide) for each in groups)
    for line, (text, savings) in by_line.items():
        if savings:
            yield plan.advice("upcast", savings, text, "This changes the numbers: they round to 16 bits.", at=line)


def _is_autocasts(graph: Graph, op: fx.Node) -> bool:
    text = graph.origins[op.name].text() if op.name in graph.origins else ""
    return name_of(op) == "_to_copy" and bool(text) and not _CAST.search(text)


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
        for user in users_of(waiting.pop()):
            if user not in found:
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


def _upcast_text(op: fx.Node, half: torch.dtype) -> str:
    what = f"This line turns a large {dtype_name(half)} tensor into {specs_of(op)[0]}, which doubles the bytes after it"
    if kind_name(op) == "aten._to_copy":
        return f"{what}. Drop the cast, or cast back sooner."
    return f"{what}. Its other operand is float32: cast that with `.to(torch.{dtype_name(half)})`."
