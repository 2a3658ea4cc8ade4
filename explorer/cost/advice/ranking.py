"""Every pattern's advice for one plan, largest gain first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from explorer.cost.advice import attention, fusion, host, layouts, precision
from explorer.cost.advice.item import Ranked
from explorer.cost.advice.priced_plan import PricedPlan
from explorer.cost.prediction import label_of
from explorer.cost.pricing import Pricing
from explorer.cost.timeline import events_of, step_seconds
from explorer.partition.grouping import Fuser, Grouping

SMALLEST = 0.01  # of the kernel time: less is within the model's error
_PATTERNS = (
    attention.unfused_attention,
    attention.float32_attention,
    layouts.nchw_convolutions,
    layouts.alignment,
    precision.float32_products,
    precision.upcasts,
    fusion.equivalents,
    host.launches,
)


def advice_for(
    grouping: Grouping, pricing: Pricing, regroup: Callable[[Fuser], Grouping], known: Sequence[Grouping] = ()
) -> Ranked:
    """A graph break is listed however little it costs, since that is worth knowing."""
    plan, calibration = PricedPlan(grouping, pricing), pricing.calibration
    found = [*(advice for pattern in _PATTERNS for advice in pattern(plan)), *fusion.settings(plan, regroup, known)]
    items = [*(advice for advice in found if advice.seconds > SMALLEST * plan.seconds), *host.waits_and_breaks(plan)]
    label = label_of(calibration.card.name, calibration.is_measured)
    return Ranked(items, label, step_seconds(events_of(grouping, pricing)))
