"""The machine that a result comes from."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import re
import statistics
import sys
import timeit
from pathlib import Path

import torch

from explorer.results.values import Hardware

_COPY_BYTES = 1 << 30
_COPIES = 9
_PARALLEL_ELEMENTS = 1 << 17  # enough for torch to use its threads, and some 20 µs of work
_STALL_SECONDS = 0.001


def hardware_of(device: torch.device) -> Hardware:
    versions = {"torch": str(torch.__version__)}
    if device.type != "cuda":
        threads = torch.get_num_threads()
        return Hardware("cpu", f"{_processor()}, {threads} thread{'s' * (threads > 1)}", versions)
    versions["CUDA"] = str(torch.version.cuda)
    if version := _nvfuser_version():
        versions["nvFuser"] = version
    return Hardware("cuda", torch.cuda.get_device_name(device), versions, copy_bandwidth(device))


def busy_cpu_notes() -> list[str]:
    """When threads must share cores, each parallel op waits out a time slice, and that swamps all else."""
    values = torch.ones(_PARALLEL_ELEMENTS, dtype=torch.float32, device="cpu")
    seconds = statistics.median(timeit.repeat(values.neg_, number=1, repeat=9))
    if torch.get_num_threads() == 1 or seconds < _STALL_SECONDS:
        return []
    return [
        "UNRELIABLE: torch's threads were waiting for busy cores. "
        "Stop other programs, or call torch.set_num_threads(1), and measure again."
    ]


@functools.cache
def copy_bandwidth(device: torch.device) -> float | None:
    """Bytes read plus bytes written each second, by a copy far larger than the cache."""
    with torch.cuda.device(device):
        torch.cuda.empty_cache()
        count = min(_COPY_BYTES, torch.cuda.mem_get_info()[0] // 4) // 4
        source = torch.arange(count, dtype=torch.int32, device=device)
        target = source.clone()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_COPIES + 1)]
        for event in events:
            target.copy_(source)
            event.record()
        torch.cuda.synchronize()
    seconds = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3
    return 2 * source.nbytes / seconds if seconds else None


@functools.cache
def _nvfuser_version() -> str | None:
    """The distribution's name changes with the CUDA and torch versions."""
    installed = importlib.metadata.distributions()
    return next((found.version for found in installed if (found.name or "").startswith("nvfuser")), None)


def _processor() -> str:
    description = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    match = re.search(r"^model name\s*: (?!unknown)(.+)", description, re.MULTILINE)
    return re.sub(r"\((R|TM)\)", "", match[1]) if match else platform.machine()
