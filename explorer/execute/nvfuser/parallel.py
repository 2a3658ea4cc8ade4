"""Compiles many partitions at once, a thread for each, before their inputs exist."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace

import torch

from explorer.execute.kernel import Built, Kernel, Options
from explorer.execute.nvfuser.compiled_fusion import CompiledFusion, Scheduled
from explorer.execute.nvfuser.executor import first_that_compiles
from explorer.execute.nvfuser.native.bridge import Bridge, bridge
from explorer.execute.nvfuser.safety.gate import WIDEST_VECTOR_BYTES
from explorer.execute.nvfuser.safety.hooks import hooks
from explorer.execute.tuning.race import random_state_kept
from explorer.graph.recipe import Recipe
from explorer.graph.spec import TensorSpec

MAX_THREADS = 16


def build_together(recipes: Sequence[Recipe], options: Options, done: Callable[[Recipe, Built | None], None]) -> None:
    """A recipe that fails here is left to `build`, which has its real inputs."""
    device = torch.device("cuda", max((recipe.device.index or 0 for recipe in recipes), default=0))
    recipes = [recipe for recipe in recipes if recipe.device == device]
    threads = min(len(recipes), len(os.sched_getaffinity(0)), MAX_THREADS)
    if threads < 2 or not (built := bridge()):
        return
    hooks()  # made here, since that calls nvFuser's bindings, which the threads must not
    build = functools.partial(_build, options, built, _Scratch(device), torch.cuda.current_stream(device))
    futures: dict[Future[Built], Recipe] = {}

    def start_and_wait() -> None:
        with built.opened(options.fast_math), ThreadPoolExecutor(threads) as pool:
            for recipe in sorted(recipes, key=lambda recipe: -len(recipe.steps)):
                futures[pool.submit(build, recipe)] = recipe
            started.set()

    # Another thread holds nvFuser's lock, so that `done` may run a kernel.
    started = threading.Event()
    with random_state_kept(device), ThreadPoolExecutor(1) as holder:
        holder.submit(start_and_wait).add_done_callback(lambda _: started.set())
        try:
            started.wait()
            for future in as_completed(futures):
                done(futures[future], None if future.exception() else future.result())
        finally:
            for future in list(futures):
                future.cancel()


def _build(options: Options, opened: Bridge, scratch: _Scratch, stream: torch.cuda.Stream, recipe: Recipe) -> Built:
    def attempt(kernel: Kernel, compiled: Sequence[CompiledFusion | Scheduled]) -> None:
        for each in compiled:
            each.compile_through(opened, scratch.views)

    start = time.perf_counter()
    torch.cuda.set_device(recipe.device)
    with torch.cuda.stream(stream):
        kernel = first_that_compiles(recipe, options, attempt)
    return Built(replace(kernel, is_bridged=True), time.perf_counter() - start)


class _Scratch:
    """nvFuser compiles only in order to run. All fusions share one block of memory, whose values do not matter."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._storage = torch.UntypedStorage(0, device=device)

    def views(self, operands: Sequence[tuple[TensorSpec, int]]) -> list[torch.Tensor]:
        """A tensor for each spec and offset. They lie apart, so that the gate can tell whose each address is."""
        starts, needed = [], 0
        for spec, offset in operands:
            starts.append(needed // spec.dtype.itemsize + offset)
            needed += -(-(offset + spec.span) * spec.dtype.itemsize // WIDEST_VECTOR_BYTES) * WIDEST_VECTOR_BYTES
        storage = self._storage
        if storage.nbytes() < needed:
            storage = self._storage = torch.UntypedStorage(needed, device=self._device)
        return [
            torch.empty(0, dtype=spec.dtype, device=self._device).set_(storage, start, spec.shape, spec.stride)
            for (spec, _), start in zip(operands, starts, strict=True)
        ]
