"""A foreach op is one pointwise op for each tensor of its lists. Their recipes stand side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from explorer.graph.ops import kind_name
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.graph.spec import TensorSpec

_PREFIX = "aten._foreach_"
_SAME_NAME = (
    "abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp lgamma log log10 "
    "log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)
_FOR_ONE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
}


def is_foreach(op: fx.Node) -> bool:
    return kind_name(op).startswith(_PREFIX)


def for_one_tensor(op: fx.Node) -> Callable[..., torch.Tensor] | None:
    return _FOR_ONE.get(kind_name(op).removeprefix(_PREFIX))


def arguments_at(position: int, args: Sequence[Any]) -> tuple[list[Ref], list[Any]]:
    """The operands that one position reads, and its arguments with refs that count among those."""
    own = [arg[position] if isinstance(arg, (list, tuple)) else arg for arg in args]
    operands = list(dict.fromkeys(arg for arg in own if type(arg) is Ref))
    return operands, [Ref(operands.index(arg)) if type(arg) is Ref else arg for arg in own]


def side_by_side(inputs: tuple[TensorSpec, ...], parts: Sequence[tuple[list[Ref], Recipe]]) -> Recipe:
    """Each part comes with the places of its operands among `inputs`."""
    steps: list[RecipeStep] = []
    outputs: list[Ref] = []
    for operands, part in parts:
        first = len(inputs) + len(steps)
        numbers = [*operands, *range(first, first + len(part.steps))]
        steps += [step.renumbered(numbers.__getitem__) for step in part.steps]
        outputs += [Ref(numbers[ref]) for ref in part.outputs]
    return Recipe(inputs, tuple(steps), tuple(outputs))
