"""An optimizer that passes over the weights many times, where its fused form passes once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan
from explorer.cost.dataflow import is_gradient, name_of
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced
from explorer.cost.timeline import Event, step_seconds
from explorer.graph.ops import Graph, specs_of

# The optimizers that take fused=True: one state that each weight has, the fused op, and the lists that it takes.
_FUSED = {
    "exp_avg of Adam": ("aten._fused_adam_.default", 4),
    "exp_avg of AdamW": ("aten._fused_adamw_.default", 4),
    "momentum_buffer of SGD": ("aten._fused_sgd_.default", 3),
}


def unfused_updates(plan: PricedPlan) -> Iterator[Advice]:
    """A plan that compiles the update fuses it itself."""
    for run in {run.graph: run for run in plan.side.runs}.values():
        graph, states = plan.graphs[run.graph].graph, defaultdict(list)
        for node in graph.inputs if plan.is_eager or not graph.is_compiled else ():
            held = None if graph.is_compiled else run.memory.get(node.name)
            if not any(name_of(user).startswith("_fused") for user in node.users):
                states[held.name if held else graph.input_labels.get(node.name)].append(node)
        for name in _FUSED:
            if groups := _update_in(plan, graph, states[name]):
                yield _advice(plan, name, states[name], groups)


def _update_in(plan: PricedPlan, graph: Graph, states: list[fx.Node]) -> list[Priced]:
    """The groups of the line that touches these states, but for a GradScaler's or another optimizer's fused one."""
    lines = {graph.origins.get(user.name) for node in states for user in node.users}
    own = ((each, each.ops[-1]) for each in plan.groups if each.group.graph == graph.name and each.ops)
    own = ((each, op) for each, op in own if graph.origins.get(op.name) in lines and not is_gradient(op))
    return [each for each, op in own if not name_of(op).startswith(("_amp", "_fused")) and each.kernels]


def _advice(plan: PricedPlan, name: str, states: list[fx.Node], groups: list[Priced]) -> Advice:
    (op, lists), host = _FUSED[name], plan.pricing.calibration.host
    specs = [spec for node in states for spec in specs_of(node)]
    fused = plan.pricing.seconds(OpCall(op, (specs,) * lists, {}, tuple(specs), 0))
    instead = dict.fromkeys(groups, Event(0.0)) | {groups[-1]: Event(host.op + host.listed * lists * len(specs), fused)}
    events = [instead.get(event.cause, event) if isinstance(event.cause, Priced) else event for event in plan.events]
    before = plan.total(plan.in_full(groups))
    gains = {"kernel": before - fused, "wall": plan.wall - step_seconds(events)}
    clock, title = max(gains, key=gains.__getitem__), name.rpartition(" ")[2]
    text = (
        f"{title}'s update is {before / plan.seconds:.0%} of the kernel time, and goes over the weights and their "
        f"state several times. Make it with `torch.optim.{title}(..., fused=True)`, which goes over them once."
    )
    at = plan.line(plan.graph_of(groups[0]), groups[0].ops)
    return plan.advice_at(at, "optimizer", text, gains[clock], numbers=ROUNDING, clock=clock)
