"""Finds the Python state that a program can read or write.

Code reaches an object only from its arguments, its closure, or a global that it names. So the walk starts at the
arguments, and at the globals of the user's functions and of all other code that was seen to run.
"""

from __future__ import annotations

import array
import contextvars
import functools
import io
import numbers
import operator
import os
import pickle
import random
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from gc import get_referents
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from explorer.capture.code import holds_state, names_in, owner_of
from explorer.capture.holders import MISSING, Contents, Entries, Fields, Holder, Items, Namespace, Owner
from explorer.torch_internals import CALL_HOOKS, HOOK_SETTINGS, MODULE_TABLES, SAVING_HOOKS

MAX_CONTAINER_ITEMS = 10_000  # anything larger is data: its items are watched, but not what they hold
CACHED_FUNCTION = type(functools.cache(len))

_VALUES = (
    *(types.NoneType, types.EllipsisType, numbers.Number, numpy.generic, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_FIXED: tuple[type, ...] = (
    *(tuple, frozenset, slice, types.MethodType, types.MappingProxyType),
    *(functools.partial, property, staticmethod, classmethod, operator.itemgetter, operator.attrgetter),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_FUNCTION_FIELDS = {name: vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")}
_CELL_FIELDS = {"cell_contents": vars(types.CellType)["cell_contents"]}
_GRADIENT_FIELDS = {"grad": torch.Tensor.grad}
_LOOKS_UP_BY_TEXT = {"getattr", "vars", "__dict__"}


class Seen(NamedTuple):
    """Code that ran."""

    code: types.CodeType
    globals: dict[str, Any]


class _Step(NamedTuple):
    path: str
    value: Any
    owner: Owner
    is_passed: bool  # it came in an argument, so all of it counts, and an equal one will do as well


def is_plain_value(value: object) -> bool:
    return issubclass(type(value), _VALUES)


def value_key(value: object) -> Hashable:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, and finds NaN equal to itself."""
    return type(value), repr(value)  # type: ignore[return-value]


def is_traceable(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter, nn.Buffer)
    return plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


class Walk:
    """Two walks with the same `description` met the same values, in objects of the same shape and in the same order.

    `everything` is for a program whose code was not watched. It opens all objects whole, and includes gradients.
    """

    def __init__(self, roots: Mapping[str, object], *, everything: bool = False) -> None:
        self.holders: list[Holder] = []
        self.objects: list[Any] = []  # all but plain values, in the order met
        self.numbers: dict[int, int] = {}  # an object's place among those, by its id
        self.tensors: list[torch.Tensor] = []
        self.tensor_names: list[str] = []
        self.module_paths: dict[int, str] = {}
        self.description: list[Hashable] = []
        self.readings: list[Contents] = []  # those that a result may depend on
        self.iterators: list[Iterator[Any]] = []
        self.cached_functions: list[Any] = []
        self._idle: list[Holder] = []  # empty tables of hooks, whose filling alone changes no call
        self._everything = everything
        self._words: dict[str, None] = {}
        self._by_words: list[Holder] = []
        self._namespaces: dict[int, Namespace] = {}
        self._ran: set[int] = set()
        self._dormant: dict[int, list[_Step]] = {}  # a library's functions, by their code, until that runs
        self._pending = deque(_Step(path, root, Owner.USER, True) for path, root in roots.items())
        self._drain()

    def add_code(self, seen: Seen) -> None:
        self._ran.add(id(seen.code))
        self._follow_code(seen)
        for step in self._dormant.pop(id(seen.code), ()):
            self._open_function(step)
        self._drain()

    def knows(self, value: object) -> bool:
        return id(value) in self.numbers or id(value) in self._namespaces

    def watched(self) -> list[Holder]:
        """The holders that a call can depend on. Most of a model's are empty tables of hooks."""
        idle = set(self._idle if self._words.keys().isdisjoint(("state_dict", "load_state_dict")) else ())
        return [holder for holder in self.holders if holder not in idle]

    def _drain(self) -> None:
        while self._pending:
            self.description.append(self._visit(self._pending.popleft()))

    def _is_new(self, value: object) -> bool:
        if is_new := id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return is_new

    def _visit(self, step: _Step) -> Hashable:
        """Queue what the value holds, and return what a capture may have assumed about it."""
        value, kind = step.value, type(step.value)  # isinstance would ask the object for its __class__
        if is_plain_value(value):
            if kind is str and value.isidentifier() and step.owner is Owner.USER:
                self._add_words([value])
            return value_key(value)
        if not self._is_new(value):
            return self.numbers[id(value)]
        if issubclass(kind, torch.Tensor):
            return self._visit_tensor(step)
        if issubclass(kind, types.ModuleType):
            self._visit_module(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is types.FunctionType:
            self._visit_function(step)
        elif value is os.environ:
            names = [word for word in self._words if word.isupper()]
            self._read(step, lambda: tuple(map(os.environ.get, names)))
        elif step.owner is not Owner.TORCH:
            return self._visit_object(step)
        return _Identity(value)

    def _visit_tensor(self, step: _Step) -> Hashable:
        tensor = step.value
        if not is_traceable(tensor) or step.owner is Owner.TORCH:
            return _Identity(tensor)
        self.tensors.append(tensor)
        self.tensor_names.append(step.path)
        if vars(tensor):
            self._follow_words(self._namespace(vars(tensor), step.path, step.owner))
        if self._everything and tensor.requires_grad and tensor.is_leaf:
            self._follow_all(Fields(tensor, step.path, "{}.{}", step.owner, _GRADIENT_FIELDS), step)
        return "tensor"

    def _visit_module(self, module: types.ModuleType) -> None:
        name = vars(module).get("__name__", "")
        if (owner := owner_of(name, vars(module).get("__file__"))) is None:
            return
        holder = self._namespace(vars(module), name, owner)
        self._follow_words(holder)
        if owner is Owner.USER and name != "__main__" and not _LOOKS_UP_BY_TEXT.isdisjoint(self._words):
            self._follow(holder, [key for key in holder.before if not key.startswith("__")])

    def _visit_class(self, cls: type) -> None:
        owner = owner_of(cls.__module__)
        if owner not in (Owner.USER, Owner.LIBRARY):
            return
        holder = self._namespace(get_referents(vars(cls))[0], cls.__name__, owner, cls)
        self._follow_words(holder)
        if owner is Owner.USER:  # Python and pickle add dunder entries of their own
            self._follow(holder, [key for key, item in holder.before.items() if key[:2] != "__" or callable(item)])
        self._pending.extend(_Step("", base, owner, False) for base in cls.__bases__)

    def _visit_function(self, step: _Step) -> None:
        function = step.value
        owner = owner_of(function.__globals__.get("__name__"), function.__code__.co_filename)
        if owner is None:
            return
        inside = Owner.USER if owner is Owner.USER else Owner.LIBRARY
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if step.owner is not Owner.TORCH and self._is_new(cell):
                self._follow_all(Fields(cell, name, "{}", inside, _CELL_FIELDS), step._replace(is_passed=False))
        step = step._replace(owner=inside, is_passed=False)
        if owner is Owner.USER:
            self._follow_code(Seen(function.__code__, function.__globals__))
        if owner is Owner.USER or id(function.__code__) in self._ran:
            self._open_function(step)
        else:
            self._dormant.setdefault(id(function.__code__), []).append(step)

    def _open_function(self, step: _Step) -> None:
        function = step.value
        self._follow_all(Fields(function, function.__name__, "{}.{}", step.owner, _FUNCTION_FIELDS), step)
        self._follow_words(self._namespace(vars(function), function.__name__, step.owner))

    def _visit_object(self, step: _Step) -> Any:
        value, kind = step.value, type(step.value)
        shape = None
        if issubclass(kind, (dict, list, deque, set)):
            container = Entries if issubclass(kind, dict) else Items
            shape = self._follow_all(container(value, step.path, "{}[{!r}]", step.owner), step)
        elif issubclass(kind, _FIXED):
            parts = list(tuple.__iter__(value)) if issubclass(kind, tuple) else _parts_of(value)
            shape = self._follow_parts(step, parts)
        elif kind is types.BuiltinMethodType and not issubclass(type(value.__self__), types.ModuleType):
            return value.__qualname__, self._follow_parts(step, [value.__self__])
        else:
            self._visit_opaque(step)
        owner = owner_of(kind.__module__)
        if owner is None or (owner is Owner.TORCH and not (holds_state(kind.__module__) or _is_layer(kind))):
            return _Identity(value) if shape is None else (kind, shape)
        attributes = self._visit_attributes(step, owner)
        is_all_known = shape is not None or owner is Owner.USER or _is_layer(kind) or (step.is_passed and attributes)
        return kind if is_all_known else _Identity(value), shape, attributes

    def _visit_opaque(self, step: _Step) -> None:
        value, kind = step.value, type(step.value)
        if issubclass(kind, numpy.ndarray):
            self._read(step, value.tobytes, None if value.dtype.hasobject else functools.partial(_put_bytes, value))
        elif issubclass(kind, (bytearray, array.array)):
            self._read(step, lambda: tuple(value), lambda old: (value.__delitem__(slice(None)), value.extend(old)))
        elif kind is contextvars.ContextVar:
            self._read(step, lambda: _Identity(value.get(MISSING)))
        elif kind in (random.Random, numpy.random.RandomState, numpy.random.Generator):
            self.holders.append(_random_state(value, step))
        elif kind is CACHED_FUNCTION:
            self.cached_functions.append(value)
        elif _is_foreign_iterator(kind):
            self.iterators.append(value)

    def _visit_attributes(self, step: _Step, owner: Owner) -> Hashable:
        value = step.value
        kind: Any = type(value)
        self._pending.append(_Step("", kind, step.owner, False))
        if owner is Owner.LIBRARY and step.owner is not Owner.LIBRARY:
            step = step._replace(owner=Owner.LAYER if _is_layer(kind) else Owner.OBJECT)
        elif owner is Owner.USER:
            step = step._replace(owner=owner)
        found: list[Hashable] = []
        if slots := _slots_of(kind):
            found.append(self._follow_all(Fields(value, step.path, "{}.{}", step.owner, slots), step))
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            attributes = Entries(_attributes_of(value), step.path, "{}.{}", step.owner)
            if _is_layer(kind):
                self._visit_layer(attributes, step._replace(is_passed=False))
            elif owner is not Owner.LIBRARY or step.is_passed or self._everything:
                self._follow_all(attributes, step)
            else:
                self.holders.append(attributes)
                self._follow_words(attributes)
            found.append(kind if attributes in self._by_words[-1:] else tuple(attributes.before))
        return tuple(found)

    def _visit_layer(self, attributes: Entries, step: _Step) -> None:
        """Parameters, buffers and submodules are named as attributes."""
        self.module_paths[id(step.value)] = step.path
        tables = [name for name in MODULE_TABLES if issubclass(type(attributes.before.get(name)), dict)]
        for name in tables:
            table = Entries(attributes.before[name], step.path, "{}.{}", step.owner)
            self.description.append(self._follow_all(table, step))
        for name in (*CALL_HOOKS, *HOOK_SETTINGS, *SAVING_HOOKS):
            hooks = attributes.before.get(name)
            if type(hooks) is OrderedDict and not hooks and self._is_new(hooks):
                self.holders.append(Entries(hooks, attributes.name(name), "{}[{!r}]", step.owner))
                self._idle += self.holders[-1:] * (name not in CALL_HOOKS)
        self.holders.append(attributes)
        self._queue(attributes, [key for key in attributes.before if key not in tables], False)

    def _follow_code(self, seen: Seen) -> None:
        names = names_in(seen.code)
        owner = owner_of(seen.globals.get("__name__"), seen.code.co_filename) or Owner.TORCH
        self._add_words(names.words)
        holder = self._namespace(seen.globals, "", owner)
        self._follow(holder, names.words if "globals" in names.globals else names.globals)
        imported = (part for name in names.imports for part in (name.partition(".")[0], name))
        self._pending.extend(_Step(name, sys.modules.get(name), owner, False) for name in imported)

    def _follow_parts(self, step: _Step, parts: list[Any]) -> Hashable:
        if len(parts) > MAX_CONTAINER_ITEMS:
            return _Identity(step.value)
        template = "{}[{}]" if issubclass(type(step.value), tuple) else "{}"
        self._pending.extend(step._replace(path=template.format(step.path, at), value=v) for at, v in enumerate(parts))
        return len(parts)

    def _follow_all(self, holder: Holder, step: _Step) -> Hashable:
        self.holders.append(holder)
        if len(holder.before) > MAX_CONTAINER_ITEMS:
            return _Identity(*holder.before.values(), *(() if holder.is_sequence else holder.before))
        self._queue(holder, holder.before, step.is_passed)
        if holder.is_sequence:
            return len(holder.before)
        return tuple(value_key(key) if is_plain_value(key) else _Identity(key) for key in holder.before)

    def _follow_words(self, holder: Holder) -> None:
        self._by_words.append(holder)
        if isinstance(holder, Namespace):
            holder.mentioned.append(self._words)
        self._follow(holder, [key for key in holder.before if key in self._words])

    def _add_words(self, words: Iterable[str]) -> None:
        if new := [word for word in words if word not in self._words]:
            self._words |= dict.fromkeys(new)
            for holder in self._by_words:
                if found := [word for word in new if word in holder.before]:
                    self._follow(holder, found)

    def _follow(self, holder: Holder, keys: Iterable[str]) -> None:
        if isinstance(holder, Namespace):
            keys = [key for key in keys if key not in holder.followed]
            holder.followed |= dict.fromkeys(keys)
        present = tuple(key for key in keys if key in holder.before)
        self.description.append(present)
        self._queue(holder, present, False)

    def _queue(self, holder: Holder, keys: Iterable[Any], is_passed: bool) -> None:
        for at, key in enumerate(keys):
            value = holder.before[key]
            path = "" if is_plain_value(value) else holder.name(key if is_plain_value(key) else at)
            self._pending.append(_Step(path, value, holder.owner, is_passed))

    def _namespace(self, entries: dict[str, Any], path: str, owner: Owner, cls: type | None = None) -> Namespace:
        if id(entries) not in self._namespaces:
            self._namespaces[id(entries)] = Namespace(entries, path, "{}.{}", owner, cls)
            self.holders.append(self._namespaces[id(entries)])
        return self._namespaces[id(entries)]

    def _read(self, step: _Step, get: Callable[[], Hashable], put: Any = None) -> None:
        holder = Contents(step.value, step.path, step.owner if put else Owner.TORCH, get, put)
        self.holders.append(holder)
        self.readings.append(holder)
        self.description.append(holder.before[None])


class _Identity:
    """Compares by identity, and keeps the objects alive so that their ids stay their own."""

    def __init__(self, *values: object) -> None:
        self._values, self._ids = values, tuple(map(id, values))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._ids == self._ids


def _put_bytes(view: numpy.ndarray, old: bytes) -> None:
    numpy.copyto(view, numpy.frombuffer(old, view.dtype).reshape(view.shape))


def _is_foreign_iterator(kind: type) -> bool:
    """The user's own keeps its place in attributes, which can be put back."""
    is_iterator = issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)
    return is_iterator and owner_of(kind.__module__) is not Owner.USER


def _is_layer(kind: type) -> bool:
    return issubclass(kind, nn.Module)


def _attributes_of(value: Any) -> dict[str, Any]:
    base: Any = threading.local if issubclass(type(value), threading.local) else object
    return base.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def _parts_of(value: Any) -> list[Any]:
    if type(value) is types.MethodType:
        return [value.__self__, value.__func__]
    return get_referents(value)


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> dict[str, Any]:
    declared = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: item for name, item in declared if type(item) is types.MemberDescriptorType}


def _random_state(generator: Any, step: _Step) -> Contents:
    if type(generator) is random.Random:
        return Contents(generator, step.path, step.owner, generator.getstate, generator.setstate)
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator
    get = functools.partial(pickle.dumps, bits)  # the state holds arrays, which do not compare
    return Contents(generator, step.path, step.owner, get, lambda old: setattr(bits, "state", pickle.loads(old).state))
