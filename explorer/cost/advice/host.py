"""What keeps the GPU waiting for the host: graph breaks, reads of tensor data, uploads and the loader."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from explorer.capture.dynamo.breaks import Break
from explorer.cost.advice.fusion import is_fusible
from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, WAITING, PricedPlan
from explorer.cost.dataflow import name_of, readers_of, results_of, source_of
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced
from explorer.cost.timeline import Event, host_indices, step_seconds, without_wait
from explorer.explain.sequence import reason_of
from explorer.graph.ops import is_literal_upload, specs_of
from explorer.graph.origin import Origin
from explorer.primitives.memory import value_bytes
from explorer.wording import counted, format_bytes, format_seconds

_KEEP = "Keep the value on the GPU: choose with `torch.where`, and read it for logging only every few steps."
_READS = f"The host waits here for the GPU. {_KEEP}"
_MOST_WORKERS = 16
_BATCH_BYTES = 4096  # less than this, inside a model, is a constant and not data
_WAITS = {
    "host read": _READS,
    "scaler": (
        "The GradScaler makes the host wait here, to see whether gradients overflowed. An optimizer with `fused=True` "
        "checks that on the GPU, and bfloat16 needs no scaler."
    ),
    "size": "The size of this result depends on data, so the host waits here for the GPU. Use `torch.where` or a mask.",
    "batch upload": (
        "The host waits while it copies {size} to the GPU. Pass `non_blocking=True`. That needs pinned memory, as "
        "`DataLoader(pin_memory=True)` gives."
    ),
    "upload": (
        "This line makes a tensor on the host and copies it to the GPU, {times} a call, and the host waits each time. "
        "Use a Python number, `torch.full` or `torch.arange` with `device=`, or make it once and keep it in a buffer."
    ),
}


def graph_breaks(plan: PricedPlan) -> Iterator[Advice]:
    """Each break that the step could do without. In eager only one that reads data costs anything."""
    for found in plan.side.breaks:
        if not found.is_routine and (found.reads_data or not plan.is_eager):
            without = step_seconds([event for event in plan.events if event.cause is not found])
            fused = 0.0 if plan.is_eager else _lost_fusion(plan, found)
            is_gpu_bound = without <= WAITING * plan.seconds
            waiting = plan.wall - without
            seconds, clock = waiting + fused * is_gpu_bound, "wall" if waiting or not fused else "kernel"
            cause = "" if plan.is_eager else "This line is a graph break, and nothing fuses across it. "
            text = f"{cause}{reason_of(found)}. {_READS if found.reads_data else 'Move the line out of the step.'}"
            pattern, numbers = "host read" if found.reads_data else "graph break", ROUNDING if fused else ""
            graph = found.after or next(iter(plan.grouping.graphs))
            yield plan.advice_at(
                found.origin, pattern, text, seconds, numbers=numbers, clock=clock, graph=graph, ops=()
            )


def waits(plan: PricedPlan) -> Iterator[Advice]:
    """The ops that wait, by line. A wait costs little while another follows it, so the lines share the gain of all."""
    by_line: dict[tuple[str, Origin | None], list[Priced]] = defaultdict(list)
    broken = {(found.origin.file, found.origin.line) for found in plan.side.breaks if found.reads_data}
    for event in plan.events:
        if event.waits and isinstance(each := event.cause, Priced):
            line = plan.line(plan.graph_of(each), each.ops)
            if not (line and (line.file, line.line) in broken):
                by_line[_kind_of_wait(plan, each), line].append(each)

    def gain(causes: list[Priced]) -> float:
        cured = set(causes)
        return plan.wall - step_seconds([without_wait(e) if e.waits and _is_of(e, cured) else e for e in plan.events])

    together = gain([each for causes in by_line.values() for each in causes])
    alone = {key: gain(causes) for key, causes in by_line.items()}
    shared = max(together - sum(alone.values()), 0.0) / max(len(by_line), 1)
    for (kind, line), causes in by_line.items():
        sent = sum(spec.nbytes for each in causes for spec in getattr(each.subject, "results", ()))
        text = _WAITS[kind].format(size=format_bytes(sent), times=counted(len(causes), "time"))
        pattern = "upload" if "upload" in kind else "host read"
        yield plan.advice_at(line, pattern, text, alone[kind, line] + shared, clock="wall", variant=kind)


def slow_loader(plan: PricedPlan) -> Iterator[Advice]:
    """Workers load beside the step. With none, the host loads and then queues the step's work."""
    loading = plan.usage.loading
    if loading is None:
        return
    workers = loading.workers or 0
    wall = (
        max(plan.wall, loading.seconds / workers) if workers else step_seconds([Event(loading.seconds), *plan.events])
    )
    wanted = min(math.ceil(loading.seconds / plan.wall) + 1, _MOST_WORKERS)
    cure = f"Give the DataLoader `num_workers={wanted}`, if the host has the cores."
    if loading.workers is None:
        cure = f"Do that work beside the step, as a DataLoader with `num_workers={wanted}` does."
    after = max(plan.wall, loading.seconds / wanted)
    if after > plan.wall or wanted <= workers:
        cure = f"{cure if wanted > workers else ''} To go further, prepare the data ahead of the run.".lstrip()
    shared = f", and the loader has {counted(workers, 'worker')}" if workers else ""
    text = (
        f"The GPU waits for data loading. A step's data took {format_seconds(loading.seconds)} to make on this "
        f"machine{shared}, so a step takes {format_seconds(wall)} and not {format_seconds(plan.wall)}. {cure}"
    )
    if wall > WAITING * plan.wall:
        gain = wall - (after if wanted > workers else plan.wall)
        yield plan.advice_at(loading.origin, "loader", text, gain, clock="wall", ops=())


def _is_of(event: Event, causes: set[Priced]) -> bool:
    return isinstance(event.cause, Priced) and event.cause in causes


def _kind_of_wait(plan: PricedPlan, each: Priced) -> str:
    call, op, origin = each.subject, each.ops[-1], plan.origin(plan.graph_of(each), each.ops)
    is_in_model = plan.graph_of(each).is_compiled or bool(origin and origin.module) or not specs_of(op)[0].shape
    if is_literal_upload(op) or (isinstance(call, OpCall) and host_indices(call)):
        return "upload"
    if not (isinstance(call, OpCall) and call.is_transfer):
        return "size"
    if call.results[0].device.type == "cpu":
        graph = plan.graph_of(each)
        unscales = (other for other in graph.ops if name_of(other).startswith("_amp_foreach"))
        return "scaler" if any(graph.origins.get(other.name) == origin for other in unscales) else "host read"
    return "upload" if is_in_model and call.results[0].nbytes < _BATCH_BYTES else "batch upload"


def _lost_fusion(plan: PricedPlan, found: Break) -> float:
    """A value that a fusible op writes before the break, and that one reads after it, could stay in registers."""
    graphs, seconds = [graph for graph in plan.forward_graphs if graph.is_compiled], 0.0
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
