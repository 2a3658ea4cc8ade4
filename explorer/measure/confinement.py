"""Has the system refuse the worker's writes that get past `files_held`. It is for good, so only the worker can."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile

import torch

from explorer.errors import ExplorerError
from explorer.scratch import backstop
from explorer.scratch.caches import extensions_folder, gpu_cache_folders
from explorer.torch_internals.inductor import inductor_cache_folders


class LostFolder(ExplorerError):
    """A folder that the worker may write to was deleted. Only a new worker could write to a new one."""


def confine_worker(folder: str) -> None:
    """From now on it can write only in `folder`, and in the compilers' caches."""
    for path, descriptor in _confined(folder).items():
        if not (os.path.isdir(path) and os.path.samestat(os.stat(path), os.fstat(descriptor))):
            raise LostFolder(f"{path} was deleted during the run.")


@functools.cache
def users_temporary_folder() -> str:
    """As it was before the worker got one of its own."""
    return os.path.realpath(tempfile.gettempdir())


@functools.cache
def _confined(folder: str) -> dict[str, int]:
    """Each writable folder, held open so that no other can take its identity."""
    users_temporary_folder()
    if not backstop.has_landlock():
        return {}
    needed = [*inductor_cache_folders(), *(gpu_cache_folders() if torch.cuda.is_available() else ())]
    for cache in needed:
        with contextlib.suppress(OSError):  # then its compiler could not have made it either
            os.makedirs(cache, exist_ok=True)
    writable = list(filter(os.path.isdir, [folder, *needed, extensions_folder()]))
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    backstop.forbid_writes_outside(writable)
    return {path: os.open(path, os.O_RDONLY) for path in writable}
