"""Finds the kernels that took far longer than their bytes, or their arithmetic, allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from explorer.cost.lines import Share
from explorer.cost.pricing import Priced, Pricing
from explorer.wording import counted, format_bytes, format_seconds

TIMES_SLOWER = 4
_LEAST_LOST = 10e-6  # by one run of a kernel. Any takes a few microseconds, however little it moves


@dataclass(frozen=True)
class Slow:
    """The runs of one op or kernel at one line. `seconds`, `bytes` and `allowed` are sums over its `calls`.

    allowed: the time of its bytes at the card's bandwidth, or of a library's arithmetic if that is longer.
    """

    name: str
    source: str
    graph: str
    ops: tuple[str, ...]
    calls: int
    seconds: float
    bytes: int
    allowed: float

    def __str__(self) -> str:
        return (
            f"{self.name} at {self.source} ({counted(self.calls, 'call')}) takes {format_seconds(self.seconds)} for "
            f"{format_bytes(self.bytes)}, which is {self.seconds / self.allowed:,.0f} times what the card allows"
        )


def slow_kernels(shares: Iterable[tuple[str, Share]], pricing: Pricing) -> list[Slow]:
    """Most time lost first. Each measured share comes with its kernel's name, and `pricing` is for the trace's card."""
    found: dict[tuple[str, str], list[tuple[Share, float]]] = defaultdict(list)
    for name, share in shares:
        seconds, allowed = share.priced.seconds, _allowed(share.priced, pricing)
        is_far = allowed and seconds > max(TIMES_SLOWER * allowed, allowed + _LEAST_LOST)
        if is_far and not _is_usual_for_library(share.priced, pricing):
            found[name, share.origin.path if share.origin else "no source line"].append((share, allowed))
    slow = [
        Slow(
            name,
            source,
            own[0][0].group.graph,
            tuple(op for share, _ in own if share.group.graph == own[0][0].group.graph for op in share.ops),
            sum(share.calls for share, _ in own),
            sum(share.priced.seconds * share.calls for share, _ in own),
            sum(share.group.bytes * share.calls for share, _ in own),
            sum(allowed * share.calls for share, allowed in own),
        )
        for (name, source), own in found.items()
    ]
    return sorted(slow, key=lambda each: each.allowed - each.seconds)


def _is_usual_for_library(priced: Priced, pricing: Pricing) -> bool:
    """Attention, say, is always well short of the data sheet. A kernel that is ten times short is never usual."""
    if priced.group.kind in ("fused", "eager"):
        return False
    return priced.seconds < min(2 * pricing.seconds(priced.subject), 10 * _allowed(priced, pricing))


def _allowed(priced: Priced, pricing: Pricing) -> float:
    """It is 0 for an op whose cost we do not know."""
    if priced.unpriced:
        return 0.0
    memory = priced.group.bytes / pricing.calibration.card.bandwidth
    if priced.group.kind in ("fused", "eager"):
        return memory
    return max(memory, sum(work.compute for work in pricing.work(priced.subject)))
