"""What a process has set in torch that changes a program's ops or speed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cudnn.conv.fp32_precision",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "mkldnn.enabled",
)


def _backend_flag(path: str) -> tuple[Any, Any]:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch.backends)
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_cuda = torch.backends.cuda
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default device": (
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic": (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
    ),
    **{
        f"{kernel} attention": (getattr(_cuda, f"{kernel}_sdp_enabled"), getattr(_cuda, f"enable_{kernel}_sdp"))
        for kernel in ("flash", "mem_efficient", "cudnn", "math")
    },
    **{path: _backend_flag(path) for path in _BACKEND_FLAGS},
}


class Settings:
    """As they are when this is made."""

    def __init__(self) -> None:
        self._switches, self._path, self._directory = _read_switches(), list(sys.path), os.getcwd()
        # A thread keeps the count that it first saw. Only a new one sees the latest torch.set_num_threads.
        with ThreadPoolExecutor(1) as new:
            self._threads = new.submit(torch.get_num_threads).result()

    def apply(self) -> None:
        os.chdir(self._directory)
        sys.path[:] = self._path
        importlib.invalidate_caches()
        torch.set_num_threads(self._threads)
        for name, value in self._switches.items():
            if _read_switches().get(name) != value:  # one switch can set another
                _SWITCHES[name][1](value)


def _read_switches() -> dict[str, Any]:
    switches = {}
    for name, (read, _) in _SWITCHES.items():
        with contextlib.suppress(RuntimeError):  # torch refuses to read the old TF32 flags once a new one is set
            switches[name] = read()
    return switches
