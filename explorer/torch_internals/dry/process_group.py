"""Makes every process group torch's fake one, which needs no other process, no GPU and no network."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from explorer.torch_internals.dry.patches import answering, replaced

_DDP = ("torch.nn.parallel.distributed", "torch.distributed.utils")
_BETWEEN = ("explorer.", "torch._")


@contextlib.contextmanager
def fake_process_groups() -> Iterator[None]:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # it registers the backend
    distributed_c10d: Any = dist.distributed_c10d
    make_group = distributed_c10d._new_process_group_helper

    def make_fake_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(make_group).bind(*args, **kwargs).arguments
        group, store = make_group(**given | {"backend": "fake", "backend_options": None, "device_id": None})
        if group in distributed_c10d._world.pg_map:
            asked = "nccl" if given["backend"] == "undefined" else given["backend"]
            distributed_c10d._world.pg_map[group] = asked, store  # what `get_backend` says
        return group, store

    functions: dict[str, Any] = {
        "_new_process_group_helper": make_fake_group,
        "rendezvous": _meet_nobody,
        "_get_default_timeout": answering(dist.default_pg_timeout),  # it warns where there is no NCCL
    }
    with replaced((distributed_c10d,), functions), replaced((dist,), {"is_nccl_available": answering(True)}):
        yield


def _meet_nobody(_url: str, rank: int = -1, world_size: int = -1, **_options: Any) -> Iterator[tuple[Any, int, int]]:
    rank = int(os.environ.get("RANK", 0)) if rank < 0 else rank
    if rank and multiprocessing.parent_process():
        sys.exit(0)  # the script starts a process for each rank itself
    yield dist.HashStore(), rank, int(os.environ.get("WORLD_SIZE", 1)) if world_size < 0 else world_size


@contextlib.contextmanager
def process_group_ended() -> Iterator[None]:
    """A group that was made inside is destroyed."""
    had_group, hook = dist.is_initialized(), sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook
        if dist.is_initialized() and not had_group:
            dist.destroy_process_group()


def is_in_ddp() -> bool:
    """Whether DDP's C++ is the caller, which names the meta device for the card."""
    if not dist.is_initialized():
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in modules if not name.startswith(_BETWEEN)), "") in _DDP


def finished_work(tensors: list[torch.Tensor]) -> Any:
    """What a collective op returns."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def ranks_summed(group: Any, reduction: Any) -> int:
    """How many times its own value a rank gets from a reduction, if all ranks are alike. Takes an op's arguments."""
    is_sum = reduction is not None and reduction.op() == dist.ReduceOp.SUM.value
    return dist.ProcessGroup.unbox(group).size() if is_sum else 1


def result_count(op: Any) -> int:
    return len(op._schema.returns)
