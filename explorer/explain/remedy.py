"""What a search for a setting that fuses some ops has found."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from explorer.partition.rules import Rules


class Remedy(NamedTuple):
    """All but `sentence` are None if none was found. `sentence` claims no more than was tried or proved.

    Our partitioner's remedy has `rules`, and Inductor's has `options`.
    """

    sentence: str
    rules: Rules | None = None
    change: str | None = None
    options: Mapping[str, bool | int] | None = None
