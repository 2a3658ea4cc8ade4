"""A step's costliest lines, as the command line prints them and as --json has them."""

from __future__ import annotations

import os
from typing import Any

from explorer.cost.line_changes import LineCost
from explorer.cost.line_words import ops_in_words, place_with_shares
from explorer.cost.lines import Line, Seconds
from explorer.graph.modules import merged_modules
from explorer.graph.origin import Origin
from explorer.trace.measured import Measured
from explorer.wording import aligned, counted, format_seconds

LINES_SHOWN = 8
_WORTH_A_ROW = 0.01  # of the kernel time


class LineTable:
    """`is_eager` says which of its times is the script's own. Paths are relative to `folder` where they lie in it."""

    def __init__(self, lines: list[Line], measured: Measured | None, folder: str, *, is_eager: bool, ops: bool) -> None:
        self._is_eager, self._names_ops, self._measured = is_eager, ops, measured
        self._lines = sorted(lines, key=lambda line: -self._own(line).total)
        self._costs = {line: LineCost.of(line, eager=is_eager, folder=folder) for line in lines}
        self._timed = {line.origin: line.seconds for line in measured.lines} if measured else {}

    def text(self) -> str:
        whole = sum(self._own(line).total for line in self._lines)
        if not whole:
            return "No line launches a kernel."
        # A line may cost far more than was predicted, and that is what a trace is read for.
        sizes = {line: max(self._own(line).total, self._timed.get(line.origin, 0)) for line in self._lines}
        by_size = sorted(sizes, key=lambda line: -sizes[line])
        shown = [line for line in by_size[:LINES_SHOWN] if sizes[line] >= _WORTH_A_ROW * whole] or by_size[:1]
        heads = ["eager", "share", "this plan"] if self._is_eager else ["this plan", "share", "eager"]
        if self._measured:
            heads.append("measured")
        rows, notes = [[*heads, ""]], [list[str]()]
        for line in shown:
            cost = self._costs[line]
            rows.append([*self._cells([line], whole), self._place(line)])
            notes.append([cost.text, *ops_in_words(cost.ops if self._names_ops else {})])
        if rest := by_size[len(shown) :]:
            rows.append([*self._cells(rest, whole), f"{counted(len(rest), 'more line')}, in --json"])
            notes.append([])
        return "\n".join(["The costliest lines, by predicted kernel time:", *aligned(rows, ">" * len(heads), notes)])

    def to_list(self) -> list[dict[str, Any]]:
        entries = []
        for line in self._lines:
            cost, own = self._costs[line], self._own(line)
            entry = {"source": cost.source, **place_in_full(line.origin), "text": cost.text}
            entry |= {"modules": list(self._modules(line)), "seconds": own.total, **own._asdict()}
            entry |= {"eager": line.eager.total, "plan": line.plan.total, "by_module": cost.by_module}
            if self._measured:
                entry["measured"] = self._timed.get(line.origin)
            if self._names_ops:
                entry["ops"] = cost.ops
            entries.append(entry)
        return entries

    def _own(self, line: Line) -> Seconds:
        return line.eager if self._is_eager else line.plan

    def _modules(self, line: Line) -> dict[str, float]:
        """The seconds of each, with repeated layers merged, and the costliest first."""
        by_module = self._costs[line].by_module
        seconds = {name: sum(by_module[each] for each in own) for name, own in merged_modules(by_module).items()}
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))

    def _place(self, line: Line) -> str:
        cost = self._costs[line]
        shares = {name: seconds / cost.seconds for name, seconds in self._modules(line).items() if seconds}
        return place_with_shares(cost.source, shares)

    def _cells(self, lines: list[Line], whole: float) -> list[str]:
        own = sum(self._own(line).total for line in lines)
        other = sum((line.plan if self._is_eager else line.eager).total for line in lines)
        cells = [_time(own), f"{own / whole:.0%}", _time(other)]
        if self._measured:
            cells.append(_time(sum(self._timed.get(line.origin, 0) for line in lines)))
        return cells


def place_in_full(origin: Origin | None) -> dict[str, Any]:
    """A line's entries in --json."""
    return {"file": os.path.abspath(origin.file), "line": origin.line} if origin else {"file": "", "line": 0}


def _time(seconds: float) -> str:
    return format_seconds(seconds) if seconds else "-"
