"""What keeps the GPU waiting for the host: graph breaks, reads of tensor data, and too many launches."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from explorer.capture.dynamo.breaks import Break
from explorer.cost.advice.fusion import is_fusible
from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, readers_of, results_of, source_of
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced
from explorer.cost.timeline import REPLAY_GAP, Event, events_of, step_seconds
from explorer.explain.sequence import reason_of
from explorer.graph.ops import specs_of
from explorer.primitives.memory import value_bytes

_WAITING = 1.1  # a step this much longer than its kernels has the GPU waiting
_KEEP = "Keep the value on the GPU: choose with `torch.where`, and read it for logging only every few steps."


def waits_and_breaks(plan: PricedPlan) -> Iterator[Advice]:
    events = events_of(plan.grouping, plan.pricing)
    wall = step_seconds(events)
    for found in plan.grouping.breaks:
        if not found.is_routine:
            others = [event for event in events if event.cause is not found]
            fused = _lost_fusion(plan, found)
            is_gpu_bound = step_seconds(others) <= _WAITING * plan.seconds
            waiting = wall - step_seconds(others)
            seconds, clock = waiting + fused * is_gpu_bound, "wall" if waiting or not fused else "kernel"
            cure = f"The host waits here for the GPU. {_KEEP}" if found.reads_data else "Move the line out of the step."
            text = f"This line is a graph break, and nothing fuses across it. {reason_of(found)}. {cure}"
            graph = found.after or next(iter(plan.grouping.graphs))
            yield Advice(
                "host read" if found.reads_data else "graph break",
                text,
                found.source,
                seconds,
                ROUNDING * bool(fused),
                clock,
                graph,
            )
    for each in dict.fromkeys(filter(None, map(_download, events))):
        others = [event._replace(waits=False) if event.cause is each else event for event in events]
        text = f"This copy to the CPU makes the host wait for the GPU. {_KEEP}"
        source, seconds = plan.source(plan.graph_of(each), each.ops), wall - step_seconds(others)
        yield Advice("host read", text, source, seconds, "", "wall", each.group.graph, each.group.ops)


def launches(plan: PricedPlan) -> Iterator[Advice]:
    events, graphs = events_of(plan.grouping, plan.pricing), plan.grouping.graphs
    wall, host = step_seconds(events), plan.pricing.calibration.host
    replayed = [Event(host.graph * sum(p.graph.calls for p in graphs.values() if p.graph.is_compiled))]
    count = 0
    for event in events:
        if isinstance(event.cause, Priced) and plan.graph_of(event.cause).is_compiled:  # no others are replayed
            count += event.cause.kernels
            event = event._replace(host=0.0, gpu=event.gpu + REPLAY_GAP)
        replayed.append(event)
    is_download = any(map(_download, events))
    if count and not plan.grouping.fuser.replays and wall > _WAITING * plan.seconds and not is_download:
        text = (
            f"The host cannot launch these {count:,} kernels as fast as the GPU runs them. Replay them as a CUDA "
            'graph, with `plan.compile(cuda_graph=True)` or `torch.compile(mode="reduce-overhead")`.'
        )
        first = plan.forward_graphs[0]
        yield Advice(
            "launches", text, plan.source(first, first.ops), wall - step_seconds(replayed), "", "wall", first.name
        )


def _download(event: Event) -> Priced | None:
    """The copy to the host that the event waits for, if it is one."""
    if not (event.waits and isinstance(event.cause, Priced) and isinstance(call := event.cause.subject, OpCall)):
        return None
    return event.cause if call.is_transfer and call.results[0].device.type == "cpu" else None


def _lost_fusion(plan: PricedPlan, found: Break) -> float:
    """A value that a fusible op writes before the break, and that one reads after it, could stay in registers."""
    graphs, seconds = plan.forward_graphs, 0.0
    for before, after in pairwise(graphs):
        if before.name not in found.ends:
            continue
        made = [out for out in results_of(before) if is_fusible(plan, before, source_of(out))]
        for given in after.inputs:
            twin = next((out for out in made if specs_of(out) == specs_of(given)), None)
            fusible = [is_fusible(plan, after, reader) for reader in readers_of(given)]
            if twin and given.name in after.passing_inputs and any(fusible):
                made.remove(twin)
                passes = (1 + all(fusible)) * (1 + bool(after.saved))  # the read and the write, and the gradient's
                seconds += plan.streaming(passes * value_bytes(given)) * before.calls
    return seconds
