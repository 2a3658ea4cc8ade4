"""A private copy of a program's Python state, so that no other thread sees a trace's tensors or its writes.

An object is copied only if every way to it is copied too. What a class, a module or native code holds stays shared.
"""

from __future__ import annotations

import enum
import functools
import itertools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from explorer.capture.state.code import names_in
from explorer.capture.state.holders import Entries, Holder, Items, Owner
from explorer.capture.state.natives import native_base
from explorer.capture.state.walk import Seen, Walk

_FILLED_LATER = (object, types.SimpleNamespace, dict, OrderedDict, defaultdict, list, set, deque)


class Globals(dict[str, Any]):
    """A copied function's globals: the real ones as they are now, with copies in place of their originals."""

    def __init__(self, real: dict[str, Any], replacements: Mapping[int, Any]) -> None:
        super().__init__(real)
        self.real, self._replacements = real, replacements

    def __getitem__(self, name: str) -> Any:
        value = self.real[name]
        return self._replacements.get(id(value), value)


class Copies:
    """Copies all that a walk found and that can be copied.

    `stand_ins` replace tensors and iterators, by id. `shared_code` is known to run with its real globals.
    """

    def __init__(self, walk: Walk, stand_ins: Mapping[int, Any], shared_code: Iterable[Seen], *, copies: bool) -> None:
        self._walk = walk
        copyable = {id(item): item for item in walk.objects if copies and self._is_copyable(item)}
        shared = self._shared(copyable.keys() | stand_ins.keys(), shared_code)
        self._originals = {key: item for key, item in copyable.items() if key not in shared}
        self.replacements = {key: stand_in for key, stand_in in stand_ins.items() if key not in shared}
        self.shares_stand_ins = len(self.replacements) < len(stand_ins)
        self._globals: dict[int, Globals] = {}
        for item in self._originals.values():
            self._copy(item)
        self.twins = {holder: self._twin(holder) for holder in walk.holders if holder.parent in self._originals}
        # A key may need its attributes in order to be hashed.
        for holder, twin in sorted(self.twins.items(), key=lambda pair: not pair[0].is_by_name):
            if holder.before:
                twin.reset(holder.substituted(self.replacements))
            twin.before = twin.read()
        self._by_copy = {
            id(self.replacements[id(item)]): item for item in walk.objects if id(item) in self.replacements
        }

    def of(self, value: Any) -> Any:
        """A value's copy or stand-in, or else the value itself."""
        return self.replacements.get(id(value), value)

    def original(self, value: Any) -> Any:
        """What a copy or stand-in was made for, or else the value itself."""
        return self._by_copy.get(id(value), value)

    def are_private(self, shared_code: Iterable[Seen]) -> bool:
        """Whether the originals are still out of reach of `shared_code`, which may have grown since the copy."""
        return self._shared(self.replacements.keys(), shared_code).isdisjoint(self.replacements)

    def _shared(self, replaced: Any, shared_code: Iterable[Seen]) -> set[int]:
        """The ids of what stays as it is, and of all that it holds."""
        walk = self._walk
        pending: list[Any] = [item for item in (*walk.objects, *walk.attribute_tables) if id(item) not in replaced]
        pending += walk.library_globals.values()
        for seen in shared_code:
            pending += _named_globals(seen)
        shared: set[int] = set()
        while pending:
            if id(item := pending.pop()) not in shared:
                shared.add(id(item))
                parts = [part for _, part in walk.links.get(id(item), ())]
                # The class of a parametrized layer holds that layer, in a function that seldom runs.
                pending += itertools.filterfalse(self._holds_layer, parts) if walk.is_dormant(item) else parts
                if _is_users_function(item):
                    pending += _named_globals(Seen.of(item))
        return shared

    def _holds_layer(self, cell: Any) -> bool:
        return any(issubclass(type(part), nn.Module) for _, part in self._walk.links.get(id(cell), ()))

    def _is_copyable(self, item: Any) -> bool:
        kind: type = type(item)
        if kind is types.FunctionType:
            if _is_users_function(item):
                return not names_in(item.__code__).needs_real_globals
            return bool(self._walk.links.get(id(item)))
        if kind in (types.MethodType, functools.partial, types.CellType):
            return id(item) in self._walk.links
        if kind is weakref.ref:
            return item() is not None and item.__callback__ is None
        base = native_base(kind)
        if base is tuple:
            return id(item) in self._walk.links and not kind.__dictoffset__
        if base is set and len(item) > 1:  # a copy could have another order
            return False
        is_unique = issubclass(kind, enum.Enum) or hasattr(kind, "__del__")
        return base in _FILLED_LATER and id(item) in self._walk.whole and not is_unique

    def _copy(self, item: Any) -> Any:
        """Copies one object. What can change is left empty for now, so that copies can refer to each other."""
        if id(item) not in self._originals or id(item) in self.replacements:
            return self.of(item)
        kind: Any = type(item)
        copy: Any
        if kind is types.FunctionType:
            return self._copy_function(item)
        if kind is types.CellType:
            copy = types.CellType()
        elif kind is types.MethodType:
            copy = types.MethodType(self._copy(item.__func__), self._copy(item.__self__))
        elif kind is weakref.ref:
            copy = weakref.ref(self._copy(item()))
        elif kind is functools.partial:
            copy = functools.partial(len)
            copy.__setstate__((*map(self._copy, (item.func, item.args, item.keywords)), vars(item)))
        elif issubclass(kind, tuple):
            copy = tuple.__new__(kind, map(self._copy, tuple.__iter__(item)))
        else:
            base: Any = native_base(kind)
            copy = base.__new__(kind)
            if issubclass(kind, deque):
                deque.__init__(copy, (), item.maxlen)
        return self.replacements.setdefault(id(item), copy)

    def _copy_function(self, function: Any) -> Any:
        names = function.__globals__
        if _is_users_function(function):
            if id(names) not in self._globals:
                self._globals[id(names)] = Globals(names, self.replacements)
            names = self._globals[id(names)]
        cells = tuple(map(self._copy, function.__closure__ or ()))
        copy = self.replacements[id(function)] = types.FunctionType(function.__code__, names, closure=cells)
        for name in ("__name__", "__qualname__", "__module__", "__doc__", "__dict__", "__defaults__", "__kwdefaults__"):
            setattr(copy, name, getattr(function, name))
        return copy

    def _twin(self, holder: Holder) -> Holder:
        """The holder that reads and writes the copy of this holder's object."""
        copy = self.replacements[holder.parent]
        is_instance_dict = isinstance(holder, (Entries, Items)) and id(holder.target) != holder.parent
        return holder.on(object.__getattribute__(copy, "__dict__") if is_instance_dict else copy)


def _is_users_function(item: Any) -> bool:
    return type(item) is types.FunctionType and Seen.of(item).owner is Owner.USER


def _named_globals(seen: Seen) -> list[Any]:
    names = names_in(seen.code)
    return [seen.globals.get(name) for name in (names.words if "globals" in names.globals else names.globals)]
