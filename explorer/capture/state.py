"""A snapshot of a program's Python state.

Capture swaps the tensors in it for traced ones and puts everything back afterwards. A compiled
callable watches it, so that any change leads to a new capture instead of a stale answer.
"""

from __future__ import annotations

import contextlib
import gc
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from explorer.capture.holders import MISSING, Entries, Fields, Holder, Items, Namespace, Owner, reachable
from explorer.capture.walk import Seen, Walk, is_plain_value, value_key
from explorer.torch_internals import RNN_WEIGHT_CACHE, is_traced

Place = tuple[Holder, Any]  # and a key in it

_NEVER_HOLD_RESULTS = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.FrameType)


@dataclass
class Changes:
    assigned: dict[Place, torch.Tensor] = field(default_factory=dict)  # tensors put in attributes or variables
    others: dict[str, Owner] = field(default_factory=dict)  # by name
    stored: list[torch.Tensor] = field(default_factory=list)  # the tensors that those others hold


class PythonState(Walk):
    """Everything that can be reached from the named `roots`, and from the code that was `seen` to run."""

    def __init__(self, roots: Mapping[str, object], seen: Sequence[Seen] = (), *, everything: bool = False) -> None:
        super().__init__(roots, everything=everything)
        for code in seen:
            self.add_code(code)
        self.is_current = _checker(self)

    def install(self, stand_ins: Mapping[int, Any]) -> None:
        """Put each object's stand-in, keyed by the object's id, wherever the object is held."""
        for holder in self.writable():
            if not stand_ins.keys().isdisjoint(map(id, chain(holder.before, holder.before.values()))):
                holder.reset(_substituted(holder, stand_ins))

    def changes(self, stand_ins: Mapping[int, Any]) -> Changes:
        """What was changed since `install`, apart from what libraries set up for themselves."""
        found = Changes()
        for holder in self.writable():
            before = _substituted(holder, stand_ins)
            differences = holder.differences(before)
            is_resized = holder.is_sequence and differences and len(holder.read()) != len(before)
            for key, value in differences.items():
                if value is holder.before.get(key, MISSING):  # it was found after the install
                    continue
                if isinstance(value, torch.Tensor) and not is_resized:
                    if holder.owner is not Owner.LIBRARY:
                        found.assigned[holder, key] = value
                    continue
                stored = self._tensors_in([value])
                # An RNN refreshes this cache whenever its parameters are swapped, as they are for tracing.
                is_cache = holder.owner is Owner.LIBRARY or RNN_WEIGHT_CACHE in holder.name(key)
                if not is_cache and (stored or _matters(holder, before.get(key, MISSING), value)):
                    found.others[holder.path if is_resized else holder.name(key)] = holder.owner
                    found.stored += stored
        return found

    def restore(self) -> None:
        for holder in self.writable():
            holder.reset(holder.before)
        for function in self.cached_functions:
            if any(map(is_traced, self._tensors_in(gc.get_referents(function)))):
                function.cache_clear()

    @contextlib.contextmanager
    def changes_kept(self) -> Iterator[None]:
        """What changes inside is not the program's doing, and will not be undone."""
        untouched = [holder for holder in self.writable() if not holder.differences(holder.before)]
        yield
        for holder in untouched:
            holder.before = holder.read()

    def writable(self) -> Iterable[Holder]:
        return (holder for holder in self.holders if holder.owner is not Owner.TORCH)

    def _tensors_in(self, values: Iterable[Any]) -> list[torch.Tensor]:
        def is_boundary(value: object) -> bool:
            return self.knows(value) or issubclass(type(value), _NEVER_HOLD_RESULTS)

        found: Iterable[Any] = reachable(values, is_boundary)
        return [value for value in found if issubclass(type(value), torch.Tensor)]


class Untouchable:
    """Stands in for an iterator, since a step of the real one could not be taken back."""

    def __init__(self, refusal: Callable[[], BaseException]) -> None:
        self._refusal = refusal

    def __iter__(self) -> Untouchable:
        return self

    def __next__(self) -> Any:
        raise self._refusal()


def _substituted(holder: Holder, stand_ins: Mapping[int, Any]) -> dict[Any, Any]:
    return {stand_ins.get(id(key), key): stand_ins.get(id(value), value) for key, value in holder.before.items()}


def _matters(holder: Holder, old: Any, new: Any) -> bool:
    """A library fills in attributes and hooks on first use, and does the same on any later call."""
    if is_plain_value(old) and is_plain_value(new) and value_key(old) == value_key(new):
        return False
    if holder.owner is Owner.USER:
        return not isinstance(new, types.ModuleType)
    return old is not MISSING and old is not None and not isinstance(old, bool) and is_plain_value(new)


def _checker(walk: Walk) -> Callable[[], bool]:
    """Whether every holder still holds the very objects it held. It runs on each compiled call, so its loops are C's.

    The collector can list what any object holds, apart from a dict's text keys. Under Python 3.13 it also leaves out
    the values of an instance's `__dict__`, which lie in the instance.
    """
    holders = walk.watched()
    filled = [
        holder.target
        for holder in holders
        if isinstance(holder, Fields) or (isinstance(holder, (Entries, Items)) and holder.before)
    ]
    dicts = [holder.target for holder in holders if isinstance(holder, Entries) and holder.before]
    keys = [dict.keys(each) for each in dicts]
    unlisted = [dict.values(each) for each in dicts if not gc.get_referents(each)]
    sized = [holder.target for holder in holders if isinstance(holder, (Entries, Items, Namespace))]
    named = [(holder.target, name) for holder in holders if isinstance(holder, Namespace) for name in holder.followed]
    tables, names = [table for table, _ in named], [name for _, name in named]
    readers = [holder.get for holder in walk.readings]

    def held() -> list[Any]:
        return [*gc.get_referents(*filled), *chain.from_iterable(unlisted), *map(dict.get, tables, names)]

    def shape() -> list[Any]:
        return [*map(len, sized), *chain.from_iterable(keys), *map(operator.call, readers)]

    held_before, shape_before = held(), shape()

    def is_current() -> bool:
        now = held()
        return len(now) == len(held_before) and all(map(operator.is_, now, held_before)) and shape() == shape_before

    return is_current
