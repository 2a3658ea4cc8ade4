"""A change in a step's cost as plain text, for `compare` and for the command line's baseline."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from explorer.cost.line_changes import LineChange, largest
from explorer.cost.line_words import ops_in_words
from explorer.cost.totals import Total
from explorer.wording import aligned, counted, wrapped

LINES_SHOWN = 8
WHERE, NOWHERE = "Where the predicted kernel time changed", "No line's predicted kernel time changed."


def totals_text(title: str, totals: Iterable[Total]) -> str:
    return "\n".join([wrapped(title), *aligned([total.cells() for total in totals], "<>")])


def lines_text(changes: Sequence[LineChange], *, ops: bool, rest_in: str) -> str:
    """`rest_in` says where to find the lines that are left out."""
    if not changes:
        return NOWHERE
    shown = largest(changes, LINES_SHOWN)
    rows = [[each.total.step, each.total.cells()[1], each.place] for each in shown]
    notes = [[each.text, *ops_in_words(each.ops if ops else {})] for each in shown]
    lines = [f"{WHERE}:", *aligned(rows, ">>", notes)]
    if len(changes) > len(shown):
        lines.append(f"And {rest_of(changes, shown)}, in {rest_in}.")
    return "\n".join(lines)


def rest_of(changes: Sequence[LineChange], shown: Sequence[LineChange]) -> str:
    """`3 smaller changes with +2 µs in all`"""
    rest = changes[len(shown) :]
    total = Total("", sum(each.seconds[0] for each in rest), sum(each.seconds[1] for each in rest))
    return f"{counted(len(rest), 'smaller change')} with {total.step} in all"
