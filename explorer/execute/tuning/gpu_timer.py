"""Times GPU work with a cold L2 cache. Benchmarks and the tuner both use it, so their figures compare."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from explorer.torch_internals import spin

REPEATS = 9
_L2_MULTIPLE = 4  # the cache does not evict strictly by age
_SPIN_CYCLES = 4_000_000  # about 2 ms, in which the host queues the repeats


class GpuTimer:
    """Times calls on one GPU. It holds a tensor larger than the L2 cache, with which it empties that cache."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._filler = torch.ones(_L2_MULTIPLE * cache_bytes // 4, dtype=torch.float32, device=device)

    def flush_cache(self) -> None:
        """Empties the L2 cache by reading. A write would leave dirty lines for the next kernel to pay for."""
        self._filler.sum()

    def seconds(self, call: Callable[[], object], repeats: int = REPEATS) -> tuple[float, float]:
        """Times `call`, and gives its median seconds on the GPU and its fewest on the host.

        It uses events, since the profiler would slow every later launch down.
        """
        with torch.cuda.device(self._device):
            marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
            host = []
            spin(_SPIN_CYCLES)
            for start, end in marks:
                self.flush_cache()
                start.record()
                host.append(host_seconds(call))
                end.record()
            torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in marks) / 1e3, min(host)


def host_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
