"""One call as the host and the GPU go through it: the host queues work, and sometimes waits for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from explorer.capture.dynamo.breaks import Break
from explorer.cost.calibration import Host
from explorer.cost.dataflow import arguments_of, keeps_values, name_of, source_of
from explorer.cost.eager_side import eager_side
from explorer.cost.groups import RECURRENT
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.cost.traffic import as_eager
from explorer.graph.ops import is_literal_upload, is_view
from explorer.graph.spec import TensorSpec
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.remembered import remembered

WAIT_SECONDS = 10e-6  # to copy a number to the host, and to start the idle GPU again
REPLAY_GAP = 1e-6  # between two kernels of a CUDA graph
CUDNN_PLAN_SECONDS = 0.054  # to plan attention for a new shape, measured on an H100's host
_CUDNN_LAUNCH = 0.8  # of an eager op's time on the host, for each kernel of a recurrent layer
# Bytes a second between the host and an H100, on PCIe 5. A copy that blocks is taken to be of unpinned memory.
_PINNED_RATE, _PAGED_RATE = 32e9, 13e9


class Event(NamedTuple):
    """The host works, and then the GPU does. With `waits`, the host goes on only when the GPU is done."""

    host: float
    gpu: float = 0.0
    waits: bool = False
    cause: Break | Priced | None = None


def events_of(grouping: Grouping, pricing: Pricing, eager: bool = False) -> list[Event]:
    grouping, host = eager_side(grouping) if eager else grouping, pricing.calibration.host
    entering = 0.0 if eager else host.graph
    following: dict[str | None, list[Event]] = defaultdict(list)  # a break is reached each time that its graph runs
    for found in grouping.breaks:
        if found.reads_data:
            following[found.after].append(Event(host.op, WAIT_SECONDS, True, found))
        following[found.after].append(Event(entering * max(len(found.ends), 1), cause=found))
    trains = any(run.forward is not None or run.backward_ticks or run.is_assumed for run in grouping.runs)
    by_graph = {}
    for name, p in grouping.graphs.items():
        if eager:
            events = _uncompiled_events(as_eager(p), priced_eager(p, pricing), host, trains)
        elif not p.graph.is_compiled:
            events = _uncompiled_events(p, priced(p, pricing), host, trains)
        else:
            events = _compiled_events(p, pricing)
        by_graph[name] = [*events, *following[name]]
    start = Event(entering + host.backward * (trains and not grouping.step.leaves_backward))
    return _with_planning([start, *following[None], *(event for run in grouping.runs for event in by_graph[run.graph])])


@remembered
def _uncompiled_events(p: GroupedGraph, launches: Sequence[Priced], host: Host, trains: bool) -> list[Event]:
    return list(map(_with_hidden_upload, _graph_events(p, launches, host, host.autograd * trains, 0.0)))


@remembered
def _compiled_events(p: GroupedGraph, pricing: Pricing) -> list[Event]:
    host = pricing.calibration.host
    events = _graph_events(p, priced(p, pricing), host, 0.0, p.fuser.launch_seconds(host.op, host.partition))
    return replayed(events, host) if p.fuser.replays else list(events)


def is_planned_at_every_step(launch: Priced) -> bool:
    """Whether it is cuDNN's attention for one query, over a cache that has one more key at every step."""
    call = launch.subject
    if not (isinstance(call, OpCall) and call.name == "_scaled_dot_product_cudnn_attention"):
        return False
    keys = source_of(arguments_of(launch.ops[-1])[1], keeps_values)
    return call.operands[0].shape[-2] == 1 and name_of(keys) == "cat"


def _with_planning(events: list[Event]) -> list[Event]:
    """The layers share one plan, so only the first waits for it."""
    for at, event in enumerate(events):
        if event.host and isinstance(event.cause, Priced) and is_planned_at_every_step(event.cause):
            return [*events[:at], event._replace(host=event.host + CUDNN_PLAN_SECONDS), *events[at + 1 :]]
    return events


def replayed(events: Iterable[Event], host: Host) -> list[Event]:
    """The same kernels as one CUDA graph."""
    return [Event(host.graph), *(event._replace(host=0.0, gpu=event.gpu + REPLAY_GAP) for event in events)]


def step_seconds(events: Sequence[Event], slowness: float = 1.0) -> float:
    """From one call to the next in a loop. With nothing to wait for, the slower of the two sets the pace.

    slowness: how many times as long as the calibration's the host takes.
    """
    waits = [at for at, event in enumerate(events) if event.waits]
    if not waits:
        return max(slowness * sum(event.host for event in events), sum(event.gpu for event in events))
    host = gpu = 0.0
    for event in (*events[waits[-1] + 1 :], *events[: waits[-1] + 1]):
        host += slowness * event.host
        gpu = max(gpu, host) + event.gpu
        host = gpu if event.waits else host
    return gpu


def _graph_events(
    p: GroupedGraph, launches: Sequence[Priced], host: Host, autograd: float, fused: float
) -> Iterable[Event]:
    """`autograd` is what it adds to each op and view, and `fused` is the host's time for a fused kernel."""
    views = sum(is_view(op) and not p.partitions_with(op) for op in p.graph.ops)
    shared = views * (host.view + autograd) / max(len(launches), 1)
    extra = {"matmul": host.matmul, "convolution": host.library, "attention": host.library}
    for each in launches:
        call = each.subject
        if not isinstance(call, OpCall):
            yield Event((fused or host.op) + shared, each.seconds, False, each)
            continue
        own = host.op + extra.get(each.group.kind, 0.0) + shared
        own += host.listed * len(call.operands) if call.takes_lists else autograd
        if each.padding:
            own += host.op * (each.kernels - 1)
        if call.kind in RECURRENT:
            own += _CUDNN_LAUNCH * host.op * each.kernels
        if call.is_transfer:
            blocks = not call.named.get("non_blocking")
            seconds = WAIT_SECONDS * blocks + call.results[0].nbytes / (_PAGED_RATE if blocks else _PINNED_RATE)
            yield Event(own, seconds, blocks, each)
        else:
            yield Event(own, each.seconds, bool(each.kernels) and _has_size_from_data(call), each)


def _with_hidden_upload(event: Event) -> Event:
    """Eager uploads a literal tensor, and an index that is on the host, with no op of their own."""
    each = event.cause
    if not (isinstance(each, Priced) and isinstance(call := each.subject, OpCall) and each.kernels):
        return event
    sent = call.results if each.ops and is_literal_upload(each.ops[-1]) else host_indices(call)
    if not sent:
        return event
    return event._replace(gpu=event.gpu + WAIT_SECONDS + sum(spec.nbytes for spec in sent) / _PAGED_RATE, waits=True)


def host_indices(call: OpCall) -> list[TensorSpec]:
    """Those with which it indexes a tensor on a GPU."""
    if call.name.strip("_") not in ("index", "index_put") or call.operands[0].device.type != "cuda":
        return []
    return [spec for spec in call.args[1] if spec and spec.device.type == "cpu"]


def without_wait(event: Event) -> Event:
    """An upload from pinned memory that the host does not wait for."""
    call = event.cause.subject if isinstance(event.cause, Priced) else None
    is_transfer = isinstance(call, OpCall) and call.is_transfer
    gpu = (event.gpu - WAIT_SECONDS) * (_PAGED_RATE / _PINNED_RATE if is_transfer else 1)
    return event._replace(gpu=gpu, waits=False)


def _has_size_from_data(call: OpCall) -> bool:
    """Such an op reads that size back before it can make its result."""
    if call.name == "index":
        return any(spec.dtype == torch.bool for spec in call.operands[1:])
    return torch.Tag.dynamic_output_shape in getattr(call.overload, "tags", ())
