"""One text for every batch size, from the texts for a few."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

_NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)(?![\w.])")
_ROUNDING = 2e-7  # a reciprocal has been through float32


def in_terms_of_batch(texts: Mapping[int, str]) -> str | None:
    """From three sizes or more. None unless the texts differ only in numbers, each of which follows a formula."""
    pieces = [_NUMBER.split(text) for text in texts.values()]
    if any(each[::2] != pieces[0][::2] for each in pieces):
        return None
    written = [
        alike[0] if len(set(alike)) == 1 else _formula(dict(zip(texts, alike, strict=True)))
        for alike in zip(*pieces, strict=True)
    ]
    return None if None in written else "".join(filter(None, written))


def line_through(values: Mapping[int, float], tolerance: float = 0) -> tuple[int, int] | None:
    """The whole slope and offset that give each batch size its value."""
    low, high = min(values), max(values)
    slope = round((values[high] - values[low]) / (high - low))
    for offset in (0, round(values[low] - slope * low)):
        if slope and all(math.isclose(slope * n + offset, value, rel_tol=tolerance) for n, value in values.items()):
            return slope, offset
    return None


def _formula(written: Mapping[int, str]) -> str | None:
    if all(text.lstrip("-").isdecimal() for text in written.values()):
        return _count({batch: int(text) for batch, text in written.items()}, 0)
    values = {batch: float(text) for batch, text in written.items()}
    if count := _count(values, 1e-12):
        return f"float({count})"
    if 0 in values.values():
        return None
    for numerator in (1, 2):  # a mean, and the gradient of a mean of squares
        if count := _count({batch: numerator / value for batch, value in values.items()}, _ROUNDING):
            return f"{numerator} / ({count})"
    if 1 not in values.values() and (count := _count({n: v / (v - 1) for n, v in values.items()}, _ROUNDING)):
        return f"({count}) / ({count} - 1)"  # the correction of a running variance
    return None


def _count(values: Mapping[int, float], tolerance: float) -> str | None:
    for term, power in (("batch", 1), ("batch**2", 2)):
        if line := line_through({batch**power: value for batch, value in values.items()}, tolerance):
            slope, offset = line
            return f"{slope} * " * (slope != 1) + term + f" {'-' if offset < 0 else '+'} {abs(offset)}" * bool(offset)
    return None
