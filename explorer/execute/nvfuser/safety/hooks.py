"""Lets Python see the kernels that nvFuser compiles, and decide on each launch.

nvFuser's bindings give no way to stop between compiling and launching. But it calls NVRTC and the driver through
pointers in its own data, which are found here by their values, and replaced for as long as someone listens.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any, Protocol

import torch

from explorer.execute.nvfuser.safety.image import nvfuser_library, words_holding

_REFUSED = 800  # CUDA_ERROR_NOT_PERMITTED
_Create = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_void_p)
_Load = CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint, c_void_p, c_void_p)
_GetFunction = CFUNCTYPE(c_int, POINTER(c_void_p), c_void_p, c_void_p)
_Launch = CFUNCTYPE(c_int, POINTER(c_uint * 7), c_void_p, POINTER(c_void_p), c_void_p)


class Listener(Protocol):
    def compiling(self, program: str) -> str:
        """Gives the CUDA source to compile in place of nvFuser's."""

    def loading(self, image: int) -> None:
        """Is told the address of what that source compiled to."""

    def compiled(self, kernel: int) -> None:
        """Is told the handle of the kernel in that source."""

    def launching(self, kernel: int, sizes: tuple[int, ...], arguments: Any) -> None:
        """Raises to keep the kernel from running. `sizes` are the grid, the block and the bytes of shared memory."""


class _Thread(threading.local):
    listener: Listener | None = None
    error: BaseException | None = None


class Hooks:
    def __init__(self) -> None:
        self._thread, self._lock, self._listeners = _Thread(), threading.Lock(), 0
        run_trivial_kernel = _trivial_kernel()
        run_trivial_kernel()  # nvFuser fills in each pointer when it first needs it
        self._create = _Pointer(_Create, _linked("nvrtcCreateProgram"), self._on_create)
        self._load = _Pointer(_Load, _fetched("cuModuleLoadDataEx"), self._on_load)
        self._get_function = _Pointer(_GetFunction, _fetched("cuModuleGetFunction"), self._on_get_function)
        self._launch = _Pointer(_Launch, _fetched("cuLaunchKernelEx"), self._on_launch)
        with contextlib.suppress(_Heard), self.listening(_Refuser()):
            run_trivial_kernel()
            raise RuntimeError("nvFuser's launches cannot be checked: one went by unseen")

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Tells `listener` what nvFuser does on this thread, and raises what it raised.

        nvFuser's own threads must be off: they would wait for the GIL, which its bindings hold.
        """
        with _signals_held():
            self._thread.listener, self._thread.error = listener, None
            self._count(1)
            try:
                yield
            except RuntimeError:
                if self._thread.error is None:
                    raise
            finally:
                self._count(-1)
                error, self._thread.listener, self._thread.error = self._thread.error, None, None
        if error is not None:
            try:
                raise error
            finally:
                del error  # or it and this frame would keep each other, and the caller's tensors

    def _count(self, change: int) -> None:
        with self._lock:
            self._listeners += change
            for pointer in (self._create, self._load, self._get_function, self._launch):
                pointer.set(is_hooked=self._listeners > 0)

    def _on_create(self, program: int, source: int, *rest: Any) -> int:
        text = ctypes.string_at(source).decode()
        with self._errors_kept():
            if self._thread.listener:
                text = self._thread.listener.compiling(text)
        return self._create.original(program, text.encode(), *rest)

    def _on_load(self, module: int, image: int, *rest: Any) -> int:
        with self._errors_kept():
            if self._thread.listener:
                self._thread.listener.loading(image)
        return self._load.original(module, image, *rest)

    def _on_get_function(self, kernel: Any, *rest: Any) -> int:
        status = self._get_function.original(kernel, *rest)
        with self._errors_kept():
            if self._thread.listener and not status:
                self._thread.listener.compiled(kernel[0])
        return status

    def _on_launch(self, config: Any, kernel: int, arguments: Any, extra: int | None) -> int:
        with self._errors_kept():
            if self._thread.listener:
                self._thread.listener.launching(kernel, tuple(config[0]), arguments)
        return _REFUSED if self._thread.error else self._launch.original(config, kernel, arguments, extra)

    @contextlib.contextmanager
    def _errors_kept(self) -> Iterator[None]:
        """Keeps a listener's first error, which ctypes would drop. No kernel is launched after it."""
        try:
            yield
        except BaseException as error:
            self._thread.error = self._thread.error or error


class _Pointer:
    """The word of nvFuser's data that points to a function, which is at one of `addresses`."""

    def __init__(self, signature: Any, addresses: set[int], hook: Callable[..., int]) -> None:
        places = [place for address in addresses for place in words_holding(address)]
        if len(places) != 1:
            raise RuntimeError(f"nvFuser's launches cannot be checked: {len(places)} pointers fit {hook.__name__}")
        self._word, self._hook = c_uint64.from_address(places[0]), signature(hook)
        self._address = self._word.value
        self.original: Callable[..., int] = signature(self._address)

    def set(self, *, is_hooked: bool) -> None:
        self._word.value = _address_of(self._hook) if is_hooked else self._address


class _Heard(Exception):
    pass


class _Refuser:
    def compiling(self, program: str) -> str:
        return program

    def loading(self, image: int) -> None:
        pass

    def compiled(self, kernel: int) -> None:
        pass

    def launching(self, kernel: int, sizes: tuple[int, ...], arguments: Any) -> None:
        raise _Heard


@functools.cache
def hooks() -> Hooks:
    """The process's one set of hooks. The first call compiles and runs a kernel."""
    return Hooks()


def _trivial_kernel() -> Callable[[], object]:
    import nvfuser_direct as nv

    with nv.FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([4], [True], nv.DataType.Float)))
    cache, x = nv.FusionExecutorCache(fd.fusion), torch.empty(4, dtype=torch.float32, device="cuda")
    return lambda: cache.execute([x], device=x.device.index)


def _address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def _linked(name: str) -> set[int]:
    """Where the linker may have found it: among the process's global libraries, or else among nvFuser's own."""
    scopes = ctypes.CDLL(None), ctypes.CDLL(str(nvfuser_library()))
    return {_address_of(getattr(scope, name)) for scope in scopes if hasattr(scope, name)}


def _fetched(name: str) -> set[int]:
    """What the driver gives when it is asked for this function as nvFuser asks."""
    function, driver = c_void_p(), ctypes.CDLL("libcuda.so.1")
    driver.cuGetProcAddress_v2(c_char_p(name.encode()), byref(function), 12000, c_uint64(0), None)
    return {function.value} if function.value else set()


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Puts off Python's signal handlers. If one raised on the way into a hook, ctypes would report success."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in signal.valid_signals() if is_main and callable(signal.getsignal(number))]
    arrived: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)
