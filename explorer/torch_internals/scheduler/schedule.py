"""What Inductor decided, as plain values over the nodes of its own graphs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import fx

OPS = "explorer_ops"  # in a node's meta: the names of the traced ops that it came from


def stamps_in(graph: fx.Graph) -> set[str]:
    """A saved value keeps its stamp as an input of backward, and that does not count."""
    return {name for node in graph.nodes if node.op == "call_function" for name in node.meta.get(OPS, ())}


class Buffer(NamedTuple):
    """Memory that a launch writes for `node`. It may hold one of several results, a part of one, or partial sums."""

    name: str
    node: fx.Node
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False)
class ScheduledCall:
    """A generated kernel, whose `kind` is "pointwise", "reduction", "scan", "sort", "foreach" or "combo", or a
    "library" call.

    sizes: the results that it loops over, and for a reduction the values that go into each.
    nodes: all that it computes. It writes those in `results` to memory, unless it alone reads them.
    buffers: the names of all that it reads and writes. `stores` are those that it leaves in memory.
    has_lowering: for a library call, whether Inductor chose it. If not, it knows no other way to run the op.
    turns: how often each block of threads goes round a loop over the values that it reduces.
    pieces: for a combo, the independent kernels that it launches at once.
    """

    kind: str
    name: str = ""
    sizes: tuple[int, ...] = ()
    bytes: int = 0
    nodes: list[fx.Node] = field(default_factory=list)
    results: list[fx.Node] = field(default_factory=list)
    buffers: frozenset[str] = frozenset()
    stores: list[Buffer] = field(default_factory=list)
    has_lowering: bool = True
    is_channels_last: bool = False  # a convolution may be, whatever its node says
    role: str = ""  # for a library call that only serves a kernel, what it does
    language: str = ""
    source: str | None = None
    turns: int = 0
    pieces: list[ScheduledCall] = field(default_factory=list)

    def reads_stored(self, node: fx.Node, earlier: ScheduledCall) -> bool:
        """Whether it reads what an earlier launch stored for the node."""
        return any(buffer.node is node and buffer.name in self.buffers for buffer in earlier.stores)

    def is_call_for(self, node: fx.Node) -> bool:
        return self.kind == "library" and node in self.results and not self.role


@dataclass(eq=False)
class Schedule:
    """refusals: by two positions in `launches`, Inductor's last word on fusing them. It is "" if it gave no reason.

    stored: why a value that could have been computed by its readers was given a buffer, and Inductor's own check.
    """

    graph: fx.Graph
    launches: list[ScheduledCall] = field(default_factory=list)
    refusals: dict[tuple[int, int], str] = field(default_factory=dict)
    stored: dict[fx.Node, str] = field(default_factory=dict)
    names: dict[fx.Node, set[str]] = field(default_factory=dict)  # of the buffers from which each value can be read
    in_place: set[str] = field(default_factory=set)  # the buffers that a kernel writes over one that it reads
    no_source: str | None = None  # why the code generator failed

    @cached_property
    def shared(self) -> set[fx.Node]:
        """The nodes whose work is divided among launches, such as a split sum, or a call and a copy made for it."""
        written = {node for launch in self.launches for node in launch.results}
        counts = Counter(node for launch in self.launches for node in written.intersection(launch.nodes))
        return {node for node, count in counts.items() if count > 1}


@dataclass(eq=False)
class Compilation:
    """`traced` holds forward and backward before any decomposition. `lost` is the stage at which each op vanished."""

    traced: fx.Graph = field(default_factory=fx.Graph)
    returned: int | None = None  # forward outputs that are not saved for backward
    schedules: dict[str, Schedule] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)
    guessed_padding: set[str] = field(default_factory=set)  # matrix products whose padding Inductor would time
