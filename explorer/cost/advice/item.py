"""One piece of advice, and the ranked list of them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from explorer.graph.origin import Origin
from explorer.wording import format_bytes, format_seconds

LITTLE = 0.03  # of the call's time


@dataclass(frozen=True, repr=False)
class Advice:
    """`seconds` is the predicted gain for one call, of "kernel" or "wall" time as `clock` says. A cost is negative.

    source: as in "model.py:12". `file` and `line` are the same place in full, if there is one.
    numbers: how the change alters the results, or "" if it leaves them alone.
    graph, ops: where to look.
    bytes: the predicted fall in peak memory, if that is the change's aim.
    needs_plan: the gain comes only once the plan runs, which it does not yet.
    variant: which of its pattern's cures it is, where there are several.
    """

    pattern: str
    text: str
    source: str
    seconds: float
    numbers: str = ""
    clock: str = "kernel"
    graph: str = "forward"
    ops: tuple[str, ...] = ()
    file: str = ""
    line: int = 0
    bytes: int = 0
    needs_plan: bool = False
    variant: str = ""

    @property
    def origin(self) -> Origin | None:
        return Origin.at(self.file, self.line) if self.file else None

    @property
    def gain(self) -> str:
        """Such as `3 ms of kernel time`, or "" if none can be predicted."""
        time = f"{format_seconds(abs(self.seconds))} of {self.clock} time"
        if self.bytes:
            memory = f"{format_bytes(self.bytes)} of peak memory"
            saved = f"{memory}, for {time}" if self.seconds < 0 else memory
        else:
            saved = time if self.seconds > 0 else ""
        return f"{saved} under this plan" if saved and self.needs_plan else saved

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ops": list(self.ops)}

    def __repr__(self) -> str:
        gain = f"predicted to save {self.gain}." if self.gain else ""
        return " ".join(filter(None, [f"{self.source}:", gain, self.text, self.numbers]))


class Ranked(list[Advice]):
    """Largest gain of time first, unless the step does not fit. `headline` says what the gains are out of.

    whole: the call's time, and how it is run, in words.
    """

    def __init__(self, items: Iterable[Advice], whole: str, seconds: float, is_host_bound: bool) -> None:
        super().__init__(items)
        fits = not any(item.pattern == "fit" for item in self)
        self.sort(key=lambda item: (item.needs_plan, 0 if fits else _memory_rank(item), -max(item.seconds, 0)))
        if not fits:
            self.headline = f"The step does not fit, so memory comes first. Times are out of {whole}."
        elif not self:
            self.headline = f"There is little to gain: none of the known faults was found ({whole})."
        elif all(0 < item.seconds < LITTLE * seconds or item.needs_plan for item in self):
            self.headline = f"There is little to gain: no change that was found saves {LITTLE:.0%} of {whole}."
        else:
            self.headline = f"What to change, out of {whole}.{' Gains may overlap.' * (len(self) > 1)}"
            if is_host_bound and any(item.clock == "kernel" and item.seconds > 0 for item in self):
                self.headline += " While the host is the limit, less kernel time may not shorten the step."

    def to_dict(self) -> dict[str, Any]:
        return {"provenance": "predicted", "headline": self.headline, "items": [item.to_dict() for item in self]}

    def __repr__(self) -> str:
        texts = (f"{number}. {item}" for number, item in enumerate(self, 1))
        wrap = textwrap.TextWrapper(110, subsequent_indent="   ", break_long_words=False, break_on_hyphens=False)
        return "\n".join([self.headline, *map(wrap.fill, texts)])


def _memory_rank(item: Advice) -> float:
    """The item that says how to fit comes first, and then those that free most."""
    return -float("inf") if item.pattern == "fit" else -item.bytes
