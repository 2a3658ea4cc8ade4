"""Two plans side by side: two sets of rules, two fusers on one program, or two versions of a model."""

from __future__ import annotations

from pathlib import Path

from explorer.cost.change import Change, moves_in_words, places_in_words
from explorer.cost.differences import SIDES
from explorer.files import PathLike, write_text
from explorer.partition.grouping import Grouping
from explorer.results.timings import Timings
from explorer.view.data.runs import measured_change, ran_alike

_MAX_PRINTED = 10


class Comparison(Change):
    """Made by `explorer.compare` and by `Plan.diff`, whose result prints on one line.

    seconds: measured wall time, if both plans were benchmarked in the same way.
    """

    def __init__(
        self, a: Grouping, b: Grouping, timings: tuple[Timings | None, Timings | None], is_brief: bool
    ) -> None:
        super().__init__(a, b)
        before, after = self._timings = timings
        self.seconds: tuple[float, float] | None = None
        if before and after and ran_alike(before, after):
            self.seconds = before.fused.wall.median, after.fused.wall.median
        self._is_brief = is_brief

    def save_html(self, path: PathLike) -> Path:
        """Write one page that works offline."""
        from explorer.view.export.comparison import comparison_page

        return write_text(path, comparison_page(self.groupings, places_in_words(self), self.differences))

    def __repr__(self) -> str:
        if self._is_brief:
            return ", ".join(filter(None, [moves_in_words(self), measured_change(*self._timings)]))
        titles = (f"{side}: {each.name} {each.title}" for side, each in zip(SIDES, self.groupings, strict=True))
        parts = ["\n".join([*titles, places_in_words(self)]), *map(repr, self.differences[:_MAX_PRINTED])]
        if (rest := len(self.differences) - _MAX_PRINTED) > 0:
            parts.append(f"and {rest:,} more, in .differences")
        return "\n\n".join(parts)

    def _repr_html_(self) -> str | None:
        from explorer.view.export.comparison import comparison_html

        return None if self._is_brief else comparison_html(self.groupings, places_in_words(self), self.differences)
