"""The values of an archive, each stored once."""

from __future__ import annotations

import json
from typing import Any

_ENCODER = json.JSONEncoder(check_circular=False)


class Pool:
    """Settings share most of their answers, so each distinct one is named by its position in `values`."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._positions: dict[str, int] = {}

    def add(self, value: Any) -> int:
        position = self._positions.setdefault(_ENCODER.encode(value), len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return position
