"""A fusion, compiled by nvFuser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from explorer.execute.layout import VECTOR_BYTES, dimension_order
from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.native.bridge import Bridge, bridge, options_lock
from explorer.execute.nvfuser.safety.gate import OWN_THREADS, Gate
from explorer.execute.nvfuser.source import definition_source
from explorer.graph.spec import TensorSpec

StandIns = Callable[[Sequence[tuple[TensorSpec, int]]], list[torch.Tensor]]  # tensors of these specs and offsets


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
        self._gate = Gate(len(fusion.reads))

    def compile_through(self, opened: Bridge, stand_ins: StandIns) -> None:
        inputs = stand_ins([(spec, 0 if self._may_transpose else offset) for spec, offset in self._fusion.operands])
        with self._gate.guarding(inputs):
            opened.run(self._cache, inputs, self._device)

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        inputs = self._operands(inputs)
        with options_lock, self._gate.guarding(inputs):
            return self._cache.execute(  # type: ignore[no-any-return]
                inputs, device=self._device.index, _enable_options=self._flags, _disable_options=OWN_THREADS
            )

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._gate.cuda_source(self._operands(inputs))

    def _operands(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        # nvFuser's transpose scheduler loads whole vectors whatever the address.
        return list(map(_aligned, inputs)) if self._may_transpose else inputs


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
        self._gate = Gate(len(fusion.reads))

    def compile_through(self, opened: Bridge, stand_ins: StandIns) -> None:
        inputs = stand_ins([(spec, 0) for spec, _ in self._fusion.operands])
        with self._gate.compiling():
            opened.compile((self._kernel, self._fd.fusion, self._launching, self._compiling), self._scheduler, inputs)

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        inputs = self._operands(inputs)
        if not self._kernel.is_compiled():
            with self._options(), self._gate.compiling():
                self._kernel.compile(self._fd.fusion, inputs, self._launching, self._compiling, self._scheduler)
        with self._gate.guarding(inputs):
            outputs = self._kernel.run(inputs, self._launching, self._compiling)
        return [output for output, window in zip(outputs, self._fusion.writes, strict=True) if not window.spec]

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._gate.cuda_source(self._operands(inputs))

    def _operands(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        reads = len(self._fusion.reads)
        return [*map(_aligned, inputs[:reads]), *inputs[reads:]]

    def _options(self) -> AbstractContextManager[Any]:
        return built.opened(self._fast_math) if self.is_bridged and (built := bridge()) else options_lock


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, if the tensor starts within a vector."""
    if not tensor.data_ptr() % VECTOR_BYTES:
        return tensor
    return tensor.as_strided((TensorSpec.of(tensor).span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
