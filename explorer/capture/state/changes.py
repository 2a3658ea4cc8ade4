"""What a call did to the Python state, sorted by what a compiled callable can do about it."""

from __future__ import annotations

import numbers
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from explorer.capture.state.footprint import Footprint
from explorer.capture.state.holders import MISSING, Holder, Owner, reachable
from explorer.capture.state.walk import Walk, is_plain_value, value_key
from explorer.torch_internals import RNN_WEIGHT_CACHE

Place = tuple[Holder, Any]  # and a key in it

_NEVER_HOLD_RESULTS = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.FrameType)


class Changes:
    """Sorts a call's changes into tensors assigned, plain values assigned, and others.

    `original` gives the real object behind a copy. `footprint` has the lines that ran, if they are known.
    """

    def __init__(
        self,
        walk: Walk,
        original: Callable[[Any], Any] = lambda value: value,
        footprint: Footprint | None = None,
    ) -> None:
        self.assigned: dict[Place, torch.Tensor] = {}  # tensors put in attributes or variables
        self.values: dict[Place, Any] = {}  # plain values put there, which each such call puts there again
        self._others: dict[str, Place] = {}
        self.stored: list[torch.Tensor] = []  # the tensors that those others hold
        self._walk, self._original, self._footprint = walk, original, footprint or Footprint()
        self._skipped: dict[str, Place] = {}  # what libraries set up on first use

    @property
    def others(self) -> dict[str, Place]:
        """The changes that a compiled callable cannot repeat, by name.

        A library's skipped setup counts once the call assigns a value, which may be the flag that says it is done.
        """
        return self._others | self._skipped if self.values else dict(self._others)

    def add(self, holder: Holder, changed: Holder, before: dict[Any, Any], keys: Iterable[Any] | None = None) -> None:
        """Notes what changed in one holder.

        `changed` is `holder` or its twin, and held `before`. Only `keys` count, if they are given.
        """
        differences = changed.differences(before)
        if not differences:
            return
        if isinstance(changed.target, set) and self._add_members(holder, changed.target, before):
            return
        is_resized = holder.is_sequence and len(changed.read()) != len(before)
        for key in differences if keys is None else keys:
            value, old = differences.get(key, MISSING), before.get(key, MISSING)
            place = holder, self._original(key)
            if key not in differences or value is holder.before.get(key, MISSING):  # it was found after the install
                continue
            if isinstance(value, torch.Tensor) and not is_resized:
                if holder.owner is not Owner.LIBRARY or isinstance(old, torch.Tensor):
                    self.assigned[place] = value
                continue
            stored = tensors_in([value], self._walk, self._original)
            owner, name = self._footprint.writer(holder, key), holder.path if is_resized else holder.name(key)
            if _are_equal(old, value) or (owner is Owner.LIBRARY and not _counts(old, value)):
                continue
            if RNN_WEIGHT_CACHE in name:  # an RNN refreshes it whenever its parameters are swapped, as for tracing
                continue
            start = self._class_value(holder, key) if old is MISSING else old
            is_counter = _counts(start, value) and not self._footprint.only_overwrites(key)
            if not (stored or _matters(owner, holder, old, value)):
                if not isinstance(value, types.ModuleType):
                    self._skipped[name] = place
            elif owner is Owner.USER and _is_constant(value) and not (is_resized or is_counter):
                self.values[place] = value
            else:
                self._others[name] = place
                self.stored += stored

    def _class_value(self, holder: Holder, key: Any) -> Any:
        """What an instance's attribute reads as until it is assigned."""
        if not holder.is_by_name or holder.parent not in self._walk.numbers:
            return MISSING
        classes = type(self._walk.objects[self._walk.numbers[holder.parent]]).__mro__
        return next((vars(each)[key] for each in classes if key in vars(each)), MISSING)

    def _add_members(self, holder: Holder, members: set[Any], before: dict[Any, Any]) -> bool:
        """Notes constants added to a user's set, as by code that warns once. False for any other change."""
        added = members.difference(before.values())
        if holder.owner is not Owner.USER or len(members) != len(before) + len(added):
            return False
        if not all(map(_is_constant, added)):
            return False
        self.values |= {(holder, at): value for at, value in enumerate(added, len(before))}
        return True


def tensors_in(
    values: Iterable[Any], walk: Walk, original: Callable[[Any], Any] = lambda value: value
) -> list[torch.Tensor]:
    """The tensors that these hold, apart from those in objects that the walk knows."""

    def is_boundary(value: object) -> bool:
        return walk.knows(original(value)) or issubclass(type(value), _NEVER_HOLD_RESULTS)

    found: Iterable[Any] = reachable(values, is_boundary)
    return [value for value in found if issubclass(type(value), torch.Tensor)]


def _is_constant(value: Any) -> bool:
    return is_plain_value(value) or (type(value) in (tuple, torch.Size) and all(map(_is_constant, value)))


def _counts(old: Any, new: Any) -> bool:
    """Whether both are numbers, as a counter's two values are."""
    return all(isinstance(value, numbers.Number) and not isinstance(value, bool) for value in (old, new))


def _are_equal(old: Any, new: Any) -> bool:
    return _is_constant(old) and _is_constant(new) and value_key(old) == value_key(new)


def _matters(owner: Owner, holder: Holder, old: Any, new: Any) -> bool:
    """Whether a later call could tell that a change was skipped. A library sets up the same on each first use."""
    if owner is Owner.USER:
        return not isinstance(new, types.ModuleType)
    if holder.is_sequence:
        return True
    return old is not MISSING and old is not None and not isinstance(old, bool) and is_plain_value(new)
