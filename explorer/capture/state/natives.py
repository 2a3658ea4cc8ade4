"""The native code and objects that are known to give the same answer each time. All others may not."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import io
import os
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from explorer.capture.state.random_state import GENERATORS
from explorer.torch_internals.settings import is_measurement

RANDOM = "draws random numbers of Python or NumPy"
SEEDS = "reads or sets the state of torch's random numbers"
_ASKED_AGAIN = (os.getcwd, os.getpid, os.cpu_count, threading.get_ident, sys.getrecursionlimit, sys.getdefaultencoding)

# What these compute depends on their arguments alone, and their objects change only in ways that the walk sees.
_PURE_PACKAGES = frozenset(
    name
    for names in (
        "builtins math cmath operator itertools functools collections heapq bisect statistics decimal fractions",
        "abc types typing weakref contextvars warnings re sre string struct json codecs unicodedata binascii zlib",
        "hashlib blake2 md5 sha1 sha2 sha3 sha256 sha512 array datetime zoneinfo pickle ast opcode numpy torch",
    )
    for name in names.split()
)
_IMPURE_NAMES = {
    **dict.fromkeys(("input", "open", "fromfile"), "reads from outside the process"),
    **dict.fromkeys(("now", "utcnow", "today"), "reads the time"),
    **dict.fromkeys(("getcontext", "localcontext", "getweakrefs", "getweakrefcount"), "reads the interpreter's state"),
}
_HARMLESS = {
    "sys": {"_getframe", "_getframemodulename", "exc_info", "exception", "intern", "audit", "getsizeof"},
    "posix": {"fspath", "_path_normpath", "_path_splitroot_ex"},
    "time": {"sleep"},
    "thread": {"allocate_lock"},
    "io": {"write", "writelines", "flush", "isatty", "text_encoding"},  # a log
}
_NOT_FOREIGN = (*sys.stdlib_module_names, "pybind11_builtins")
_FUNCTION_RECORD = "pybind11_detail_function_record"  # a function's `__self__`: the function itself is judged
_LOCKS = ("lock", "RLock", "SemLock")
_SLOTS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType)
_ADDRESSES = re.compile(r"[&zZOPX]")


def can_be_asked_again(function: Any) -> bool:
    """Whether a native function takes nothing, changes nothing, and gives an answer that can be compared."""
    name = function.__name__
    return function in _ASKED_AGAIN or name == "__subclasses__" or (name == "locked" and is_lock(function.__self__))


def why_unsure(function: Any) -> str | None:
    """Why a native function may answer otherwise next time, as words that complete "It ...". None if it cannot."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    if isinstance(owner, GENERATORS):
        return RANDOM
    if isinstance(owner, torch.Generator):
        return SEEDS
    if isinstance(owner, (io.StringIO, io.BytesIO)) or is_lock(owner):
        return None
    package = package_of_function(function)
    if package == "torch":
        return "reads the GPU's memory use or clock" if is_measurement(function) else None
    if package in _PURE_PACKAGES:
        return _IMPURE_NAMES.get(name)
    if name in _HARMLESS.get(package, ()):
        return None
    if package == "time":
        return "reads the time"
    return "reads a file" if package == "io" else f"calls native code ({package}.{name})"


def why_opaque(value: Any) -> str | None:
    """Why an object may answer otherwise next time, although all its attributes stay."""
    kind: Any = type(value)
    if issubclass(kind, GENERATORS):
        return RANDOM
    if issubclass(kind, type):
        is_foreign = native_base(value) is value and str(value.__module__).partition(".")[0] not in _NOT_FOREIGN
        return _why_native(value) if is_foreign or value is io.FileIO else None
    if kind.__name__ in ("cython_function_or_method", "fused_cython_function"):
        return why_unsure(value)
    if issubclass(kind, io.IOBase):
        is_log = value in (sys.stdout, sys.stderr) or value.closed or not value.readable()
        return None if is_log else "reads a file"
    base = native_base(kind)
    if base in weakref.ProxyTypes or base.__name__ == "CField":  # that of a ctypes structure
        return None
    if issubclass(base, Iterator) or base is contextvars.Context or (base is memoryview and not has_plain_bytes(value)):
        return f"uses a {base.__name__}, which cannot be watched"
    if base is threading.local or is_lock(value) or has_plain_bytes(value):
        return None
    if kind.__name__.startswith(_FUNCTION_RECORD):
        return None
    if any(_package(each.__module__) == "torch" for each in kind.__mro__):
        return None
    return _why_native(base if base.__module__ != "pybind11_builtins" else kind)


@functools.lru_cache(maxsize=1024)
def native_base(kind: type) -> type:
    """The class written in C that decides what an instance holds besides its attributes."""
    for name, item in vars(kind).items():
        is_slot = type(item) in _SLOTS and item.__objclass__ is kind and name not in ("__dict__", "__weakref__")
        if is_slot or (name == "__new__" and getattr(item, "__self__", None) is kind):
            return kind
    return native_base(kind.__base__ or object)


@functools.lru_cache(maxsize=1024)
def native_attributes(kind: type) -> frozenset[str]:
    """The attributes that C code keeps for an instance, such as an exception's `args`."""
    items = (item for each in kind.__mro__ if native_base(each) is each for item in vars(each).items())
    kinds = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return frozenset(name for name, item in items if type(item) in kinds)


def has_plain_bytes(value: Any) -> bool:
    """Whether it is a buffer of values, and not of addresses."""
    kind: Any = type(value)
    if issubclass(kind, (ctypes.c_void_p, torch.Tensor)) or native_base(kind) is object:
        return False
    try:
        with memoryview(value) as view:
            return not _ADDRESSES.search(re.sub(r":\w+:", "", view.format))
    except (TypeError, ValueError):
        return False


def is_lock(value: Any) -> bool:
    return type(value).__name__ in _LOCKS and type(value).__module__ in ("_thread", "_multiprocessing")


def package_of_function(function: Any) -> str:
    """The package that a native function belongs to. For a method, that of the class which defines it."""
    owner = getattr(function, "__self__", None)
    if module := getattr(function, "__module__", None):
        return _package(module)
    if owner is None or isinstance(owner, types.ModuleType):
        return _package(getattr(owner, "__name__", "builtins"))
    classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    defining = (each for each in classes if function.__name__ in vars(each) and native_base(each) is each)
    return _package(next(defining, classes[0]).__module__)


def _why_native(kind: type) -> str | None:
    if _package(kind.__module__) in _PURE_PACKAGES:
        return None
    return f"uses a native object ({kind.__module__}.{kind.__name__}), which cannot be watched"


def _package(module: object) -> str:
    """The package in a `__module__`. Cython's own classes have a descriptor there, in place of a name."""
    return module.partition(".")[0].lstrip("_") if isinstance(module, str) else "builtins"
