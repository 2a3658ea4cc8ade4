"""The speeds that the project holds itself to on a GPU, and whether a report meets them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import methodcaller

from explorer.gallery.models import DECODERS, HELD_OUT, MODELS
from explorer.gallery.workloads import WORKLOADS
from explorer.results.values import ratio
from explorer.suite.report import MODEL_PARTS, Entry, Report

_over_peer, _over_eager = methodcaller("speedup_over", "torch.compile"), methodcaller("speedup_over", "eager")


def _first_step(entry: Entry) -> float | None:
    return ratio(entry.first_step_seconds("torch.compile"), entry.first_step_seconds("fused"))


def _memory(entry: Entry) -> float | None:
    return ratio(entry.timings.eager.peak_bytes, entry.timings.fused.peak_bytes) if entry.timings else None


@dataclass(frozen=True)
class Bar:
    """Every figure is the other side's time, or memory, over ours."""

    part: str
    what: str
    figure: Callable[[Entry], float | None]
    mean: float = 0  # the least geometric mean
    each: float = 0  # the least in any row
    backward: bool | None = None  # None for the rows of both kinds
    names: tuple[str, ...] = ()  # the only programs that count

    @property
    def rows(self) -> int:
        if self.part in MODEL_PARTS:
            return len(self.names or MODELS | DECODERS)
        return len(WORKLOADS) * (2 if self.backward is None else 1)

    def covers(self, entry: Entry) -> bool:
        return self.backward in (None, entry.backward) and entry.name in (self.names or [entry.name])

    @property
    def demand(self) -> str:
        demands = {"geometric mean": self.mean, "every row": self.each}
        return ", ".join(f"{name} ≥ {least:.3g}×" for name, least in demands.items() if least)


BARS = (
    Bar("workloads", "kernel speed against torch.compile", _over_peer, mean=1.0, each=0.95),
    Bar("tuned", "kernel speed against torch.compile", _over_peer, mean=1.15, each=0.85),
    Bar("tiny", "forward, wall speed against torch.compile", _over_peer, each=1.0, backward=False),
    Bar("tiny", "forward + backward, wall speed against torch.compile", _over_peer, each=1.0, backward=True),
    Bar("cuda_graph", "forward, wall speed against torch.compile", _over_peer, each=2.0, backward=False),
    Bar("cuda_graph", "forward + backward, wall speed against torch.compile", _over_peer, each=2.0, backward=True),
    Bar("models", "wall speed against torch.compile", _over_peer, mean=1.05, each=0.9),
    Bar("models", "the same, on the held-out models", _over_peer, mean=1.05, each=0.9, names=HELD_OUT),
    Bar("models", "wall speed against eager", _over_eager, mean=1.15, each=1.1),
    Bar("models", "eager's peak memory over ours", _memory, each=1.0),
    Bar("models", "speed to the first step against torch.compile", _first_step, each=2.0),
    Bar("graphed", "wall speed against reduce-overhead", _over_peer, mean=1.0),
    Bar("unfused", "wall speed against eager", _over_eager, each=1 / 1.1),
    Bar("fallback", "wall speed against eager", _over_eager, each=1 / 1.1),
)


@dataclass(frozen=True)
class Outcome:
    bar: Bar
    entries: list[Entry]
    verdict: str
    mean: float | None = None
    worst: tuple[float, str] | None = None


def outcomes(report: Report) -> Iterator[Outcome]:
    """One for each bar, and for each dtype and size that its part was run at."""
    for bar in BARS:
        sections = [section for section in report.sections() if section[0].part == bar.part]
        for section in sections or [[]]:
            yield _judged(bar, [entry for entry in section if bar.covers(entry)])


def _judged(bar: Bar, entries: list[Entry]) -> Outcome:
    faults = ", ".join(f"{entry.title} {entry.fault}" for entry in entries if entry.fault)
    figures = [(figure, entry.title) for entry in entries if (figure := bar.figure(entry))]
    if not figures:
        return Outcome(bar, entries, f"MISSED: {faults}" if faults else "not measured")
    mean, worst = statistics.geometric_mean(figure for figure, _ in figures), min(figures)
    if faults:
        verdict = f"MISSED: {faults}"
    elif any(entry.timings and entry.timings.hardware.device != "cuda" for entry in entries):
        verdict = "not judged: CPU wall time"
    else:
        verdict = "met" if mean >= bar.mean and worst[0] >= bar.each else "MISSED"
        if len(figures) < bar.rows:
            verdict += f" on {len(figures)} of {bar.rows} rows"
    return Outcome(bar, entries, verdict, mean, worst)
