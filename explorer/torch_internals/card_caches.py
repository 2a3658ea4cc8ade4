"""Keeps what torch remembers of a pretended card apart from what it remembers of the real one."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

_PACKAGES = ("torch._inductor", "torch._dynamo.debug_utils", "torch.nn.attention", "torch.utils._triton")
# A cached function that names one of these holds a fact about the card.
_QUESTIONS = frozenset(
    [
        "get_device_properties",
        "get_device_capability",
        "get_device_name",
        "DeviceProperties",
        "get_cuda_arch",
        "get_system",
        "LocalCache",
        "_device_supports_tma",
        "has_triton_tma_device",
    ]
)


@contextlib.contextmanager
def card_forgotten() -> Iterator[None]:
    """Torch asks about the card anew inside, and again afterwards."""
    _forget()
    try:
        yield
    finally:
        _forget()


def _forget() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES) and module:
            for cache in _caches_in(module):
                cache.cache_clear()


@functools.cache
def _caches_in(module: types.ModuleType) -> list[Any]:
    values = list(vars(module).values())
    classes = [value for value in values if issubclass(type(value), type) and value.__module__ == module.__name__]
    values += [member for owner in classes for member in vars(owner).values()]
    functions = (value.__func__ if type(value) in (staticmethod, classmethod) else value for value in values)
    caches = (function for function in functions if type(function) is type(_caches_in))
    return [cache for cache in caches if _asks_about_card(getattr(inspect.unwrap(cache), "__code__", None))]


def _asks_about_card(code: object) -> bool:
    if not isinstance(code, types.CodeType):
        return False
    return not _QUESTIONS.isdisjoint(code.co_names) or any(map(_asks_about_card, code.co_consts))
