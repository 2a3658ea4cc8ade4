"""The step's own sources of random numbers and of items, which its repeated calls must not use up."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from explorer.capture.state.holders import reachable
from explorer.capture.state.random_state import has_random_state, random_state_of, set_random_state

_CANNOT_BE_CHANGED = (tuple, functools.partial, types.BuiltinMethodType, types.MethodType)


class RandomGenerators:
    """The random generators that `objects` hold, and the state that each is in."""

    def __init__(self, objects: Iterable[Any]) -> None:
        generators = filter(has_random_state, reachable(objects, _hides_no_generator))
        self._states = [(generator, random_state_of(generator)) for generator in generators]

    def rewind(self) -> None:
        for generator, state in self._states:
            set_random_state(generator, state)


class ReadFiles:
    """The open files among `objects` that can be read, and the place that each is at."""

    def __init__(self, objects: Iterable[Any]) -> None:
        files = [each for each in objects if issubclass(type(each), io.IOBase) and _is_on_disk_and_read(each)]
        places = [(file, _place_in(file)) for file in files]
        self._places = [(file, place) for file, place in places if place is not None]
        self.one_way = [file for file, place in places if place is None]  # a pipe, or text in the middle of a loop

    def moved(self) -> list[tuple[Any, int]]:
        return [(file, place) for file, place in self._places if not file.closed and _place_in(file) != place]

    def rewind(self) -> None:
        for file, place in self.moved():
            file.seek(place)


def holds_for_good(objects: Iterable[Any], iterators: Sequence[Any]) -> bool:
    """Whether one of `objects` holds an iterator where nothing can stand in for it, as `iterator.__next__` does."""
    wanted = set(map(id, iterators))
    for each in objects:
        if type(each) is types.MethodWrapperType and each.__name__ == "__next__":
            return True
        if issubclass(type(each), _CANNOT_BE_CHANGED) and not wanted.isdisjoint(map(id, gc.get_referents(each))):
            return True
    return False


def _hides_no_generator(value: Any) -> bool:
    """The walk of the state does not open torch's loaders and samplers, which hold one."""
    kind = type(value)
    is_loader = issubclass(kind, (torch.utils.data.DataLoader, torch.utils.data.Sampler))
    return not (is_loader or (kind is dict and ("generator" in value or "sampler" in value)))


def _is_on_disk_and_read(file: Any) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or has no descriptor
        return bool(file.readable() and file.fileno() > 2)
    return False


def _place_in(file: Any) -> int | None:
    with contextlib.suppress(OSError):
        return int(file.tell())
    return None
