"""Decides whether a trace ran a plan, ran its program in eager, or is of another program."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from explorer.cost.eager_side import eager_side
from explorer.cost.pricing import Pricing
from explorer.errors import ExplorerError
from explorer.partition.grouping import Grouping
from explorer.trace.expected import Expected, expected_of
from explorer.trace.names import is_inductors, label_of
from explorer.trace.placing import Placement, place
from explorer.trace.trace import Trace
from explorer.wording import listed

_FOUND = 0.6  # the share of a plan's predicted time that a trace of it has
_MOSTLY = 0.9
_LEAST_PART = 0.2  # of a plan that a trace may be only a part of, or the other way round
_IN_A_ROW = 0.75  # the share of the launches from the first found to the last that must be found
_MOST_BESIDE = 0.4  # other kernels among the plan's, as a share of their time
_MOST_SURPLUS = 0.25  # the same for the plan's own, where they run too often or out of order
_MOST_OFF = 2.5  # how many times longer or shorter than predicted a typical kernel may be, with no shapes to go by
_FEWEST_TIMED, _LAUNCH = 5, 3e-6
_PLACEMENTS: WeakKeyDictionary[Trace, dict[tuple[Expected, ...], Placement]] = WeakKeyDictionary()


class Placed(NamedTuple):
    """is_eager: the launches are all eager's. If not, they are the plan's, but for the graphs `in_eager`."""

    placement: Placement
    is_eager: bool
    in_eager: frozenset[str] = frozenset()


def placed_on(grouping: Grouping, trace: Trace, pricing: Pricing) -> Placed:
    """The trace's kernels on the launches that ran them. `pricing` is for its card."""
    side = eager_side(grouping)
    placed = Placed(placed_once(trace, expected_of(side, pricing, side.graphs)), is_eager=True)
    planned = expected_of(grouping, pricing) if trace.is_compiled else []
    if any(each.kind == "fused" and is_inductors(each.name) for each in planned):
        placed = max(*_as_compiled(grouping, trace, pricing, planned), placed, key=lambda each: each.placement.matched)
    elif _replaces_ops(placed.placement):
        raise ExplorerError(_needs_other_plan(grouping, trace))
    if cause := _misfit(placed.placement, trace):
        raise ExplorerError(f"{trace.name} is not a trace of {grouping.name}: {cause}.")
    return placed


def _as_compiled(grouping: Grouping, trace: Trace, pricing: Pricing, planned: Sequence[Expected]) -> Iterator[Placed]:
    """The plan compiles every graph of a recorded step, where a script may compile the model and not the optimizer."""
    placement = placed_once(trace, planned)
    yield Placed(placement, is_eager=False)
    kernels = {each.group for each in planned if each.kind == "fused"}
    counts, missing = (Counter(group.graph for group in own) for own in (kernels, kernels - set(placement.by_group())))
    in_eager = frozenset(name for name in missing if missing[name] > counts[name] / 2)
    if in_eager and in_eager != counts.keys() and not grouping.step.plain:
        yield Placed(placed_once(trace, expected_of(grouping, pricing, in_eager)), False, in_eager)


def placed_once(trace: Trace, expected: Sequence[Expected]) -> Placement:
    """Every plan of a program expects the same of eager, so a change of rules places nothing again."""
    known, key = _PLACEMENTS.setdefault(trace, {}), tuple(expected)
    if key not in known:
        known[key] = place([window.kernels for window in trace.windows], key)
    return known[key]


def found_share(placement: Placement) -> float:
    """The share of the plan's predicted time whose launches the trace has."""
    found = {run.item for run in placement.runs}
    total = sum(each.seconds for each in placement.expected)
    return sum(placement.expected[item].seconds for item in found) / total if total else float(bool(found))


def _replaces_ops(placement: Placement) -> bool:
    """Whether generated kernels ran where the plan's ops should have. Its library calls alone may well all match."""
    if not any(call.kind == "fused" for call in placement.left_over):
        return False
    found = {run.item for run in placement.runs}
    fusible = [item for item, each in enumerate(placement.expected) if each.kind == "eager"]
    return sum(item in found for item in fusible) < _MOSTLY * len(fusible)


def _needs_other_plan(grouping: Grouping, trace: Trace) -> str:
    if not trace.is_compiled:
        return f"{trace.name} has nvFuser's kernels, which do not say what they hold. plan.benchmark() times those."
    gpu = "" if grouping.step.device.type == "cuda" else ', of a program that was captured with gpu="H100" or on a GPU'
    return (
        f"{trace.name} is of a step under torch.compile, and this plan is not. "
        f"If it is a trace of {grouping.name}, its kernels belong on program.inductor(){gpu}."
    )


def _misfit(placement: Placement, trace: Trace) -> str | None:
    """Why the trace is of another program, if it is. Either may well have more than the other, before or after."""
    if not placement.expected:
        return "the program launches no kernel"
    same, other, found = placement.seconds_where(True), placement.seconds_where(False), found_share(placement)
    is_vouched = same > placement.seconds / 2
    if not _has_same_ops(placement, found, is_vouched):
        return _other_ops(placement, found)
    if other > same and not (placement.has_varying_sizes and found >= _MOSTLY):
        return _other_sizes(placement)
    if sum(call.seconds for call in placement.surplus) > _MOST_SURPLUS * placement.seconds:
        return "it has the program's ops, but runs some more often, as a model with more layers would"
    if placement.moved > _MOST_SURPLUS * _library_seconds(placement):
        return "it has the program's ops, but in another order, as a model with fewer layers would"
    if not (same or other) and trace.card and not 1 / _MOST_OFF < (ratio := _typical_ratio(placement)) < _MOST_OFF:
        return (
            f"it has the program's ops, but they took {ratio:.2g} times as long as predicted, so at other sizes. "
            "With record_shapes=True those could be compared"
        )
    return None


def _has_same_ops(placement: Placement, found: float, is_vouched: bool) -> bool:
    items = {run.item for run in placement.runs if run.is_named}
    if not items or found < (_LEAST_PART if placement.matched >= _MOSTLY else _FOUND):
        return False
    if placement.matched < _LEAST_PART and not is_vouched:
        return False
    if sum(call.seconds for call in placement.intruders) > _MOST_BESIDE * placement.seconds:
        return False
    # Where torch picked another way to run attention, one kernel stands for many ops.
    has_other_attention = is_vouched and any(call.kind == "attention" for call in placement.intruders)
    return has_other_attention or len(items) >= _IN_A_ROW * (max(items) - min(items) + 1)


def _library_seconds(placement: Placement) -> float:
    return sum(run.seconds for run in placement.runs if placement.expected[run.item].is_library)


def _other_ops(placement: Placement, found: float) -> str:
    ran, planned = Counter[str](), Counter[str]()
    for call in placement.left_over:
        ran[label_of(call.main)] += round(call.seconds * 1e9)
    items = {run.item for run in placement.runs}
    for item, each in enumerate(placement.expected):
        if item not in items:
            planned[each.name] += round(each.seconds * 1e9)
    parts = [f"{placement.matched:.0%} of its kernel time fits {found:.0%} of the program's work"]
    for title, names in (("Only the trace has", ran), ("Only the program has", planned)):
        if names:
            parts.append(f"{title} some calls of {listed(name for name, _ in names.most_common(3))}")
    return ". ".join(parts)


def _other_sizes(placement: Placement) -> str:
    differing = (run for run in placement.runs if run.same_sizes is False)
    run = max(differing, key=lambda run: (bool(run.calls[0].op), run.seconds))
    cause = "it has the same ops at other sizes"
    if op := run.calls[0].op:
        sides = op.shapes or (), placement.expected[run.item].shapes
        ran, planned = (listed(str(list(shape)) for shape in shapes) for shapes in sides)
        cause += f". {op.name} took {ran} in the trace, and takes {planned} in the program"
    return cause


def _typical_ratio(placement: Placement) -> float:
    """The median of measured over predicted time, in the longest launches whose time goes by their bytes.

    It is 1 if there are too few of those to tell other sizes from one slow kernel.
    """
    launches = ((placement.expected[run.item], run.seconds) for run in placement.runs)
    times = {each.group: (each.seconds, ran) for each, ran in launches if not each.is_library}
    pairs = sorted((pair for pair in times.values() if pair[0]), key=max, reverse=True)
    longest = pairs[: max(len(pairs) // 4, _FEWEST_TIMED)]
    if len(longest) < _FEWEST_TIMED:
        return 1.0
    return statistics.median((ran + _LAUNCH) / (predicted + _LAUNCH) for predicted, ran in longest)
