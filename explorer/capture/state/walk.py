"""Finds the Python state that a program can read or write.

Code reaches an object only from its arguments, its closure, or a global that it names. So the walk starts at the
arguments, and at the globals of the user's functions and of all other code that was seen to run.
"""

from __future__ import annotations

import array
import builtins
import contextvars
import dataclasses
import functools
import io
import numbers
import operator
import os
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from gc import get_referents
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import nn

from explorer.capture.stand_in import StandsIn
from explorer.capture.state.code import (
    LOOKS_UP_BY_TEXT,
    holds_state,
    is_ours,
    lines_of,
    names_in,
    only_reports,
    owner_of,
)
from explorer.capture.state.holders import MISSING, Contents, Entries, Fields, Holder, Items, Namespace, Owner
from explorer.capture.state.module_names import ModuleNames
from explorer.capture.state.natives import has_plain_bytes, is_lock
from explorer.capture.state.random_state import random_state_of, set_random_state
from explorer.torch_internals import CALL_HOOKS, HOOK_SETTINGS, MODULE_TABLES, SAVING_HOOKS, TORCH_OPERATORS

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
_NATIVE_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_NEVER_OPENED = (type(os.environ), io.IOBase, dataclasses.Field, TypeVar, *TORCH_OPERATORS)
_FUNCTION_FIELDS = {name: vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")}
_CELL_FIELDS = {"cell_contents": vars(types.CellType)["cell_contents"]}
_GRADIENT_FIELDS = {"grad": torch.Tensor.grad}
_FACTORY_FIELDS = {"default_factory": vars(defaultdict)["default_factory"]}


class Seen(NamedTuple):
    """Code that ran, with the globals that it ran in."""

    code: types.CodeType
    globals: dict[str, Any]

    @classmethod
    def of(cls, function: Any) -> Seen:
        return cls(function.__code__, function.__globals__)

    @property
    def owner(self) -> Owner | None:
        return owner_of(self.globals.get("__name__"), self.code.co_filename)


class _Reached(NamedTuple):
    """A value that the walk has reached and has yet to visit."""

    path: str
    value: Any
    owner: Owner
    is_passed: bool  # it came in an argument, so all of it counts, and an equal one will do as well
    name: str = ""  # that of the attribute or variable which holds it, or the container that it is in


def is_plain_value(value: object) -> bool:
    """Whether a value cannot change and holds no other, such as a number, a string or a dtype."""
    kind: type = type(value)
    return _is_plain_kind(kind)


@functools.lru_cache(maxsize=1024)
def _is_plain_kind(kind: type) -> bool:
    return issubclass(kind, _VALUES)


def value_key(value: object) -> Hashable:
    """A key for a plain value. It tells 1 from 1.0 and True, and 0.0 from -0.0, and finds NaN equal to itself."""
    return type(value), repr(value)  # type: ignore[return-value]


def is_traceable(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter, nn.Buffer)
    return plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


class Walk:
    """Visits every object that the roots lead to, and keeps a holder for each that can change.

    Two walks with the same `description` met the same values, in objects of the same shape and in the same order.

    `everything` is for a program whose code was not watched. It opens all objects whole, and includes gradients.
    """

    def __init__(self, roots: Mapping[str, object], *, everything: bool = False) -> None:
        self.holders: list[Holder] = []
        self.objects: list[Any] = []  # all but plain values, in the order met
        self.numbers: dict[int, int] = {}  # an object's place among those, by its id
        self.tensors: list[torch.Tensor] = []
        self.tensor_names: list[str] = []
        self.module_names = ModuleNames()
        self.description: list[Hashable] = []
        self.readings: list[Callable[[], Any]] = []  # they give what no holder shows, and a result may depend on
        self.iterators: list[Iterator[Any]] = []
        self.cached_functions: list[Any] = []
        # What each object holds, by the object's id, with the name that leads there. The roots are under 0.
        self.links: dict[int, list[tuple[str, Any]]] = {0: [("", root) for root in roots.values()]}
        self.attribute_tables: list[dict[str, Any]] = []  # those of classes, modules, functions and tensors
        self.library_globals: dict[int, dict[str, Any]] = {}  # by id
        self.texts: set[str] = set()  # the strings in it that may be the name of an attribute
        self.whole: set[int] = set()  # the objects whose holders have all that they hold
        self.too_large: set[int] = set()  # containers whose items hold more than is watched
        self.instances: list[Any] = []  # whose class can be changed
        self._unnamed: dict[int, _Reached] = {}  # objects that stay closed until code that ran names them
        self._names_of_unnamed: dict[str, list[int]] = {}
        self._ran_words: set[str] = set()
        self._object_words: dict[str, None] = {}  # these count for objects, and not for modules or classes
        self._takes_all_attributes = False
        self._builds_names = False  # then the user's code may reach an object that it does not name
        self._library_objects: list[Holder] = []
        self._weak: list[Any] = []  # references and proxies
        self._idle: list[Holder] = []  # empty tables of hooks, whose filling alone changes no call
        self._everything = everything
        self._words: dict[str, None] = {}
        self._by_words: list[Holder] = []
        self._namespaces: dict[int, Namespace] = {}
        self._ran: set[int] = set()
        self._dormant: dict[int, list[_Reached]] = {}  # a library's functions, by their code, until that runs
        self._pending = deque(_Reached(path, root, Owner.USER, True) for path, root in roots.items())
        self._drain()

    def add_code(self, seen: Seen) -> None:
        """Extends the walk to all that a piece of code can reach by its names."""
        self._ran.add(id(seen.code))
        names = names_in(seen.code)
        owner = seen.owner
        if owner in (Owner.USER, Owner.LIBRARY):
            self._follow_code(seen)
            for reached in self._dormant.pop(id(seen.code), ()):
                self._open_function(reached)
            lookups = LOOKS_UP_BY_TEXT if owner is Owner.USER else {"vars", "__dict__"}
            if not lookups.isdisjoint(names.words):
                self._follow_plain_attributes()
        else:
            self._add_words(names.words, for_objects_only=True)
            if settings := [name for name in names.globals if is_plain_value(seen.globals.get(name, MISSING))]:
                self._follow(self._namespace(seen.globals, "", Owner.TORCH), settings)
        if owner is Owner.USER and any(line.looks_up_by_text for line in lines_of(seen.code).values()):
            self._builds_names = True
            for reached in list(self._unnamed.values()):
                self._open_when_named(reached)
        for word in (*names.words, *seen.code.co_freevars, *seen.code.co_cellvars):
            self._ran_words.add(word)
            for key in self._names_of_unnamed.pop(word, ()):
                self._open_named(key)
        self._drain()

    def is_dormant(self, value: object) -> bool:
        """Whether it is a library's function that has not run."""
        if type(value) is not types.FunctionType or id(value.__code__) not in self._dormant:
            return False
        return Seen.of(value).owner is Owner.LIBRARY

    def holder_numbers(self, holders: Iterable[Holder]) -> list[int]:
        """Where this walk has the holders of the same objects as these, which may be another walk's."""
        numbers = {(type(holder), id(holder.target)): at for at, holder in enumerate(self.holders)}
        return [numbers[type(holder), id(holder.target)] for holder in holders]

    def knows(self, value: object) -> bool:
        return id(value) in self.numbers or id(value) in self._namespaces

    def release_weak_targets(self) -> None:
        """Stops holding what the program holds only weakly, so that it can die. Its attributes are still watched."""
        if not self._weak:
            return
        weak = set(map(id, self._weak))
        held = {id(part) for parent, links in self.links.items() if parent not in weak for _, part in links}
        targets = {id(part) for parent in weak for _, part in self.links.pop(parent)} - held
        for key in targets.intersection(map(id, self.instances)):
            self.objects[self.numbers.pop(key)] = None
        self.instances = [instance for instance in self.instances if id(instance) not in targets]

    def watched(self) -> list[Holder]:
        """The holders that a call can depend on. Most of a model's are empty tables of hooks."""
        if "state_dict" in self._words or "load_state_dict" in self._words:  # these run the idle hooks
            return list(self.holders)
        idle = set(self._idle)
        return [holder for holder in self.holders if holder not in idle]

    def _drain(self) -> None:
        while self._pending:
            self.description.append(self._visit(self._pending.popleft()))

    def _is_new(self, value: object) -> bool:
        if is_new := id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return is_new

    def _visit(self, reached: _Reached) -> Hashable:
        """Queue what the value holds, and return what a capture may have assumed about it."""
        value, kind = reached.value, type(reached.value)  # isinstance would ask the object for its __class__
        if is_plain_value(value):
            if kind is str and value.isidentifier() and reached.owner is not Owner.TORCH:
                self.texts.add(value)
                self._add_words([value], for_objects_only=reached.owner is not Owner.USER)
            elif kind is numpy.void:  # a row of an array, which can be written to
                self.readings.append(value.tobytes)
            elif kind.__dictoffset__ and owner_of(kind.__module__) is Owner.USER and self._is_new(value):
                return value_key(value), self._visit_attributes(reached, Owner.USER)
            return value_key(value)
        if not self._is_new(value):
            if id(value) in self._unnamed:
                self._open_when_named(reached)
            return self.numbers[id(value)]
        if issubclass(kind, torch.Tensor):
            return self._visit_tensor(reached)
        if issubclass(kind, types.ModuleType):
            self._visit_module(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is types.FunctionType:
            self._visit_function(reached)
        elif reached.owner is not Owner.TORCH:
            return self._visit_object(reached)
        return Identity(value)

    def _visit_tensor(self, reached: _Reached) -> Hashable:
        tensor = reached.value
        if not is_traceable(tensor) or reached.owner is Owner.TORCH:
            return Identity(tensor)
        self.tensors.append(tensor)
        self.tensor_names.append(reached.path)
        self._follow_words(self._attribute_table(tensor, vars(tensor), reached.path, reached.owner))
        if self._everything and tensor.requires_grad and tensor.is_leaf:
            self._follow_all(Fields(tensor, reached.path, "{}.{}", reached.owner, _GRADIENT_FIELDS), reached)
        return "tensor"

    def _visit_module(self, module: types.ModuleType) -> None:
        name = vars(module).get("__name__", "")
        owner = Owner.TORCH if module is numpy else owner_of(name, vars(module).get("__file__"))
        if owner is None:
            return
        holder = self._attribute_table(module, vars(module), name, owner)
        self._follow_words(holder)
        if owner is Owner.USER and name != "__main__" and not LOOKS_UP_BY_TEXT.isdisjoint(self._words):
            self._follow(holder, [key for key in holder.before if not key.startswith("__")])

    def _visit_class(self, cls: type) -> None:
        owner = owner_of(cls.__module__)
        if owner not in (Owner.USER, Owner.LIBRARY):
            return
        holder = self._attribute_table(cls, get_referents(vars(cls))[0], cls.__name__, owner)
        self._follow_words(holder)
        if owner is Owner.USER:  # Python and pickle add dunder entries of their own
            self._follow(holder, [key for key, item in holder.before.items() if key[:2] != "__" or callable(item)])
            self.readings.append(functools.partial(getattr, cls, "__bases__"))
        for base in (*cls.__bases__, type(cls)):
            self._follow_link(cls, _Reached("", base, owner, False))

    def _visit_function(self, reached: _Reached) -> None:
        function = reached.value
        owner = Seen.of(function).owner
        if owner is None:
            return
        inside = Owner.USER if owner is Owner.USER else Owner.LIBRARY
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if reached.owner is Owner.TORCH:
                continue
            self.links.setdefault(id(function), []).append((name, cell))
            if self._is_new(cell):
                contents = Fields(cell, name, "{}", inside, _CELL_FIELDS)
                self._follow_all(contents, _Reached(name, cell, inside, False, name), is_named=False)
        reached = reached._replace(owner=inside, is_passed=False)
        if owner is Owner.USER:
            self._follow_code(Seen.of(function))
        if owner is Owner.USER or id(function.__code__) in self._ran:
            self._open_function(reached)
        else:
            self._dormant.setdefault(id(function.__code__), []).append(reached)

    def _open_function(self, reached: _Reached) -> None:
        function = reached.value
        self._follow_all(
            Fields(function, function.__name__, "{}.{}", reached.owner, _FUNCTION_FIELDS), reached, is_named=False
        )
        self._follow_words(self._attribute_table(function, vars(function), function.__name__, reached.owner))

    def _visit_object(self, reached: _Reached) -> Any:
        value, kind = reached.value, type(reached.value)
        shape = None
        if issubclass(kind, (dict, list, deque, set)):
            container = Entries if issubclass(kind, dict) else Items
            shape = self._follow_all(container(value, reached.path, "{}[{!r}]", reached.owner), reached)
            if issubclass(kind, defaultdict):
                self._follow_all(
                    Fields(value, reached.path, "{}.{}", reached.owner, _FACTORY_FIELDS), reached, is_named=False
                )
            if not kind.__dictoffset__ or (kind is OrderedDict and not vars(value)):
                self.whole.add(id(value))
        elif issubclass(kind, _FIXED):
            parts = list(tuple.__iter__(value)) if issubclass(kind, tuple) else _parts_of(value)
            shape = self._follow_parts(reached, parts)
        elif kind in _NATIVE_METHODS and not issubclass(type(value.__self__), types.ModuleType):
            return value.__qualname__, self._follow_parts(reached, [value.__self__])
        else:
            self._visit_opaque(reached)
        owner = owner_of(kind.__module__)
        if owner is None or (owner is Owner.TORCH and not (holds_state(kind.__module__) or _is_layer(kind))):
            if kind is memoryview or not (kind.__module__ == "builtins" or only_reports(kind.__module__)):
                self._unnamed[id(value)] = reached
                self._open_when_named(reached)
            return Identity(value) if shape is None else (kind, shape)
        self._read_buffer(reached)
        attributes = self._visit_attributes(reached, owner)
        if owner is Owner.USER or any(attributes):  # an empty one may be a marker, known by its identity
            self.whole.add(id(value))
        is_all_known = shape is not None or owner is Owner.USER or _is_layer(kind) or (reached.is_passed and attributes)
        return kind if is_all_known else Identity(value), shape, attributes

    def _visit_opaque(self, reached: _Reached) -> None:
        """Visits an object whose contents lie in native code, such as an array, a generator or a weak reference."""
        value, kind = reached.value, type(reached.value)
        if issubclass(kind, numpy.ndarray):
            self._read(reached, value.tobytes, None if value.dtype.hasobject else functools.partial(_put_bytes, value))
            self.description.append((value.shape, value.dtype))
            self.readings.append(functools.partial(operator.attrgetter("shape", "dtype"), value))
            if value.dtype == object:
                self._follow_parts(reached, list(value.flat))
        elif issubclass(kind, (bytearray, array.array)):
            self._read(reached, lambda: tuple(value), lambda old: (value.__delitem__(slice(None)), value.extend(old)))
        elif kind is contextvars.ContextVar:
            self._follow_current(reached, functools.partial(_in_context, value))
        elif issubclass(kind, weakref.ref):
            self._follow_weakly(reached, functools.partial(weakref.ref.__call__, value))
        elif kind in weakref.ProxyTypes:
            self._follow_weakly(reached, functools.partial(_behind_proxy, value))
        elif kind in (random.Random, numpy.random.RandomState, numpy.random.Generator):
            get, put = functools.partial(random_state_of, value), functools.partial(set_random_state, value)
            self._hold(Contents(value, reached.path, reached.owner, get, put), value)
        elif kind is CACHED_FUNCTION:
            self.cached_functions.append(value)
            if reached.owner is Owner.USER:
                results = {id(result): result for result in cached_results(value) if _can_change(result)}
                self._follow_parts(reached, [value.__wrapped__, *map(results.get, sorted(results))])
        elif _is_foreign_iterator(kind):
            self.iterators.append(value)
        elif issubclass(kind, StandsIn):  # under a tracer, that is what runs
            self._follow_parts(reached, [value.original])

    def _open_when_named(self, reached: _Reached) -> None:
        """Opens an object once code names it. A queue or an event that is never used may change all the time."""
        if (
            not reached.name
            or reached.name in self._ran_words
            or (self._builds_names and reached.owner is not Owner.LIBRARY)
        ):
            self._open_named(id(reached.value))
        else:
            self._names_of_unnamed.setdefault(reached.name, []).append(id(reached.value))

    def _open_named(self, key: int) -> None:
        if not (reached := self._unnamed.pop(key, None)):
            return
        value, kind = reached.value, type(reached.value)
        if is_lock(value) and getattr(value, "maxvalue", 1) > 1:  # a semaphore, as in multiprocessing's Event
            self._read(reached, value._get_value)
        self._read_buffer(reached)
        if not (is_ours(kind.__module__) or issubclass(kind, _NEVER_OPENED)):
            self.description.append(self._visit_attributes(reached._replace(is_passed=False), None))

    def _read_buffer(self, reached: _Reached) -> None:
        value = reached.value
        if not issubclass(type(value), (numpy.ndarray, bytearray, array.array)) and has_plain_bytes(value):
            self._read(reached, lambda: memoryview(value).tobytes(), functools.partial(_put_buffer, value))

    def is_closed(self, value: object) -> bool:
        """Whether it has a state of its own that is not watched."""
        kind: type = type(value)
        has_state = kind.__dictoffset__ or _slots_of(kind) or has_plain_bytes(value)
        return id(value) in self._unnamed and bool(has_state) and owner_of(kind.__module__) is not None

    def _visit_attributes(self, reached: _Reached, owner: Owner | None) -> tuple[Hashable, ...]:
        """Queues an object's slots and attributes.

        `owner` is that of the object's class, or None if it is Python's or torch's and opened by name.
        """
        value = reached.value
        kind: Any = type(value)
        self._follow_link(value, _Reached("", kind, reached.owner, False))
        self.instances.append(value)
        if owner is Owner.LIBRARY and reached.owner is not Owner.LIBRARY:
            reached = reached._replace(owner=Owner.LAYER if _is_layer(kind) else Owner.OBJECT)
        elif owner is Owner.USER:
            reached = reached._replace(owner=owner)
        elif owner is None and reached.owner is not Owner.LIBRARY:
            reached = reached._replace(owner=Owner.LAYER)  # it fills in attributes on first use, as a layer does
        found: list[Hashable] = []
        if slots := _slots_of(kind):
            found.append(self._follow_all(Fields(value, reached.path, "{}.{}", reached.owner, slots), reached))
        if issubclass(kind, threading.local):  # the next call may come from another thread
            self.readings.append(lambda: id(_attributes_of(value)))
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            attributes = Entries(_attributes_of(value), reached.path, "{}.{}", reached.owner)
            if issubclass(kind, dict) and attributes.target is value:  # its attributes are its items
                self.links[id(value)].append(("", value))
                self.attribute_tables.append(attributes.target)
            if _is_layer(kind):
                self._visit_layer(attributes, reached._replace(is_passed=False))
            elif owner is not None and (owner is not Owner.LIBRARY or reached.is_passed or self._everything):
                self._follow_all(attributes, reached)
            else:
                self._hold(attributes, value)
                self._follow_words(attributes, is_librarys=owner is not None)
            found.append(kind if attributes in self._by_words[-1:] else tuple(attributes.before))
        return tuple(found)

    def _visit_layer(self, attributes: Entries, reached: _Reached) -> None:
        """Queues what an nn.Module holds. Its parameters, buffers and submodules are named as attributes."""
        layer = reached.value
        tables = [name for name in MODULE_TABLES if issubclass(type(attributes.before.get(name)), dict)]
        members: dict[str, Any] = {}
        for name in tables:
            table = Entries(attributes.before[name], reached.path, "{}.{}", reached.owner)
            members |= table.before
            self.links[id(layer)].append(("", table.target))
            self._is_new(table.target)
            self.whole.add(id(table.target))
            self.description.append(self._follow_all(table, reached._replace(value=table.target), is_named=False))
        self.module_names.add(layer, reached.path, members)
        for name in (*CALL_HOOKS, *HOOK_SETTINGS, *SAVING_HOOKS):
            hooks = attributes.before.get(name)
            if type(hooks) is OrderedDict and not hooks and self._is_new(hooks):
                table = Entries(hooks, attributes.name(name), "{}[{!r}]", reached.owner)
                self._hold(table, hooks)
                self.whole.add(id(hooks))
                if name not in CALL_HOOKS:
                    self._idle.append(table)
        self._hold(attributes, layer)
        self._queue(attributes, [key for key in attributes.before if key not in tables])

    def _follow_code(self, seen: Seen) -> None:
        names = names_in(seen.code)
        owner = seen.owner or Owner.TORCH
        self._add_words(names.words)
        holder = self._namespace(seen.globals, "", owner)
        if owner is not Owner.USER:
            self.library_globals[id(seen.globals)] = seen.globals
        self._follow(holder, names.words if "globals" in names.globals else names.globals)
        if owner is Owner.USER:
            if others := [name for name in names.globals if name not in seen.globals]:
                self._follow(self._namespace(vars(builtins), "builtins", Owner.TORCH), others)
            # A program may add methods to tensors.
            methods = self._namespace(get_referents(vars(torch.Tensor))[0], "Tensor", Owner.TORCH)
            self._follow(methods, [word for word in names.words if word in vars(torch.Tensor)])
        imported = (part for name in names.imports for part in (name.partition(".")[0], name))
        self._pending.extend(_Reached(name, sys.modules.get(name), owner, False) for name in imported)

    def _follow_link(self, parent: object, reached: _Reached) -> None:
        self.links.setdefault(id(parent), []).append(("", reached.value))
        self._pending.append(reached)

    def _follow_parts(self, reached: _Reached, parts: list[Any]) -> Hashable:
        if len(parts) > MAX_CONTAINER_ITEMS:
            self._leave_as_data(reached.value, parts)
            return Identity(reached.value)
        template = "{}[{}]" if issubclass(type(reached.value), tuple) else "{}"
        for at, part in enumerate(parts):
            self._follow_link(reached.value, reached._replace(path=template.format(reached.path, at), value=part))
        return len(parts)

    def _follow_current(self, reached: _Reached, get: Callable[[], Any]) -> None:
        """Follows the one object that native code holds, and has each call check that it is still that one."""
        self._follow_parts(reached, [get()])
        self.readings.append(lambda: Identity(get()))

    def _follow_weakly(self, reached: _Reached, get: Callable[[], Any]) -> None:
        self._follow_parts(reached, [get()])
        self.readings.append(lambda: type(get()))
        self._weak.append(reached.value)

    def _follow_all(self, holder: Holder, reached: _Reached, *, is_named: bool = True) -> Hashable:
        self._hold(holder, reached.value)
        if len(holder.before) > MAX_CONTAINER_ITEMS:
            self._leave_as_data(reached.value, holder.before.values())
            return Identity(*holder.before.values(), *(() if holder.is_sequence else holder.before))
        self._queue(holder, holder.before, reached, is_named=is_named and holder.is_by_name)
        if holder.is_sequence:
            return len(holder.before)
        for key in holder.before:
            if not is_plain_value(key):
                self._follow_link(reached.value, reached._replace(value=key, is_passed=False))
        return tuple(value_key(key) if is_plain_value(key) else Identity(key) for key in holder.before)

    def _leave_as_data(self, container: object, items: Iterable[Any]) -> None:
        if any(map(_can_change, items)):
            self.too_large.add(id(container))

    def _follow_words(self, holder: Holder, *, is_librarys: bool = False) -> None:
        """Follows those of a holder's entries whose names the code mentions, now or later."""
        self._by_words.append(holder)
        if isinstance(holder, Namespace):
            holder.mentioned.append(self._words)
        words = self._words if isinstance(holder, Namespace) else self._object_words
        if present := [key for key in holder.before if key in words]:
            self._follow(holder, present)
        if is_librarys and holder.owner is not Owner.LIBRARY:
            self._library_objects.append(holder)
            if self._takes_all_attributes:
                self._describe_plain(holder)

    def _follow_plain_attributes(self) -> None:
        """Describes every plain attribute of libraries' objects, since code that builds a name may read any."""
        if not self._takes_all_attributes:
            self._takes_all_attributes = True
            for holder in self._library_objects:
                self._describe_plain(holder)

    def _describe_plain(self, holder: Holder) -> None:
        self.description.append(tuple((key, value_key(v)) for key, v in holder.before.items() if is_plain_value(v)))

    def _add_words(self, words: Sequence[str], *, for_objects_only: bool = False) -> None:
        for_objects = [word for word in words if word not in self._object_words]
        for_all = [] if for_objects_only else [word for word in words if word not in self._words]
        if for_objects or for_all:
            self._object_words |= dict.fromkeys(for_objects)
            self._words |= dict.fromkeys(for_all)
            for holder in self._by_words:
                new = for_all if isinstance(holder, Namespace) else for_objects
                if holder.before and (found := [word for word in new if word in holder.before]):
                    self._follow(holder, found)

    def _follow(self, holder: Holder, keys: Iterable[str]) -> None:
        if isinstance(holder, Namespace):
            keys = [key for key in keys if key not in holder.followed]
            holder.followed |= dict.fromkeys(keys)
        present = tuple(key for key in keys if key in holder.before)
        self.description.append(present)
        self._queue(holder, present)

    def _queue(
        self, holder: Holder, keys: Iterable[Any], via: _Reached | None = None, *, is_named: bool = True
    ) -> None:
        links = self.links.setdefault(holder.parent, [])
        is_passed, name = (via.is_passed, via.name) if via else (False, "")
        for at, key in enumerate(keys):
            value = holder.before[key]
            if is_plain_value(value):
                self._pending.append(_Reached("", value, holder.owner, is_passed))
                continue
            path = holder.name(key if is_plain_value(key) else at)
            links.append((key if is_named else "", value))
            self._pending.append(_Reached(path, value, holder.owner, is_passed, key if is_named else name))

    def _hold(self, holder: Holder, parent: object) -> None:
        holder.parent = id(parent)
        self.holders.append(holder)

    def _namespace(self, entries: dict[str, Any], path: str, owner: Owner, cls: type | None = None) -> Namespace:
        if id(entries) not in self._namespaces:
            self._namespaces[id(entries)] = Namespace(entries, path, "{}.{}", owner, cls)
            self._hold(self._namespaces[id(entries)], entries)
        return self._namespaces[id(entries)]

    def _attribute_table(self, of: Any, entries: dict[str, Any], path: str, owner: Owner) -> Namespace:
        self.links.setdefault(id(of), []).append(("", entries))
        self.attribute_tables.append(entries)
        return self._namespace(entries, path, owner, of if issubclass(type(of), type) else None)

    def _read(self, reached: _Reached, get: Callable[[], Hashable], put: Any = None) -> None:
        holder = Contents(reached.value, reached.path, reached.owner if put else Owner.TORCH, get, put)
        self._hold(holder, reached.value)
        self.readings.append(get)
        self.description.append(holder.before[None])


class Identity:
    """Compares by identity, and keeps the objects alive so that their ids stay their own."""

    def __init__(self, *values: object) -> None:
        self._values, self.ids = values, tuple(map(id, values))

    def __hash__(self) -> int:
        return hash(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.ids == self.ids


def _put_bytes(view: numpy.ndarray, old: bytes) -> None:
    numpy.copyto(view, numpy.frombuffer(old, view.dtype).reshape(view.shape))


def _put_buffer(value: Any, old: bytes) -> None:
    numpy.frombuffer(value, numpy.uint8)[:] = numpy.frombuffer(old, numpy.uint8)


def _in_context(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _behind_proxy(proxy: Any) -> Any:
    try:
        return proxy.__repr__.__self__
    except ReferenceError:
        return None


def cached_results(function: Any) -> list[Any]:
    """What an `lru_cache` holds."""
    parts = get_referents(function)
    table = next(part for part in reversed(parts) if type(part) is dict and part is not vars(function))
    if function.cache_parameters()["maxsize"] is None:
        return list(table.values())
    return parts[2 : 1 + 3 * len(table) : 3]  # its class comes first, then each entry's key, result and class


def _can_change(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return any(map(_can_change, value))
    return not (is_plain_value(value) or issubclass(type(value), (torch.Tensor, torch.Size)))


def _is_foreign_iterator(kind: type) -> bool:
    """Whether it is an iterator that cannot be put back. The user's own keeps its place in attributes."""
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
