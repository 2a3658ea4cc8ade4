"""Where Dynamo ended one graph and went on in Python."""

from __future__ import annotations

from dataclasses import dataclass, field

from explorer.capture.graph import Origin


@dataclass(frozen=True)
class Break:
    """`after` names the forward graph that ran last before it, if any did."""

    source: str
    reason: str
    after: str | None
    origin: Origin = field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"
