"""The card that a program is traced for, with how it was named."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from explorer.graph.cards import Card


@dataclass(frozen=True)
class Target(Card):
    """A card that is not there.

    calibration: the file that named it, whose rates price the program.
    is_dry: a dry run put the program on it, so the host's tensors stay there. If not, all are taken to be on it.
    """

    calibration: Path | None = None
    is_dry: bool = False


def is_dry(card: Card | None) -> bool:
    return isinstance(card, Target) and card.is_dry
