"""A fusion, compiled by nvFuser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from explorer.execute.layout import VECTOR_BYTES, dimension_order
from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.native.bridge import Bridge, bridge, options_lock
from explorer.execute.nvfuser.source import definition_source
from explorer.graph.spec import TensorSpec

StandIn = Callable[[TensorSpec, int], torch.Tensor]  # gives a tensor of this spec, at this offset in its memory


def definition(fusion: Fusion) -> Any:
    """A real `FusionDefinition`. Building one needs no GPU."""
    import nvfuser_direct

    namespace = {"DataType": nvfuser_direct.DataType}
    exec(definition_source(fusion, "define"), namespace)
    fd = nvfuser_direct.FusionDefinition()
    fd.__enter__()
    try:
        namespace["define"](fd)
    finally:
        fd.__exit__(None, None, None)  # given the exception, it would print it
    return fd


class CompiledFusion:
    """nvFuser cuts it into kernels, and schedules them."""

    def __init__(self, fusion: Fusion, fast_math: bool) -> None:
        import nvfuser_direct

        self._fusion, self._cache = fusion, nvfuser_direct.FusionExecutorCache(definition(fusion).fusion)
        self._device, self._flags = fusion.recipe.device, ["fast_math"] if fast_math else []
        specs = fusion.recipe.boundary_specs
        largest = max(spec.numel for spec in specs)
        inner = {dimension_order(spec)[-1] - len(spec.shape) for spec in specs if spec.numel == largest and spec.shape}
        self._may_transpose = len(inner) > 1 and not fusion.allocates

    def compile_through(self, opened: Bridge, stand_in: StandIn) -> None:
        inputs = [stand_in(spec, 0 if self._may_transpose else offset) for spec, offset in self._fusion.operands]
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

    def __init__(
        self, fusion: Fusion, fd: Any, launching: Any, compiling: Any, scheduler: Any, fast_math: bool
    ) -> None:
        import nvfuser_direct

        self._fusion, self._fd, self._scheduler, self._fast_math = fusion, fd, scheduler, fast_math
        self._launching, self._compiling = launching, compiling
        self._kernel = nvfuser_direct.KernelExecutor()
        self.is_bridged = fast_math and bridge() is not None  # its bindings have no way to set that option

    def compile_through(self, opened: Bridge, stand_in: StandIn) -> None:
        inputs = [stand_in(spec, 0) for spec, _ in self._fusion.operands]
        opened.compile((self._kernel, self._fd.fusion, self._launching, self._compiling), self._scheduler, inputs)

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        reads = len(self._fusion.reads)
        inputs = [*map(_aligned, inputs[:reads]), *inputs[reads:]]
        if not self._kernel.is_compiled():
            with self._options():
                self._kernel.compile(self._fd.fusion, inputs, self._launching, self._compiling, self._scheduler)
        outputs = self._kernel.run(inputs, self._launching, self._compiling)
        return [output for output, window in zip(outputs, self._fusion.writes, strict=True) if not window.spec]

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        with self._options():
            return self._fd.fusion.print_kernel(self._compiling)  # type: ignore[no-any-return]

    def _options(self) -> AbstractContextManager[Any]:
        return built.opened(self._fast_math) if self.is_bridged and (built := bridge()) else options_lock


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, if the tensor starts within a vector."""
    if not tensor.data_ptr() % VECTOR_BYTES:
        return tensor
    return tensor.as_strided((TensorSpec.of(tensor).span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
