"""Takes a run of views in one call. A model has more views than kernels, and each costs the host like a small op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from explorer.graph.ops import kind_name
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import fastest_entry, untracked_view

_ONLY_RESTRIDE = frozenset(
    f"aten.{name}"
    for name in "view _unsafe_view t transpose permute expand unsqueeze squeeze select slice".split()  # noqa: SIM905
)
_TRACED_RESHAPES = ("aten.view.default", "aten._unsafe_view.default")
_LONGEST = 16


@dataclass(frozen=True)
class ViewChain:
    """The views `ops` of the value numbered `base`. While that is as `base_spec` says, they give `result`."""

    base: int
    base_spec: TensorSpec
    ops: tuple[fx.Node, ...]
    result: torch.Tensor  # on the meta device

    @classmethod
    def starting(cls, base: int, spec: TensorSpec) -> ViewChain:
        return cls(base, spec, (), torch.empty_strided(spec.shape, spec.stride, device="meta"))

    def then(self, op: fx.Node) -> ViewChain | None:
        """Extends the chain by `op`, or gives None if that is more than a change of strides."""
        if kind_name(op) not in _ONLY_RESTRIDE or op.target is torch.ops.aten.view.dtype or len(self.ops) == _LONGEST:
            return None
        try:
            result = _applied(op)(self.result)
        except RuntimeError:
            return None
        return ViewChain(self.base, self.base_spec, (*self.ops, op), result)

    def source(self, base: str, as_global: Callable[[Any], str], *, may_be_base: bool, is_private: bool) -> str:
        """Writes the expression for the last view.

        An eager op's real strides can differ from the traced ones, and then the views are taken one by one.
        A view `is_private` if it is only read, and never leaves the graph.
        """
        shape, stride, offset = tuple(self.result.shape), self.result.stride(), self.result.storage_offset()
        if may_be_base and (shape, stride, offset) == (self.base_spec.shape, self.base_spec.stride, 0):
            at_once = base
        elif is_private:
            at_once = f"{as_global(untracked_view)}({base}, {shape}, {stride}, {offset})"
        else:
            start = f", {base}.storage_offset() + {offset}" if offset else ""
            at_once = f"{base}.as_strided({shape}, {stride}{start})"
        views = list(map(_applied, self.ops))

        def one_by_one(tensor: torch.Tensor) -> torch.Tensor:
            for view in views:
                tensor = view(tensor)
            return tensor

        return f"{at_once} if {base}.stride() == {self.base_spec.stride} else {as_global(one_by_one)}({base})"


def entry_for_any_strides(op: fx.Node) -> Callable[..., Any]:
    """Gives the op's function. A reshape that was traced as a view copies if the real strides allow no view."""
    entry: Callable[..., Any] = fastest_entry(op.target)
    if str(op.target) not in _TRACED_RESHAPES:
        return entry

    def reshape(tensor: torch.Tensor, *settings: Any, **named: Any) -> Any:
        try:
            return entry(tensor, *settings, **named)
        except RuntimeError:
            return entry(tensor.contiguous(), *settings, **named)

    return reshape


def _applied(op: fx.Node) -> Callable[[torch.Tensor], torch.Tensor]:
    view, settings, named = entry_for_any_strides(op), op.args[1:], op.kwargs
    return lambda tensor: view(tensor, *settings, **named)
