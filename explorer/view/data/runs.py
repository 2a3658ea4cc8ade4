"""What was measured in one widget, and which of it belongs to the setting on screen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from explorer.errors import ExplorerError
from explorer.partition.rules import Rules
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.results.values import Row

LEVERS = ("fast_math", "tune", "cuda_graph")


@dataclass(frozen=True, eq=False)
class Runs:
    options: Mapping[str, Any] = field(default_factory=dict)  # of the controls or of a run, whichever came last
    timings: Timings | None = None
    ranking: Timings | None = None
    sweeps: Mapping[Rules, Sweep] = field(default_factory=dict)
    executors: Mapping[str, str] = field(default_factory=dict)  # what ran, by what was asked for, such as "auto"
    restarted: bool = False  # whether the last run could not join those before it

    def plus(self, run: Timings) -> Runs:
        try:
            timings = (self.timings or run).merged(run)
        except ExplorerError:  # the program, the hardware or the thread count has changed
            return replace(Runs().plus(run), restarted=True)
        if not run.fused.options:  # Inductor's plan, which has no executor
            return replace(self, timings=timings, restarted=False)
        options = run.fused.options
        executors = {**self.executors, options["executor"]: run.fused.executor}
        return Runs(options, timings, run if run.is_ranking else self.ranking, self.sweeps, executors)

    def like_for_like(self) -> Timings | None:
        """Eager, and the rows that ran with the executor and options on screen."""
        return self.timings and replace(self.timings, rows=tuple(filter(self._fits, self.timings.rows)))

    def _fits(self, row: Row) -> bool:
        if row.kind != "fused" or not row.options:
            return row.kind == "eager" or (row.kind == "torch.compile" and bool(row.grouping))
        asked = self.options["executor"]
        is_same = all(row.options[name] == self.options[name] for name in LEVERS)
        return is_same and row.executor == self.executors.get(asked, asked)
