"""Writes a graph as one Python function that calls its partitions, and the original aten ops between them."""

from __future__ import annotations

import functools
import heapq
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from explorer.execute.extract import Piece
from explorer.execute.layout import conform
from explorer.primitives.definition import Code
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.recipe import Ref
from explorer.primitives.table import PRIMITIVES
from explorer.torch_internals import Boxed, fastest_entry


@dataclass(frozen=True)
class _Line:
    text: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    rank: int  # its place in the original order


def graph_function(primitives: PrimitiveGraph, pieces: Sequence[Piece], runs: Sequence[Callable[..., Any]]) -> Boxed:
    """`runs[i](*inputs)` computes the outputs of `pieces[i]`."""
    writer, graph = _Writer(primitives), primitives.graph
    for piece, run in zip(pieces, runs, strict=True):
        if piece.outputs:
            writer.call_partition(piece, run)
    inputs = [primitives.value[node] for node in graph.inputs]
    fused = {number for piece in pieces for number in piece.members if number not in piece.peeled}
    writer.run_eagerly(set(range(len(primitives.nodes))).difference(fused, inputs), inputs)
    returned = [primitives.value[node] for node in graph.nodes[-1].all_input_nodes]
    head = ["def run(inputs):", f"    {_names(inputs)} = inputs", "    inputs.clear()"]
    return writer.function(head, writer.expression(graph.outputs), inputs, returned)


def eager_function(primitives: PrimitiveGraph, piece: Piece) -> Callable[..., Sequence[torch.Tensor]]:
    """The ops of one partition, as eager runs them."""
    writer = _Writer(primitives)
    writer.run_eagerly(set(piece.computed), piece.inputs)
    head = [f"def run({', '.join(map(_name, piece.inputs))}):"]
    return writer.function(head, _names(piece.outputs), piece.inputs, piece.outputs)


def _name(number: int) -> Code:
    return Code(f"v{int(number)}")


def _names(numbers: Iterable[int]) -> str:
    return repr(list(map(_name, numbers)))


class _Writer:
    def __init__(self, primitives: PrimitiveGraph) -> None:
        self._primitives = primitives
        self._lines: list[_Line] = []
        self._namespace: dict[str, Any] = {}

    def call_partition(self, piece: Piece, run: Callable[..., Any]) -> None:
        text = f"{_names(piece.outputs)} = {self._constant(run)}({', '.join(map(_name, piece.inputs))})"
        self._lines.append(_Line(text, piece.inputs, piece.outputs, piece.computed[0]))

    def run_eagerly(self, numbers: set[int], given: Iterable[int]) -> None:
        """An op that is here whole runs as itself. Only what a partition left of an op runs as primitives."""
        primitives = self._primitives
        known = numbers.union(given, *(line.writes for line in self._lines))
        for op in dict.fromkeys(primitives.nodes[number].op for number in sorted(numbers)):
            members = primitives.members[op]
            operands = tuple(primitives.value[arg] for arg in op.all_input_nodes)
            if numbers.issuperset(members) and known.issuperset(operands):
                self._call_op(op, operands)
            else:
                for number in filter(numbers.__contains__, members):
                    self._call_primitive(number)

    def expression(self, value: Any) -> str:
        """Values other than tensors go through the namespace, so no text of the user's becomes code."""
        if isinstance(value, fx.Node):
            return _name(self._primitives.value[value])
        found: list[fx.Node] = []
        fx.node.map_arg(value, found.append)
        if not found:
            return self._constant(value)
        return f"[{', '.join(map(self.expression, value))}]"

    def function(self, head: list[str], result: str, given: Iterable[int], kept: Iterable[int]) -> Callable[..., Any]:
        lines = _in_order(self._lines, set(given))
        last_use = {number: at for at, line in enumerate(lines) for number in (*line.writes, *line.reads)}
        for number in kept:
            last_use.pop(number, None)
        source = list(head)
        for at, line in enumerate(lines):
            source.append(f"    {line.text}")
            if dead := {number for number in (*line.writes, *line.reads) if last_use.get(number) == at}:
                source.append(f"    del {_names(dead)}")
        source.append(f"    return {result}")
        exec(compile("\n".join(source), f"<{self._primitives.graph.name} graph>", "exec"), self._namespace)
        return self._namespace.pop("run")  # type: ignore[no-any-return]

    def _call_op(self, op: fx.Node, operands: tuple[int, ...]) -> None:
        primitives, first = self._primitives, self._primitives.members[op][0]
        if op.op == "get_attr":
            value: str = self._constant(operator.attrgetter(str(op.target))(primitives.graph.module))
        else:
            arguments = [*map(self.expression, op.args), *(f"{k}={self.expression(v)}" for k, v in op.kwargs.items())]
            value = f"{self._constant(fastest_entry(op.target))}({', '.join(arguments)})"
        results = primitives.results.get(op, {None: first})
        if None in results:
            text = f"{_name(results[None])} = {value}"
        else:
            picked = self._constant(lambda values, positions=tuple(results): [values[at] for at in positions])
            text = f"{_names(results.values())} = {picked}({value})"
        self._lines.append(_Line(text, operands, tuple(results.values()), first))

    def _call_primitive(self, number: int) -> None:
        node = self._primitives.nodes[number]
        assert node.step is not None
        step, row = node.step, PRIMITIVES[node.step.primitive]
        arguments = [self._operand(arg) if type(arg) is Ref else self._constant(arg) for arg in step.args]
        value = f"{self._constant(functools.partial(row.in_torch, step.spec))}({', '.join(arguments)})"
        if node.is_result and not (row.is_view and getattr(node.op.target, "is_view", False)):
            value = f"{self._constant(conform)}({value}, {self._constant(step.spec)})"
        self._lines.append(_Line(f"{_name(number)} = {value}", tuple(map(int, step.refs)), (number,), number))

    def _operand(self, number: int) -> str:
        device = self._primitives.graph.device
        is_here = self._primitives.nodes[number].spec.device == device
        return _name(number) if is_here else f"{_name(number)}.to({self._constant(device)})"

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._namespace)}"
        self._namespace[name] = value
        return name


def _in_order(lines: list[_Line], given: set[int]) -> list[_Line]:
    """Each line after those it reads from, and otherwise as early as in the original graph."""
    waiting = [set(line.reads) - given for line in lines]
    readers: dict[int, list[int]] = {}
    for at, numbers in enumerate(waiting):
        for number in numbers:
            readers.setdefault(number, []).append(at)
    ready = sorted((line.rank, at) for at, line in enumerate(lines) if not waiting[at])
    ordered = []
    while ready:
        line = lines[heapq.heappop(ready)[1]]
        ordered.append(line)
        for number in line.writes:
            for at in readers.get(number, ()):
                waiting[at].remove(number)
                if not waiting[at]:
                    heapq.heappush(ready, (lines[at].rank, at))
    assert len(ordered) == len(lines), "the partitions form a cycle"
    return ordered
