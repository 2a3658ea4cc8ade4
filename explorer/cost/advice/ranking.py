"""Every pattern's advice for one program, largest gain first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from explorer.collector import collector_paused
from explorer.cost.advice import (
    attention,
    compiling,
    equivalents,
    fusion,
    host,
    layouts,
    masks,
    memory,
    optimizer,
    precision,
    unused,
)
from explorer.cost.advice.item import Advice, Ranked
from explorer.cost.advice.libraries import with_setting
from explorer.cost.advice.priced_plan import PricedPlan
from explorer.cost.prediction import label_of
from explorer.cost.pricing import Pricing
from explorer.errors import choice
from explorer.partition.grouping import Fuser, Grouping
from explorer.wording import format_seconds

SMALLEST = 0.01  # of the time: less is within the model's error
_FOR_TIME = (
    attention.unfused_attention,
    attention.float32_attention,
    masks.costly_masks,
    layouts.nchw_convolutions,
    layouts.alignment,
    precision.float32_products,
    precision.upcasts,
    equivalents.equivalents,
    equivalents.complex_products,
    unused.unused_results,
    optimizer.unfused_updates,
    compiling.cuda_graphs,
    host.waits,
    host.slow_loader,
)
# These are worth knowing, whatever time they save.
_ALWAYS = (
    host.graph_breaks,
    compiling.recompiles,
    compiling.new_shapes,
    precision.failing_dtypes,
    memory.too_large,
    memory.raised_peak,
    memory.checkpointing,
    memory.chunked_loss,
)


@collector_paused()
def advice_for(
    grouping: Grouping,
    pricing: Pricing,
    regroup: Callable[[Fuser], Grouping],
    known: Sequence[Grouping] = (),
    running: str | None = None,
) -> Ranked:
    """`running` is "eager" or "plan". By default it is eager, unless the step is known to be compiled."""
    usage, is_torch_compile = grouping.step.usage, grouping.fuser.is_torch_compile
    if running is None:
        running = "plan" if usage.compiles or is_torch_compile else "eager"
    own = PricedPlan(grouping, pricing, is_eager=choice("running", running, ("eager", "plan")) == "eager")
    inductors = next((each for each in known if each.fuser.is_torch_compile and not each.fuser.options), None)
    found = [advice for pattern in (*_FOR_TIME, precision.slow_dtypes) for advice in pattern(own)]
    found += compiling.compilers(own, inductors)
    items = [*_worth_having(own, found), *(advice for pattern in _ALWAYS for advice in pattern(own))]
    if not own.is_eager:
        items += _worth_having(own, list(fusion.settings(own, regroup, known)))
    elif not usage.is_script:  # whoever has a plan in hand may go on to run it
        plan = own.other_side
        later = _worth_having(plan, [*fusion.settings(plan, regroup, known), *equivalents.complex_products(plan)])
        later += (advice for advice in host.graph_breaks(plan) if advice.pattern == "graph break")
        items += (replace(advice, needs_plan=True) for advice in later)
    elif not any(advice.pattern == "compile" for advice in items):
        items = [advice for advice in items if not advice.needs_plan]
    how = "in eager" if own.is_eager else "with torch.compile" if is_torch_compile else "under this plan"
    label = label_of(pricing.calibration.card.name, pricing.calibration.is_measured)
    whole = f"{format_seconds(own.wall)} a call {how}, {label}"
    return Ranked((with_setting(advice, usage) for advice in items), whole, own.wall, own.is_host_bound)


def _worth_having(plan: PricedPlan, found: list[Advice]) -> list[Advice]:
    return [each for each in found if each.seconds > SMALLEST * (plan.wall if each.clock == "wall" else plan.seconds)]
