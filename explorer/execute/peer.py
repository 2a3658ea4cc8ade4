"""torch.compile, as it is timed beside a plan and as Inductor's plan runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.execute.kernel import Options


def torch_compiled(fn: Callable[..., Any], settings: Mapping[str, Any], options: Options) -> Callable[..., Any]:
    """`torch.compile(fn)` with Inductor's `settings`. Of our options, it has a counterpart to `cuda_graph` alone."""
    if options.executor not in ("auto", "inductor") or options.fast_math or options.tune:
        raise ExplorerError(
            "Inductor's plan runs as torch.compile, so executor, fast_math and tune do not apply. "
            "They are for a plan from program.partition()."
        )
    config = dict(settings)
    if options.cuda_graph:
        config["triton.cudagraphs"] = True
    return torch.compile(fn, dynamic=False, options=config or None)
