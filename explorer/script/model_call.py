"""A script's call of its model. It stands in for the step where the script has no loop of its own to record."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from explorer.capture.call import Autocast, start_of
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals import pytree


@dataclass(frozen=True, eq=False)
class ModelCall:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: Autocast
    rank: tuple[bool, int]  # whether it trains, and its parameters. The model is the call that ranks highest

    def step(self, trains: bool, optimizer: torch.optim.Optimizer | None) -> Callable[[], Any]:
        model = self.model
        args, kwargs = pytree.tree_map_only(torch.Tensor, _as_new, (self.args, self.kwargs))

        def step() -> Any:
            output = model(*args, **kwargs)
            if trains:
                loss = _differentiable(output)
                loss.backward(loss.detach())
            if optimizer is not None:
                optimizer.step()
            return output

        return step


def traceable_forward(model: nn.Module, caller: Origin) -> Callable[..., Any]:
    """Dynamo starts no graph in torch's own code, such as a Sequential. It does in this, at the caller's line."""
    source = "\n" * (caller.line - 1) + "lambda model: lambda *args, **kw: type(model).forward(model, *args, **kw)"
    make: Any = eval(compile(source, caller.file, "eval"), {"__name__": "__main__"})
    return make(model)  # type: ignore[no-any-return]


def is_torchs_own(model: nn.Module) -> bool:
    return "forward" not in vars(model) and (start := start_of(model)) is not None and is_torchs(start.file)


def _as_new(tensor: torch.Tensor) -> torch.Tensor:
    """Its history has been freed, and one made in inference mode cannot be traced."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _differentiable(output: Any) -> torch.Tensor:
    """The loss, if the model gives one."""
    tensors = [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    return [*(tensor for tensor in tensors if not tensor.ndim), *tensors][0]
