"""The most memory that a call holds at once: its inputs, and each tensor from its making to its last use."""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

from torch import fx

from explorer.cost.groups import Group
from explorer.graph.ops import Graph, is_getitem, is_op, producer
from explorer.partition.grouping import GroupedGraph
from explorer.primitives.memory import regions_of, value_bytes
from explorer.step.step import Step

Launches = tuple[GroupedGraph, Sequence[tuple[Group, int]]]  # each group, with the scratch memory that it takes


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


def peak_bytes(step: Step, launches: Mapping[str, Launches], writes_in_place: bool) -> int:
    """The most that is held at once. A run's own tensors come from its `launches`, and the rest from the step."""
    lives = _Lives()
    saved: dict[int, list[Hashable]] = {}  # by the place of the forward run
    gradients: list[Hashable] = []
    for place, run in enumerate(step.runs):
        p, groups = launches[run.graph]
        graph, forward = p.graph, step.graphs[p.graph.forward_name]
        lives.now += 1
        lives.use(("held", place), run.held_bytes)
        if graph.is_compiled or run.is_assumed:
            kept = [] if run.forward is None else saved[run.forward]
            free = set(_updates(graph, forward, writes_in_place))
            outputs = _run(lives, p, groups, place, kept, free, is_given_gradients=run.is_assumed and graph.is_backward)
            returned = len(outputs) - len(graph.saved)
            if not graph.is_backward:  # a result is among what the step holds, even if it is saved too
                saved[place] = [
                    None if key in outputs[forward.written : returned] else key for key in outputs[returned:]
                ]
            elif run.is_assumed:
                gradients += itertools.compress(outputs, (x.name not in forward.passing_inputs for x in forward.inputs))
        else:
            lives.use(("scratch", lives.now), max((scratch for _, scratch in groups), default=0))
        for key in (("held", place), *gradients):
            lives.use(key)
    return lives.peak()


def _run(
    lives: _Lives,
    p: GroupedGraph,
    groups: Sequence[tuple[Group, int]],
    place: int,
    kept: Sequence[Hashable],
    free: Container[fx.Node],
    *,
    is_given_gradients: bool,
) -> list[Hashable]:
    """Go through one run's kernels, and return the allocation behind each output. `free` ops allocate nothing."""
    graph, nodes, regions = p.graph, p.primitives.nodes, regions_of(p.primitives)
    keys: dict[int, Hashable] = {p.primitives.value[node]: key for node, key in zip(graph.inputs, kept, strict=False)}

    def use(number: int) -> Hashable:
        base = regions[number].base
        op = nodes[base].op
        is_tuple = is_op(op) and not nodes[base].step and any(map(is_getitem, op.users))  # its items are counted
        is_held = op.op != "call_function" and (base in keys or not is_given_gradients)
        key = keys.get(base, (place, base))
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
