"""A script's call of its model. It stands in for the step where the script has no loop of its own to record."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from explorer.capture.call import Autocast, autocasting
from explorer.torch_internals import pytree


@dataclass(frozen=True, eq=False)
class ModelCall:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: Autocast
    rank: tuple[bool, int]  # whether it trains, and its parameters. The model is the call that ranks highest

    def step(self, trains: bool, optimizer: torch.optim.Optimizer | None) -> Callable[[], None]:
        model, autocast = self.model, self.autocast
        args, kwargs = pytree.tree_map_only(torch.Tensor, _as_new, (self.args, self.kwargs))

        # This frame is only a driver. Dynamo starts in each function that it calls.
        @torch.compiler.disable(recursive=False)
        def step() -> None:
            with autocasting(autocast), torch.set_grad_enabled(trains):
                output = _call(model, args, kwargs)
            if trains and (end := _differentiable(output)) is not None:
                torch.compiler.disable(end.backward)(end.detach())
            if optimizer:
                optimizer.step()

        return step


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _as_new(tensor: torch.Tensor) -> torch.Tensor:
    """Its history has been freed, and one made in inference mode cannot be traced."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@torch.compiler.disable
def _differentiable(output: Any) -> torch.Tensor | None:
    """The loss, if the model gives one."""
    leaves = pytree.tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    return min(tensors, key=lambda tensor: tensor.ndim > 0, default=None)
