"""Captures a CUDA graph so that torch's random ops and allocator work afterwards, however the capture ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from explorer.collector import collector_paused
from explorer.torch_internals.cuda import stop_allocating_to


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, error_mode: str) -> Iterator[None]:
    """Captures the current stream, which must not be the default one."""
    pool = torch.cuda.graph_pool_handle()
    _begin(graph, pool, error_mode)
    try:
        with collector_paused():  # freeing a dropped CUDA graph during a capture aborts the process
            yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch gave up before it told either that the capture is over. One that succeeds tells the generator.
            stop_allocating_to(pool)
            spare, number = torch.cuda.CUDAGraph(), torch.empty(1, device="cuda")
            _begin(spare, None, error_mode)
            number.zero_()  # an empty graph would warn
            spare.capture_end()
            raise


def replay(graph: torch.cuda.CUDAGraph) -> None:
    """Runs the graph. It writes to the generator's tensors, as `_begin` does."""
    with torch.inference_mode():
        graph.replay()


def _begin(graph: torch.cuda.CUDAGraph, pool: Any, error_mode: str) -> None:
    """Begins a capture, in inference mode only if it must.

    All live graphs share the generator's tensors, which are made in the mode of the first one's capture.
    """
    try:
        with torch.inference_mode(False):
            graph.capture_begin(pool, capture_error_mode=error_mode)
    except RuntimeError:
        with torch.inference_mode():
            graph.capture_begin(pool, capture_error_mode=error_mode)
