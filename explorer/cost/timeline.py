"""One call as the host and the GPU go through it: the host queues work, and sometimes waits for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from explorer.capture.dynamo.breaks import Break
from explorer.cost.calibration import Host
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.cost.traffic import as_eager
from explorer.graph.ops import backward_name, is_view
from explorer.partition.grouping import GroupedGraph, Grouping

WAIT_SECONDS = 10e-6  # to copy a number to the host, and to start the idle GPU again


class Event(NamedTuple):
    """The host works, and then the GPU does. With `waits`, the host goes on only when the GPU is done."""

    host: float
    gpu: float = 0.0
    waits: bool = False
    cause: Break | Priced | None = None


def events_of(grouping: Grouping, pricing: Pricing, eager: bool = False) -> list[Event]:
    host = pricing.calibration.host
    entering = 0.0 if eager else host.graph
    following: dict[str | None, list[Event]] = defaultdict(list)  # a break is reached each time that its graph runs
    for found in grouping.breaks:
        if found.reads_data:
            following[found.after].append(Event(host.op, WAIT_SECONDS, True, found))
        following[found.after].append(Event(entering * max(len(found.ends), 1), cause=found))
    by_graph = {}
    for name, p in grouping.graphs.items():
        launches = priced_eager(p, pricing) if eager else priced(p, pricing)
        has_backward = p.graph.is_compiled and backward_name(p.graph.forward_name) in grouping.graphs
        autograd = host.autograd if eager and has_backward else 0.0
        by_graph[name] = [*_graph_events(as_eager(p) if eager else p, launches, host, autograd), *following[name]]
    return [Event(entering), *following[None], *(event for run in grouping.runs for event in by_graph[run.graph])]


def step_seconds(events: Sequence[Event]) -> float:
    """From one call to the next in a loop. With nothing to wait for, the slower of the two sets the pace."""
    waits = [at for at, event in enumerate(events) if event.waits]
    if not waits:
        return max(sum(event.host for event in events), sum(event.gpu for event in events))
    host = gpu = 0.0
    for event in (*events[waits[-1] + 1 :], *events[: waits[-1] + 1]):
        host += event.host
        gpu = max(gpu, host) + event.gpu
        host = gpu if event.waits else host
    return gpu


def _graph_events(p: GroupedGraph, launches: Sequence[Priced], host: Host, autograd: float) -> Iterable[Event]:
    views = sum(is_view(op) and not p.partitions_with(op) for op in p.graph.ops)
    shared = views * (host.view + autograd) / max(len(launches), 1)
    extra = {"matmul": host.matmul, "convolution": host.library, "attention": host.library}
    for each in launches:
        own = host.partition if each.group.kind == "fused" else host.op + extra.get(each.group.kind, 0.0) + autograd
        yield Event(own + shared, each.seconds, _is_download(each), each)


def _is_download(each: Priced) -> bool:
    call = each.subject
    if not (isinstance(call, OpCall) and call.name == "_to_copy" and call.operands and call.results):
        return False
    is_download = (call.operands[0].device.type, call.results[0].device.type) == ("cuda", "cpu")
    return is_download and not call.kwargs.get("non_blocking")
