"""One stage, compiled by nvFuser."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from explorer.execute.layout import Run, dimension_order
from explorer.execute.nvfuser.source import definition_source
from explorer.execute.nvfuser.stage import Stage

VECTOR_BYTES = 16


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
    """nvFuser cuts it into kernels, and schedules them."""

    def __init__(self, stage: Stage, fast_math: bool) -> None:
        import nvfuser_direct

        self._cache = nvfuser_direct.FusionExecutorCache(definition(stage).fusion)
        flags = ["fast_math"] if fast_math else []
        execute = functools.partial(self._cache.execute, device=stage.recipe.device.index, _enable_options=flags)
        specs = (*stage.recipe.inputs, *stage.recipe.output_specs)
        largest = max(spec.numel for spec in specs)
        inner = {dimension_order(spec)[-1] - len(spec.shape) for spec in specs if spec.numel == largest and spec.shape}
        # nvFuser's transpose scheduler loads whole vectors whatever the address.
        may_transpose = len(inner) > 1 and not stage.allocates
        self.run: Run = (lambda inputs: execute(list(map(_aligned, inputs)))) if may_transpose else execute

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._cache.get_cuda_kernel(inputs)  # type: ignore[no-any-return]


class Scheduled:
    """A kernel with a fixed schedule. nvFuser checks it on each launch, which takes the host 30 to 100 µs more."""

    def __init__(self, stage: Stage, fd: Any, launching: Any, compiling: Any, scheduler: Any) -> None:
        import nvfuser_direct

        self._stage, self._fd, self._scheduler = stage, fd, scheduler
        self._launching, self._compiling = launching, compiling
        self._kernel = nvfuser_direct.KernelExecutor()

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        reads = len(self._stage.reads)
        inputs = [*map(_aligned, inputs[:reads]), *inputs[reads:]]
        if not self._kernel.is_compiled():
            self._kernel.compile(self._fd.fusion, inputs, self._launching, self._compiling, self._scheduler)
        outputs = self._kernel.run(inputs, self._launching, self._compiling)
        return [output for output, window in zip(outputs, self._stage.writes, strict=True) if not window.spec]

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._fd.fusion.print_kernel(self._compiling)  # type: ignore[no-any-return]


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, if the tensor starts within a vector."""
    if not tensor.data_ptr() % VECTOR_BYTES:
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
