"""What our own schedules have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from explorer.execute.layout import MAX_VECTOR, VECTOR_BYTES
from explorer.execute.nvfuser.compiled_fusion import definition
from explorer.execute.nvfuser.fusion import Fusion, with_outputs_copied
from explorer.graph.spec import TensorSpec
from explorer.primitives.definition import NARROW_INTEGERS


@dataclass(frozen=True)
class Tensors:
    """An unscheduled fusion's `TensorView`s. Inputs are copied to `loads`, and `stores` to outputs."""

    fusion: Any
    inputs: list[Any]
    loads: list[Any]
    stores: list[Any]
    outputs: list[Any]

    def computed(self, but: Iterable[Any] = ()) -> list[Any]:
        left_out = set(map(id, (*self.inputs, *but)))
        return [value for value in self.fusion.vals() if value.is_tensor() and id(value) not in left_out]


def vector_length(specs: Iterable[TensorSpec]) -> int:
    widest = max((torch.int32 if spec.dtype in NARROW_INTEGERS else spec.dtype).itemsize for spec in specs)
    return min(VECTOR_BYTES // widest, MAX_VECTOR)


def scheduled_definition(fusion: Fusion, schedule: Callable[[Tensors], None]) -> Any:
    import nvfuser_direct as nv

    # A step that used an output would read it back from memory, racing the thread that writes it.
    fd = definition(with_outputs_copied(fusion, {ref for step in fusion.recipe.steps for ref in step.refs}))
    guard = nv.FusionGuard(fd.fusion)
    try:
        inputs, outputs = list(fd.fusion.inputs()), list(fd.fusion.outputs())
        loads = [tensor.cache_after(nv.LoadStoreOpType.set, nv.CacheOp.all_levels) for tensor in inputs]
        schedule(Tensors(fd.fusion, inputs, loads, [tensor.cache_before() for tensor in outputs], outputs))
    finally:
        del guard
    return fd


def launch_and_compile_parameters(fusion: Fusion) -> tuple[Any, Any]:
    import nvfuser_direct as nv

    compiling = nv.CompileParams()
    reach = max(max(spec.span, spec.numel) for spec in fusion.recipe.boundary_specs)
    compiling.index_type = nv.DataType.Int32 if reach < 2**30 else nv.DataType.Int
    return nv.LaunchParams(*[-1] * 6), compiling
