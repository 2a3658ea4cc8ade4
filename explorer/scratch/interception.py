"""Puts an overlay under Python's functions on files, for one thread or for a whole process.

A write that gets past those functions is caught by an audit hook, and refused.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from explorer.scratch import programs
from explorer.scratch.imports import AfterImport
from explorer.scratch.overlay import WRITING, CannotHold, Overlay
from explorer.scratch.python_calls import REPLACEMENTS, PythonCalls, path_of

# The positions of each path that an audit event changes, and of the folder that it starts from.
_WRITES: dict[str, tuple[tuple[int, int | None], ...]] = {
    **dict.fromkeys(("open", "os.truncate", "os.chflags", "os.setxattr", "os.removexattr"), ((0, None),)),
    **dict.fromkeys(("os.remove", "os.rmdir"), ((0, 1),)),
    **dict.fromkeys(("os.mkdir", "os.chmod"), ((0, 2),)),
    **dict.fromkeys(("os.chown", "os.utime"), ((0, 3),)),
    **dict.fromkeys(("os.rename", "os.link"), ((0, 2), (1, 3))),
    "os.symlink": ((1, 2),),
}
# The positions of the command that an audit event starts, and of its environment.
_STARTS = {
    "os.system": (0, None),
    "os.startfile": (0, None),
    "os.exec": (1, 2),
    "os.posix_spawn": (1, 2),
    "os.spawn": (2, 3),
    "subprocess.Popen": (1, 3),
}
_ON_NAMES = ("os.remove", "os.rmdir", "os.mkdir", "os.rename", "os.symlink")  # they follow no link at the end
# Code that runs a compiler on files of its own.
COMPILERS = ("torch._inductor", "torch.utils.cpp_extension", "triton", "ctypes.util")


class Hold:
    """Holds back writes. A subclass may say whose, and what a refusal does."""

    def __init__(self, overlay: Overlay) -> None:
        self.calls = PythonCalls(overlay)

    def applies(self) -> bool:
        """Whether the call that this thread is making now is to be held."""
        return True

    def may_start(self, command: Sequence[str], environment: Mapping[Any, Any]) -> bool:
        return programs.only_reads(command)

    def refuse(self, error: CannotHold) -> None:
        raise error

    def check(self, event: str, args: tuple[Any, ...]) -> None:
        """Refuse an audit event that would change a file of the user's."""
        if event in _STARTS:
            self._check_start(*(None if at is None else args[at] for at in _STARTS[event]))
            return
        for at, folder_at in _WRITES[event]:
            path = _real_path(args[at], -1 if folder_at is None else args[folder_at], event not in _ON_NAMES)
            is_pipe = event == "open" and os.path.exists(path) and not os.path.isfile(path)
            if not (is_pipe or self.calls.overlay.is_writable(path)):
                self.refuse(CannotHold(f"It writes to {path} by a call of {event} that cannot be redirected."))

    def _check_start(self, command: Any, environment: Mapping[Any, Any] | None) -> None:
        is_line = isinstance(command, (str, bytes, os.PathLike))
        words = os.fsdecode(command) if is_line else list(map(os.fsdecode, command))
        commands = programs.commands_in(words)
        variables = os.environ if environment is None else environment
        if commands is None or not all(self.may_start(each, variables) for each in commands):
            line = words if isinstance(words, str) else shlex.join(words)
            self.refuse(CannotHold(f"It runs `{line}`, whose writes cannot be redirected here."))


class _Holds(threading.local):
    current: Hold | None = None  # the class's own is for every thread


_holds = _Holds()
_lock = threading.RLock()
_users = 0
_undo = contextlib.ExitStack()


def hold_in_process(hold: Hold) -> None:
    """Hold back every thread's writes, for good."""
    _retain()
    _Holds.current = hold


@contextlib.contextmanager
def held_in_process(hold: Hold) -> Iterator[None]:
    """Hold back every thread's writes, for a while."""
    hold_in_process(hold)
    try:
        yield
    finally:
        _Holds.current = None
        _release()


@contextlib.contextmanager
def held_in_thread(hold: Hold | None) -> Iterator[None]:
    """Hold back this thread's writes, or with None let them through."""
    _retain()
    before, _holds.current = vars(_holds).copy(), hold
    try:
        yield
    finally:
        del _holds.current  # or the thread would miss a later hold on the process
        vars(_holds).update(before)
        _release()


def is_held() -> bool:
    return _holds.current is not None


def current_hold() -> Hold | None:
    """That which the call now being made comes under."""
    hold = _holds.current
    return hold if hold and not hold.calls.is_direct and hold.applies() else None


def innermost_caller(packages: Sequence[str]) -> str | None:
    """The first of `packages` that the innermost frame from any of them belongs to."""
    prefixes = tuple(f"{package}." for package in packages)
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (module := f"{frame.f_globals.get('__name__')}.").startswith(prefixes):
            return next(prefix for prefix in prefixes if module.startswith(prefix))[:-1]
    return None


class Intercepted:
    """Stands in for a function, and equals it. Unlike a Python function, it binds only where the original would."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original, self._replacement = original, replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (hold := current_hold()):
            return self.original(*args, **kwargs)
        try:
            return hold.calls.run(True, self._replacement, hold.calls, self.original, *args, **kwargs)
        except OSError as error:
            if error.errno and args and isinstance(args[0], (str, bytes, os.PathLike)):
                error.filename = os.fspath(args[0])
            raise
        except CannotHold as error:
            hold.refuse(error)

    def __get__(self, instance: object, _owner: type | None = None) -> Any:
        return types.MethodType(self, instance) if instance is not None and hasattr(self.original, "__get__") else self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> str:
        return self.original.__qualname__


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, under this thread's hold on whichever thread calls it."""
    hold = _holds.current
    if hold is _Holds.current:
        return function
    _retain()

    def held(*args: Any, **kwargs: Any) -> Any:
        try:
            with held_in_thread(hold):
                return function(*args, **kwargs)
        finally:
            _release()

    return held


def _start_thread(calls: PythonCalls, original: Callable[..., Any], thread: Any) -> None:
    thread.run = _carried(thread.run)
    original(thread)


def _submit(calls: PythonCalls, original: Callable[..., Any], pool: Any, task: Any, /, *args: Any, **kw: Any) -> Any:
    return original(pool, _carried(task), *args, **kw)


_HANDOVERS: dict[str, Callable[..., Any]] = {
    "threading:Thread.start": _start_thread,
    "concurrent.futures.thread:ThreadPoolExecutor.submit": _submit,
}


def _retain() -> None:
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _install()


def _release() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _undo.close()


def _install() -> None:
    _add_audit_hook()
    by_module: dict[str, dict[str, Callable[..., Any]]] = {}
    for target, replacement in (REPLACEMENTS | _HANDOVERS).items():
        home, name = target.split(":")
        by_module.setdefault(home, {})[name] = replacement
    loaded = {name: module for name in by_module if (module := sys.modules.get(name))}
    _rebind([each for name, module in loaded.items() for each in _replace_in(by_module[name], module)])
    for name in by_module.keys() - loaded.keys():
        hook = AfterImport(name, lambda module: _rebind(_replace_in(by_module[module.__name__], module)))
        _undo.callback(hook.cancel)


def _replace_in(replacements: Mapping[str, Callable[..., Any]], module: types.ModuleType) -> list[Intercepted]:
    """Replace the methods, and give the functions' stand-ins."""
    functions = []
    for name, replacement in replacements.items():
        class_name, _, attribute = name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if not (original := getattr(owner, attribute, None)):  # as in another version of the library
            continue
        if owner is module:
            functions.append(Intercepted(original, replacement))
        else:
            defining = next(base for base in owner.__mro__ if attribute in vars(base))  # type: ignore[union-attr]
            _undo.callback(setattr, defining, attribute, vars(defining)[attribute])
            setattr(defining, attribute, Intercepted(original, replacement))
    return functions


def _rebind(functions: Sequence[Intercepted]) -> None:
    """In every module, since `from os import replace` may have run already."""
    swap_globals({id(each.original): each for each in functions})
    _undo.callback(swap_globals, {id(each): each.original for each in functions})


def swap_globals(new: Mapping[int, Any]) -> None:
    """Replace values, by their ids, in every module."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # a lazy module would load itself
            names.update({name: new[id(value)] for name, value in list(names.items()) if id(value) in new})


@functools.cache
def _add_audit_hook() -> None:
    """Python cannot remove one, so it does as little as it can."""
    events = frozenset(_WRITES | _STARTS)

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event in events and (hold := _holds.current):
            is_named_write = event != "open" or (args[2] & WRITING and not isinstance(args[0], int))
            is_our_opener = event == "open" and args[1] and hold.calls.is_direct
            if is_named_write and not is_our_opener and hold.applies():
                hold.calls.run(True, hold.check, event, args)

    sys.addaudithook(on_event)


def _real_path(path: Any, folder: int, follow: bool) -> str:
    if isinstance(path, int):
        return path_of(path)
    whole = os.path.join(path_of(folder) if folder >= 0 else "", os.fsdecode(path))
    if whole.startswith(("/dev/std", "/dev/fd/", "/proc/")) and whole.endswith(("out", "err", "/fd/1", "/fd/2")):
        return whole
    parent, name = os.path.split(whole)
    return os.path.realpath(whole) if follow else os.path.join(os.path.realpath(parent), name)
