"""One stage, compiled by nvFuser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from explorer.execute.layout import Run, dimension_order
from explorer.execute.nvfuser.native.bridge import Bridge, bridge, options_lock
from explorer.execute.nvfuser.source import definition_source
from explorer.execute.nvfuser.stage import Stage
from explorer.graph.spec import TensorSpec

VECTOR_BYTES = 16

StandIn = Callable[[TensorSpec, int], torch.Tensor]  # gives a tensor of this spec, at this offset in its memory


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

        self._stage, self._cache = stage, nvfuser_direct.FusionExecutorCache(definition(stage).fusion)
        self._device, self._flags = stage.recipe.device, ["fast_math"] if fast_math else []
        specs = stage.recipe.boundary_specs
        largest = max(spec.numel for spec in specs)
        inner = {dimension_order(spec)[-1] - len(spec.shape) for spec in specs if spec.numel == largest and spec.shape}
        self._may_transpose = len(inner) > 1 and not stage.allocates

    def compile_through(self, opened: Bridge, stand_in: StandIn) -> None:
        inputs = [stand_in(spec, 0 if self._may_transpose else offset) for spec, offset in self._stage.operands]
        opened.run(self._cache, inputs, self._device)

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._may_transpose:  # nvFuser's transpose scheduler loads whole vectors whatever the address
            inputs = list(map(_aligned, inputs))
        with options_lock:
            return self._cache.execute(inputs, device=self._device.index, _enable_options=self._flags)  # type: ignore

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._cache.get_cuda_kernel(inputs, device=self._device.index)  # type: ignore[no-any-return]


class Scheduled:
    """A kernel with a fixed schedule."""

    def __init__(self, stage: Stage, fd: Any, launching: Any, compiling: Any, scheduler: Any, fast_math: bool) -> None:
        import nvfuser_direct

        self._stage, self._fd, self._scheduler, self._fast_math = stage, fd, scheduler, fast_math
        self._launching, self._compiling = launching, compiling
        self._kernel = nvfuser_direct.KernelExecutor()
        self._quickly: Run | None = None
        self._strides: list[tuple[int, ...]] = []

    def compile_through(self, opened: Bridge, stand_in: StandIn) -> None:
        inputs = [stand_in(spec, 0) for spec, _ in self._stage.operands]
        opened.compile((self._kernel, self._fd.fusion, self._launching, self._compiling), self._scheduler, inputs)

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        reads = len(self._stage.reads)
        inputs = [*map(_aligned, inputs[:reads]), *inputs[reads:]]
        strides = [tensor.stride() for tensor in inputs]
        if self._quickly and strides == self._strides:
            return self._quickly(inputs)
        if not self._kernel.is_compiled():
            with self._options():
                self._kernel.compile(self._fd.fusion, inputs, self._launching, self._compiling, self._scheduler)
        outputs = self._kernel.run(inputs, self._launching, self._compiling)
        if not (self._quickly or self._stage.allocates) and (built := bridge()):
            specs = list(map(TensorSpec.of, outputs))
            self._quickly = built.launcher(self._kernel, self._launching, self._compiling, specs)
            self._strides = strides
        return [output for output, window in zip(outputs, self._stage.writes, strict=True) if not window.spec]

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        with self._options():
            return self._fd.fusion.print_kernel(self._compiling)  # type: ignore[no-any-return]

    def _options(self) -> AbstractContextManager[Any]:
        return built.opened(self._fast_math) if (built := bridge()) else options_lock


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, if the tensor starts within a vector."""
    if not tensor.data_ptr() % VECTOR_BYTES:
        return tensor
    return tensor.as_strided((TensorSpec.of(tensor).span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
