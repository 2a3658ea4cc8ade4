"""A benchmark's result as the user holds it: it merges, prints, plots and saves."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from explorer.errors import ExplorerError, choice
from explorer.results import tables
from explorer.results.storage import Stored
from explorer.results.values import KINDS, Measurement, Row, notes_for_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTS = ("timings", "timeline", "partitions", "ranking")


class Timings(Measurement, Stored):
    """Eager beside each setting that was run. Index it by position, label or name."""

    def merged(self, other: Timings) -> Timings:
        """The rows of both. Where both have a setting, `other`'s row is kept. Each keeps its speed-up."""
        if not isinstance(other, Timings):
            raise ExplorerError(f"merged takes timings, such as plan.benchmark(), not {type(other).__name__}.")
        if (self.fingerprint, self.backward) != (other.fingerprint, other.backward):
            raise ExplorerError(
                f"These timings are of different programs or inputs, and cannot share a baseline: "
                f"{self.subject} and {other.subject}."
            )
        if self.hardware != other.hardware:
            raise ExplorerError(
                f"These timings come from different hardware or versions, and cannot share a baseline: "
                f"{self.hardware.in_full()} and {other.hardware.in_full()}."
            )
        mixed = self.provenance != other.provenance
        older, newer = (_rows_marked(side) if mixed else side.rows for side in (self, other))
        labels = {row.label for row in newer}
        kept = [row for row in older if row.label not in labels]
        rows = [*kept, *newer]
        rows.sort(key=lambda row: (row.label != "eager", KINDS.index(row.kind)))
        # The older eager stays as the baseline of the rows that are kept.
        kept_notes = notes_for_rows(self, [self.eager, *(row for row in kept if row.kind != "eager")]) if kept else ()
        notes = tuple(dict.fromkeys(kept_notes + other.notes))
        provenance = "measured and recorded" if mixed else other.provenance
        return replace(other, rows=tuple(rows), provenance=provenance, is_ranking=False, notes=notes)

    def plot(self, kind: str | None = None, *, dark: bool = False) -> Figure:
        """A matplotlib figure: "timings", "timeline", "partitions" or "ranking"."""
        from explorer.results.plots import timeline, timings

        kind = choice("kind", kind or ("ranking" if self.is_ranking else "timings"), PLOTS)
        return getattr(timeline if kind == "timeline" else timings, f"plot_{kind}")(self, dark=dark)

    def partition_table(self, row: Row | None = None) -> tables.Table:
        """The partitions of `row`, by default the fused one, slowest first."""
        return tables.of_partitions(self, row or self.fused)

    def __repr__(self) -> str:
        return repr(tables.of_timings(self))

    def _repr_html_(self) -> str:
        return tables.of_timings(self)._repr_html_()


def _rows_marked(timings: Timings) -> tuple[Row, ...]:
    if timings.provenance != "recorded":
        return timings.rows
    return tuple(replace(row, label=f"{row.label} (recorded {timings.date})") for row in timings.rows)
