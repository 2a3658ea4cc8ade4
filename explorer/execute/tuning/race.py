"""Times the ways to run one partition on its real inputs, and keeps the fastest correct one."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from explorer.execute.difference import count_far
from explorer.execute.kernel import Kernel
from explorer.execute.layout import Run
from explorer.execute.tuning.gpu_timer import REPEATS, GpuTimer, host_seconds
from explorer.graph.recipe import Recipe

MIN_GAIN = 1.01  # less is noise, and the earlier candidate stays
_ROUNDINGS_APART = 4
_CLEAR_GAIN = 1.25  # unless tuning was asked for, a partition is left eager only for this much
_SLOW = 3.0  # times the memory floor. A norm that has to read its input twice takes about 2
_SLOW_SECONDS = 50e-6  # no faster partition is worth compiling again


def random_state_kept(device: torch.device) -> AbstractContextManager[None]:
    """Puts the random state back on leaving, so that trial runs do not use up the program's random numbers."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def is_slow(recipe: Recipe, inputs: Sequence[torch.Tensor], kernel: Kernel, eager: Run) -> bool:
    """Whether the kernel takes several times as long as moving its operands would, and is not well ahead of eager."""
    if recipe.moved_bytes < 2**20:
        return False
    card = torch.cuda.get_device_properties(recipe.device)
    floor = recipe.moved_bytes / (card.memory_clock_rate * 1e3 * card.memory_bus_width / 4)  # two transfers a cycle
    timer = GpuTimer(recipe.device)
    with random_state_kept(recipe.device):
        seconds, _ = timer.seconds(lambda: kernel.run(inputs), repeats=3)
        return seconds > max(_SLOW * floor, _SLOW_SECONDS) and 2 * seconds > timer.seconds(lambda: eager(inputs), 3)[0]


class Contest:
    """Holds the fastest kernel so far whose outputs agree with the default's.

    `finish` makes a newly built kernel ready to run. `is_rescue` says that the user did not ask for tuning.
    """

    def __init__(
        self,
        recipe: Recipe,
        inputs: Sequence[torch.Tensor],
        default: Kernel,
        finish: Callable[[Kernel], Kernel],
        *,
        is_rescue: bool = False,
    ) -> None:
        self._recipe, self._inputs, self._finish, self._is_rescue = recipe, inputs, finish, is_rescue
        self._timer = GpuTimer(recipe.device) if recipe.device.type == "cuda" else None
        self._expected = self._run_once(default)
        self._best, self._tried = default, 1
        self._best_time = self._default_time = self._time(default.run)

    def trial(self, build: Callable[[], Kernel]) -> float:
        """Builds and times a candidate. Its time is infinite if it fails or gives other values."""
        try:
            kernel = self._finish(build())
            outputs = self._run_once(kernel)
        except Exception:  # a schedule that does not fit this partition is no failure of the partition
            return math.inf
        self._tried += 1
        if not all(map(_agree, outputs, self._expected)):
            return math.inf
        seconds = self._time(kernel.run)
        if seconds * MIN_GAIN < self._best_time:
            self._best, self._best_time = kernel, seconds
        return seconds

    def winner(self, eager: Run) -> tuple[Kernel | None, str]:
        """Gives the fastest kernel, or None if eager is faster, and a sentence that says what was chosen."""
        eager_time = self._time(eager)
        best, default, plain = (f"{time * 1e6:,.1f} µs" for time in (self._best_time, self._default_time, eager_time))
        if eager_time * (_CLEAR_GAIN if self._is_rescue else MIN_GAIN) < self._best_time:
            return None, f"Left eager: {plain}, against {best} for the best of {self._tried} tried."
        return self._best, f"Chose {self._best.label}: {best} ({self._tried} tried; default {default}, eager {plain})."

    def _run_once(self, kernel: Kernel) -> Sequence[torch.Tensor]:
        with random_state_kept(self._recipe.device):
            return kernel.run(self._inputs)

    def _time(self, run: Run) -> float:
        call = functools.partial(run, self._inputs)
        with random_state_kept(self._recipe.device):
            call()
            if self._timer is None:
                return statistics.median(host_seconds(call) for _ in range(REPEATS))
            return max(self._timer.seconds(call))  # launching overlaps with running, so the slower sets the pace


def _agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two kernels gave one result. Another order of summing may change the largest value's last bits."""
    if not expected.is_floating_point():
        return torch.equal(got, expected)
    precision = max(torch.finfo(expected.dtype).eps * _ROUNDINGS_APART, 1e-5 if expected.itemsize == 4 else 0)
    if expected.itemsize == 1:  # float8 has no arithmetic
        got, expected = got.float(), expected.float()
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return count_far(got, expected, atol=precision * scale) == 0
