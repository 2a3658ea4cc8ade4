"""The ways in which a Python object holds others. Each can be read and put back without running the object's code."""

from __future__ import annotations

import contextlib
import copy
import enum
import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

MISSING: Any = object()


class Owner(enum.Enum):
    """Whose state it is, which decides what a change to it means."""

    USER = enum.auto()
    LAYER = enum.auto()  # a library's module
    OBJECT = enum.auto()  # another object of a library's, such as a cache of keys and values
    LIBRARY = enum.auto()  # a library's globals and classes
    TORCH = enum.auto()  # torch's and Python's own, which tracing itself changes: watched, and never put back


class Holder:
    """Reads and writes the entries of one `target`. `before` is what that held when it was first seen."""

    is_sequence = False
    parent = 0  # the id of the object that holds these entries

    def __init__(self, target: Any, path: str, template: str, owner: Owner) -> None:
        self.target, self.path, self.template, self.owner = target, path, template, owner
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, key: Any, value: Any) -> None:
        """Sets an entry, or removes it if `value` is `MISSING`."""
        raise NotImplementedError

    @property
    def is_by_name(self) -> bool:
        """Whether code reaches an entry by naming it, as it does an attribute."""
        return "[" not in self.template

    def on(self, target: Any) -> Holder:
        """The same kind of holder for an empty copy of the target."""
        twin = copy.copy(self)
        twin.target = target
        return twin

    def substituted(self, stand_ins: Mapping[int, Any]) -> dict[Any, Any]:
        """`before`, with each object replaced by its stand-in, which is keyed by the object's id."""
        return {stand_ins.get(id(key), key): stand_ins.get(id(value), value) for key, value in self.before.items()}

    def name(self, key: Any) -> str:
        """An entry as the user would write it, such as `self.cache['k']`."""
        return self.template.format(self.path, key).lstrip(".")

    def differences(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        """What it holds now, wherever that is not what `entries` holds."""
        now = self.read()
        return {
            key: now.get(key, MISSING)
            for key in entries | now
            if now.get(key, MISSING) is not entries.get(key, MISSING)
        }

    def reset(self, entries: dict[Any, Any]) -> None:
        """Makes it hold `entries` and nothing else."""
        for key in self.differences(entries):
            self.write(key, entries.get(key, MISSING))


class Entries(Holder):
    """A dict. It is read past a subclass's methods, which may compute values, as transformers' ACT2FN does."""

    def read(self) -> dict[Any, Any]:
        return dict(self._base.items(self.target))

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self._base.__delitem__(self.target, key)
        else:
            self._base.__setitem__(self.target, key, value)

    def reset(self, entries: dict[Any, Any]) -> None:
        super().reset(entries)
        if list(map(id, self._base.keys(self.target))) != list(map(id, entries)):
            for key, value in entries.items():  # back into their order
                self.write(key, MISSING)
                self.write(key, value)

    @property
    def _base(self) -> Any:
        return OrderedDict if issubclass(type(self.target), OrderedDict) else dict


class Items(Holder):
    """A list, deque or set."""

    is_sequence = True

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self._base.__iter__(self.target)))

    def write(self, key: Any, value: Any) -> None:
        if self._base is set:
            set.add(self.target, value)
        else:
            self.reset(self.read() | {key: value})

    def reset(self, entries: dict[Any, Any]) -> None:
        if self.differences(entries):
            self._base.clear(self.target)
            add_all = set.update if self._base is set else self._base.extend
            add_all(self.target, entries.values())

    @property
    def _base(self) -> Any:
        return next(base for base in (list, deque, set) if issubclass(type(self.target), base))


class Fields(Holder):
    """What an object keeps behind descriptors: slots, a function's code and defaults, the contents of a cell."""

    def __init__(self, target: Any, path: str, template: str, owner: Owner, fields: dict[str, Any]) -> None:
        self._fields = fields
        super().__init__(target, path, template, owner)

    def read(self) -> dict[Any, Any]:
        entries = {}
        for name, descriptor in self._fields.items():
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                entries[name] = descriptor.__get__(self.target)
        return entries

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self._fields[key].__delete__(self.target)
        else:
            self._fields[key].__set__(self.target, value)


class Namespace(Holder):
    """The dict of a module or a class. Only the names that the program's code mentions count."""

    def __init__(self, target: Any, path: str, template: str, owner: Owner, cls: type | None = None) -> None:
        super().__init__(target, path, template, owner)
        self.followed: dict[str, None] = {}
        self.mentioned: list[Container[str]] = [self.followed]
        self._cls = cls

    def read(self) -> dict[Any, Any]:
        return self.target.copy()  # type: ignore[no-any-return]

    def differences(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        found = super().differences(entries)
        return {key: value for key, value in found.items() if any(key in names for names in self.mentioned)}

    def write(self, key: Any, value: Any) -> None:
        if self._cls is None and value is MISSING:
            del self.target[key]
        elif self._cls is None:
            self.target[key] = value
        elif value is MISSING:
            type.__delattr__(self._cls, key)
        else:
            type.__setattr__(self._cls, key, value)


class Contents(Holder):
    """A value inside an object of C's, such as an array's bytes or a generator's state. It is compared by equality."""

    def __init__(
        self, target: Any, path: str, owner: Owner, get: Callable[[], Any], put: Callable[[Any], object]
    ) -> None:
        self.get, self._put = get, put
        super().__init__(target, path, "{}", owner)

    def read(self) -> dict[Any, Any]:
        return {None: self.get()}

    def differences(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        return {} if (now := self.read()) == entries else now

    def write(self, key: Any, value: Any) -> None:
        self._put(value)


def reachable(roots: Iterable[object], is_boundary: Callable[[object], bool]) -> Iterable[object]:
    """Every object that the collector can reach without going through a boundary. Boundaries are given too."""
    pending, seen = list(roots), {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            yield value
            if not is_boundary(value):
                pending += gc.get_referents(value)
