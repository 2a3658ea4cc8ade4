"""Torch's CUDA allocator, and its calls with the least overhead."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def quickest_calls() -> dict[str, Any]:
    return {
        "empty": torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
        "current_device": torch._C._cuda_getDevice,
        "current_stream": torch._C._cuda_getCurrentRawStream,
        "is_capturing": torch._C._cuda_isCurrentStreamCapturing,
    }


@contextlib.contextmanager
def allocations_traced() -> Iterator[list[tuple[int, int]]]:
    """On exit the list has (address, bytes) for each allocation on the current stream, and (address, 0) for a free."""
    events: list[tuple[int, int]] = []
    stream = torch.cuda.current_stream()
    with contextlib.ExitStack() as stack:
        if not torch._C._cuda_isHistoryEnabled():  # a history of the user's goes on
            torch.cuda.memory._record_memory_history("all", context=None, stacks="python")
            stack.callback(torch.cuda.memory._record_memory_history, None)
        marker = torch.empty(1, device=stream.device)
        yield events
        trace = torch.cuda.memory._snapshot()["device_traces"][stream.device_index]
    for entry in trace:
        if entry["action"] in ("alloc", "free_requested") and entry["stream"] == stream.cuda_stream:
            events.append((entry["addr"], entry["size"] if entry["action"] == "alloc" else 0))
            if entry["addr"] == marker.data_ptr():
                events.clear()


def stop_allocating_to(pool: tuple[int, int]) -> None:
    """Ends what a capture began on the current device. Until then, the allocator would give no memory back."""
    with contextlib.suppress(RuntimeError):  # later versions of torch have done it already
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
