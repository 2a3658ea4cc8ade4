"""Two plans side by side: two fusers on one program, or two versions of a model."""

from __future__ import annotations

from pathlib import Path

from explorer.cost.differences import SIDES, change_in, differences
from explorer.errors import ExplorerError
from explorer.files import PathLike, write_text
from explorer.plan import Plan
from explorer.wording import counted

_MAX_PRINTED = 10


class Comparison:
    """Made by `explorer.compare`. `kernels` counts groups, `bytes` is predicted, and each is (a, b)."""

    def __init__(self, a: Plan, b: Plan) -> None:
        self._groupings = a._grouping, b._grouping
        self.kernels = len(a.groups()), len(b.groups())
        self.bytes = a.traffic().fused, b.traffic().fused
        self.differences = differences(*self._groupings)

    def save_html(self, path: PathLike) -> Path:
        """Write one page that works offline."""
        from explorer.view.export.comparison import comparison_page

        return write_text(path, comparison_page(self._groupings, self._summary(), self.differences))

    def __repr__(self) -> str:
        titles = (f"{side}: {each.name} {each.title}" for side, each in zip(SIDES, self._groupings, strict=True))
        rest = len(self.differences) - _MAX_PRINTED
        parts = ["\n".join([*titles, self._summary()]), *map(repr, self.differences[:_MAX_PRINTED])]
        return "\n\n".join(parts + [f"and {rest:,} more, in .differences"] * (rest > 0))

    def _repr_html_(self) -> str:
        from explorer.view.export.comparison import comparison_html

        return comparison_html(self._groupings, self._summary(), self.differences)

    def _summary(self) -> str:
        places = sum(each.count for each in self.differences)
        verdict = f"They differ in {counted(places, 'place')}" if places else "They cut in the same places"
        return f"{verdict}: {change_in(self.kernels, self.bytes)}."


def compare(a: Plan, b: Plan) -> Comparison:
    """Where two plans cut differently, and what that changes. Ops are matched by module and source line."""
    for plan in (a, b):
        if not isinstance(plan, Plan):
            raise ExplorerError(
                f"compare takes two plans, from program.partition() or program.inductor(), not {type(plan).__name__}."
            )
    return Comparison(a, b)
