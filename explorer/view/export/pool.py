"""The values of an archive, each stored once."""

from __future__ import annotations

import io
import pickle
from typing import Any


class Pool:
    """Settings share most of their answers, so each distinct one is named by its position in `values`."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._positions: dict[bytes, int] = {}

    def add(self, value: Any) -> int:
        position = self._positions.setdefault(_key(value), len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return position


def _key(value: Any) -> bytes:
    """Equal only for equal values, and quicker to make than JSON. It is never unpickled."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # or the bytes would depend on which of the value's parts are one object
    pickler.dump(value)
    return buffer.getvalue()
