"""A script's call of its model. It stands in for the step where the script has no loop of its own to record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from explorer.capture.call import Autocast, autocast_state, start_of
from explorer.capture.dry.contents import is_followed
from explorer.capture.dry.run import DryRun
from explorer.graph.origin import Origin, is_torchs
from explorer.script.blanks import blank_of
from explorer.torch_internals import pytree


@dataclass(frozen=True, eq=False)
class ModelCall:
    """`model` is a module or a compiled function. `weights` has the ids of its parameters, and `size` counts them.

    remake: gives `args` and `kwargs` again, if it has let go of them.
    """

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: Autocast
    weights: frozenset[int]
    size: int
    trains: bool
    remake: Callable[[], Any] | None = None

    @classmethod
    def of(
        cls, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], weights: Sequence[torch.Tensor]
    ) -> ModelCall:
        size = sum(each.numel() for each in weights if not is_lazy(each))
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in weights)
        return cls(model, args, kwargs, autocast_state(), frozenset(map(id, weights)), size, trains)

    @property
    def rank(self) -> tuple[bool, int]:
        """The main model is the one whose call ranks highest."""
        return self.trains, self.size

    def is_of(self, other: ModelCall) -> bool:
        """Whether it is one more call like `other`. A compiled optimizer has the weights too, but no inputs."""
        is_same = self.model is other.model or (self.weights == other.weights and bool(self.args or self.kwargs))
        return is_same and self.trains >= other.trains

    def released(self) -> ModelCall:
        """The call without the tensors that a dry run can make again, which would count in the peak while kept."""
        blank, tensors = blank_of((self.args, self.kwargs)) if DryRun.current else (None, [])
        if blank is None:
            return self
        kept = {at: each for at, each in enumerate(tensors) if is_followed(each)}

        def remake() -> Any:
            specs = enumerate(blank.specs)
            return blank.filled([kept[at] if at in kept else s.empty().requires_grad_(grad) for at, (s, grad) in specs])

        return replace(self, args=(), kwargs={}, remake=remake)

    def step(self, trains: bool, optimizer: torch.optim.Optimizer | None) -> Callable[[], Any]:
        model = self.model
        given = self.remake() if self.remake else (self.args, self.kwargs)
        args, kwargs = pytree.tree_map_only(torch.Tensor, _as_new, given)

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
