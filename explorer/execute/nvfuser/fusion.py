"""One stage, compiled by nvFuser."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from explorer.execute.nvfuser.source import definition_source
from explorer.execute.nvfuser.stage import Stage


def definition(stage: Stage) -> Any:
    """A real `FusionDefinition`. Building one needs no GPU."""
    import nvfuser_direct

    namespace = {"DataType": nvfuser_direct.DataType}
    exec(definition_source(stage, "define"), namespace)
    fd = nvfuser_direct.FusionDefinition()
    fd.__enter__()
    try:
        namespace["define"](fd)
    finally:
        fd.__exit__(None, None, None)  # given the exception, it would print it
    return fd


class Fusion:
    """nvFuser segments and schedules it, unless it is given already scheduled."""

    def __init__(self, stage: Stage, fast_math: bool, scheduled: Any = None) -> None:
        import nvfuser_direct

        fd = scheduled or definition(stage)
        self._cache = nvfuser_direct.FusionExecutorCache(fd.fusion, auto_schedule=scheduled is None)
        flags = ["fast_math"] if fast_math else []
        self.run = functools.partial(self._cache.execute, device=stage.recipe.device.index, _enable_options=flags)

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._cache.get_cuda_kernel(inputs)  # type: ignore[no-any-return]
