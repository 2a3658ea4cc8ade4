"""Answers for `torch.cuda` and `torch.accelerator`, so that nothing asks a driver."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.cuda.nccl

from explorer.torch_internals.card_properties import properties
from explorer.torch_internals.dry.patches import answering, replaced
from explorer.torch_internals.dry.placement import CardMemory
from explorer.torch_internals.fake_cuda import CUDA

_DO_NOTHING = (
    *("_lazy_init", "_lazy_call", "init", "set_device_index", "set_device_idx", "set_stream"),
    *("synchronize", "empty_cache", "ipc_collect", "set_per_process_memory_fraction", "set_sync_debug_mode"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    "reset_accumulated_memory_stats",
)
_ZEROS = (
    *("current_device", "current_device_index", "current_device_idx", "_exchange_device", "_maybe_exchange_device"),
    *("initial_seed", "utilization", "_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"),
)
_NVTX = ("range_push", "range_pop", "range_start", "range_end", "mark")
_REMEMBER_THE_CARD = ("torch.utils._triton", "transformers.utils.import_utils", "accelerate.utils.imports")
_NCCL_VERSION = 2, 27, 5
_RNG_STATE_BYTES = 16
_GENERATOR = torch.Generator


class Event:
    """Everything has happened as soon as it is queued. Its times are the host's."""

    device = CUDA

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self._time = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return 1e3 * (end_event._time - self._time)

    query = answering(True)
    wait = synchronize = answering(None)


class Stream(contextlib.AbstractContextManager["Stream"]):
    """Nothing runs, so nothing waits."""

    device, device_index, stream_id, cuda_stream, priority = CUDA, 0, 0, 0, 0
    device_type = torch.autograd.DeviceType.CUDA.value

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    query, is_capturing, priority_range = answering(True), answering(False), staticmethod(answering((0, -3)))
    wait_event = wait_stream = synchronize = __exit__ = answering(None)


class _AnyGenerator(type(_GENERATOR)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _GENERATOR)


class Generator(_GENERATOR, metaclass=_AnyGenerator):
    """One for the card is the host's, and nothing draws from it."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _GENERATOR.__new__(cls) if torch.device(device).type == "cuda" else _GENERATOR(device)

    def __init__(self, device: Any = "cpu") -> None:
        pass

    device = CUDA


@contextlib.contextmanager
def cuda_answered(card: Any, memory: CardMemory, refuse_graph: Callable[..., Any]) -> Iterator[None]:
    """`card` is a row of the table of cards. `refuse_graph` is called in place of making a CUDA graph."""
    stream, described = Stream(), properties(card)

    def statistics(*_args: Any, **_kwargs: Any) -> dict[str, int]:
        sizes = {"current": memory.allocated, "peak": memory.peak}
        kinds = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
        return defaultdict(int, {f"{kind}.all.{when}": size for kind in kinds for when, size in sizes.items()})

    def free_and_total(*_args: Any, **_kwargs: Any) -> tuple[int, int]:
        return max(card.memory - memory.allocated, 0), card.memory

    functions: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_DO_NOTHING, answering(None)),
        **dict.fromkeys(_ZEROS, answering(0)),
        **dict.fromkeys(("is_available", "is_initialized"), answering(True)),
        **dict.fromkeys(("current_stream", "default_stream"), answering(stream)),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        "is_current_stream_capturing": answering(False),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.capability >= (8, 0),
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "current_accelerator": answering(torch.device("cuda")),
        "get_device_properties": answering(described),
        "get_rng_state": lambda *_, **__: torch.zeros(_RNG_STATE_BYTES, dtype=torch.uint8, device="cpu"),
        "memory_stats": statistics,
        "memory_summary": lambda *_, **__: f"{memory.allocated:,} bytes on the {card}, in a dry run",
        "reset_peak_memory_stats": lambda *_, **__: memory.reset_peak(),
    }
    cuda, accelerator = torch.cuda, torch.accelerator
    in_cpp = {name: functions[name] for name in _ZEROS if name.startswith("_accelerator")}
    in_cpp |= {"_get_accelerator": answering(torch.device("cuda"))}
    in_cpp |= dict.fromkeys(("_cuda_resetPeakMemoryStats", "_accelerator_emptyHostCache"), answering(None))
    torch._C._ensureCUDADeviceGuardSet()  # C++ asks for the current device where "cuda" has no index
    with (
        _answers_forgotten(),
        replaced((cuda, cuda.memory, cuda.random, cuda.graphs, accelerator, accelerator.memory), functions),
        replaced((torch._C,), in_cpp),
        replaced((cuda.nvtx,), dict.fromkeys(_NVTX, answering(0))),
        replaced((cuda.nccl,), {"version": answering(_NCCL_VERSION)}),
        replaced((cuda.CUDAGraph,), {"__new__": refuse_graph}),
        replaced((torch.backends.cudnn,), {"is_available": answering(True)}),
        mock.patch.multiple(cuda, Stream=Stream, Event=Event, default_generators=(Generator("cuda"),)),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(torch.version, "cuda", torch.version.cuda or "12.8"),
    ):
        yield


@contextlib.contextmanager
def _answers_forgotten() -> Iterator[None]:
    """Torch and the libraries on it ask anew whether there is a card, inside and again afterwards."""

    def forget() -> None:
        modules = filter(None, map(sys.modules.get, _REMEMBER_THE_CARD))
        for value in [torch.get_device_module, *(each for module in modules for each in vars(module).values())]:
            if type(value) is functools._lru_cache_wrapper:
                value.cache_clear()

    forget()
    try:
        yield
    finally:
        forget()


@contextlib.contextmanager
def real_cuda_kept() -> Iterator[None]:
    """C++ initializes CUDA only once, and in a dry run that does nothing. So a real GPU is initialized afterwards."""
    try:
        yield
    finally:
        if torch.cuda.is_available():
            torch.cuda.init()
