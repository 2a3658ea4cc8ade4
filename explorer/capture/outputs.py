"""From a graph's flat outputs to what the user's function returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.capture.call import Call
from explorer.capture.state import Place

_TENSOR = object()


@dataclass(frozen=True)
class Outputs:
    """How the graph's flat outputs become the user's result, and the attributes that the user's code assigns."""

    leaves: list[Any]
    structure: Any
    assigned: list[Place]
    count: int
    is_one_tensor: bool

    @classmethod
    def of(cls, leaves: list[Any], structure: Any, assigned: list[Place]) -> Outputs:
        count = sum(isinstance(leaf, torch.Tensor) for leaf in leaves)
        blanks = [_TENSOR if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return cls(blanks, structure, assigned, count + len(assigned), structure.is_leaf() and count == 1)

    def deliver(self, call: Call, tensors: Sequence[torch.Tensor]) -> Any:
        if self.assigned:
            for place, tensor in zip(self.assigned, tensors[-len(self.assigned) :], strict=True):
                call.state.assign(place, tensor)
        if self.is_one_tensor:
            return tensors[0]
        remaining = iter(tensors)
        return self.structure.unflatten([next(remaining) if leaf is _TENSOR else leaf for leaf in self.leaves])
