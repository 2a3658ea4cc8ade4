"""The suite's results, which can be gathered over several runs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from explorer.results.storage import Stored
from explorer.results.timings import Timings
from explorer.results.values import Agreement, Row, ratio

PARTS = {
    "workloads": "Workloads, default options",
    "tuned": "Workloads, fast_math and tune",
    "tiny": "Tiny inputs",
    "cuda_graph": "Tiny inputs, cuda_graph",
    "models": "Models, one training step",
    "graphed": "Models, cuda_graph against reduce-overhead",
    "unfused": "A plan with no partitions",
    "fallback": "A remembered fallback",
}
MODEL_PARTS = ("models", "graphed")


@dataclass(frozen=True)
class Entry:
    """One row of one part: eager, ours and perhaps torch.compile, from the same process. Or why there is none."""

    part: str
    name: str
    backward: bool
    dtype: str
    size: str
    jobs: int  # how many processes were compiling at once
    timings: Timings | None = None
    failure: str | None = None
    capture_seconds: float = 0.0
    without_dropout: Agreement | None = None

    def __post_init__(self) -> None:
        if self.part not in PARTS or (self.timings is None) == (self.failure is None):
            raise ValueError("an entry needs a known part, and either timings or a failure")

    @property
    def key(self) -> Hashable:
        return self.part, self.name, self.backward, self.dtype, self.size

    @property
    def work(self) -> str:
        return PARTS[self.part]

    @property
    def title(self) -> str:
        return f"{self.name}{' + backward' if self.backward and self.part not in MODEL_PARTS else ''}"

    @property
    def clock(self) -> str:
        is_profiled = self.timings is not None and self.timings.eager.kernel is not None
        return "kernel" if is_profiled and self.part not in MODEL_PARTS else "wall"

    @property
    def agreement(self) -> Agreement | None:
        return self.without_dropout or (self.timings.fused.agreement if self.timings else None)

    @property
    def fault(self) -> str | None:
        """Why this row cannot count towards a bar."""
        if self.timings is None:
            return "FAILED"
        if self.timings.fused.is_wrong or (self.agreement and self.agreement.verdict == "wrong"):
            return "WRONG"
        return "FALLBACK" if self.timings.fused.fallbacks and self.part != "fallback" else None

    def row(self, kind: str) -> Row | None:
        return next((row for row in self.timings.rows if row.kind == kind), None) if self.timings else None

    def seconds(self, kind: str) -> float | None:
        row = self.row(kind)
        time = row.time(self.clock) if row else None
        return time.median if time else None

    def speedup_over(self, kind: str) -> float | None:
        return ratio(self.seconds(kind), self.seconds("fused"))

    def first_step_seconds(self, kind: str) -> float | None:
        """From nothing to the first gradients. torch.compile's capture is part of its first call."""
        row = self.row(kind)
        if row is None:
            return None
        return (row.compile_seconds or 0) + row.wall.median + (self.capture_seconds if kind == "fused" else 0)


@dataclass(frozen=True)
class Report(Stored):
    entries: tuple[Entry, ...] = ()

    def updated(self, entries: Iterable[Entry]) -> Report:
        """A row that was run again replaces the earlier one."""
        return Report(tuple({entry.key: entry for entry in (*self.entries, *entries)}.values()))

    def sections(self) -> list[list[Entry]]:
        """The entries that belong in one table: those of one part, dtype and size."""
        groups: dict[Hashable, list[Entry]] = {}
        for entry in sorted(
            self.entries, key=lambda e: (list(PARTS).index(e.part), e.dtype, e.size, e.name, e.backward)
        ):
            groups.setdefault((entry.part, entry.dtype, entry.size), []).append(entry)
        return list(groups.values())


def heading(section: list[Entry]) -> str:
    return f"{section[0].work} ({section[0].dtype}, {section[0].size})"


def origins(entries: Iterable[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.timings.origin for entry in entries if entry.timings))
