"""Two plans side by side: two sets of rules, two fusers on one program, or two versions of a model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from explorer.cost.change import Change, moves_in_words, places_in_words, time_in_words
from explorer.cost.change_text import lines_text, totals_text
from explorer.cost.differences import SIDES, Difference
from explorer.files import PathLike, write_text
from explorer.partition.grouping import Grouping
from explorer.results.timings import Timings
from explorer.trace.measured import Measured
from explorer.view.data.compared import Table, tables_of
from explorer.view.data.runs import measured_change, ran_alike

_CUTS_PRINTED, _CUTS_PRINTED_WITH_OPS = 3, 10


class Comparison(Change):
    """Made by `explorer.compare` and by `Plan.diff`, whose result prints on one line.

    seconds: measured wall time, if both plans were benchmarked in the same way.
    """

    def __init__(
        self,
        a: Grouping,
        b: Grouping,
        timings: tuple[Timings | None, Timings | None],
        *,
        traced: Sequence[Sequence[Measured]] = ((), ()),
        gpu: PathLike | None = None,
        is_brief: bool = False,
        names_ops: bool = False,
    ) -> None:
        super().__init__(a, b, gpu)
        before, after = self._timings = timings
        self.seconds: tuple[float, float] | None = None
        if before and after and ran_alike(before, after):
            self.seconds = before.fused.wall.median, after.fused.wall.median
        self._traced, self._is_brief, self._names_ops = traced, is_brief, names_ops

    def save_html(self, path: PathLike) -> Path:
        """Write one page that works offline."""
        from explorer.view.export.comparison import comparison_page

        return write_text(path, comparison_page(self, self._tables(), self._names_ops))

    def __repr__(self) -> str:
        if self._is_brief:
            return ", ".join(filter(None, [time_in_words(self), moves_in_words(self), measured_change(*self._timings)]))
        titles = (f"{side}: {each.name} {each.title}" for side, each in zip(SIDES, self.groupings, strict=True))
        shown = self.differences[: _CUTS_PRINTED_WITH_OPS if self._names_ops else _CUTS_PRINTED]
        cuts = [places_in_words(self), *map(repr if self._names_ops else Difference.brief, shown)]
        if rest := len(self.differences) - len(shown):
            cuts.append(f"And {rest:,} more, in .differences.")
        tables = (totals_text(*table) for table in self._tables())
        lines = lines_text(self.lines, ops=self._names_ops, rest_in=".lines")
        return "\n\n".join([*tables, "\n".join(titles), lines, "\n".join(cuts)])

    def _repr_html_(self) -> str | None:
        from explorer.view.export.comparison import comparison_html

        return None if self._is_brief else comparison_html(self, self._tables(), self._names_ops)

    def _tables(self) -> list[Table]:
        return tables_of(self, self._timings, self._traced)
