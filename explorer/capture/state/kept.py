"""The tensors that modules and optimizers keep, each with its kind of memory and its name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from explorer.capture.state.module_names import ModuleNames
from explorer.graph.runs import OPTIMIZER, WEIGHTS
from explorer.torch_internals import pytree
from explorer.torch_internals.storages import members_of


class Kept(NamedTuple):
    """`weight` is the one that an optimizer keeps the tensor for."""

    tensor: torch.Tensor
    kind: str
    name: str
    weight: torch.Tensor | None = None


def kept_by(objects: Iterable[Any]) -> Iterator[Kept]:
    """What the modules and optimizers among `objects` keep. A tensor may come twice, with its best name first."""
    modules, optimizers = [], []
    for each in objects:
        if issubclass(type(each), nn.Module):
            modules.append(each)
        elif issubclass(type(each), torch.optim.Optimizer):
            optimizers.append(each)
    yield from _of_modules(modules)
    for optimizer in optimizers:
        yield from _of_optimizer(optimizer)


def _of_modules(modules: list[nn.Module]) -> Iterator[Kept]:
    names = ModuleNames()
    modules.sort(key=lambda module: isinstance(module, fx.GraphModule))  # a traced copy has made-up names
    for module in modules:
        names.add(module, type(module).__name__, members_of(module))
    for module in modules:
        name = names.of(module)
        for attribute, member in members_of(module).items():
            if name and isinstance(member, torch.Tensor):
                yield Kept(member, WEIGHTS, f"{name.path}.{attribute}")


def _of_optimizer(optimizer: torch.optim.Optimizer) -> Iterator[Kept]:
    """A wrapper, such as accelerate's, has no state of its own."""
    own, title = vars(optimizer), type(optimizer).__name__
    for group in own.get("param_groups", ()):
        for weight in group["params"]:
            yield Kept(weight, WEIGHTS, f"parameters of {title}")
            for key, value in own["state"].get(weight, {}).items():
                for leaf in pytree.tree_leaves(value):
                    if isinstance(leaf, torch.Tensor):
                        yield Kept(leaf, OPTIMIZER, f"{key} of {title}", weight)
