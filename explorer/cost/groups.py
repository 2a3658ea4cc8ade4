"""What runs, in order: each partition or generated kernel, and each op that is left to launch its own."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from weakref import WeakKeyDictionary

import torch
from torch import fx

from explorer.cost.traffic import traffic, unfused_bytes
from explorer.errors import choice
from explorer.graph.ops import Graph, is_view, kind_name
from explorer.partition.grouping import GroupedGraph, Grouping, Launch
from explorer.partition.lookup import graph_named
from explorer.primitives.memory import regions_of
from explorer.torch_internals import pytree
from explorer.wording import counted, format_bytes, listed

KINDS = ("matmul", "convolution", "attention", "fused", "eager")
_MATMULS = frozenset(
    f"aten.{name}"
    for name in "mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _int_mm _scaled_mm _grouped_mm".split()  # noqa: SIM905
)


@dataclass(frozen=True, repr=False)
class Group:
    """`kind` is "fused", "matmul", "convolution", "attention" or "eager". `ops` are names, and `bytes` is predicted.

    A fused group has the number of its `partition`.
    """

    graph: str
    kind: str
    ops: tuple[str, ...]
    bytes: int
    partition: int | None = None
    numbers: tuple[int, ...] = field(default=(), compare=False)  # its nodes in the primitive graph
    role: str = field(default="", compare=False)  # what it does, if it runs no op of the program's

    @property
    def name(self) -> str:
        return self.kind if self.partition is None else f"{self.kind} P{self.partition}"

    def __repr__(self) -> str:
        return f"<{self.graph} {self.name}: {', '.join(self.ops)}; {format_bytes(self.bytes)}>"


class Groups(list[Group]):
    """A list that prints one group to a line, so that a failed assertion about it can be read."""

    graphs: Mapping[str, Graph]

    def __repr__(self) -> str:
        return "[" + ",\n ".join(map(repr, self)) + "]"

    def expect(self, count: int, *, graph: str | None = None, kind: str | None = None) -> None:
        """For a test: an AssertionError that lists them, unless there are `count` in that graph and of that kind."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        graph = graph and graph_named(self.graphs, graph)
        kind = kind and choice("kind", kind, KINDS)
        found = [group for group in self if graph in (None, group.graph) and kind in (None, group.kind)]
        if len(found) != count:
            wanted = counted(count, f"{kind} group" if kind else "group") + (f" in {graph}" if graph else "")
            lines = (f"  {self._line(group, names_graph=not graph)}" for group in found)
            raise AssertionError("\n".join([f"Expected {wanted}, and found {len(found)}:", *lines]))

    def _line(self, group: Group, *, names_graph: bool) -> str:
        origins = self.graphs[group.graph].origins
        lines = listed(dict.fromkeys(str(origins[op]) for op in group.ops if op in origins))
        where = f"{group.graph} " if names_graph and len(self.graphs) > 1 else ""
        return f"{where}{group.name}: {', '.join(group.ops)} ({lines})"


def kind_of(op: fx.Node) -> str:
    """The kind of an op that runs by itself."""
    return kind_named(kind_name(op))


def kind_named(name: str) -> str:
    if name in _MATMULS:
        return "matmul"
    if name.startswith("aten.") and "convolution" in name:
        return "convolution"
    return "attention" if "attention" in name or "scaled_dot_product" in name else "eager"


def gives_tensor(op: fx.Node) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(op.meta.get("val")))


def all_groups(grouping: Grouping) -> Groups:
    groups = Groups(group for p in grouping.graphs.values() for group in groups_of(p))
    groups.graphs = {name: p.graph for name, p in grouping.graphs.items()}
    return groups


_GROUPS: WeakKeyDictionary[GroupedGraph, list[Group]] = WeakKeyDictionary()


def groups_of(p: GroupedGraph) -> list[Group]:
    if p not in _GROUPS:
        _GROUPS[p] = list(_groups(p)) if p.launches is None else [_launched(p, launch) for launch in p.launches]
    return _GROUPS[p]


def _launched(p: GroupedGraph, launch: Launch) -> Group:
    kind = kind_named(".".join(launch.name.split(".")[:2])) if launch.partition is None else "fused"
    ops = tuple(op.name for op in p.ops_in(launch.numbers))
    return Group(p.graph.name, kind, ops, launch.bytes, launch.partition, launch.numbers)


def _groups(p: GroupedGraph) -> Iterator[Group]:
    unfused, name = dict(unfused_bytes(p)), p.graph.name
    for number, id_ in _running_order(p):
        op = p.primitives.nodes[number].op
        if id_ is not None:
            if nbytes := traffic(p).partitions[id_][1]:
                ops = tuple(each.name for each in p.partition_ops[id_])
                yield Group(name, "fused", ops, nbytes, id_, p.partitions[id_])
        elif not is_view(op) and (nbytes := unfused.pop(op, 0)) and gives_tensor(op):
            numbers = tuple(each for each in p.primitives.members[op] if each not in p.partition_of)
            yield Group(name, kind_of(op), (op.name,), nbytes, None, numbers)


def _running_order(p: GroupedGraph) -> Iterator[tuple[int, int | None]]:
    """Each partition, and each node that runs outside them, as early as its operands allow."""
    regions = regions_of(p.primitives)
    # A partition's view of a tensor from outside does not wait for the kernel.
    inside = {n: id_ for n, id_ in sorted(p.partition_of.items()) if p.partition_of.get(regions[n].base) == id_}
    firsts = {id_: number for number, id_ in reversed(inside.items())}
    unit = [firsts[inside[n]] if n in inside else n for n in range(len(p.primitives.nodes))]
    order: TopologicalSorter[int] = TopologicalSorter()
    for own, node in zip(unit, p.primitives.nodes, strict=True):
        order.add(own, *(unit[source] for source in node.inputs if unit[source] != own))
    order.prepare()
    ready: list[int] = []
    while order.is_active():
        for number in order.get_ready():
            heapq.heappush(ready, number)
        number = heapq.heappop(ready)
        if number in inside or number not in p.partition_of:
            yield number, inside.get(number)
        order.done(number)
