"""Each group of a graph with the time that it should take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from explorer.capture.runtime.writes import in_place
from explorer.cost.calibration import DEFAULT_CARD, Calibration, calibration_for
from explorer.cost.eager_work import eager_work
from explorer.cost.eager_writes import bytes_in_eager
from explorer.cost.flex_work import flex_work
from explorer.cost.fused_work import Body, fused_work
from explorer.cost.groups import RECURRENT, Group, group_of, kind_named, launches_in
from explorer.cost.launches import gives_tensor
from explorer.cost.library_work import (
    arithmetic,
    attention_work,
    convolution_work,
    matmul_work,
    recurrent_steps,
    recurrent_work,
)
from explorer.cost.op_call import OpCall
from explorer.cost.padded_work import padded_calls
from explorer.cost.traffic import as_eager, eager_bytes
from explorer.cost.unpriced import Unpriced, launches_nothing, unknown_kind, unpriced_call
from explorer.cost.work import Work, channels_last
from explorer.graph.cards import Card
from explorer.graph.ops import FLEX_ATTENTION, Graph, kind_name, producer, specs_of
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.partition.launch import Launch
from explorer.partition.padding import Padding
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.memory import value_bytes
from explorer.remembered import remembered


def work_of(subject: OpCall | Body, card: Card, matmul_tf32: bool, convolution_tf32: bool) -> list[Work]:
    if isinstance(subject, Body):
        return fused_work(subject, card)
    if subject.kind in FLEX_ATTENTION:
        return [flex_work(subject, card)]
    is_plain = subject.overload and subject.results and all(spec.numel for spec in subject.operands[:2])
    match kind_named(subject.op.rpartition(".")[0]) if is_plain else "eager":
        case "matmul" if subject.kind in RECURRENT:
            return [recurrent_work(subject, card, convolution_tf32)]
        case "matmul":
            return [matmul_work(subject, card, matmul_tf32)]
        case "convolution" if "transposed" in subject.named:
            return convolution_work(subject, card, convolution_tf32)
        case "attention":
            return [attention_work(subject, card)]
    if launches_nothing(subject) or unknown_kind(subject):
        return []
    if not subject.overload and subject.flops:
        return [_counted_work(subject, card, matmul_tf32)]
    return [eager_work(subject, card)]


def _counted_work(call: OpCall, card: Card, tf32: bool) -> Work:
    """A custom op that has a FLOP formula is taken to be as efficient as a matrix product."""
    dtypes = (spec.dtype for spec in (*call.operands, *call.results) if spec.dtype.is_floating_point)
    units, rate = arithmetic(card, next(dtypes, torch.float32), tf32)
    return Work.of(["matmul", units, "aligned"], call.bytes / card.bandwidth, call.flops / rate)


@dataclass(frozen=True)
class Pricing:
    """A card, and the switches of torch that decide which of its units multiply float32."""

    calibration: Calibration
    matmul_tf32: bool
    convolution_tf32: bool

    @classmethod
    def of(cls, grouping: Grouping, gpu: object = None) -> Pricing:
        """With the switches as they are now. A program that has no card is priced on the default one."""
        calibration = calibration_for((grouping.card or DEFAULT_CARD) if gpu is None else gpu)
        switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
        return cls(calibration, *(switch.fp32_precision == "tf32" for switch in switches))

    def work(self, subject: OpCall | Body) -> list[Work]:
        return work_of(subject, self.calibration.card, self.matmul_tf32, self.convolution_tf32)

    def seconds(self, subject: OpCall | Body) -> float:
        return sum(map(self.calibration.seconds, self.work(subject)))


@dataclass(frozen=True, eq=False)
class Priced:
    group: Group
    ops: list[fx.Node]
    subject: OpCall | Body
    seconds: float
    kernels: int
    unpriced: Unpriced | None = None
    padding: Padding | None = None  # `subject` is then the product as it was written, and `seconds` has the copies


_PRICED: WeakKeyDictionary[GroupedGraph, tuple[Pricing, list[Priced]]] = WeakKeyDictionary()


def priced(p: GroupedGraph, pricing: Pricing) -> list[Priced]:
    if p not in _PRICED or _PRICED[p][0] != pricing:
        launches = *launches_in(p), *_write_back(p), *p.fuser.side_launches(p)
        _PRICED[p] = pricing, [_with_padding(p, _shared(p, launch, pricing), pricing) for launch in launches]
    return _PRICED[p][1]


def priced_eager(p: GroupedGraph, pricing: Pricing) -> list[Priced]:
    """The groups of `as_eager(p)`."""
    eager = as_eager(p)
    if eager not in _PRICED or _PRICED[eager][0] != pricing:
        members = eager.primitives.members
        moved = ((op, bytes_in_eager(op, nbytes)) for op, nbytes in eager_bytes(eager).items())
        ops = [(op, nbytes) for op, nbytes in moved if nbytes and gives_tensor(op)]
        launches = (Launch(tuple(members[op]), None, nbytes, kind_name(op), op) for op, nbytes in ops)
        _PRICED[eager] = pricing, [_priced(eager, launch, pricing) for launch in launches]
    return _PRICED[eager][1]


def _shared(p: GroupedGraph, launch: Launch, pricing: Pricing) -> Priced:
    """A library call or a kernel costs the same under every setting of the rules that has it, so it is priced once."""
    known, group = _prices(p.graph if launch.call else p.primitives, pricing), group_of(p, launch)
    what = (launch.call, group.ops) if launch.call else (launch.numbers, launch.loop_size, launch.turns)
    key = what, launch.bytes, launch.is_channels_last, launch.is_dense_copy
    if not (same := known.get(key)):
        same = known[key] = _priced(p, launch, pricing)
    return Priced(group, same.ops, same.subject, same.seconds, same.kernels, same.unpriced)


@remembered
def _prices(_graph: Graph | PrimitiveGraph, _pricing: Pricing) -> dict[object, Priced]:
    """Those so far."""
    return {}


def _priced(p: GroupedGraph, launch: Launch, pricing: Pricing) -> Priced:
    group, ops = group_of(p, launch), p.ops_in(launch.numbers)
    subject: OpCall | Body
    if launch.call:
        subject = OpCall.of(launch.call, launch.bytes)
        subject = subject.changed(channels_last) if launch.is_channels_last else subject
    else:
        subject = Body.of(p.primitives, launch)
    is_transfer = isinstance(subject, OpCall) and subject.is_transfer
    if is_transfer or (ops and (p.graph.has_gpu or p.graph.device.type == "cuda") and _is_on_host(ops)):
        return Priced(group, ops, subject, 0.0, 0)
    works, calibration = pricing.work(_as_dense(subject) if launch.is_dense_copy else subject), pricing.calibration
    if not works and isinstance(subject, OpCall):
        unpriced = unpriced_call(subject, p.graph.origins.get(ops[-1].name) if ops else None)
        # All that is known of such a kernel is that it takes as long as one that does nothing.
        is_kernel = unpriced is not None and unpriced.kind != "collective"
        seconds = calibration.rates["eager"].fixed if is_kernel else 0.0
        return Priced(group, ops, subject, seconds, 1 if unpriced else 0, unpriced)
    kernels = sum(round(calibration.rates_for(work).kernels) for work in works)
    if isinstance(subject, OpCall) and subject.kind in RECURRENT:
        kernels = 2 * recurrent_steps(subject)  # a product and the gates
    return Priced(group, ops, subject, sum(map(calibration.seconds, works)), max(kernels, 1))


def _with_padding(p: GroupedGraph, product: Priced, pricing: Pricing) -> Priced:
    if not (isinstance(product.subject, OpCall) and product.ops and (padding := p.padded.get(product.ops[-1]))):
        return product
    calls = padded_calls(product.subject, padding)
    kernels = product.kernels + 2 * len(padding.made) + padding.is_result_copied  # zeros have a kernel of their own
    return replace(product, seconds=sum(map(pricing.seconds, calls)), kernels=kernels, padding=padding)


def _as_dense(copy: Any) -> OpCall:
    return replace(copy, args=(copy.result,))  # type: ignore[no-any-return]


def _is_on_host(ops: list[fx.Node]) -> bool:
    nodes = (node for op in ops for node in (op, *op.all_input_nodes))
    return all(spec.device.type == "cpu" for node in nodes for spec in specs_of(node))


def _write_back(p: GroupedGraph) -> list[Launch]:
    """Eager writes to an input where it lies. A plan makes the new values, and then copies them there."""
    copied = [value for value in p.graph.outputs[: p.graph.written] if not in_place(producer(value))]
    return [Launch((), None, 2 * sum(map(value_bytes, copied)), role="write-back")] if copied else []
