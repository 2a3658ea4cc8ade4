"""Whether a step fits on a card, in words."""

from __future__ import annotations

from explorer.cost.memory_use import MemoryUse
from explorer.graph.cards import Card
from explorer.wording import format_bytes

_CONTEXT_BYTES = 1 << 30  # the driver's own, and the CUDA context with its kernels
_FRAGMENTED_SHARE = 0.05


def room_on(card: Card) -> int:
    """The bytes that tensors can count on."""
    return int(card.memory * (1 - _FRAGMENTED_SHARE)) - _CONTEXT_BYTES


def margin_on(card: Card) -> str:
    spare = format_bytes(card.memory - room_on(card))
    return f"{spare} of the {card}'s {format_bytes(card.memory)} is left for the CUDA context and fragmentation"


def fit_notes(card: Card, eager: MemoryUse, plan: MemoryUse) -> list[str]:
    """A sentence for each side that is too large, with the batch that is not. One serves for both if it can."""
    verdicts = {"In eager it": _verdict(card, eager), "Under this plan it": _verdict(card, plan)}
    if len(set(verdicts.values())) == 1:
        verdicts = {"It": verdicts["In eager it"]}
    return [f"{subject} {verdict}" for subject, verdict in verdicts.items() if verdict]


def _verdict(card: Card, use: MemoryUse) -> str | None:
    peak, room = use.peak_bytes, room_on(card)
    if peak <= room:
        return None
    verdict = f"would not fit in the {card}'s {format_bytes(card.memory)}"
    if peak <= card.memory:
        verdict = f"may not fit in the {card}'s {format_bytes(card.memory)}, beside the CUDA context and fragmentation"
    largest = use.largest_batch(room)
    if largest is None:
        return f"{verdict}."
    return f"{verdict}. A batch of {largest:,} would." if largest else f"{verdict}, even with a batch of 1."
