"""Timings at a range of sizes, and the regimes that they show."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from explorer.errors import choice
from explorer.results import tables
from explorer.results.storage import Stored
from explorer.results.timings import Timings
from explorer.results.values import KINDS, Hardware, Provenance, Regimes, Row, origin_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOSTLY_OVERHEAD = 3  # times what the work alone would take
_STEEP = 0.7  # the least power of the size that counts as growing with it


@dataclass(frozen=True)
class SweepPoint:
    size: int
    timings: Timings


@dataclass(frozen=True, repr=False)
class Sweep(Stored):
    points: tuple[SweepPoint, ...]  # by increasing size
    skipped: tuple[str, ...] = ()  # why each missing size is missing
    axis: str = "size"  # what the size is the size of

    def __post_init__(self) -> None:
        sizes = [0, *self.sizes]
        if not self.points or any(a >= b for a, b in itertools.pairwise(sizes)):
            raise ValueError("the sizes must be positive and increasing")

    @property
    def sizes(self) -> list[int]:
        return [point.size for point in self.points]

    @property
    def hardware(self) -> Hardware:
        return self.points[0].timings.hardware

    @property
    def provenance(self) -> Provenance:
        return self.points[0].timings.provenance

    @property
    def subject(self) -> str:
        largest = self.points[-1]
        return f"{largest.timings.subject}, at size {largest.size} and below"

    @property
    def origin(self) -> str:
        rows = [replace(row, label=f"size {size}") for size, row in self.series().items()]
        return origin_of(self.points[-1].timings, rows)

    @property
    def notes(self) -> list[str]:
        """Wrong results, fallbacks, doubts and skipped sizes."""
        found = [
            f"{note} (size {point.size})" for point in self.points for note in tables.warnings_for(point.timings.rows)
        ]
        doubts = dict.fromkeys(note for point in self.points for note in point.timings.notes)
        return [*found, *doubts, *self.skipped]

    def series(self, kind: str = "fused") -> dict[int, Row]:
        """By size, the rows of one kind: "eager", "fused" or "torch.compile"."""
        kind = choice("kind", kind, KINDS)
        return {point.size: row for point in self.points for row in point.timings.rows if row.kind == kind}

    def regimes(self, kind: str = "fused") -> Regimes | None:
        """None unless the small sizes are mostly overhead, and wall time grows with the size at the large end."""
        times = [(size, row.wall.median) for size, row in self.series(kind).items()]
        if len(times) < 2:
            return None
        (before, earlier), (largest, last) = times[-2:]
        rate = min(seconds / size for size, seconds in times)  # overhead and noise can only add to it
        launches = [seconds for size, seconds in times if seconds > _MOSTLY_OVERHEAD * rate * size and size < largest]
        if not launches or math.log(last / earlier) < _STEEP * math.log(largest / before):
            return None
        return Regimes(statistics.median_low(launches), rate)

    def plot(self, *, dark: bool = False) -> Figure:
        from explorer.results.plots.sweep import plot_sweep

        by_size = {point.size: point.timings for point in self.points}
        return plot_sweep(by_size, self.regimes(), (self.subject, self.origin, self.axis), self.notes, dark=dark)

    def _table(self) -> tables.Table:
        records = [
            {
                "size": str(point.size),
                "inputs": point.timings.inputs,
                **{row.kind: str(row.wall) for row in point.timings.rows},
                "speed-up": tables.times(point.timings.speedup()),
                "kernel speed-up": tables.times(point.timings.speedup(clock="kernel")),
                "error": str(point.timings.fused.agreement or ""),
                "note": ", ".join(filter(None, map(tables.marks, point.timings.rows))),
            }
            for point in self.points
        ]
        notes = [
            f"{kind.capitalize()} is launch-bound, at {tables.duration(found.launch_seconds)} a call, "
            f"up to a size of about {found.crossing:,.0f}."
            for kind in KINDS[:2]
            if (found := self.regimes(kind))
        ]
        notes += tables.bridge_notes(self.series().values())
        return tables.Table([self.subject, self.origin], records, [*self.notes, *notes, "Wall time per call."])

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()
