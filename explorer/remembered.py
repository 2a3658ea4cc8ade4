"""Keeps what was worked out of an object for as long as the object lives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

Work = TypeVar("Work", bound=Callable[..., Any])


def remembered(work: Work) -> Work:
    """Keeps the latest result for each first argument, and gives it again while the other arguments are equal.

    Neither the result nor the other arguments may hold the first, or it would never be freed.
    """
    known: WeakKeyDictionary[Any, tuple[tuple[Any, ...], Any]] = WeakKeyDictionary()

    @functools.wraps(work)
    def recall(owner: Any, *others: Any) -> Any:
        found = known.get(owner)
        if found is None or found[0] != others:
            found = known[owner] = others, work(owner, *others)
        return found[1]

    return cast(Work, recall)
