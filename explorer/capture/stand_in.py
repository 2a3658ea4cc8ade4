"""Marks a compiled callable, so that a capture of it, or of code that calls it, traces the original."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class StandsIn:
    original: Callable[..., Any]


def original_of(fn: Any) -> Any:
    return fn.original if isinstance(fn, StandsIn) else fn
