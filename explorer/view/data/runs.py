"""What was measured in one widget, and which of it belongs to the plan and options on screen."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

from explorer.errors import ExplorerError
from explorer.fusers.offered import INDUCTOR
from explorer.partition.grouping import Grouping
from explorer.partition.rules import Rules
from explorer.results import tables
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.results.values import Row, is_unreliable, notes_for_rows

LEVERS = ("fast_math", "tune", "cuda_graph")


@dataclass(frozen=True, eq=False)
class Runs:
    """Each run is kept apart, with its own eager and notes. The oldest come first.

    options: the executor and levers on screen. With None, a run under any options is shown.
    benchmarks: without the rows that a later run has replaced.
    """

    options: Mapping[str, Any] | None = None
    benchmarks: tuple[Timings, ...] = ()
    rankings: tuple[Timings, ...] = ()
    sweeps: tuple[tuple[Rules, Sweep], ...] = ()
    executors: Mapping[str, str] = field(default_factory=dict)  # what ran, by what was asked for, such as "auto"
    restarted: bool = False  # whether the last run could not join those before it

    @classmethod
    def of(cls, benchmarks: Iterable[Timings]) -> Runs:
        return reduce(cls.plus, benchmarks, cls())

    @cached_property
    def timings(self) -> Timings | None:
        """All benchmarks in one table."""
        return reduce(Timings.merged, self.benchmarks, self.benchmarks[0]) if self.benchmarks else None

    def plus(self, run: Timings) -> Runs:
        try:
            (self.timings or run).merged(run)
        except ExplorerError:  # the program, the hardware or the thread count has changed
            return replace(Runs(self.options).plus(run), restarted=True)
        earlier = (_without_rows_of(run, each) for each in self.benchmarks)
        return replace(
            self._knowing(run.fused),
            benchmarks=(*(each for each in earlier if len(each.rows) > 1), run),
            rankings=(*self.rankings, run) if run.is_ranking else self.rankings,
            restarted=False,
        )

    def plus_sweep(self, rules: Rules, sweep: Sweep) -> Runs:
        return replace(self._knowing(row_of(sweep)), sweeps=(*self.sweeps, (rules, sweep)))

    def timings_of(self, grouping: Grouping) -> Timings | None:
        """Eager and the row that timed `grouping` under the options, with their run's notes, or else eager alone."""
        for run in reversed(self.benchmarks):
            for row in reversed(run.rows):
                if _has_timed(run, row, grouping) and self._fits(row):
                    return replace(run, rows=(run.eager, replace(row, grouping=grouping.digest)))
        return self.timings and replace(self.timings, rows=(self.timings.eager,))

    def ranking(self) -> Timings | None:
        """The latest under the options."""
        return next((run for run in reversed(self.rankings) if self._fits(run.fused)), None)

    def sweep_of(self, rules: Rules | None) -> Sweep | None:
        """The latest under these rules and the options."""
        return next((each for ran, each in reversed(self.sweeps) if ran == rules and self._fits(row_of(each))), None)

    def _knowing(self, row: Row) -> Runs:
        """With a note of the executor that `row` got."""
        if not row.options:
            return self
        return replace(self, executors={**self.executors, row.options["executor"]: row.executor})

    def _fits(self, row: Row) -> bool:
        if self.options is None:
            return True
        ran, asked = options_of(row), self.options["executor"]
        if "executor" in ran and row.executor != self.executors.get(asked, asked):
            return False
        return all(ran[name] == self.options[name] for name in LEVERS if name in ran)


def options_of(row: Row) -> dict[str, Any]:
    """The executor and levers that a row ran with. torch.compile has only cuda_graph, which is in its label."""
    if row.options:
        return {name: row.options[name] for name in ("executor", *LEVERS)}
    return {"cuda_graph": "cuda_graph" in row.label}


def how_it_ran(row: Row) -> str:
    """`aten, fast_math`"""
    return ", ".join([row.executor, *(name for name in LEVERS if options_of(row).get(name))])


def row_of(sweep: Sweep) -> Row:
    """A row that says what was swept."""
    return sweep.points[-1].timings.fused


def _has_timed(run: Timings, row: Row, grouping: Grouping) -> bool:
    """The torch.compile that is timed beside another plan has no digest, and is Inductor's plan with no options."""
    if row.kind == "torch.compile" and not row.grouping:
        return grouping.fuser == INDUCTOR and run.fingerprint == grouping.fingerprint
    return row.grouping == grouping.digest


def _without_rows_of(later: Timings, run: Timings) -> Timings:
    """What is left of `run` once `later` has replaced some of its rows, and perhaps the noisy one."""
    labels = {row.label for row in later.rows}
    rows = (run.eager, *(row for row in run.rows[1:] if row.label not in labels))
    return replace(run, rows=rows, notes=notes_for_rows(run, rows))


def measured_change(before: Timings | None, after: Timings | None) -> str:
    """How two plans' runs compare, if both ran alike. Machines drift, so times compare only within one run."""
    if not (before and after and ran_alike(before, after)) or before.fused.grouping == after.fused.grouping:
        return ""
    old, new = before.fused, after.fused
    doubt = " (unreliable)" if is_unreliable(before) or is_unreliable(after) else ""
    if old.baseline == new.baseline:
        return f"measured time {tables.duration(old.wall.median)} → {tables.duration(new.wall.median)}{doubt}"
    return f"measured speed-up {tables.times(before.speedup(old))} → {tables.times(after.speedup(new))}{doubt}"


def ran_alike(before: Timings, after: Timings) -> bool:
    """With another executor, lever or thread count, a difference would not be the plans'."""
    return (before.hardware, how_it_ran(before.fused)) == (after.hardware, how_it_ran(after.fused))
