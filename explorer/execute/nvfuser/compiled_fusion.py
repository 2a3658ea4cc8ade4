"""A fusion, compiled by nvFuser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from explorer.execute.layout import VECTOR_BYTES, dimension_order, snapshot
from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.native.bridge import Bridge, bridge, options_lock
from explorer.execute.nvfuser.safety.gate import OWN_THREADS, Gate
from explorer.execute.nvfuser.safety.memory import UnsafeKernel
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
        # nvFuser's transpose scheduler loads whole vectors whatever the address.
        self._needs_alignment = len(inner) > 1 and not fusion.allocates
        self._gate = Gate(len(fusion.reads))

    def compile_through(self, opened: Bridge, stand_ins: StandIns) -> None:
        inputs = stand_ins([(spec, 0 if self._needs_alignment else offset) for spec, offset in self._fusion.operands])
        with self._gate.guarding(inputs):
            opened.run(self._cache, inputs, self._device)

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        try:
            return self._execute(self._operands(inputs))
        except UnsafeKernel:
            if self._needs_alignment or all(map(_is_aligned, inputs[: len(self._fusion.reads)])):
                raise
        self._needs_alignment = True
        return self._execute(self._operands(inputs))

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._gate.cuda_source(self._operands(inputs))

    def _execute(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with options_lock, self._gate.guarding(inputs):
            return self._cache.execute(  # type: ignore[no-any-return]
                inputs, device=self._device.index, _enable_options=self._flags, _disable_options=OWN_THREADS
            )

    def _operands(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return _with_reads_aligned(self._fusion, inputs) if self._needs_alignment else inputs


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
        inputs = _with_reads_aligned(self._fusion, inputs)
        if not self._kernel.is_compiled():
            with self._options(), self._gate.compiling():
                self._kernel.compile(self._fd.fusion, inputs, self._launching, self._compiling, self._scheduler)
        with self._gate.guarding(inputs):
            outputs = self._kernel.run(inputs, self._launching, self._compiling)
        return [output for output, window in zip(outputs, self._fusion.writes, strict=True) if not window.spec]

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._gate.cuda_source(_with_reads_aligned(self._fusion, inputs))

    def _options(self) -> AbstractContextManager[Any]:
        return built.opened(self._fast_math) if self.is_bridged and (built := bridge()) else options_lock


def _with_reads_aligned(fusion: Fusion, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The operands, with a copy of each input that starts within a vector."""
    reads = [each if _is_aligned(each) else snapshot(each) for each in operands[: len(fusion.reads)]]
    return [*reads, *operands[len(reads) :]]


def _is_aligned(tensor: torch.Tensor) -> bool:
    return not tensor.data_ptr() % VECTOR_BYTES
