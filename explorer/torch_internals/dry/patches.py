"""Replaces torch's functions for every thread, and puts them back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from explorer.torch_internals.dynamo import never_compile


@contextlib.contextmanager
def replaced(owners: tuple[Any, ...], functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Each function takes the place of the one with its name, in those of `owners` that have one."""
    with contextlib.ExitStack() as stack:
        for name, function in functions.items():
            for owner in owners:
                if hasattr(owner, name):
                    stack.enter_context(_replaced(owner, name, function))
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    never_compile(stand_in)
    functools.update_wrapper(stand_in, original, ("__name__", "__doc__"), ())
    try:
        with mock.patch.object(owner, name, stand_in):
            yield
    finally:
        function = original  # a module that was imported meanwhile may have kept the stand-in


def answering(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value
