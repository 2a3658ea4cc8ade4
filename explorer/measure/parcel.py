"""Carries the user's program and torch's settings to the worker process."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch

from explorer.errors import ExplorerError
from explorer.torch_internals import view_base

_WAY_OUT = "Pass in_process=True to run it in this process, where a crash would take Python down with it."
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, str(Path(__file__).parents[1]))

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
    "threads": (torch.get_num_threads, torch.set_num_threads),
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


class Unloadable(ExplorerError):
    """The worker could not rebuild what it was sent."""


@dataclass(frozen=True)
class Settings:
    """What a process has set that changes a program's ops or speed."""

    switches: dict[str, Any]
    path: list[str]
    directory: str

    @classmethod
    def current(cls) -> Settings:
        switches = {}
        for name, (read, _) in _SWITCHES.items():
            with contextlib.suppress(RuntimeError):  # torch refuses to read the old TF32 flags once a new one is set
                switches[name] = read()
        return cls(switches, list(sys.path), os.getcwd())

    def apply(self) -> None:
        os.chdir(self.directory)
        sys.path[:] = self.path
        importlib.invalidate_caches()
        for name, value in self.switches.items():
            if Settings.current().switches.get(name) != value:
                _SWITCHES[name][1](value)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A view stays a view of its base. Capture needs that when a program writes to inputs that overlap."""
        base = view_base(value) if type(value) is torch.Tensor else None
        if base is None or base.requires_grad or value.requires_grad or value.dtype != base.dtype or base.is_complex():
            return super().reducer_override(value)
        return _view_of, (base, value.shape, value.stride(), value.storage_offset())


def _view_of(base: torch.Tensor, shape: torch.Size, stride: tuple[int, ...], offset: int) -> torch.Tensor:
    return base.as_strided(shape, stride, offset)


_PICKLING = SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler)


def pack(contents: Any, path: Path, *, with_source: bool) -> None:
    """torch.save keeps strides and aliasing. `with_source` sends the user's modules too, instead of their names."""
    with _users_modules_by_value() if with_source else contextlib.nullcontext():
        try:
            torch.save(contents, path, pickle_module=_PICKLING, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise ExplorerError(f"The program cannot be sent to the worker process: {error}. {_WAY_OUT}") from error


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Any]:
    """On exit the tensors' GPU memory is freed, even though a cached capture may still refer to them."""
    on_gpu = []

    def place(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        placed = torch.serialization.default_restore_location(storage, location)
        if placed.device.type == "cuda":
            on_gpu.append(placed)
        return placed  # type: ignore[no-any-return]

    try:
        try:
            contents = torch.load(path, place, weights_only=False)  # type: ignore[arg-type]
        except torch.OutOfMemoryError as error:
            raise ExplorerError(f"Ran out of memory for the worker's copy of the tensors. {_WAY_OUT}") from error
        except Exception as error:
            raise Unloadable(f"The worker process cannot load the program: {error}. {_WAY_OUT}") from error
        path.unlink()
        yield contents
    finally:
        for storage in on_gpu:
            storage.resize_(0)


@contextlib.contextmanager
def _users_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            is_users = isinstance(file, str) and os.path.isabs(file) and not file.startswith(_LIBRARIES)
            if is_users and module.__name__ == name and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
