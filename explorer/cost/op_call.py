"""One call of an aten op, by shapes alone: what the cost model reads, and what advice varies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from explorer.graph.ops import specs_of, target_name
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import pytree
from explorer.torch_internals.dispatch import named_arguments
from explorer.torch_internals.wrapped_ops import wrapped_call


@dataclass(frozen=True, eq=False)
class OpCall:
    """`op` is as in "aten.mm.default". Each tensor stands as its spec, and `bytes` is the op's traffic."""

    op: str
    args: Any
    kwargs: Mapping[str, Any]
    result: Any
    bytes: float

    @classmethod
    def of(cls, op: fx.Node, nbytes: float) -> OpCall:
        *arguments, value = wrapped_call(op)
        args, kwargs = fx.map_arg(arguments, _first_spec)
        result = pytree.tree_map_only(torch.Tensor, _spec_or_none, value)
        return cls(target_name(op), args, kwargs, result, nbytes)

    @cached_property
    def name(self) -> str:
        """`mm`"""
        return [*self.op.split("."), self.op][1]

    @cached_property
    def kind(self) -> str:
        """`aten.mm`"""
        return ".".join(self.op.split(".")[:2])

    @cached_property
    def largest_argument_bytes(self) -> int:
        """Those of the largest tensor or list of tensors that it takes or gives."""
        arguments = *self.args, *self.kwargs.values(), self.result
        return max(sum(spec.nbytes for spec in _specs_in(each)) for each in arguments)

    @cached_property
    def operands(self) -> list[TensorSpec]:
        return _specs_in((self.args, self.kwargs))

    @cached_property
    def results(self) -> list[TensorSpec]:
        return _specs_in(self.result)

    @cached_property
    def overload(self) -> Any:
        """None unless it is an aten op."""
        space, *names = self.op.split(".")
        return getattr(getattr(torch.ops.aten, names[0], None), names[1], None) if space == "aten" else None

    @cached_property
    def named(self) -> dict[str, Any]:
        """The arguments that were given, under the schema's names."""
        return named_arguments(self.overload, self.args, self.kwargs) if self.overload else dict(self.kwargs)

    @property
    def is_transfer(self) -> bool:
        """Whether it copies between the host and a GPU, which takes no kernel."""
        if self.name not in ("_to_copy", "copy", "copy_") or not (self.operands and self.results):
            return False
        return {self.operands[-1].device.type, self.results[0].device.type} == {"cpu", "cuda"}

    @property
    def takes_lists(self) -> bool:
        """Whether it does the same to each of a list of tensors, as an optimizer's ops do."""
        return self.name.startswith(("_foreach", "_amp_foreach", "_fused_adam", "_fused_sgd", "_fused_adagrad"))

    @cached_property
    def flops(self) -> int:
        """By torch's own counter, with which a custom op may register. It is 0 where that has no formula."""
        space, _, name = self.kind.partition(".")
        formula = flop_registry.get(getattr(getattr(torch.ops, space), name, None)) if name else None
        if not formula:
            return 0
        args, kwargs, result = pytree.tree_map_only(
            TensorSpec, meta_tensor, (self.args, dict(self.kwargs), self.result)
        )
        return formula(*args, **kwargs, out_val=result)  # type: ignore[no-any-return]

    def changed(self, change: Callable[[TensorSpec], TensorSpec]) -> OpCall:
        """With each tensor changed, and the traffic scaled to match."""
        args, kwargs, result = pytree.tree_map_only(TensorSpec, change, (self.args, dict(self.kwargs), self.result))
        new = OpCall(self.op, args, kwargs, result, 0)
        before, after = (sum(spec.nbytes for spec in (*call.operands, *call.results)) for call in (self, new))
        return replace(new, bytes=self.bytes * after / max(before, 1))


def _first_spec(node: fx.Node) -> Any:
    return next(iter(specs_of(node)), None)


def _specs_in(tree: Any) -> list[TensorSpec]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, TensorSpec)]


def _spec_or_none(tensor: torch.Tensor) -> TensorSpec | None:
    return TensorSpec.of(tensor) if tensor.layout == torch.strided else None


def meta_tensor(spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device="meta")
