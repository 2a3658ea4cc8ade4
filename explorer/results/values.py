"""What a benchmark found. Times are in seconds and sizes in bytes."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from explorer.errors import ExplorerError, choice
from explorer.results.migration import counts_eager_partitions
from explorer.wording import format_seconds, listed

Provenance = Literal["measured", "recorded", "measured and recorded"]
KINDS = ("eager", "fused", "torch.compile")
_PLANNERS = {"fused": "our", "torch.compile": "Inductor's"}
CLOCKS = ("wall", "kernel")
SMALLEST_DIFFERENCE = 0.02  # two runs of the same code differ by this much, however tight each is
_NOISY = 0.5  # of the median, between the quartiles
NOISY_NOTE = f"UNRELIABLE: wall time varied by more than ±{_NOISY / 2:.0%}. Something else may be using this machine."


@dataclass(frozen=True)
class Stat:
    """The median of `count` samples, between their first and third quartile."""

    median: float
    low: float
    high: float
    count: int

    def __post_init__(self) -> None:
        if not self.low <= self.median <= self.high:
            raise ValueError("a median lies outside its quartiles")

    @classmethod
    def of(cls, samples: Iterable[float]) -> Stat:
        values = list(samples)
        median = statistics.median(values)
        low, _, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
        return cls(median, min(low, median), max(high, median), len(values))

    @property
    def spread(self) -> float:
        return self.high - self.low

    def ties_with(self, other: Stat) -> bool:
        overlap = self.low <= other.high and other.low <= self.high
        return overlap or abs(self.median - other.median) <= SMALLEST_DIFFERENCE * min(self.median, other.median)

    def __str__(self) -> str:
        noise = f" ±{self.spread / 2 / self.median:.0%}" if self.median else ""
        return format_seconds(self.median) + noise


@dataclass(frozen=True)
class TimedKernel:
    """One launch on the GPU. `start` counts from the first kernel of the call."""

    name: str
    start: float
    seconds: float

    @property
    def scheduler(self) -> str | None:
        """The nvFuser scheduler that made it, such as "pointwise"."""
        match = re.search(r"nvfuser_([a-z_]+?)_f\d+", self.name)
        return match[1] if match else None


@dataclass(frozen=True)
class Agreement:
    """Results against eager's. `error` is ‖result − eager‖ / ‖eager‖: the largest of `errors`, or a wrong tensor's."""

    verdict: Literal["match", "wrong", "not compared"]
    error: float | None
    tolerance: float
    detail: str  # a sentence on what was compared, and where the error is largest
    errors: dict[str, float] = field(default_factory=dict)  # over all "outputs", "gradients" and "updates" together

    def __str__(self) -> str:
        error = "" if self.error is None else f"{self.error:.1e}" if self.error else "0"
        return {"match": error, "wrong": f"WRONG {error}".strip(), "not compared": "not compared"}[self.verdict]


@dataclass(frozen=True)
class PartitionTiming:
    """One partition, timed where it runs in the program: by its kernels on a GPU, by the clock on a CPU."""

    graph: str
    id: int
    ops: tuple[str, ...]
    status: str  # "fused", "fallback", "eager", or "waiting" if it never ran
    bytes: int
    seconds: float | None = None
    eager_seconds: float | None = None
    kernels: tuple[TimedKernel, ...] = ()
    eager_kernel_count: int | None = None
    bandwidth_share: float | None = None
    compile_seconds: float | None = None
    error: str | None = None
    repro: str | None = None  # for a fallback
    tuning: str | None = None
    cuda_source: str | None = None

    @property
    def name(self) -> str:
        return f"{self.graph} P{self.id}"

    @property
    def ran_eagerly(self) -> bool:
        """After a failure, or because tuning chose so. A partition of views alone has no kernel either way."""
        return self.status == "fallback" or (self.status == "eager" and self.tuning is not None)

    @property
    def speedup(self) -> float | None:
        return ratio(self.eager_seconds, self.seconds)


@dataclass(frozen=True)
class OpTiming:
    """An op that runs outside the partitions, timed as they are."""

    graph: str
    name: str
    seconds: float


@dataclass(frozen=True)
class Baseline:
    """Eager's times in the run that measured a row."""

    wall: Stat
    kernel: Stat | None

    def time(self, clock: str) -> Stat | None:
        return self.wall if choice("clock", clock, CLOCKS) == "wall" else self.kernel


@dataclass(frozen=True)
class Row:
    """One way to run the program. Kernel time, kernel count and timeline exist on a GPU only.

    `label` is the executor and its setting, and is what a file holds. Tables and plots show `name`.
    """

    label: str
    kind: Literal["eager", "fused", "torch.compile"]
    executor: str
    wall: Stat
    executor_reason: str = ""
    rules: dict[str, Any] | None = None  # as in `Plan.to_dict`
    options: dict[str, Any] | None = None
    kernel: Stat | None = None
    kernel_count: int | None = None
    compile_seconds: float | None = None
    agreement: Agreement | None = None  # None for eager
    predicted_bytes: int | None = None
    timeline: tuple[TimedKernel, ...] = ()
    partitions: tuple[PartitionTiming, ...] = ()
    same_plan: tuple[str, ...] = ()  # in a ranking, the other settings that give these partitions
    grouping: str | None = None  # the digest of what ran
    baseline: Baseline | None = None  # filled in by `Measurement`
    bridge: str | None = None  # whether nvFuser ran through bridge.cpp
    ops: tuple[OpTiming, ...] = ()
    peak_bytes: int | None = None  # the most that a step allocates on a GPU

    def __post_init__(self) -> None:
        if not self.wall.median:
            raise ValueError("a wall time is zero")

    @property
    def name(self) -> str:
        """The label, after whose plan it ran. Inductor is both a planner and one of the executors of our plans."""
        if self.kind == "eager":
            return self.label
        return f"{_PLANNERS[self.kind]} plan via {self.label}"

    @property
    def error(self) -> float | None:
        return self.agreement.error if self.agreement else None

    @property
    def is_wrong(self) -> bool:
        return self.agreement is not None and self.agreement.verdict == "wrong"

    @property
    def fallbacks(self) -> tuple[PartitionTiming, ...]:
        return tuple(partition for partition in self.partitions if partition.status == "fallback")

    @property
    def has_prediction(self) -> bool:
        """Whether `predicted_bytes` describes what ran. It does not for a row that fused nothing."""
        is_stale = not counts_eager_partitions(self.grouping) and any(each.ran_eagerly for each in self.partitions)
        fuses = self.executor != "aten" and any(partition.status == "fused" for partition in self.partitions)
        return self.kind == "eager" or (fuses and not is_stale)

    def time(self, clock: str) -> Stat | None:
        return Baseline(self.wall, self.kernel).time(clock)


@dataclass(frozen=True)
class Hardware:
    device: str  # "cuda" or "cpu"
    name: str
    versions: dict[str, str] = field(default_factory=dict)
    bandwidth: float | None = field(default=None, compare=False)  # of a large copy on this GPU, read plus written

    def __str__(self) -> str:
        return self.name if self.device == "cuda" else f"{self.device.upper()}: {self.name}"

    def in_full(self) -> str:
        return ", ".join([str(self), *(f"{name} {version}" for name, version in self.versions.items())])


@dataclass(frozen=True, repr=False)
class Measurement:
    """All that tables and plots read of `Timings`."""

    rows: tuple[Row, ...]
    hardware: Hardware
    provenance: Provenance = "measured"
    program: str = ""
    inputs: str = ""
    backward: bool = False  # whether each call ran forward and backward
    fingerprint: str = ""  # of the captured graphs
    date: str = ""
    floor_bytes: int | None = None
    is_ranking: bool = False
    notes: tuple[str, ...] = ()  # what else went wrong, or makes these figures doubtful

    def __post_init__(self) -> None:
        if not self.rows or self.rows[0].kind != "eager":
            raise ValueError("the first row must be eager's")
        rows = (row if row.kind == "eager" else replace(row, baseline=baseline_of(self, row)) for row in self.rows)
        object.__setattr__(self, "rows", tuple(rows))

    def __getitem__(self, key: int | str) -> Row:
        if not isinstance(key, str):
            return self.rows[key]
        by_label = {row.label.lower(): row for row in self.rows}
        by_name = {row.name.lower(): row for row in self.rows}
        return by_name.get(key.strip().lower()) or by_label[choice("row", key, by_label)]

    @property
    def eager(self) -> Row:
        return self.rows[0]

    @property
    def fused(self) -> Row:
        """The setting that was run last, or the winner of a ranking."""
        rows = [row for _, row in reversed(self.ranking())] if self.is_ranking else self.rows
        for row in reversed(rows):
            if row.kind == "fused" or row.grouping:  # Inductor's plan runs as torch.compile
                return row
        raise ExplorerError("These timings have no fused row.")

    @property
    def floor_seconds(self) -> float | None:
        """The time to read the inputs and write the outputs once, at the bandwidth measured on this GPU."""
        return ratio(self.floor_bytes, self.hardware.bandwidth)

    def speedup(self, row: Row | None = None, clock: str = "wall") -> float | None:
        """The median time of its own run's eager over that of `row`, by default the fused one."""
        row = row or self.fused
        eager, other = baseline_of(self, row).time(clock), row.time(clock)
        return ratio(eager.median, other.median) if eager and other else None

    def predicted_speedup(self, row: Row | None = None) -> float | None:
        """What the speed-up would be if only memory traffic took time. None for a row that fused nothing."""
        row = row or self.fused
        return ratio(self.eager.predicted_bytes, row.predicted_bytes) if row.has_prediction else None

    def ranking(self, clock: str = "wall") -> list[tuple[int | None, Row]]:
        """Fastest first. Rows within the noise of a place's fastest row share that place. Wrong ones get none."""
        timed = [(time, row) for row in self.rows if (time := row.time(clock))]
        if not timed:
            raise ExplorerError(f"There is no kernel time in timings from {self.hardware}. Rank by wall time.")
        places: list[tuple[int | None, Row]] = []
        leader, place = None, 0
        for time, row in sorted(timed, key=lambda pair: (pair[1].is_wrong, pair[0].median)):
            if leader is None or not time.ties_with(leader):
                leader, place = time, len(places) + 1
            places.append((None if row.is_wrong else place, row))
        return places

    @property
    def subject(self) -> str:
        return f"{self.program}({self.inputs}), {'forward + backward' if self.backward else 'forward'}"

    @property
    def origin(self) -> str:
        """Executor, hardware, provenance and the use of nvFuser's bridge, in one line."""
        return origin_of(self, self.rows)


@dataclass(frozen=True)
class Regimes:
    """A call takes `launch_seconds` while it is small, and `seconds_per_size` times its size once it is large."""

    launch_seconds: float
    seconds_per_size: float

    @property
    def crossing(self) -> float:
        """The size at which the two are equal."""
        return self.launch_seconds / self.seconds_per_size


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def baseline_of(measured: Measurement, row: Row) -> Baseline:
    """The eager that was timed beside `row`. Machines drift, so no other run's eager may stand in for it."""
    eager = row if row.kind == "eager" else measured.eager
    return row.baseline or Baseline(eager.wall, eager.kernel)


def has_other_eager(measured: Measurement, row: Row) -> bool:
    """Whether `row` was merged in from a run whose eager is not the first row."""
    return row.kind != "eager" and baseline_of(measured, row) != baseline_of(measured, measured.eager)


def origin_of(measured: Measurement, rows: Sequence[Row]) -> str:
    executors = ", ".join(dict.fromkeys(row.executor for row in rows if row.kind == "fused"))
    bridges: dict[str | None, list[str]] = {}
    for row in rows:
        if row.bridge or row.executor == "nvfuser":
            bridges.setdefault(row.bridge, []).append(row.label)
    said = [f"{text} ({listed(labels)})" if len(bridges) > 1 else text for text, labels in bridges.items() if text]
    parts = [
        executors and f"{executors} executor",
        str(measured.hardware),
        f"{measured.provenance} {measured.date}".strip(),
    ]
    return " · ".join(filter(None, [*parts, *said]))


def noise_notes(times: Iterable[Stat]) -> list[str]:
    return [NOISY_NOTE] if any(stat.spread > _NOISY * stat.median for stat in times) else []


def is_unreliable(measured: Measurement) -> bool:
    return any(note.startswith("UNRELIABLE") for note in measured.notes)


def notes_for_rows(measured: Measurement, rows: Sequence[Row]) -> tuple[str, ...]:
    """The notes that still hold once only these of its rows are left."""
    is_noisy = len(rows) == len(measured.rows) or noise_notes(row.wall for row in rows)
    return tuple(note for note in measured.notes if is_noisy or note != NOISY_NOTE)
