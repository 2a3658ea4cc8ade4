"""A step's time and memory before and after a change, in words."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from explorer.wording import format_bytes, format_seconds

NOTICEABLE = 0.005  # a smaller change is not worth a word


class Total(NamedTuple):
    """One figure of a step. `format` writes its values."""

    name: str
    before: float
    after: float
    format: Callable[[float], str] = format_seconds

    @property
    def growth(self) -> float:
        """0.25 for a quarter more."""
        if not self.before:
            return float("inf") if self.after else 0.0
        return self.after / self.before - 1

    @property
    def values(self) -> str:
        return f"{self.format(self.before)} → {self.format(self.after)}"

    @property
    def step(self) -> str:
        """`+1.2 ms`"""
        return f"{'+' if self.after > self.before else '−'}{self.format(abs(self.after - self.before))}"

    @property
    def change(self) -> str:
        """`+1.2 ms, +14%`, or from twice as much, `+1.2 ms, 4.7×`."""
        if abs(self.growth) < 1e-6:
            return "same"
        if abs(self.growth) < 0.0005:
            return "about the same"
        if not self.before:
            return self.step
        if self.growth >= 1:
            return f"{self.step}, {self.growth + 1:,.1f}×"
        return f"{self.step}, {self.growth:+.{0 if abs(self.growth) >= 0.1 else 1}%}".replace("-", "−")

    def cells(self) -> list[str]:
        return [self.name, f"{self.format(self.before)} → {self.format(self.after):>7}", self.change]


class Cost(NamedTuple):
    """What one way to run a step takes: seconds of wall and kernel time, and bytes at the peak."""

    wall: float
    kernel: float
    peak_bytes: int


class Totals(NamedTuple):
    wall: Total
    kernel: Total
    memory: Total

    @classmethod
    def of(cls, before: Cost, after: Cost) -> Totals:
        return cls(
            Total("wall time", before.wall, after.wall),
            Total("kernel time", before.kernel, after.kernel),
            Total("peak memory", before.peak_bytes, after.peak_bytes, format_bytes),
        )

    @property
    def verdict(self) -> str:
        """`slower, and needs less memory`"""
        speed = _worded(self.wall, "faster", "slower") or _worded(
            self.kernel, "as fast with less kernel time", "as fast with more kernel time"
        )
        return f"{speed or 'as fast'}, and needs {_worded(self.memory, 'less', 'more') or 'as much'} memory"


def _worded(total: Total, less: str, more: str) -> str:
    if abs(total.growth) < NOTICEABLE:
        return ""
    return more if total.growth > 0 else less
