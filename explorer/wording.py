"""How lists and sizes are written in sentences."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

_MAX_LISTED = 6
WIDTH = 110  # of printed text
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:[µm]?s|[kMGTP]?B)\b)")


def listed(words: Iterable[str]) -> str:
    """`a, b and c`, cut short if there are many."""
    words = list(words)
    if len(words) > _MAX_LISTED:
        words[_MAX_LISTED - 1 :] = [f"{len(words) - _MAX_LISTED + 1:,} more"]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def tallied(words: Iterable[str]) -> str:
    """`mul ×2 and add`"""
    return listed(word if count == 1 else f"{word} ×{count}" for word, count in Counter(words).items())


def arrows(names: Iterable[str]) -> str:
    """`a → b → c`, without the middle of a long path."""
    names = list(names)
    if len(names) > _MAX_LISTED + 2:
        names[3:-3] = [f"({len(names) - 6:,} more)"]
    return " → ".join(names)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def partition_names(ids: Iterable[int]) -> str:
    return listed(f"P{id_}" for id_ in ids)


def format_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if abs(value) < 999.5 else f"{value:,.0f} {units[-1]}"


def wrapped(text: str, opening: str = "", indent: str = "   ") -> str:
    """A paragraph with a hanging indent. A long word, such as a path, stays whole, and so does a time or a size."""
    wrapper = textwrap.TextWrapper(WIDTH, opening, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(_BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", text)).replace("\N{NO-BREAK SPACE}", " ")


def aligned(rows: Sequence[Sequence[str]], sides: str, notes: Sequence[Sequence[str]] = ()) -> list[str]:
    """Indented rows in columns, each set to the side that its "<" or ">" gives. The last column wraps.

    notes: for each row, what to put under its last cell. The first is code, which is cut short and not wrapped.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    indent, lines = " " * (sum(widths) + 2 * len(widths) + 4), []
    for (*cells, last), under in zip(rows, notes or [()] * len(rows), strict=True):
        opening = "".join(f"  {cell:{side}{width}}" for cell, side, width in zip(cells, sides, widths, strict=True))
        lines.append(wrapped(last, f"{opening}  ", indent) or opening)
        if under and under[0]:
            code = indent + under[0]
            lines.append(code if len(code) <= WIDTH else f"{code[: WIDTH - 3]}...")
        lines += (wrapped(note, indent, f"{indent}  ") for note in under[1:])
    return lines


def as_arguments(options: Mapping[str, object]) -> str:
    """`aggressive_fusion=True, max_fusion_size=128`"""
    return ", ".join(f"{name}={value}" for name, value in options.items())
