"""A trace's kernel times on a plan's groups and source lines, beside the prediction."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from explorer.cost.groups import Group
from explorer.cost.lines import Share, by_line, shares_of
from explorer.cost.prediction import label_of
from explorer.cost.pricing import Pricing
from explorer.graph.origin import Origin
from explorer.partition.grouping import Grouping
from explorer.results.tables import Table, duration, times
from explorer.results.values import ratio
from explorer.trace.calls import Call
from explorer.trace.expected import expected_of
from explorer.trace.fitting import found_share, placed_on, placed_once
from explorer.trace.groups import COMPILED, EAGER, MeasuredGroup, mean_seconds, measured_groups
from explorer.trace.names import COMMUNICATION, outer_op, short_name
from explorer.trace.slow import Slow, slow_kernels
from explorer.trace.trace import ROWS_SHOWN, Trace
from explorer.wording import counted, format_seconds, listed

_LINES_SHOWN, _CODE_SHOWN = 12, 60
_WORTH_A_NOTE, _WORTH_A_FLAG = 0.02, 0.005  # of the time


@dataclass(frozen=True)
class MeasuredLine:
    """A source line's measured seconds in a call, and those `predicted` for what the trace ran."""

    origin: Origin | None
    source: str
    modules: tuple[str, ...]
    forward: float
    backward: float
    predicted: float

    @property
    def seconds(self) -> float:
        return self.forward + self.backward


@dataclass(frozen=True)
class LeftOver:
    """Kernels that are none of the plan's, by the annotation or op around them. The figures are for a step."""

    name: str
    seconds: float
    launches: float


class Measured:
    """Made by `Plan.measured`. Times on groups and lines are seconds for one call of the program.

    ran: "torch.compile" if the trace ran the plan, or "eager". Then every time here is eager's, and not the plan's.
    kernel, wall: those of the trace's step.
    matched: the share of the trace's kernel time that was placed.
    """

    def __init__(self, grouping: Grouping, trace: Trace, gpu: object = None) -> None:
        self.trace, self._grouping = trace, grouping
        self._pricing = Pricing.of(grouping, trace.card if gpu is None and grouping.card is None else gpu)
        is_same_card = trace.card is None or trace.gpu == self._pricing.calibration.card.name
        self._own_pricing = self._pricing if is_same_card else Pricing.of(grouping, trace.card)
        self._placement, self.is_eager, self._in_eager = placed_on(grouping, trace, self._own_pricing)
        self._runs = self._placement.by_group()
        self.ran = EAGER if self.is_eager else COMPILED
        self.gpu, self.kernel, self.wall, self.matched = trace.gpu, trace.kernel, trace.wall, self._placement.matched

    @property
    def label(self) -> str:
        return f"{self.ran}, {self.trace.label}"

    @cached_property
    def _predicted_shares(self) -> list[Share]:
        grouping, in_eager = self._grouping, self._in_eager
        if self.is_eager:
            return list(shares_of(grouping, self._pricing, eager=True))
        shares = [share for share in shares_of(grouping, self._pricing) if share.group.graph not in in_eager]
        if in_eager:
            shares += [
                share for share in shares_of(grouping, self._pricing, eager=True) if share.group.graph in in_eager
            ]
        return shares

    @cached_property
    def shares(self) -> list[Share]:
        """`cost.lines.shares_of` what ran, with measured seconds in place of the predicted ones."""
        return [
            share._replace(priced=replace(share.priced, seconds=mean_seconds(self._runs[share.group])))
            for share in self._predicted_shares
            if share.group in self._runs
        ]

    @cached_property
    def lines(self) -> list[MeasuredLine]:
        """Those that the trace has any time for, longest first."""
        predicted = {line.origin: line for line in by_line(self._predicted_shares)}
        lines = [
            MeasuredLine(line.origin, line.path, tuple(line.modules), *line.plan, predicted[line.origin].plan.total)
            for line in by_line(self.shares)
        ]
        return sorted(lines, key=lambda line: -line.seconds)

    @cached_property
    def groups(self) -> list[MeasuredGroup]:
        """One for each of `Plan.groups`, in its order."""
        grouping, runs = self._grouping, self._runs
        in_eager = grouping.graphs if self.is_eager else self._in_eager
        if self.is_eager and grouping.step.plain:  # eager's lines are another recording's, whose ops have other names
            runs = placed_once(self.trace, expected_of(grouping, self._own_pricing, in_eager)).by_group()
        return measured_groups(grouping, self._pricing, runs, in_eager)

    @cached_property
    def slow(self) -> list[Slow]:
        """The kernels that are far slower than their bytes allow on the trace's card, most time lost first."""
        if self.trace.card is None:
            return []
        largest: dict[tuple[Group, bool], Share] = {}  # a kernel is put at the line that has most of it
        for share in sorted(self.shares, key=lambda share: share.fraction):
            if all(run.same_sizes is not False for run in self._runs[share.group]):
                largest[share.group, share.is_backward] = share
        named = ((self._placement.expected[self._runs[group][0].item].name, own) for (group, _), own in largest.items())
        slow = slow_kernels(named, self._own_pricing)
        return [each for each in slow if each.seconds - each.allowed > _WORTH_A_FLAG * self.kernel]

    @cached_property
    def left_over(self) -> list[LeftOver]:
        """Longest first."""
        calls, steps = defaultdict(list), self._placement.steps
        for call in self._placement.left_over:
            calls[_owner(call)].append(call)
        found = (
            LeftOver(name, sum(call.seconds for call in own) / steps, sum(len(call.kernels) for call in own) / steps)
            for name, own in calls.items()
        )
        return sorted(found, key=lambda each: -each.seconds)

    @cached_property
    def notes(self) -> list[str]:
        placement, trace, planned_for = self._placement, self.trace, self._pricing.calibration.card.name
        notes = []
        if self.is_eager:
            notes.append("The trace ran eagerly, so its times are held against eager's prediction, and not the plan's.")
        if self._in_eager:
            graphs = listed(sorted(self._in_eager))
            notes.append(f"The trace did not compile {graphs}. The times there are eager's.")
        if trace.gpu != planned_for:
            notes.append(f"The trace was {trace.label}, and the prediction is for another card, the {planned_for}.")
        if trace.card is None:
            notes.append("That card's bandwidth is not known here, so no kernel is called slow.")
        if placement.steps < trace.steps:
            notes.append(f"Placed {placement.steps} of the trace's {trace.steps:,} steps.")
        if placement.passes != placement.steps:
            notes.append(f"A step of the trace makes {placement.passes / placement.steps:.2g} calls of the program.")
        if not (placement.seconds_where(True) or placement.seconds_where(False)):
            notes.append("The trace has no shapes for these kernels, so they were placed by name, order and time.")
        if (other := placement.seconds_where(False) / placement.seconds) > _WORTH_A_NOTE:
            notes.append(f"{other:.0%} of the placed time ran at other sizes than the plan's.")
        if sum(call.seconds for call in placement.surplus) > _WORTH_A_NOTE * placement.seconds:
            notes.append("The trace runs some ops more often than the plan, as with more layers or batches.")
        if (missing := 1 - found_share(placement)) > _WORTH_A_NOTE:
            notes.append(f"The trace lacks {missing:.0%} of the program's predicted work.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in ("ran", "gpu", "kernel", "wall", "matched", "notes")}
        lists = {name: [_plain(vars(row)) for row in getattr(self, name)] for name in ("groups", "slow", "left_over")}
        lists["lines"] = [_plain(vars(line) | {"seconds": line.seconds}) for line in self.lines]
        return {"provenance": "measured", "trace": self.trace.name, "steps": self.trace.steps, **figures, **lists}

    def __repr__(self) -> str:
        calibration = self._pricing.calibration
        prediction = label_of(calibration.card.name, calibration.is_measured)
        title = [
            f"{self._grouping.name} in {self.trace.name}: {self.label}",
            f"A step takes {format_seconds(self.wall)}, with {format_seconds(self.kernel)} of kernel time, of which "
            f"{self.matched:.1%} is placed. Beside it is the time {prediction}.",
        ]
        records = [
            {
                "measured": duration(line.seconds),
                "predicted": duration(line.predicted),
                "ratio": times(ratio(line.seconds, line.predicted)),
                "line": line.source,
                "code": _shortened(line.origin.text()) if line.origin else "",
            }
            for line in self.lines[:_LINES_SHOWN]
        ]
        if rest := self.lines[_LINES_SHOWN:]:
            measured, predicted = sum(line.seconds for line in rest), sum(line.predicted for line in rest)
            more = counted(len(rest), "more line")
            records.append({"measured": duration(measured), "predicted": duration(predicted), "line": more})
        left_over = [f"{format_seconds(each.seconds):>9}  {each.name}" for each in self.left_over]
        parts = [
            repr(Table(title, records)),
            _section("Far slower than their bytes allow:", [f"  {each}" for each in self.slow]),
            _section("Left over, since the plan does not have it:", left_over),
            "\n".join(self.notes),
        ]
        return "\n\n".join(filter(None, parts))


def _owner(call: Call) -> str:
    """The optimizer or the collective that a call belongs to, or else its op or kernel."""
    if call.kind == COMMUNICATION:
        return short_name(call.main.name)
    if update := next((op for op in call.main.ops if op.name.startswith("Optimizer.")), None):
        return update.name
    op = outer_op(call.main)
    return op.name if op else short_name(call.main.name)


def _shortened(code: str) -> str:
    return code if len(code) <= _CODE_SHOWN else f"{code[: _CODE_SHOWN - 1]}…"


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(each) if isinstance(each, tuple) else each for name, each in fields.items() if name != "origin"}


def _section(title: str, rows: Sequence[str]) -> str:
    more = [f"  and {len(rows) - ROWS_SHOWN:,} more"] if len(rows) > ROWS_SHOWN else []
    return "\n".join([title, *rows[:ROWS_SHOWN], *more]) if rows else ""
