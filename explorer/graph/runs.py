"""The order in which a step runs its graphs, and the memory that is held around them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.graph.ops import Graph
from explorer.graph.spec import TensorSpec

MEMORY_KINDS = WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, OTHER = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "other",
)


def results_of(forward: Graph) -> tuple[Any, ...]:
    """The outputs that go to the caller, and are neither the new values of inputs nor only saved."""
    return forward.outputs[forward.written : len(forward.outputs) - len(forward.saved)]


@dataclass(frozen=True, eq=False, slots=True)
class Held:
    """One allocation that no plan changes, such as a weight or what a graph passes on. Times are a step's ticks.

    spec: of the first tensor that was seen in it. None if it is not one tensor of the step's.
    kind: one of `MEMORY_KINDS`, or empty if only the ops that made it can tell.
    made: 0 if it was there before the call.
    """

    nbytes: int
    spec: TensorSpec | None
    kind: str = ""
    name: str = ""
    made: int = 0
    freed: int | None = None
    is_trained: bool = False  # a weight that gets a gradient


class Run(NamedTuple):
    """One run of a graph.

    ticks: when a compiled graph starts, or when each op of an uncompiled one runs.
    held: what comes to be held between the run before and this run's last tick.
    memory: the allocation behind each input, and each value of an uncompiled graph, by the node's name.
    results: that behind each value that a compiled forward graph returns.
    forward: for a backward graph, the place in the step of the run that it differentiates.
    backward_ticks: those of an uncompiled graph's ticks that lie in a backward pass.
    is_assumed: it is a backward pass that the call left to its caller, so none of its gradients is `held`.
    """

    graph: str
    ticks: tuple[int, ...]
    held: tuple[Held, ...]
    memory: Mapping[str, Held]
    results: tuple[Held | None, ...] = ()
    forward: int | None = None
    backward_ticks: frozenset[int] = frozenset()
    is_assumed: bool = False
