"""One piece of advice, and the ranked list of them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from explorer.wording import format_seconds

LITTLE = 0.03  # of the call's time


@dataclass(frozen=True, repr=False)
class Advice:
    """`seconds` is the predicted gain for one call, of "kernel" or "wall" time as `clock` says.

    source: as in "model.py:12".
    numbers: how the change alters the results, or "" if it leaves them alone.
    graph, ops: where to look.
    """

    pattern: str
    text: str
    source: str
    seconds: float
    numbers: str = ""
    clock: str = "kernel"
    graph: str = "forward"
    ops: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ops": list(self.ops)}

    def __repr__(self) -> str:
        gain = f"{self.source}: predicted to save {format_seconds(self.seconds)} of {self.clock} time."
        return " ".join(filter(None, [gain, self.text, self.numbers]))


class Ranked(list[Advice]):
    """Largest gain first. `headline` says what the gains are out of, and whether they are worth having."""

    def __init__(self, items: Iterable[Advice], label: str, seconds: float) -> None:
        super().__init__(sorted(items, key=lambda item: -item.seconds))
        whole = f"{format_seconds(seconds)} a call, {label}"
        if not self:
            self.headline = f"There is little to gain: none of the known faults was found ({whole})."
        elif self[0].seconds < LITTLE * seconds:
            self.headline = f"There is little to gain: no change that was found saves {LITTLE:.0%} of {whole}."
        else:
            self.headline = f"What to change, out of {whole}.{' Gains may overlap.' * (len(self) > 1)}"

    def to_dict(self) -> dict[str, Any]:
        return {"provenance": "predicted", "headline": self.headline, "items": [item.to_dict() for item in self]}

    def __repr__(self) -> str:
        texts = (f"{number}. {item}" for number, item in enumerate(self, 1))
        wrap = textwrap.TextWrapper(110, subsequent_indent="   ", break_long_words=False, break_on_hyphens=False)
        return "\n".join([self.headline, *map(wrap.fill, texts)])
