"""What another setting of a fuser does to a whole step's predicted time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from explorer.cost.prediction import label_of
from explorer.cost.pricing import Priced, Pricing
from explorer.cost.timeline import events_of, step_seconds
from explorer.partition.fuser import Payoff, Payoffs
from explorer.partition.grouping import Fuser, Grouping
from explorer.remembered import remembered
from explorer.wording import format_seconds, listed


def payoffs_for(grouping: Grouping, regroup: Callable[[Fuser], Grouping], gpu: object = None) -> Payoffs:
    """Gives the payoff of each fuser in place of the grouping's own. It is faster only if neither clock is slower."""
    pricing = Pricing.of(grouping, gpu)
    label = label_of(pricing.calibration.card.name, pricing.calibration.is_measured)

    @functools.cache
    def payoff(fuser: Fuser) -> Payoff:
        before, after = _clocks(grouping, pricing), _clocks(regroup(fuser), pricing)
        changed = [name for name in before if not math.isclose(before[name], after[name])]
        slower = [name for name in changed if after[name] > before[name]]
        figures = listed(_in_words(name, before[name], after[name]) for name in changed)
        figures = figures or f"kernel time stays at {format_seconds(before['kernel time'])}"
        return Payoff(bool(changed) and not slower, bool(slower), f"{figures}, {label}")

    return payoff


@remembered
def _clocks(grouping: Grouping, pricing: Pricing) -> dict[str, float]:
    events = events_of(grouping, pricing)
    kernel = sum(event.cause.seconds for event in events if isinstance(event.cause, Priced))
    return {"kernel time": kernel, "wall time": step_seconds(events)}


def _in_words(clock: str, before: float, after: float) -> str:
    if format_seconds(before) == format_seconds(after):
        verb = "rises" if after > before else "falls"
        return f"{clock} {verb} by {format_seconds(abs(after - before))} of {format_seconds(before)}"
    return f"{clock} {format_seconds(before)} → {format_seconds(after)}"
