"""A call of one of Dynamo's graphs, kept without its activations so that it can be traced again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from explorer.capture.call import Autocast, Call, autocast_state
from explorer.graph.spec import TensorSpec


class _Blank(NamedTuple):
    spec: TensorSpec
    requires_grad: bool
    may_be_written: bool  # which autograd refuses of a leaf

    def tensor(self) -> torch.Tensor:
        with torch.enable_grad():
            tensor = self.spec.empty().requires_grad_(self.requires_grad)
            return tensor.clone() if self.may_be_written else tensor


@dataclass(frozen=True, eq=False)
class SpentCall:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool
    autocast: Autocast

    @classmethod
    def of(cls, call: Call, backward: bool, has_effects: bool) -> SpentCall:
        def kept(value: Any) -> Any:
            if isinstance(value, nn.Parameter) or not isinstance(value, torch.Tensor):
                return value
            return _Blank(TensorSpec.of(value), value.requires_grad, has_effects and not value.is_leaf)

        return cls(call.fn, tuple(map(kept, call.args)), {}, backward, autocast_state())

    def again(self) -> Call:
        return Call(self.fn, tuple(arg.tensor() if isinstance(arg, _Blank) else arg for arg in self.args), self.kwargs)
