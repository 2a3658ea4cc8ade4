"""Of the processes that a launcher would start, a dry run has only rank 0."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from explorer.scratch.imports import AfterImport
from explorer.torch_internals.dry.patches import answering, replaced
from explorer.torch_internals.dry.process_group import fake_process_groups
from explorer.torch_internals.fake_cuda import CUDA

_FSDP_SETUP = "torch.distributed.fsdp._init_utils"
_CHECKS_PLAN = "_validate_global_plan"
_FIRST = ("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT")


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    with contextlib.ExitStack() as changes:

        def replace_in(launcher: ModuleType) -> None:
            changes.enter_context(replaced((launcher,), {"launch_agent": _launch}))

        def number_cards_in(fsdp: ModuleType) -> None:
            """A torch that was built without CUDA does not take FSDP's `torch.device(0)` for a card."""
            changes.enter_context(replaced((sys.modules[_FSDP_SETUP],), {"_get_compute_device": answering(CUDA)}))
            wrapper = fsdp.FullyShardedDataParallel
            changes.enter_context(replaced((wrapper,), {"__init__": functools.partial(_wrap, wrapper.__init__)}))

        def allow_gaps_in(planner: ModuleType) -> None:
            """A sharded checkpoint has only this rank's shards, so each plan gets the verdict on an empty one."""
            verdict = getattr(planner, _CHECKS_PLAN)([], planner.Metadata({}))
            dedup = planner.dedup_save_plans  # it would share this rank's shards out among the others
            functions = {_CHECKS_PLAN: answering(verdict), "dedup_save_plans": lambda plans, *_: dedup(plans, True)}
            changes.enter_context(replaced((planner,), functions))

        spawn = importlib.import_module("torch.multiprocessing.spawn")
        changes.enter_context(replaced((spawn, torch.multiprocessing), {"start_processes": _spawn}))
        changes.enter_context(fake_process_groups())
        changes.callback(AfterImport("torch.distributed.launcher.api", replace_in).cancel)
        changes.callback(AfterImport("torch.distributed.fsdp", number_cards_in).cancel)
        changes.callback(AfterImport("torch.distributed.checkpoint.default_planner", allow_gaps_in).cancel)
        yield


def _wrap(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if isinstance(kwargs.get("device_id"), int):
        kwargs["device_id"] = torch.device("cuda", kwargs["device_id"])
    init(*args, **kwargs)


def _spawn(fn: Callable[..., Any], args: Any = (), nprocs: int = 1, join: bool = True, *_: Any, **__: Any) -> Any:
    """Rank 0 runs in this process, where the card is."""
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(nprocs)):
        fn(0, *args)
    return None if join else SimpleNamespace(join=lambda *_, **__: True, pids=list, processes=[])


def _launch(config: Any, entrypoint: Any, args: Sequence[Any], *_: Any, **__: Any) -> dict[int, Any]:
    """In place of torchrun's agent, which would wait for the other nodes."""
    size = config.max_nodes * config.nproc_per_node
    variables = dict.fromkeys(_FIRST, 0) | {
        "WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": config.nproc_per_node,
        "GROUP_WORLD_SIZE": config.max_nodes,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": config.run_id,
    }
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        if callable(entrypoint):
            return {0: entrypoint(*args)}
        if status := subprocess.call([entrypoint, *(str(each).replace("${local_rank}", "0") for each in args)]):
            sys.exit(status)
    return {0: None}
