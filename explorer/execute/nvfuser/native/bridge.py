"""Builds and calls bridge.cpp. Without it everything still runs, but compiles one partition at a time."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from explorer.execute.nvfuser.safety.image import nvfuser_library
from explorer.torch_internals import nvfuser_version, tensor_address

KNOWN_BUILD = "0.2.36+git7e04d26"
SWITCH = "FUSION_EXPLORER_BRIDGE"

# nvFuser's options belong to the process, and each call through its bindings sets them.
options_lock = threading.Lock()


class Bridge:
    def __init__(self, path: str) -> None:
        self._without_gil, self._with_gil = ctypes.CDLL(path), ctypes.PyDLL(path)
        for function in (self._without_gil.run, self._without_gil.compile):
            function.restype = ctypes.c_char_p

    @contextlib.contextmanager
    def opened(self, fast_math: bool) -> Iterator[None]:
        """Inside, any thread may call `run` and `compile`, and our other calls to nvFuser wait."""
        with options_lock, contextlib.ExitStack() as stack:
            # nvFuser's own thread pool wakes only one of those who wait for it.
            for switch in [self._with_gil.disable_own_threads, *[self._with_gil.enable_fast_math] * fast_math]:
                switch.restype = ctypes.c_bool
                stack.callback(switch, switch(True))
            yield

    def run(self, cache: Any, inputs: Sequence[torch.Tensor], device: torch.device) -> None:
        """Like `FusionExecutorCache.execute`, but it releases the GIL and drops the outputs."""
        _check(self._without_gil.run(_wrapped(cache), _array(inputs), len(inputs), device.index))

    def compile(self, bound: Sequence[Any], scheduler: Any, inputs: Sequence[torch.Tensor]) -> None:
        """Like `KernelExecutor.compile`, without the GIL. `bound` is the kernel, its fusion and its two parameters."""
        arguments = int(scheduler), _array(inputs), len(inputs), inputs[0].device.index
        _check(self._without_gil.compile(*map(_wrapped, bound), *arguments))

    def test_itself(self) -> None:
        """Checks each copied layout, with what only reads going first, so that a misfit raises before it can crash."""
        import nvfuser_direct as nv

        compiling = nv.CompileParams()
        compiling.maxrregcount = 123
        _require((ctypes.c_int64 * 2).from_address(_wrapped(compiling).value or 0)[1] == 123, "pybind11's objects")
        with self.opened(fast_math=True):
            _require(self._with_gil.enable_fast_math(True), "nvFuser's options")
        tensors = [torch.empty(1, device="cpu") for _ in range(3)]
        self._with_gil.holds.restype = ctypes.c_bool
        _require(self._with_gil.holds(_array(tensors), len(tensors)), "a kernel's arguments")
        if torch.cuda.is_available():
            with nv.FusionDefinition() as fd:
                fd.add_output(fd.ops.neg(fd.define_tensor([4], [True], nv.DataType.Float)))
            cache, x = nv.FusionExecutorCache(fd.fusion), torch.arange(4, dtype=torch.float32, device="cuda")
            with self.opened(fast_math=False):
                self.run(cache, [x], x.device)
            _require(cache.is_compiled([x], x.device.index), "nvFuser's cache of kernels")
            _require(torch.equal(cache.execute([x], device=x.device.index)[0], -x), "a compiled kernel")


def _require(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(f"it does not fit {what}")


def _wrapped(bound: Any) -> ctypes.c_void_p:
    """The C++ object, to which the first field of a pybind11 object points."""
    field = ctypes.c_void_p.from_address(id(bound) + object.__basicsize__)
    if type(bound).__name__ == "Fusion":  # its holder is too large for the object, so both lie elsewhere
        field = ctypes.c_void_p.from_address(field.value or 0)
    return ctypes.c_void_p(field.value)


def _array(tensors: Sequence[torch.Tensor]) -> Any:
    return (ctypes.c_void_p * len(tensors))(*map(tensor_address, tensors))


def _check(error: bytes | None) -> None:
    if error is not None:
        raise (torch.OutOfMemoryError if b"out of memory" in error else RuntimeError)(error.decode(errors="replace"))


def bridge() -> Bridge | None:
    found = None if is_native_off() else _loaded()
    return found if isinstance(found, Bridge) else None


def why_unused() -> str:
    """It builds nothing in order to answer."""
    if is_native_off():
        return f"{SWITCH} turns it off"
    found = _loaded() if _loaded.cache_info().currsize else None
    return found if isinstance(found, str) else "no kernel needed it"


def is_native_off() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false", "no")


@functools.cache
def _loaded() -> Bridge | str:
    """Or why it cannot be used."""
    if (version := nvfuser_version()) != KNOWN_BUILD:
        return f"it fits nvFuser {KNOWN_BUILD}, and this is {version}"
    sources = [str(Path(__file__).with_suffix(".cpp")), str(nvfuser_library())]
    with tempfile.TemporaryDirectory(prefix="explorer-") as directory:
        compiler, library = os.environ.get("CXX", "g++"), f"{directory}/bridge.so"
        try:
            command = [compiler, "-std=c++17", "-shared", "-fPIC", *sources, "-o", library]
            subprocess.run(command, check=True, capture_output=True)
            built = Bridge(library)
        except (OSError, subprocess.CalledProcessError):
            return f"{compiler} could not build it"
    try:
        built.test_itself()
    except RuntimeError as error:
        return f"it failed its self-test ({error})"
    return built
