"""`explore`, which opens the widget. The drawing libraries load on its first call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from explorer.collector import collector_paused
from explorer.cost.calibration import target_named
from explorer.errors import ExplorerError
from explorer.files import PathLike
from explorer.graph.target import is_dry
from explorer.partition.rules import Rules, as_rules
from explorer.plan import Plan
from explorer.program import Program, capture
from explorer.results.timings import Timings

if TYPE_CHECKING:
    from explorer.view.notebook.widget import Explorer


@collector_paused()
def explore(
    fn_or_module: Callable[..., Any] | Program | Plan[Program],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    rules: Rules | None = None,
    recompute: bool = True,
    gpu: PathLike | None = None,
    **inputs: Any,
) -> Explorer:
    """The widget for `fn_or_module(*args, **inputs)`, or for a program or plan that is already captured.

    kwargs, backward, recompute, gpu: as in `capture`.
    rules: the rules to open with. By default those of the plan, or `Rules()`.
    """
    given = fn_or_module
    rules = None if rules is None else as_rules(rules)  # a slip here should not wait for the capture
    if isinstance(given, (list, tuple)) and all(isinstance(item, Plan) for item in given):
        raise ExplorerError(f"explore opens one plan, and this is a list of {len(given)}. Pick one: explore(plans[0]).")
    if not isinstance(given, (Program, Plan)):
        program = capture(given, *args, kwargs=kwargs, backward=backward, recompute=recompute, gpu=gpu, **inputs)
        return _widget(program.partition(rules))

    program = given.program if isinstance(given, Plan) else given
    subject = program.explored.step.subject
    has_backward = subject.backward or program.explored.step.has_backward
    is_other_card = gpu is not None and target_named(gpu, is_dry=is_dry(subject.card)) != subject.card
    if (
        args
        or kwargs
        or inputs
        or is_other_card
        or (backward and not has_backward)
        or (not recompute and subject.recompute)
    ):
        raise ExplorerError(
            f"{program.name} is already captured, so its inputs, backward, recompute and gpu are fixed. "
            "To change them, pass the function itself: explore(fn, *inputs, backward=True)."
        )
    if isinstance(given, Plan) and rules is None:
        return _widget(given, given.timings)
    return _widget(program.partition(rules))


def _widget(plan: Plan[Program], timings: Timings | None = None) -> Explorer:
    from explorer.view.notebook.widget import Explorer

    return Explorer(plan.program.explored, plan.grouping, plan.program.plan_of, timings)
