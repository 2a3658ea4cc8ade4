"""Builds and calls bridge.cpp. Without it everything still runs, but compiles and launches more slowly."""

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

from explorer.execute.layout import Run
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import tensor_address

KNOWN_BUILD = "0.2.36+git7e04d26"

# nvFuser's options belong to the process, and each call through its bindings sets them.
options_lock = threading.Lock()


class Bridge:
    def __init__(self, path: str) -> None:
        self._without_gil, self._with_gil = ctypes.CDLL(path), ctypes.PyDLL(path)
        for function in (self._without_gil.run, self._without_gil.compile, self._with_gil.launch):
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

    def launcher(self, kernel: Any, launching: Any, compiling: Any, outputs: Sequence[TensorSpec]) -> Run:
        """Like `KernelExecutor.run`, for inputs that are all laid out and aligned as the first call's are."""
        launch = functools.partial(self._with_gil.launch, *map(_wrapped, (kernel, launching, compiling)))
        device = outputs[0].device.index

        def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            results = [spec.empty() for spec in outputs]
            _check(launch(_array([*inputs, *results]), len(inputs), len(results), device))
            return results

        return run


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


@functools.cache
def bridge() -> Bridge | None:
    """None for another build of nvFuser, or with no C++ compiler."""
    import nvfuser_common
    from nvfuser_direct.version import _version_str

    if _version_str != KNOWN_BUILD:
        return None
    nvfuser = Path(nvfuser_common.__file__).with_name("lib") / "libnvfuser_codegen.so"
    sources = [str(Path(__file__).with_suffix(".cpp")), str(nvfuser)]
    with tempfile.TemporaryDirectory(prefix="explorer-") as directory:
        built = f"{directory}/bridge.so"
        try:
            command = [os.environ.get("CXX", "g++"), "-std=c++17", "-shared", "-fPIC", *sources, "-o", built]
            subprocess.run(command, check=True, capture_output=True)
            return Bridge(built)
        except (OSError, subprocess.CalledProcessError):
            return None
