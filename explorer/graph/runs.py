"""The order in which a step runs its graphs, and the memory that is held around them."""

from __future__ import annotations

from typing import NamedTuple


class Run(NamedTuple):
    """One run of a graph.

    held_bytes: the memory that no plan changes, such as weights and what graphs pass on. For a compiled graph it is
        what is held as the run starts, and for ops that are not compiled it is the most that is held while they run.
    forward: for a backward graph, the place in the step of the run that it differentiates.
    is_assumed: it is a backward pass that the call left to its caller, so `held_bytes` has none of its gradients.
    """

    graph: str
    held_bytes: int
    forward: int | None = None
    is_assumed: bool = False
