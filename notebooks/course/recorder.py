"""The kernel's side of `run.py record`. It does nothing until `start` is called."""

import functools
from dataclasses import replace
from pathlib import Path

import torch

from explorer import Sweep
from explorer.plan import Plan
from explorer.program import Program

_TIMED_STEPS = ("Checking", "Measuring", "Timing")
_folder = None


def start(folder, lock=None):
    """Save every reported result in `folder`. Notebooks that share the file `lock` are timed one at a time."""
    global _folder
    _folder = Path(folder)
    if lock is None:
        return
    if torch.cuda.is_available():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
            torch.ones(1, device="cuda")  # the first profile is slow, and should not keep the others waiting
    for owner, name in (Plan, "benchmark"), (Plan, "sweep"), (Program, "rank"):
        setattr(owner, name, _taking_turns(getattr(owner, name), lock))


def keep(name, result):
    if _folder:
        _without_cuda_source(result).save(_folder / f"{name}.json")


def _taking_turns(measure, lock):
    import fcntl  # Windows has none

    @functools.wraps(measure)
    def in_turn(*args, **options):
        with open(lock, "a") as file:

            def progress(done, total, text):
                fcntl.flock(file, fcntl.LOCK_EX if text.startswith(_TIMED_STEPS) else fcntl.LOCK_UN)

            # A worker process would not wait for `progress` to return.
            return measure(*args, **options, in_process=True, progress=progress)

    return in_turn


def _without_cuda_source(result):
    """It would be most of the file."""
    if isinstance(result, Sweep):
        points = (replace(point, timings=_without_cuda_source(point.timings)) for point in result.points)
        return replace(result, points=tuple(points))
    rows = (
        replace(row, partitions=tuple(replace(partition, cuda_source=None) for partition in row.partitions))
        for row in result.rows
    )
    return replace(result, rows=tuple(rows))
