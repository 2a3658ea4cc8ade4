"""Keeps on disk what became of a recipe, so that a later process need not compile, check or race it again."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

import explorer.errors
from explorer.execute.building.disk_cache import DiskCache
from explorer.execute.kernel import Executor, NativeExecutor, Options
from explorer.graph.recipe import Recipe
from explorer.scratch.caches import kernel_cache_folder

_MAKE_KERNELS = ("execute", "graph", "primitives", "torch_internals")  # the folders that can change a kernel


class Kept(NamedTuple):
    """`portable` is a `Kernel`'s, or None if eager won the race."""

    portable: Any
    is_bridged: bool
    tuning: str | None


class KeptOutcomes:
    """The entries for one executor under one set of options. Only a native executor has any."""

    def __init__(self, executor: Executor, options: Options) -> None:
        self._executor, self._options = executor, options

    def get(self, recipe: Recipe) -> Kept | None:
        key = self._key(recipe)
        return _cache().get(key) if key else None

    def put(self, recipe: Recipe, kept: Kept, traced: Recipe) -> None:
        """`traced` is the recipe as it was before its real inputs gave it other strides, if they did."""
        if key := self._key(recipe):
            _cache().put(key, kept)
            if traced.key != recipe.key:
                _cache().put(f"{self._key(traced)} with other strides", True)

    def spares_building(self, traced: Recipe) -> bool:
        """Whether its first call is likely to find an entry."""
        key = self._key(traced)
        return bool(key and (_cache().get(key) or _cache().get(f"{key} with other strides")))

    def _key(self, recipe: Recipe) -> str | None:
        executor, options = self._executor, self._options
        if not (isinstance(executor, NativeExecutor) and (toolchain := executor.toolchain(recipe.device))):
            return None
        return repr((_own_code(), torch.__version__, toolchain, options.fast_math, options.tune, recipe.key))


def _cache() -> DiskCache:
    return _cache_in(kernel_cache_folder())


@functools.cache
def _cache_in(folder: str) -> DiskCache:
    return DiskCache(Path(folder))


@functools.cache
def _own_code() -> str:
    package = Path(explorer.errors.__file__).parent
    files = sorted(file for folder in _MAKE_KERNELS for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
