"""What a step took, by a trace from torch.profiler."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from explorer.collector import collector_paused
from explorer.cost.prediction import HOST_BOUND, KIND_NAMES, LIMITS
from explorer.errors import ExplorerError
from explorer.files import PathLike, as_path
from explorer.graph.cards import Card, card_named
from explorer.trace.events import MICROSECOND, Events, read_events
from explorer.trace.idle import Gap, idle_gaps
from explorer.trace.names import TRACE_KINDS, is_inductors, kind_of
from explorer.trace.small_runs import SmallRun, small_runs
from explorer.trace.steps import Window, find_steps
from explorer.wording import arrows, counted, format_seconds

ROWS_SHOWN = 6
_WORTH_SHOWING = 0.002  # of the step


@dataclass(frozen=True)
class StepTimes:
    """One step's figures, which mean what those of a `Trace` do."""

    kernel: float
    wall: float
    launches: int
    kinds: Mapping[str, float]
    transfers: float

    @classmethod
    def of(cls, window: Window) -> StepTimes:
        kinds, launches, transfers = dict.fromkeys(TRACE_KINDS, 0.0), 0, 0.0
        for kernel in window.kernels:
            if kernel.is_transfer:
                transfers += kernel.seconds
            else:
                kinds[kind_of(kernel)] += kernel.seconds
                launches += 1
        return cls(sum(kinds.values()), (window.end - window.start) * MICROSECOND, launches, kinds, transfers)


class Trace:
    """Made by `explorer.load_trace`. Figures are means over its whole steps, which `each_step` lists, in seconds.

    steps: how many there are.
    kernel: the time of all kernels, fills and copies on the GPU. Those that overlap each count in full.
    kinds: `kernel` by the kinds of a prediction, and "communication".
    transfers: the time of copies to and from the host.
    wall: from the end of one step to the end of the next, with the profiler running.
    """

    def __init__(self, name: str, events: Events) -> None:
        self.name, self.events = name, events
        self.windows, self.notes = find_steps(events)
        self.each_step = steps = tuple(map(StepTimes.of, self.windows))
        self.steps = len(steps)
        self.kernel = statistics.fmean(step.kernel for step in steps)
        self.wall = statistics.fmean(step.wall for step in steps)
        self.launches = round(statistics.fmean(step.launches for step in steps))
        self.kinds = {kind: statistics.fmean(step.kinds[kind] for step in steps) for kind in TRACE_KINDS}
        self.transfers = statistics.fmean(step.transfers for step in steps)
        self.card: Card | None = None
        with contextlib.suppress(ExplorerError):
            self.card = card_named(events.device_name)
        self.gpu = self.card.name if self.card else events.device_name
        if events.devices > 1:
            self.notes.append(f"It has {events.devices} GPUs, and these figures are those of the busiest.")

    @property
    def label(self) -> str:
        return f"measured on the {self.gpu}" if self.gpu else "measured on a GPU that the trace does not name"

    @cached_property
    def is_compiled(self) -> bool:
        """Whether it has kernels that torch.compile generated."""
        return any(map(is_inductors, {kernel.name for window in self.windows for kernel in window.kernels}))

    @cached_property
    def gaps(self) -> list[Gap]:
        """The GPU's idle time by cause, longest first."""
        return idle_gaps(self.events, self.windows)

    @cached_property
    def small_runs(self) -> list[SmallRun]:
        """The runs of small kernels that could fuse, longest in all first."""
        return small_runs(self.events, self.windows)

    @property
    def idle(self) -> float:
        """The part of `wall` in which no stream was busy."""
        return sum((gap.seconds for gap in self.gaps), 0.0)

    @property
    def limit(self) -> str:
        """As in a prediction: "host" if the GPU waits for it, and else "gpu"."""
        waiting = sum(gap.seconds for gap in self.gaps if gap.cause not in ("queued", "profiler"))
        return "host" if waiting > (HOST_BOUND - 1) * (self.wall - self.idle) else "gpu"

    def to_dict(self) -> dict[str, Any]:
        names = ("name", "gpu", "steps", "kernel", "wall", "launches", "kinds", "transfers", "idle", "limit", "notes")
        return {
            "provenance": "measured",
            **{name: getattr(self, name) for name in names},
            "each_step": list(map(asdict, self.each_step)),
            "gaps": list(map(asdict, self.gaps)),
            "small_runs": [asdict(run) | {"ops": list(run.ops)} for run in self.small_runs],
        }

    def __repr__(self) -> str:
        title = f"{self.name}: {counted(self.steps, 'step')}, {self.label} by torch.profiler. For each step:"
        notes = [*self.notes, "The profiler slows the host, so a step without it may idle less."]
        parts = [title, *self._budget()], self._idle_rows(), self._run_rows(), notes
        return "\n\n".join("\n".join(part) for part in parts if part)

    def _budget(self) -> list[str]:
        times = [("wall time", self.wall), ("kernel time", self.kernel)]
        times += [(f"  {KIND_NAMES.get(kind, kind)}", seconds) for kind, seconds in self.kinds.items()]
        times += [("transfers", self.transfers), ("GPU idle", self.idle)]
        rows = [f"{name:<15} {self._timed(seconds)}" for name, seconds in times if seconds]
        return [*rows, f"{'launches':<15} {self.launches:>9,}", f"{'limited by':<15} {LIMITS[self.limit]:>9}"]

    def _idle_rows(self) -> list[str]:
        rows = [f"{self._timed(gap.seconds)}  {gap} ({_how_many(gap.count, 'gap')})" for gap in self._top(self.gaps)]
        if rest := self.gaps[len(rows) :]:
            rows.append(f"{self._timed(sum(gap.seconds for gap in rest))}  {counted(len(rest), 'other cause')}")
        return ["Why the GPU is idle:", *rows] if rows else []

    def _run_rows(self) -> list[str]:
        rows = [
            f"{self._timed(run.seconds)}  {arrows(run.ops)} ({_how_many(run.count, 'run')}, "
            f"{_how_many(run.launches, 'kernel')}{f', in {run.where}' if run.where else ''})"
            for run in self._top(self.small_runs)
        ]
        if not rows:
            return ["No run of small kernels takes time worth fusing."]
        seconds = format_seconds(sum(run.seconds for run in self.small_runs))
        kernels = _how_many(sum(run.launches for run in self.small_runs), "kernel")
        return [f"Runs of small kernels that could fuse, {seconds} and {kernels} in all:", *rows]

    def _top(self, rows: Sequence[Any]) -> list[Any]:
        return [row for row in rows[:ROWS_SHOWN] if row.seconds >= _WORTH_SHOWING * self.kernel]

    def _timed(self, seconds: float) -> str:
        return f"{format_seconds(seconds):>9} {seconds / self.wall:>4.0%}"


def _how_many(mean: float, noun: str) -> str:
    return counted(round(mean), noun) if mean >= 1 else f"{mean:.2g} {noun}s"


def load_trace(path: PathLike) -> Trace:
    """Read what torch.profiler's `export_chrome_trace` or `tensorboard_trace_handler` wrote, gzipped or not."""
    file = as_path(path)
    with collector_paused():
        return Trace(file.name, read_events(file))
