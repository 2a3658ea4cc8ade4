"""The values that eager refuses, such as an index out of range. No kernel can raise, so they are checked beside it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from explorer.graph.ops import Graph, kind_name, specs_of
from explorer.graph.recipe import RecipeStep
from explorer.primitives.division import divisor_of
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.table import PRIMITIVES
from explorer.torch_internals.modes import no_modes

_KEEP_VALUES = frozenset(
    f"aten.{name}"
    for name in ("view", "_unsafe_view", "t", "transpose", "permute", "squeeze", "unsqueeze", "expand", "clone")
)
_MOST_EVALUATED = 2**22  # elements. A larger constant is checked at each call instead


@dataclass(frozen=True)
class Index:
    """A position among `size`. It `wraps` if a negative one counts from the end. A loss has one that is `ignored`."""

    size: int
    wraps: bool = False
    ignored: int | None = None

    @property
    def low(self) -> int:
        return -self.size if self.wraps else 0


@dataclass(frozen=True)
class Between:
    """A number from `low` to `high`, and so not NaN."""

    low: float
    high: float


@dataclass(frozen=True)
class Divisor:
    """A whole number other than zero."""


Allowed = Index | Between | Divisor


@dataclass(frozen=True)
class Check:
    """What a lowered op allows in one operand.

    `holders` are the numbers of the nodes that hold that operand's values, from the earliest to the operand itself.
    `extremes` are the least and the greatest of them, if no input can change those.
    """

    op: fx.Node
    allowed: Allowed
    holders: tuple[int, ...]
    extremes: tuple[int, int] | None

    @property
    def value(self) -> int:
        """The node that is checked. The earliest most often lies in memory already."""
        return self.holders[0]

    @property
    def always_passes(self) -> bool:
        if self.extremes is None:
            return False
        least, greatest = self.extremes
        if isinstance(self.allowed, Index):
            return self.allowed.low <= least and greatest < self.allowed.size
        return isinstance(self.allowed, Divisor) and not least <= 0 <= greatest


_CHECKS: WeakKeyDictionary[PrimitiveGraph, list[Check]] = WeakKeyDictionary()


def checks_of(primitives: PrimitiveGraph) -> list[Check]:
    """Those of every lowered op, in a partition or not."""
    if primitives not in _CHECKS:
        _CHECKS[primitives] = [
            Check(op, allowed, holders, _extremes(primitives, holders[0]))
            for op in primitives.results
            for operand, allowed in _demands(op, primitives.graph)
            if (holders := _holders(primitives, operand))
        ]
    return _CHECKS[primitives]


def checked_values(primitives: PrimitiveGraph) -> set[int]:
    """The nodes that must leave their partitions to be checked."""
    return {check.value for check in checks_of(primitives) if not check.always_passes}


def checks_to_run(primitives: PrimitiveGraph, in_partitions: set[int]) -> list[Check]:
    """An op outside the partitions makes its own check, and each value is checked once for each table size."""
    found: dict[tuple[int, Allowed], Check] = {}
    for check in checks_of(primitives):
        if not (check.always_passes or in_partitions.isdisjoint(primitives.members[check.op])):
            found.setdefault((check.value, check.allowed), check)
    return list(found.values())


def _demands(op: fx.Node, graph: Graph) -> Iterator[tuple[fx.Node, Allowed]]:
    args: Any = op.args
    match kind_name(op).removeprefix("aten."):
        case "embedding":
            yield args[1], Index(_size(args[0], 0))
        case "index_select" | "gather":
            yield args[2], Index(_size(args[0], args[1]))
        case "index":
            for dim, index in enumerate(args[1]):
                if index is not None:
                    yield index, Index(_size(args[0], dim), wraps=True)
        case "nll_loss_forward" | "nll_loss2d_forward":
            yield args[1], _label(args[0], args[4])
        case "nll_loss_backward" | "nll_loss2d_backward" if not graph.is_backward:  # or else forward has checked it
            yield args[2], _label(args[1], args[5])
        case "binary_cross_entropy":
            yield args[0], Between(0, 1)
            yield args[1], Between(0, 1)
        case "bernoulli" if op.target is torch.ops.aten.bernoulli.default:
            yield args[0], Between(0, 1)
        case "normal" if isinstance(args[1], fx.Node):
            yield args[1], Between(0, math.inf)
        case _ if isinstance(divisor := divisor_of(op), fx.Node):
            yield divisor, Divisor()


def _size(table: fx.Node, dim: int) -> int:
    shape = specs_of(table)[0].shape
    return shape[dim] if shape else 1


def _label(scores: fx.Node, ignored: int) -> Index:
    classes = _size(scores, min(len(specs_of(scores)[0].shape) - 1, 1))
    return Index(classes, ignored=None if 0 <= ignored < classes else ignored)


def _holders(primitives: PrimitiveGraph, operand: fx.Node) -> tuple[int, ...]:
    chain = [operand]
    while kind_name(chain[0]) in _KEEP_VALUES and chain[0].target is not torch.ops.aten.view.dtype:
        chain.insert(0, chain[0].all_input_nodes[0])
    return tuple(primitives.value[node] for node in chain)


def _extremes(primitives: PrimitiveGraph, number: int) -> tuple[int, int] | None:
    """Position ids come from an arange, so they are worked out here, once. Floats could round otherwise on a GPU."""
    steps: dict[int, RecipeStep] = {}
    waiting = [number]
    while waiting:
        step = primitives.nodes[at := waiting.pop()].step
        if step is None or step.spec.dtype not in (torch.int32, torch.int64, torch.bool):
            return None
        if step.spec.numel > _MOST_EVALUATED:
            return None
        steps[at] = step
        waiting += (ref for ref in step.refs if ref not in steps)
    values: Any = {}
    with no_modes():
        for at, step in sorted(steps.items()):
            on_cpu = replace(step.spec, device=torch.device("cpu"))
            values[at] = PRIMITIVES[step.primitive].in_torch(on_cpu, *step.bind(values))
        return int(values[number].min()), int(values[number].max())
