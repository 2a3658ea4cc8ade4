"""Decomposes one aten call on fake tensors, and writes down the primitives that it reaches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from explorer.graph.recipe import Cast, RecipeStep, Ref
from explorer.graph.spec import TensorSpec
from explorer.primitives.decompositions import DECOMPOSITIONS
from explorer.primitives.definition import HALVES
from explorer.primitives.leaves import LEAVES
from explorer.primitives.numbers import in_range_of
from explorer.primitives.table import PRIMITIVES
from explorer.torch_internals import TorchDispatchMode, decomposition_table, pytree, schema_of


class NotFunctionalError(Exception):
    """The decomposition writes in place, or uses a tensor that it was not given."""


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[torch.Tensor], device: torch.device, casts: Cast) -> None:
        super().__init__()
        self.steps: list[RecipeStep] = []
        self._device, self._casts = device, casts
        self._first_step = len(inputs)
        self._refs = {id(tensor): (tensor, Ref(number)) for number, tensor in enumerate(inputs)}

    def ref(self, tensor: torch.Tensor) -> Ref:
        if id(tensor) not in self._refs:
            raise NotFunctionalError
        return self._refs[id(tensor)][1]

    def add(self, primitive: str, args: tuple[Any, ...], spec: TensorSpec) -> Ref:
        args = tuple(self._casts if isinstance(arg, Cast) else arg for arg in args)
        self.steps.append(RecipeStep(primitive, args, replace(spec, device=self._device)))
        return Ref(self._first_step + len(self.steps) - 1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # questions such as .device
            return func(*args, **kwargs)
        if schema_of(func).is_mutable:
            raise NotFunctionalError
        if func is torch.ops.aten.detach.default:  # factories detach their results, which is no step
            alias = func(*args)
            self._refs[id(alias)] = alias, self.ref(args[0])
            return alias
        leaf = LEAVES[func](*args, **kwargs) if func in LEAVES else None
        if leaf is None and func.namespace == "prims" and func not in DECOMPOSITIONS:
            leaf = (func.overloadpacket.__name__, *args)
        if leaf is None:
            for decompose in (DECOMPOSITIONS.get(func), decomposition_table.get(func), func.decompose):
                with self:
                    result = decompose(*args, **kwargs) if decompose else NotImplemented
                if result is not NotImplemented:
                    return result
            tensors = [arg for arg in pytree.tree_leaves((args, kwargs)) if isinstance(arg, torch.Tensor)]
            leaf = (str(func.overloadpacket), *tensors)
        return self._record(leaf[0], leaf[1:], func(*args, **kwargs))

    def _record(self, primitive: str, args: tuple[Any, ...], result: Any) -> Any:
        if primitive == "broadcast_in_dim" and len(args) == 3:
            args = args[0], args[2]
        if primitive == "view" and not args[0].ndim:  # nvFuser reshapes neither from nor to rank 0
            primitive, args = "broadcast_in_dim", (args[0], ())
        elif primitive == "view" and not result.ndim:
            primitive, args = "squeeze", (args[0], tuple(range(args[0].ndim)))
        elif primitive == "where":
            args = args[0], *map(self._number_or_tensor, args[1:])
        if dtype := _dtype_of_numbers(primitive, args, result):
            args = tuple(in_range_of(dtype, arg) for arg in args)
        args = tuple(
            self.ref(a) if isinstance(a, torch.Tensor) else tuple(a) if isinstance(a, list) else a for a in args
        )
        if isinstance(result, torch.Tensor):
            if id(result) in self._refs:  # the call returned its operand
                result = result.detach()
            self._refs[id(result)] = result, self.add(primitive, args, TensorSpec.of(result))
            return result
        tensors = {at: item for at, item in enumerate(result) if isinstance(item, torch.Tensor)}
        group = self.add(primitive, args, TensorSpec.of(next(iter(tensors.values()))))
        for at, tensor in tensors.items():
            self._refs[id(tensor)] = tensor, self.add("getitem", (group, at), TensorSpec.of(tensor))
        return result

    def _number_or_tensor(self, value: Any) -> Any:
        """torch's decomposition wraps a number in a tensor and broadcasts it. nvprims took the number itself."""
        ref = self.ref(value) if isinstance(value, torch.Tensor) else Ref(-1)
        while ref >= self._first_step:
            step = self.steps[ref - self._first_step]
            if step.primitive == "full":
                return step.args[0]
            if step.primitive != "broadcast_in_dim":
                break
            ref = step.args[0]
        return value


def _dtype_of_numbers(primitive: str, args: tuple[Any, ...], result: Any) -> torch.dtype | None:
    """The dtype that a primitive's Python numbers take, if they are values and not settings."""
    if primitive in ("full", "pad", "where"):
        return result.dtype  # type: ignore[no-any-return]
    if primitive == "pow" or not (primitive in PRIMITIVES and PRIMITIVES[primitive].is_pointwise):
        return None
    dtype = next((arg.dtype for arg in args if isinstance(arg, torch.Tensor)), None)
    return torch.float32 if dtype in HALVES else dtype
