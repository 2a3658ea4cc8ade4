"""What runs, in order: each partition or generated kernel, and each op that is left to launch its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from explorer.errors import choice
from explorer.graph.ops import Graph, is_attention
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.partition.launch import Launch
from explorer.partition.lookup import graph_named
from explorer.remembered import remembered
from explorer.wording import counted, format_bytes, listed

KINDS = ("matmul", "convolution", "attention", "fused", "eager")
RECURRENT = ("aten._cudnn_rnn", "aten._cudnn_rnn_backward")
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


def kind_named(name: str) -> str:
    if name in _MATMULS or name in RECURRENT:
        return "matmul"
    if name.startswith("aten.") and "convolution" in name:
        return "convolution"
    return "attention" if is_attention(name) else "eager"


def all_groups(grouping: Grouping) -> Groups:
    groups = Groups(group_of(p, launch) for p in grouping.graphs.values() for launch in launches_in(p))
    groups.graphs = {name: p.graph for name, p in grouping.graphs.items()}
    return groups


@remembered
def launches_in(p: GroupedGraph) -> Sequence[Launch]:
    return p.fuser.launches(p)


def group_of(p: GroupedGraph, launch: Launch) -> Group:
    kind = kind_named(".".join(launch.name.split(".")[:2])) if launch.partition is None else "fused"
    ops = tuple(op.name for op in p.ops_in(launch.numbers))
    role = "" if ops else launch.role
    padding = p.padded.get(launch.call) if launch.call else None
    nbytes = launch.bytes + (padding.traffic if padding else 0)
    return Group(p.graph.name, kind, ops, nbytes, launch.partition, launch.numbers, role)
