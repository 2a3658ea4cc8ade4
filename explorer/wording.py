"""How lists and sizes are written in sentences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

_MAX_LISTED = 6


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


def as_arguments(options: Mapping[str, object]) -> str:
    """`aggressive_fusion=True, max_fusion_size=128`"""
    return ", ".join(f"{name}={value}" for name, value in options.items())
