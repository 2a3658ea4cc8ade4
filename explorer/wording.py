"""How lists and sizes are written in sentences."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

_MAX_LISTED = 6
WIDTH = 110  # of printed text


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
    """A paragraph with a hanging indent. A long word, such as a path, stays whole."""
    return textwrap.fill(
        text, WIDTH, initial_indent=opening, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def aligned(rows: Sequence[Sequence[str]], sides: str, notes: Sequence[Sequence[str]] = ()) -> list[str]:
    """Indented lines in columns, each set to the side that its "<" or ">" gives.

    The last cell wraps. notes: for each row, lines to put under that cell, which are cut short instead.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    indent, lines = " " * (sum(widths[:-1]) + 2 * len(widths) + 2), []
    for row, under in zip(rows, notes or [()] * len(rows), strict=True):
        opening = "".join(f"  {cell:{side}{width}}" for cell, side, width in zip(row[:-1], sides, widths, strict=False))
        lines.append(wrapped(f"{row[-1]:{sides[-1]}{widths[-1]}}", f"{opening}  ", indent) or opening)
        for note in (indent + note for note in under if note):
            lines.append(note if len(note) <= WIDTH else f"{note[: WIDTH - 3]}...")
    return lines


def as_arguments(options: Mapping[str, object]) -> str:
    """`aggressive_fusion=True, max_fusion_size=128`"""
    return ", ".join(f"{name}={value}" for name, value in options.items())
