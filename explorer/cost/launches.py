"""What is launched where each partition is one kernel, and every other op runs as it does in eager."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from graphlib import TopologicalSorter

import torch
from torch import fx

from explorer.cost.traffic import traffic, unfused_bytes
from explorer.graph.copies import is_wide_copy
from explorer.graph.ops import is_view, kind_name
from explorer.partition.grouping import GroupedGraph
from explorer.partition.launch import Launch
from explorer.primitives.memory import regions_of
from explorer.torch_internals import pytree


def launches_of(p: GroupedGraph) -> list[Launch]:
    launches, unfused = [], dict(unfused_bytes(p))
    for number, id_ in _running_order(p):
        op = p.primitives.nodes[number].op
        if id_ is not None:
            if nbytes := traffic(p).partitions[id_][1]:
                launches.append(Launch(p.partitions[id_], id_, nbytes))
        elif not is_view(op) and (nbytes := unfused.pop(op, 0)) and gives_tensor(op):
            numbers = tuple(each for each in p.primitives.members[op] if each not in p.partition_of)
            is_dense = bool(p.partitions) and is_wide_copy(op)
            launches.append(Launch(numbers, None, nbytes, kind_name(op), op, is_dense_copy=is_dense))
    return launches


def gives_tensor(op: fx.Node) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(op.meta.get("val")))


def _running_order(p: GroupedGraph) -> Iterator[tuple[int, int | None]]:
    """Each partition, and each node that runs outside them, as early as its operands allow."""
    regions = regions_of(p.primitives)
    # A partition's view of a tensor from outside does not wait for the kernel.
    inside = {n: id_ for n, id_ in sorted(p.partition_of.items()) if p.partition_of.get(regions[n].base) == id_}
    firsts = {id_: number for number, id_ in reversed(inside.items())}
    unit = [firsts[inside[n]] if n in inside else n for n in range(len(p.primitives.nodes))]
    order: TopologicalSorter[int] = TopologicalSorter()
    for number, (own, node) in enumerate(zip(unit, p.primitives.nodes, strict=True)):
        is_outer_view = number in p.partition_of and number not in inside  # its other operands give only a shape
        sources = node.inputs[:1] if is_outer_view else node.inputs
        order.add(own, *(unit[source] for source in sources if unit[source] != own))
    order.prepare()
    ready: list[int] = []
    while order.is_active():
        for number in order.get_ready():
            heapq.heappush(ready, number)
        number = heapq.heappop(ready)
        if number in inside or number not in p.partition_of:
            yield number, inside.get(number)
        order.done(number)
