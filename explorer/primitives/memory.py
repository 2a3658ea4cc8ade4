"""Which memory each node of a primitive graph stands for."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import fx

from explorer.capture.runtime.writes import InPlace, in_place
from explorer.graph.ops import specs_of
from explorer.graph.spec import TensorSpec
from explorer.primitives.graph import PrimitiveGraph


class Region(NamedTuple):
    """The memory behind a value: `nbytes` of node `base`. `part` is the node that last narrowed it."""

    base: int
    part: int
    nbytes: int


_REGIONS: WeakKeyDictionary[PrimitiveGraph, list[Region]] = WeakKeyDictionary()


def regions_of(primitives: PrimitiveGraph) -> list[Region]:
    """For each node, the memory that reading it touches."""
    if primitives not in _REGIONS:
        _REGIONS[primitives] = _regions(primitives)
    return _REGIONS[primitives]


def value_bytes(node: fx.Node) -> int:
    return sum(map(_stored, specs_of(node)))


def _regions(primitives: PrimitiveGraph) -> list[Region]:
    regions: list[Region] = []
    for number, node in enumerate(primitives.nodes):
        nbytes = _stored(node.step.spec) if node.step else value_bytes(node.op)
        if not (node.is_view and node.inputs):
            regions.append(Region(number, number, nbytes))
        else:
            whole = regions[node.inputs[0]]
            regions.append(Region(whole.base, number, nbytes) if nbytes < whole.nbytes else whole)
    return regions


@lru_cache(maxsize=4096)
def _stored(spec: TensorSpec) -> int:
    """Windows that overlap, as those of unfold do, hold no more than the memory that they span."""
    return min(spec.nbytes, max(spec.span, 0) * spec.dtype.itemsize)


def writes_in_place(primitives: PrimitiveGraph) -> dict[fx.Node, InPlace]:
    """The ops that run on an input's own memory. One that is lowered makes a new tensor, so then none of them does."""
    marked = {op: write for op in primitives.graph.ops if (write := in_place(op))}
    copied = {write.input for op, write in marked.items() if op in primitives.results}
    return {op: write for op, write in marked.items() if write.input not in copied}
