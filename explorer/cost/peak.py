"""The most memory that a call holds at once: its inputs, and each tensor from its making to its last use."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence

from torch import fx

from explorer.cost.groups import Group
from explorer.graph.ops import Graph, is_getitem, is_op, producer
from explorer.partition.grouping import GroupedGraph
from explorer.primitives.memory import regions_of, value_bytes

Run = tuple[GroupedGraph, Sequence[tuple[Group, int]]]  # each group, with the scratch memory that it takes


class _Lives:
    """When each allocation is made and last used, counted in kernels."""

    def __init__(self) -> None:
        self.now = 0
        self._sizes: dict[Hashable, int] = {}
        self._first: dict[Hashable, int] = {}
        self._last: dict[Hashable, int] = {}

    def use(self, key: Hashable, nbytes: int = 0) -> None:
        self._sizes.setdefault(key, nbytes)
        self._first.setdefault(key, self.now)
        self._last[key] = self.now

    def peak(self) -> int:
        changes = [0] * (self.now + 2)
        for key, nbytes in self._sizes.items():
            changes[self._first[key]] += nbytes
            changes[self._last[key] + 1] -= nbytes
        return max(itertools.accumulate(changes))


def peak_bytes(runs: Sequence[Run], captured: Mapping[str, Graph], writes_in_place: bool) -> int:
    """`runs` are in the step's order. `captured` says which inputs outlive the call, and which are written."""
    lives = _Lives()
    saved: dict[tuple[str, int], list[Hashable]] = {}
    gradients: list[Hashable] = []
    for p, groups in runs:
        graph = p.graph
        forward = captured[graph.forward_name]
        for call in range(graph.calls):
            kept = saved.pop((graph.forward_name, call), []) if graph.is_backward else []
            outputs = _run(lives, p, groups, call, kept, forward, writes_in_place)
            if graph.is_backward:
                owners = (node.name not in forward.passing_inputs for node in forward.inputs)
                gradients += itertools.compress(outputs, owners)
                for key in gradients:
                    lives.use(key)
                continue
            returned = len(outputs) - len(graph.saved)
            saved[graph.name, call] = outputs[returned:]
            if forward.held_bytes is None:  # the caller of a captured program holds its results
                gradients += outputs[:returned]
    held = (_input_bytes(g) if g.held_bytes is None else g.held_bytes for g in captured.values() if not g.is_backward)
    return sum(held) + lives.peak()


def _run(
    lives: _Lives,
    p: GroupedGraph,
    groups: Sequence[tuple[Group, int]],
    call: int,
    kept: Sequence[Hashable],
    forward: Graph,
    writes_in_place: bool,
) -> list[Hashable]:
    """Returns the allocation behind each output."""
    graph, nodes, regions = p.graph, p.primitives.nodes, regions_of(p.primitives)
    keys: dict[int, Hashable] = {p.primitives.value[node]: key for node, key in zip(graph.inputs, kept, strict=False)}
    free = set(_updates(graph, forward, writes_in_place))

    def use(number: int) -> Hashable:
        base = regions[number].base
        op = nodes[base].op
        is_tuple = is_op(op) and not nodes[base].step and any(map(is_getitem, op.users))  # its items are counted
        is_held = op.op != "call_function" and not (graph.is_backward or op.name in forward.passing_inputs)
        key = keys.get(base, (graph.name, call, base))
        lives.use(key, 0 if is_tuple or is_held or producer(op) in free else regions[base].nbytes)
        return key

    given = [p.primitives.value[node] for node in graph.inputs]
    for number in given:
        use(number)
    for group, scratch in groups:
        lives.now += 1
        lives.use(("scratch", lives.now), scratch)
        inside = set(group.numbers)
        for number in group.numbers:
            node = nodes[number]
            for source in node.inputs:
                if regions[source].base not in inside:
                    use(source)
            if node.is_returned or not inside.issuperset(node.users):
                for result in (number, *(user for user in node.users if not node.step and nodes[user].is_getitem)):
                    use(result)
    for number in given[len(kept) :]:  # whoever passed them still holds them
        use(number)
    return [use(p.primitives.value[out]) if isinstance(out, fx.Node) else None for out in graph.outputs]


def _updates(graph: Graph, forward: Graph, in_place: bool) -> Iterable[fx.Node]:
    """The ops that stand for writes to an input's own memory."""
    for op in graph.ops:
        if op.meta.get("in_place"):
            yield op
    for updated in graph.outputs[: forward.written] if in_place and not graph.is_backward else ():
        chain = [producer(updated)]
        while is_op(chain[-1]) and chain[-1].all_input_nodes:
            chain.append(producer(chain[-1].all_input_nodes[0]))
        if value_bytes(chain[-1]) == value_bytes(updated):
            yield from chain


def _input_bytes(graph: Graph) -> int:
    return sum(map(value_bytes, graph.inputs))
