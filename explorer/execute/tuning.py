"""Times the ways to run one partition on its real inputs, and keeps the fastest correct one."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from explorer.execute.kernel import Kernel
from explorer.execute.layout import Run, conforming
from explorer.primitives.recipe import Recipe
from explorer.torch_internals import spin

REPEATS = 9
MIN_GAIN = 1.01  # less is noise, and the earlier candidate stays
_SPIN_CYCLES = 4_000_000  # about 2 ms, in which the host queues the repeats
_ROUNDINGS_APART = 4


@dataclass(frozen=True)
class Choice:
    kernel: Kernel | None  # None for eager
    note: str


def random_state_kept(device: torch.device) -> AbstractContextManager[None]:
    """Trial runs must not use up the program's random numbers."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def tune(
    recipe: Recipe,
    inputs: Sequence[torch.Tensor],
    default: Kernel,
    alternatives: Iterable[Callable[[], Kernel]],
    eager: Run,
) -> Choice:
    device = recipe.device

    def from_the_same_seed(run: Run) -> tuple[Run, Sequence[torch.Tensor]]:
        with random_state_kept(device):
            return conforming(run, inputs, recipe.output_specs)

    expected = from_the_same_seed(default.run)[1]
    with random_state_kept(device):
        timer = _Timer(inputs, device)
        best, tried = default, 1
        best_times = default_times = timer.times(default.run)
        eager_times = timer.times(eager)
    for build in alternatives:
        try:
            kernel = build()
            run, outputs = from_the_same_seed(kernel.run)
        except Exception:  # a schedule that does not fit this partition is no failure of the partition
            continue
        tried += 1
        if all(map(_agree, outputs, expected)):
            with random_state_kept(device):
                times = timer.times(run)
            if times.cost * MIN_GAIN < best_times.cost:
                best, best_times = replace(kernel, run=run), times

    figures = f"{tried} tried; default {default_times}, eager {eager_times}"
    if eager_times.cost * MIN_GAIN < best_times.cost:
        return Choice(None, f"Left eager, which is faster than the best kernel's {best_times} ({figures}).")
    return Choice(best, f"Chose {best.label}: {best_times} ({figures}).")


def _agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Another order of summing may change the last bits, relative to the largest value."""
    if not expected.is_floating_point():
        return torch.equal(got, expected)
    precision = max(torch.finfo(expected.dtype).eps * _ROUNDINGS_APART, 1e-5 if expected.itemsize == 4 else 0)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(got, expected, rtol=0, atol=precision * scale, equal_nan=True)


@dataclass(frozen=True)
class _Times:
    device: float
    host: float

    @property
    def cost(self) -> float:
        """Launching overlaps with running, so the slower of the two sets the pace."""
        return max(self.device, self.host)

    def __str__(self) -> str:
        return f"{self.cost * 1e6:,.1f} µs"


class _Timer:
    def __init__(self, inputs: Sequence[torch.Tensor], device: torch.device) -> None:
        self._inputs, self._device = inputs, device
        if device.type == "cuda":
            self._flush = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)

    def times(self, run: Run) -> _Times:
        run(self._inputs)
        if self._device.type != "cuda":
            return _Times(0, statistics.median(self._on_host(run) for _ in range(REPEATS)))
        with torch.cuda.device(self._device):
            marks = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(REPEATS)]
            host = []
            spin(_SPIN_CYCLES)
            for start, end in marks:
                self._flush.amax()
                start.record()
                host.append(self._on_host(run))
                end.record()
            torch.cuda.synchronize()
        return _Times(statistics.median(start.elapsed_time(end) for start, end in marks) / 1e3, min(host))

    def _on_host(self, run: Run) -> float:
        start = time.perf_counter()
        run(self._inputs)
        return time.perf_counter() - start
