"""The Python state that a callable can reach: attributes, closure cells and globals.

Capture swaps the tensors in it for traced ones and puts everything back afterwards. A compiled
callable watches it, so that a changed attribute leads to a new capture instead of a stale answer.
"""

from __future__ import annotations

import dis
import functools
import inspect
import numbers
import operator
import sysconfig
from collections import UserDict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import chain
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

MAX_CONTAINER_ITEMS = 10_000  # anything larger is data, and is watched by identity only
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", *_MODULE_TABLES, *_MODULE_HOOKS}
_MISSING = object()
_VALUES = (type(None), numbers.Number, str, bytes, torch.dtype, torch.device, torch.layout, torch.memory_format)

Place = tuple[int, Any]  # a holder's index, and a key in it


def is_plain_value(value: object) -> bool:
    return isinstance(value, _VALUES)


def value_key(value: object) -> Hashable:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, and finds NaN equal to itself."""
    return type(value), repr(value)  # type: ignore[return-value]


def is_traceable(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter, nn.Buffer)
    return plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


class _Holder:
    """A dict, list or deque whose entries can be read and replaced."""

    def __init__(self, path: str, container: Any, template: str) -> None:
        self.path, self.container, self.template = path, container, template

    def read(self) -> dict[Any, Any]:
        return dict(self.container if isinstance(self.container, Mapping) else enumerate(self.container))

    def live_values(self) -> Iterable[Any]:
        return self.container.values() if isinstance(self.container, Mapping) else self.container

    def write(self, key: Any, value: Any) -> None:
        self.container[key] = value

    def reset(self, entries: dict[Any, Any]) -> None:
        self.container.clear()
        if isinstance(self.container, Mapping):
            self.container.update(entries)  # type: ignore[attr-defined]
        else:
            self.container.extend(entries.values())

    def name(self, key: Any) -> str:
        return self.template.format(self.path, key).lstrip(".")


class _Variables(_Holder):
    """The closure cells and globals that one function names."""

    def __init__(self, function: FunctionType) -> None:
        super().__init__("", function.__globals__, "{1}")
        self.cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.names = _global_names(function.__code__)

    def __iter__(self) -> Iterator[Any]:
        for cell in self.cells.values():
            try:
                yield cell.cell_contents
            except ValueError:
                yield _MISSING
        for name in self.names:
            yield self.container.get(name, _MISSING)

    def read(self) -> dict[Any, Any]:
        return dict(zip([*self.cells, *self.names], self, strict=True))

    def live_values(self) -> Iterable[Any]:
        return self

    def write(self, key: Any, value: Any) -> None:
        if key in self.cells:
            self.cells[key].cell_contents = value
        elif value is _MISSING:
            self.container.pop(key, None)
        else:
            self.container[key] = value

    def reset(self, entries: dict[Any, Any]) -> None:
        for key, value in self.read().items():
            if value is not entries[key]:
                self.write(key, entries[key])


class _ClassAttributes(_Holder):
    """The attributes of a class that the user wrote."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls.__name__, vars(cls), "{}.{}")
        self.cls = cls

    def read(self) -> dict[Any, Any]:
        # Python and pickle add dunder entries of their own.
        return {key: value for key, value in self.container.items() if key == "__call__" or not key.startswith("__")}

    def write(self, key: Any, value: Any) -> None:
        setattr(self.cls, key, value)

    def reset(self, entries: dict[Any, Any]) -> None:
        for key in self.read().keys() - entries.keys():
            delattr(self.cls, key)
        for key, value in entries.items():
            self.write(key, value)


class PythonState:
    """A snapshot of everything reachable from the named `roots`."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.tensor_names: list[str] = []
        self.module_paths: dict[int, str] = {}
        self._holders: list[_Holder] = []
        self._entries: list[dict[Any, Any]] = []
        self._seen: dict[int, int] = {}
        self._alive: list[object] = []  # keeps the ids above from being reused
        self._description: list[Hashable] = []
        self._pending = deque((path, root, True) for path, root in roots.items())
        while self._pending:
            self._description.append(self._visit(*self._pending.popleft()))
        self.description = tuple(self._description)
        self._live = [holder.live_values() for holder in self._holders]
        self._values = list(chain.from_iterable(self._live))

    def is_current(self) -> bool:
        """Whether every entry still holds the very object it held. Runs on each compiled call."""
        values = list(chain.from_iterable(self._live))
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def install(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        """Put each tensor's stand-in, keyed by the tensor's id, wherever the tensor is held."""
        for holder, entries in zip(self._holders, self._entries, strict=True):
            for key, value in entries.items():
                if id(value) in stand_ins:
                    holder.write(key, stand_ins[id(value)])

    def changes(self, stand_ins: Mapping[int, torch.Tensor]) -> tuple[dict[Place, torch.Tensor], list[str]]:
        """Since `install`: the tensors assigned to attributes or variables, and the names of all other changes."""
        assigned, others = {}, []
        for index, (holder, before) in enumerate(zip(self._holders, self._entries, strict=True)):
            after = holder.read()
            is_sequence = not isinstance(holder.container, Mapping)
            if is_sequence and len(after) != len(before):
                others.append(holder.path)
                continue
            others += [holder.name(key) for key in before.keys() - after.keys()]
            for key, value in after.items():
                old = before.get(key, _MISSING)
                if value is stand_ins.get(id(old), old):
                    continue
                if isinstance(value, torch.Tensor):
                    assigned[index, key] = value
                elif not (is_plain_value(value) and is_plain_value(old) and value_key(value) == value_key(old)):
                    others.append(holder.name(key))
        # An RNN refreshes this cache whenever its parameters are swapped, as they are for tracing.
        return assigned, [name for name in others if "_flat_weight" not in name]

    def assign(self, place: Place, tensor: torch.Tensor) -> None:
        self._holders[place[0]].write(place[1], tensor)

    def restore(self) -> None:
        for holder, before in zip(self._holders, self._entries, strict=True):
            after = holder.read()
            if after.keys() != before.keys() or any(after[key] is not value for key, value in before.items()):
                holder.reset(before)

    def _visit(self, path: str, value: Any, is_root: bool) -> Hashable:
        """Queue what `value` holds, and return what a capture may have assumed about it."""
        if is_plain_value(value):
            return value_key(value)
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        self._alive.append(value)
        if isinstance(value, torch.Tensor):
            if not is_traceable(value):
                return _Identity(value)
            self.tensors.append(value)
            self.tensor_names.append(path)
            return "tensor"
        if isinstance(value, (tuple, list, deque, dict)):
            if len(value) > MAX_CONTAINER_ITEMS:
                return _Identity(value)
            if isinstance(value, tuple):
                self._pending.extend((f"{path}[{index}]", item, False) for index, item in enumerate(value))
                return type(value), len(value)
            return self._hold(_Holder(path, value, "{}[{!r}]"))
        if isinstance(value, MethodType):
            self._pending.extend([(path, value.__self__, is_root), (path, value.__func__, is_root)])
            return "method"
        if isinstance(value, functools.partial):
            self._pending.extend((path, part, is_root) for part in (value.func, value.args, value.keywords))
            return "partial"
        if isinstance(value, (staticmethod, classmethod)):
            self._pending.append((path, value.__func__, False))
        elif isinstance(value, FunctionType):
            self._visit_function(path, value, is_root)
        elif isinstance(value, type):
            if _is_users_class(value):
                self._hold(_ClassAttributes(value))
                self._pending.extend((path, base, False) for base in value.__bases__)
        elif hasattr(value, "__dict__") and (is_root or _is_open(value)):
            return self._visit_object(path, value)
        return _Identity(value)

    def _visit_function(self, path: str, function: FunctionType, is_root: bool) -> None:
        if hasattr(function, "__wrapped__"):
            self._pending.append((path, function.__wrapped__, is_root))
        elif is_root or not function.__code__.co_filename.startswith(_LIBRARIES):
            self._hold(_Variables(function))
            self._pending.append((f"{function.__name__} defaults", function.__defaults__, False))

    def _visit_object(self, path: str, value: object) -> Hashable:
        self._pending.append((path, type(value), False))
        attributes = _Holder(path, vars(value), "{}.{}")
        if not isinstance(value, nn.Module):
            return self._hold(attributes)
        self.module_paths[id(value)] = path
        tables = tuple(self._hold(_Holder(path, vars(value)[name], "{}.{}")) for name in _MODULE_TABLES)
        return tables, self._hold(attributes, skip=_MODULE_INTERNALS.union(_MODULE_TABLES))

    def _hold(self, holder: _Holder, skip: frozenset[str] = frozenset()) -> Hashable:
        entries = holder.read()
        self._holders.append(holder)
        self._entries.append(entries)
        self._pending.extend((holder.name(key), value, False) for key, value in entries.items() if key not in skip)
        return tuple(entries)


class _Identity:
    """Compares by identity, and keeps the object alive so that its id stays its own."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _is_open(value: object) -> bool:
    """Whether to look inside an object. Loggers, streams and other library objects change by themselves."""
    return isinstance(value, (nn.Module, SimpleNamespace, UserDict)) or _is_users_class(type(value))


def _is_users_class(cls: type) -> bool:
    try:
        return not inspect.getfile(cls).startswith(_LIBRARIES)
    except (TypeError, OSError):  # built in, or defined in a notebook cell
        return cls.__module__ == "__main__"


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    nested = [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]
    return tuple(dict.fromkeys(own + nested))
