"""Builds and calls without_gil.cpp, through which several threads can be in nvFuser's compiler at once."""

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

from explorer.torch_internals import tensor_address

KNOWN_BUILD = "0.2.36+git7e04d26"
_ERROR_BYTES = 4096

# nvFuser's options belong to the process, and each call through its bindings sets them.
options_lock = threading.Lock()


class Bridge:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.run.restype = ctypes.c_bool

    @contextlib.contextmanager
    def opened(self, fast_math: bool) -> Iterator[None]:
        """Inside, any thread may call `run`, and our other calls to nvFuser wait."""
        with options_lock, contextlib.ExitStack() as stack:
            # nvFuser's own thread pool wakes only one of those who wait for it.
            for name in ["disable_own_threads", *["enable_fast_math"] * fast_math]:
                switch = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_bool)((name, self._library))
                stack.callback(switch, switch(True))
            yield

    def run(self, cache: Any, inputs: Sequence[torch.Tensor], device: torch.device) -> None:
        """Like `cache.execute(inputs)`, but the outputs are dropped."""
        wrapped = ctypes.c_void_p.from_address(id(cache) + object.__basicsize__)  # pybind11's first field
        tensors = (ctypes.c_void_p * len(inputs))(*map(tensor_address, inputs))
        error = ctypes.create_string_buffer(_ERROR_BYTES)
        if not self._library.run(wrapped, tensors, len(inputs), device.index, error, _ERROR_BYTES):
            message = error.value.decode(errors="replace")
            raise (torch.OutOfMemoryError if "out of memory" in message else RuntimeError)(message)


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
        built = f"{directory}/without_gil.so"
        try:
            command = [os.environ.get("CXX", "g++"), "-std=c++17", "-shared", "-fPIC", *sources, "-o", built]
            subprocess.run(command, check=True, capture_output=True)
            return Bridge(ctypes.CDLL(built))
        except (OSError, subprocess.CalledProcessError):
            return None
