"""Carries the user's program to the worker process."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch

from explorer.errors import Advised
from explorer.torch_internals import view_base

WAY_OUT = "in_process", "Pass in_process=True to run it in this process, where a crash would take Python down with it."
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, str(Path(__file__).parents[1]))


class Unloadable(Advised):
    """The worker could not rebuild what it was sent."""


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
            raise Advised(f"The program cannot be sent to the worker process: {error}.", *WAY_OUT) from error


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
            raise Advised("Ran out of memory for the worker's copy of the tensors.", *WAY_OUT) from error
        except Exception as error:
            raise Unloadable(f"The worker process cannot load the program: {error}.", *WAY_OUT) from error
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
