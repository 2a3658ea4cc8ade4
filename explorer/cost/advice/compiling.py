"""What torch.compile, our plan and CUDA graphs would gain, and what makes them start again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from explorer.cost.advice import layouts
from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan
from explorer.cost.fused_work import Body
from explorer.cost.pricing import Priced
from explorer.cost.timeline import (
    CUDNN_PLAN_SECONDS,
    REPLAY_GAP,
    Event,
    is_planned_at_every_step,
    replayed,
    step_seconds,
    without_wait,
)
from explorer.graph.origin import Origin
from explorer.partition.grouping import Grouping
from explorer.wording import format_seconds

_WORTH_NAMING = 0.1  # of the time of the fused kernels in forward
_FIXED_SHAPES = " Each new shape is recorded again, so first pad the batches to a few fixed sizes."
_CUDNN = (
    "cuDNN's attention makes a plan on the host for each new shape, and {shapes}. That took {time} a shape on an "
    "H100's host. Call `torch.backends.cuda.enable_cudnn_sdp(False)`, or {cure}."
)


def compilers(eager: PricedPlan, inductors: Grouping | None) -> Iterator[Advice]:
    """One piece of advice with the gain of each. `inductors` is torch.compile's plan, if that has been worked out."""
    if not eager.is_eager or eager.grouping.fuser.is_torch_compile:
        return
    plan = eager.other_side
    theirs = PricedPlan(inductors, eager.pricing).events if inductors else _as_torch_compile(plan)
    their_gain, our_gain = eager.wall - step_seconds(theirs), eager.wall - plan.wall
    theirs_saves, ours_saves = (format_seconds(gain) if gain > 0 else "nothing" for gain in (their_gain, our_gain))
    theirs_saves += "" if inductors else ", by an estimate from our partitions"
    text = (
        f"This runs in eager. `torch.compile({_subject(eager)})` saves {theirs_saves}. "
        f'Our plan, with `backend="nvprims_nvfuser"`, saves {ours_saves}.{_about_lines_outside(plan)}'
    )
    gain = max(their_gain, our_gain)
    yield eager.advice_at(eager.first_line(), "compile", text, gain, numbers=ROUNDING, clock="wall")


def cuda_graphs(plan: PricedPlan) -> Iterator[Advice]:
    """A compiler replays only its own graphs. Where most launches lie outside those, the whole step is captured."""
    is_replayed = plan.usage.replays or (plan.grouping.fuser.replays and not plan.is_eager)
    if is_replayed or not (plan.is_host_bound or plan.is_launch_bound):
        return
    compiled = plan.other_side if plan.is_eager else plan
    count = sum(event.cause.kernels for event in plan.events if isinstance(event.cause, Priced))
    cause = f"The host cannot launch these {count:,} kernels as fast as the GPU runs them."
    cure = f'Replay them as CUDA graphs, with `torch.compile({_subject(plan)}, mode="reduce-overhead")`'
    cure += "." if plan.is_eager or plan.usage.compiles else " or `plan.compile(cuda_graph=True)`."
    gain, variant = plan.wall - step_seconds(_graphs_replayed(compiled)), ""
    whole = plan.wall - step_seconds(replayed(map(_if_captured, plan.events), plan.pricing.calibration.host))
    if whole > 2 * gain and not (plan.usage.is_generation or plan.usage.library):
        cure = (
            "Capture the whole step as a CUDA graph, with `torch.cuda.graph`. Keep uploads and reads of values out of "
            "it, and pass `capturable=True` to an optimizer that takes it, as Adam does. A dry run cannot replay "
            "a graph, so check this change on a GPU."
        )
        if gain > 0:
            cure += f' `torch.compile` with `mode="reduce-overhead"` is less work, and saves {format_seconds(gain)}.'
        gain, variant = whole, "whole step"
    text = f"{cause} {cure}{_FIXED_SHAPES if plan.usage.shapes_vary else ''}"
    if count and not (plan.is_eager and gain <= plan.wall - compiled.wall):  # or compiling alone does it
        yield plan.advice_at(plan.first_line(), "launches", text, gain, clock="wall", variant=variant)


def recompiles(plan: PricedPlan) -> Iterator[Advice]:
    """Once Dynamo gives a function up it runs in eager, so the gain is at most the whole of compiling's."""
    for found in () if plan.is_eager else plan.grouping.step.recompiles:
        cure = "Pass the value as a tensor, or keep it out of the compiled function."
        if found.is_about_shapes:
            cure = (
                "Pad the inputs to a few fixed sizes, or pass `dynamic=True` so that one compilation serves them all."
            )
        gives_up = found.reaches_limit or not found.count
        gain = max(plan.other_side.wall - plan.wall, 0.0) if gives_up else 0.0
        yield plan.advice_at(found.origin, "recompiles", f"{found.reason} {cure}", gain, clock="wall")


def new_shapes(plan: PricedPlan) -> Iterator[Advice]:
    """A cache that grows gives a new shape at every step. Others come round again, and so have no steady gain."""
    lines: dict[Origin | None, bool] = {}
    for each, call in plan.forward_calls("attention"):
        if "cudnn" in call.name:
            grows = is_planned_at_every_step(each)
            if grows or plan.usage.shapes_vary:
                lines.setdefault(plan.line(plan.graph_of(each), each.ops[-1:]), grows)
    for line, grows in list(lines.items())[:1]:
        shapes, cure = "the shapes vary between steps", "pad lengths to a multiple of 128"
        if grows:
            shapes, cure = "this cache is longer at every step", "use a static cache"
        text = _CUDNN.format(shapes=shapes, time=format_seconds(CUDNN_PLAN_SECONDS), cure=cure)
        yield plan.advice_at(line, "shapes", text, CUDNN_PLAN_SECONDS if grows else 0.0, numbers=ROUNDING, clock="wall")


def _subject(plan: PricedPlan) -> str:
    """What the plan compiles. A script's optimizer is left out."""
    return "step" if plan.grouping.step.recording and not plan.usage.is_script else "model"


def _about_lines_outside(plan: PricedPlan) -> str:
    """A script's own lines are compiled with its model, where one pass of its loop was recorded."""
    if not (call := plan.usage.call):
        return ""
    fused = (each for each in plan.groups if each.group.kind == "fused" and not plan.is_backward(each))
    origins = [
        (origin, each) for each in fused for op in each.ops if (origin := plan.origin(plan.graph_of(each), [op]))
    ]
    # By their lines, since the model may be called from other places too.
    inside = {str(at) for at, _ in origins if (call.file, call.line) in ((at.file, at.line), *at.callers)}
    seconds: dict[str, float] = defaultdict(float)
    for at, each in origins:
        if str(at) not in inside:
            seconds[str(at.outside_torch())] += each.seconds / len(each.ops)
    if sum(seconds.values()) <= _WORTH_NAMING * sum(each.seconds / len(each.ops) for _, each in origins):
        return ""
    return f" Both need the lines outside that call compiled too, such as {max(seconds, key=seconds.__getitem__)}."


def _as_torch_compile(plan: PricedPlan) -> list[Event]:
    """Our partitions, launched as Inductor's kernels are. It also pads odd products, and convolves in channels_last."""
    mended = sum(max(each.seconds, 0.0) for each in (*layouts.alignment(plan), *layouts.nchw_convolutions(plan)))
    host, share = plan.pricing.calibration.host, 1 - mended / (plan.seconds or 1)

    def changed(event: Event) -> Event:
        is_fused = isinstance(event.cause, Priced) and isinstance(event.cause.subject, Body)
        return event._replace(host=event.host + (host.op - host.partition) * is_fused, gpu=event.gpu * share)

    return list(map(changed, plan.events))


def _graphs_replayed(plan: PricedPlan) -> Sequence[Event]:
    """Each compiled graph is one launch, unless something in it waits for the GPU."""
    own = [(event, event.cause.group.graph if isinstance(event.cause, Priced) else "") for event in plan.events]
    names = {name for name, p in plan.graphs.items() if p.graph.is_compiled} - {name for e, name in own if e.waits}
    launches = Event(plan.pricing.calibration.host.graph * sum(plan.graphs[name].graph.calls for name in names))
    return [launches, *(e._replace(host=0.0, gpu=e.gpu + REPLAY_GAP) if name in names else e for e, name in own)]


def _if_captured(event: Event) -> Event:
    return without_wait(event) if event.waits else event
