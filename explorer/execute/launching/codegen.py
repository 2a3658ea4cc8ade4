"""Writes a graph as one Python function that calls its partitions, and the original aten ops between them."""

from __future__ import annotations

import functools
import heapq
import itertools
import operator
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from explorer.capture.runtime.slice_copies import is_packed_copy, packed_copy
from explorer.capture.runtime.writes import InPlace, copied_when_saved, in_place
from explorer.execute.launching.batches import batch_key, batched, batches, reads_input
from explorer.execute.launching.host_constants import is_uploaded, on_device, upload_once
from explorer.execute.launching.padded_products import padded_product, with_zeros
from explorer.execute.launching.value_checks import checker
from explorer.execute.launching.view_chains import ViewChain, entry_for_any_strides
from explorer.execute.layout import conform, snapshot, wide_clone
from explorer.execute.recipes.extract import Piece
from explorer.graph.copies import is_wide_copy
from explorer.graph.ops import is_view, kind_name, producer, specs_of
from explorer.graph.recipe import Ref
from explorer.partition.padding import Copy, Padding, is_column_major
from explorer.primitives.checks import Check, checks_to_run
from explorer.primitives.definition import Code
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.memory import writes_in_place
from explorer.primitives.table import PRIMITIVES
from explorer.torch_internals import Boxed, fastest_entry

WrapOp = Callable[[str, fx.Node, Callable[..., Any]], Callable[..., Any]]  # given a graph's name, an op and its call


@dataclass(frozen=True)
class _Line:
    """One statement of the function, with the numbers of the values that it reads and assigns."""

    text: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    rank: int  # its place in the original order
    overwrites: fx.Node | None = None  # the input whose memory it writes to
    is_view: bool = False  # its results share the memory of the first value that it reads


def graph_function(
    primitives: PrimitiveGraph,
    pieces: Sequence[Piece],
    runs: Sequence[Callable[..., Any]],
    host_constants: Container[fx.Node] = (),
    wrap_op: WrapOp | None = None,
    padded: Mapping[fx.Node, Padding] | None = None,
) -> Boxed:
    """Makes the function that runs a whole graph. It takes a list of the inputs that are not absent, and empties it.

    `runs[i](*inputs)` computes the outputs of `pieces[i]`.
    """
    writer, graph = _GraphWriter(primitives, host_constants, wrap_op, padded or {}), primitives.graph
    for piece, run in zip(pieces, runs, strict=True):
        if piece.outputs:
            writer.call_partition(piece, run)
    inputs = [primitives.value[node] for node in graph.inputs if node not in primitives.absent]
    for number in sorted(primitives.zeros):
        writer.make_zeros(number)
    fused = {number for piece in pieces for number in piece.members if number not in piece.peeled}
    writer.run_eagerly(set(range(len(primitives.nodes))).difference(fused, inputs, primitives.skipped), inputs)
    for check in checks_to_run(primitives, fused):
        writer.call_check(check)
    returned = [primitives.value[node] for node in graph.nodes[-1].all_input_nodes if node not in primitives.absent]
    head = ["def run(inputs):", f"    {_names(inputs)} = inputs", "    inputs.clear()"]
    outputs = [writer.expression(None if node in primitives.absent else node) for node in graph.outputs]
    for at in copied_when_saved(graph.module.graph):
        outputs[at] = writer.keep_copy(primitives.value[graph.outputs[at]], returned)
    return writer.function(head, f"[{', '.join(outputs)}]", inputs, returned)


def eager_function(primitives: PrimitiveGraph, piece: Piece) -> Callable[..., Sequence[torch.Tensor]]:
    """Makes a function that runs one partition's ops as eager does."""
    writer = _Writer(primitives)
    writer.run_eagerly(set(piece.computed), piece.inputs)
    head = [f"def run({', '.join(map(_name, piece.inputs))}):"]
    return writer.function(head, _names(piece.outputs), piece.inputs, piece.outputs)


def _name(number: int) -> Code:
    return Code(f"v{int(number)}")


def _names(numbers: Iterable[int]) -> str:
    return repr(list(map(_name, numbers)))


class _Writer:
    """Collects a function's lines in any order, and then sorts and compiles them."""

    def __init__(
        self,
        primitives: PrimitiveGraph,
        in_place_ops: Mapping[fx.Node, InPlace] | None = None,
        host_constants: Container[fx.Node] = (),
        wrap_op: WrapOp | None = None,
    ) -> None:
        self._wrap_op = wrap_op
        self._primitives, self._in_place, self._host_constants = primitives, in_place_ops or {}, host_constants
        self._spare_numbers = itertools.count(len(primitives.nodes))
        self._lines: list[_Line] = []
        self._namespace: dict[str, Any] = {}

    def call_partition(self, piece: Piece, run: Callable[..., Any]) -> None:
        text = f"{_names(piece.outputs)} = {self._global(run)}({', '.join(map(_name, piece.inputs))})"
        self._lines.append(_Line(text, piece.inputs, piece.outputs, piece.computed[0]))

    def make_zeros(self, number: int) -> None:
        """Adds a line that makes a tensor of zeros, just before its first reader."""
        node = self._primitives.nodes[number]
        text = f"{_name(number)} = {self._global(node.spec.zeros)}()"
        self._lines.append(_Line(text, (), (number,), min(node.users) - 1))

    def call_check(self, check: Check) -> None:
        """Adds a check of a value. It runs once that is there: before the kernel if it can, and before any write."""
        text = f"{self._op_global(check.op, checker(self._primitives, check))}({_name(check.value)})"
        self._lines.append(_Line(text, (check.value,), (), -1))

    def run_eagerly(self, numbers: set[int], given: Iterable[int]) -> None:
        """Adds lines for these nodes. A whole op runs as itself, and what a partition left of one as primitives."""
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

    def expression(self, value: Any, op: fx.Node | None = None) -> str:
        """Writes an argument as source. All but tensors become globals, so no text of the user's becomes code."""
        if isinstance(value, fx.Node):
            name = _name(self._primitives.value[value])
            if op and is_uploaded(value, op, self._host_constants):
                return f"{self._global(upload_once(self._primitives.graph.device))}({name})"
            return name
        found: list[fx.Node] = []
        fx.node.map_arg(value, found.append)
        if not found:
            return self._global(value)
        if isinstance(value, dict):
            entries = (f"{self._global(key)}: {self.expression(item, op)}" for key, item in value.items())
            return f"{{{', '.join(entries)}}}"
        items = ", ".join(self.expression(item, op) for item in value)
        return f"({items},)" if isinstance(value, tuple) else f"[{items}]"

    def keep_copy(self, number: int, kept: list[int]) -> str:
        """Adds a line that copies a value. It appends the copy to `kept`, and gives its name."""
        self._lines.append(self._copy(number))
        kept.extend(self._lines[-1].writes)
        return _name(kept[-1])

    def function(self, head: list[str], result: str, given: Iterable[int], kept: Iterable[int]) -> Callable[..., Any]:
        """Compiles the lines. Each value is deleted after its last use, unless it is among the `kept`."""
        lines = _without_unused_views(_in_order(self._lines, set(given)), set(kept))
        if self._in_place:
            lines = self._with_old_values_kept(lines)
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

    def _copy(self, number: int) -> _Line:
        copy = next(self._spare_numbers)
        return _Line(f"{_name(copy)} = {self._global(snapshot)}({_name(number)})", (number,), (copy,), number)

    def _with_old_values_kept(self, lines: list[_Line]) -> list[_Line]:
        """Copies an input before a write to it, for each line that needs the old value during or after that write."""
        nodes, value = self._primitives.nodes, self._primitives.value
        # The input under each value, and how many writes to it that value has seen.
        ages = {value[write.input]: (write.input, 0) for write in self._in_place.values()}
        written_at: dict[fx.Node, list[int]] = {given: [] for given, _ in ages.values()}  # positions in `lines`
        copies: dict[int, list[_Line]] = {}
        for at, line in enumerate(lines):
            op = nodes[line.writes[0]].op if line.writes and line.writes[0] < len(nodes) else None
            write = self._in_place.get(op) if op else None
            for number in filter(ages.__contains__, line.reads):
                given, age = ages[number]
                if write and (number == line.reads[0] or write.is_done):
                    continue
                if age < len(written_at[given]) or given is line.overwrites:
                    copy = self._copy(number)
                    copies.setdefault([*written_at[given], at][age], []).append(copy)
                    text = re.sub(rf"\b{_name(number)}\b", _name(copy.writes[0]), line.text)
                    reads = tuple(copy.writes[0] if read == number else read for read in line.reads)
                    lines[at] = line = replace(line, text=text, reads=reads)
            if write:
                if not write.is_done:
                    written_at[write.input].append(at)
                ages[line.writes[0]] = write.input, len(written_at[write.input])
            elif line.is_view and line.reads[0] in ages:
                ages.update(dict.fromkeys(line.writes, ages[line.reads[0]]))
        return [line for at, last in enumerate(lines) for line in (*copies.get(at, ()), last)]

    def _call_op(self, op: fx.Node, operands: tuple[int, ...]) -> None:
        primitives, first = self._primitives, self._primitives.members[op][0]
        write = self._in_place.get(op)
        if op.op == "get_attr":
            value: str = self._global(operator.attrgetter(str(op.target))(primitives.graph.module))
        else:
            arguments = [self.expression(arg, op) for arg in op.args]
            arguments += (f"{key}={self.expression(arg, op)}" for key, arg in op.kwargs.items())
            run = fastest_entry(write.run) if write else self._entry(op)
            value = f"{self._op_global(op, run)}({', '.join(arguments)})"
        results = primitives.results.get(op, {None: first})
        if None in results:
            text = f"{_name(results[None])} = {value}"
        else:
            picked = self._global(lambda values, positions=tuple(results): [values[at] for at in positions])
            text = f"{_names(results.values())} = {picked}({value})"
        overwrites = write.input if write and not write.is_done else None
        self._lines.append(_Line(text, operands, tuple(results.values()), first, overwrites, is_view(producer(op))))

    def _entry(self, op: fx.Node) -> Callable[..., Any]:
        return packed_copy if is_packed_copy(op) else entry_for_any_strides(op)

    def _call_primitive(self, number: int) -> None:
        node = self._primitives.nodes[number]
        assert node.step is not None
        step, row = node.step, PRIMITIVES[node.step.primitive]
        arguments = [self._operand(arg) if type(arg) is Ref else self._global(arg) for arg in step.args]
        value = f"{self._op_global(node.op, functools.partial(row.in_torch, step.spec))}({', '.join(arguments)})"
        if node.is_result and not (row.is_view and getattr(node.op.target, "is_view", False)):
            value = f"{self._global(conform)}({value}, {self._global(step.spec)})"
        text, reads = f"{_name(number)} = {value}", tuple(map(int, step.refs))
        self._lines.append(_Line(text, reads, (number,), number, is_view=row.is_view))

    def _operand(self, number: int) -> str:
        device = self._primitives.graph.device
        is_here = self._primitives.nodes[number].spec.device == device
        return _name(number) if is_here else f"{self._global(on_device)}({_name(number)}, {self._global(device)})"

    def _op_global(self, op: fx.Node, run: Callable[..., Any]) -> str:
        return self._global(self._wrap_op(self._primitives.graph.name, op, run) if self._wrap_op else run)

    def _global(self, value: Any) -> str:
        """Makes `value` a global of the function, and gives its name."""
        name = f"c{len(self._namespace)}"
        self._namespace[name] = value
        return name


class _GraphWriter(_Writer):
    """Writes a whole graph, where an op need not run as eager runs it."""

    def __init__(
        self,
        primitives: PrimitiveGraph,
        host_constants: Container[fx.Node],
        wrap_op: WrapOp | None,
        padded: Mapping[fx.Node, Padding],
    ) -> None:
        super().__init__(primitives, writes_in_place(primitives), host_constants, wrap_op)
        graph = primitives.graph
        self._chains: dict[int, ViewChain] = {}
        self._results = () if graph.is_backward else set(graph.outputs[: len(graph.outputs) - len(graph.saved)])
        self._shared = _with_bases([*graph.nodes[-1].all_input_nodes, *self._in_place])
        self._batchable: list[fx.Node] = []
        self._padded, self._padded_copies = padded, dict[Copy, int]()

    def run_eagerly(self, numbers: set[int], given: Iterable[int]) -> None:
        super().run_eagerly(numbers, given)
        value = self._primitives.value
        for ops in batches(self._batchable):
            reads, writes = tuple(value[op.all_input_nodes[0]] for op in ops), tuple(value[op] for op in ops)
            if len(ops) == 1:
                super()._call_op(ops[0], reads)
            else:
                text = f"{_names(writes)} = {self._global(batched(ops[0]))}({_names(reads)})"
                self._lines.append(_Line(text, reads, writes, writes[0 if reads_input(ops[0]) else -1]))

    def _entry(self, op: fx.Node) -> Callable[..., Any]:
        return wide_clone(*specs_of(op.all_input_nodes[0]), *specs_of(op)) if is_wide_copy(op) else super()._entry(op)

    def _call_op(self, op: fx.Node, operands: tuple[int, ...]) -> None:
        if batch_key(op) and not self._wrap_op:  # what is watched is timed op by op
            self._batchable.append(op)
            return
        if op in self._padded:
            self._call_padded(op, self._padded[op])
            return
        specs = specs_of(op.all_input_nodes[0]) if is_view(op) and len(operands) == 1 else []
        chain = (self._chains.get(operands[0]) or ViewChain.starting(operands[0], *specs)).then(op) if specs else None
        # Autograd takes the result of _unsafe_view for a new tensor, which the caller may write to.
        if chain is None or (op in self._results and kind_name(op) == "aten._unsafe_view"):
            super()._call_op(op, operands)
            return
        number, first = self._primitives.value[op], self._primitives.members[op][0]
        self._chains[number] = chain
        uses = {"may_be_base": op not in self._results, "is_private": op not in self._shared}
        value = chain.source(_name(chain.base), self._global, **uses)
        self._lines.append(_Line(f"{_name(number)} = {value}", (chain.base,), (number,), first, is_view=True))

    def _call_padded(self, op: fx.Node, padding: Padding) -> None:
        """Adds a product of padded matrices, and each of their copies that no earlier line makes."""
        operands: list[Any] = list(op.args)
        reads, rank = [self._primitives.value[arg] for arg in operands], self._primitives.members[op][0]
        arguments: list[str] = list(map(_name, reads))
        for at, copy in enumerate(padding.copies, len(operands) - 2):
            if copy is None:
                continue
            turned = ".t()" if is_column_major(specs_of(operands[at])[0]) else ""
            if copy not in self._padded_copies:
                number = self._padded_copies[copy] = next(self._spare_numbers)
                text = f"{_name(number)} = {self._op_global(op, with_zeros)}({arguments[at]}{turned}, {copy.shape})"
                self._lines.append(_Line(text, (reads[at],), (number,), rank))
            reads[at] = self._padded_copies[copy]
            arguments[at] = f"{_name(reads[at])}{turned}"
        arguments += (f"{key}={self._global(factor)}" for key, factor in op.kwargs.items())
        result, run = self._primitives.value[op], self._op_global(op, padded_product(op, padding))
        self._lines.append(_Line(f"{_name(result)} = {run}({', '.join(arguments)})", tuple(reads), (result,), rank))


def _with_bases(values: list[fx.Node]) -> set[fx.Node]:
    """Gives these values, and all that they are views of or write to."""
    found = set()
    while values:
        found.add(value := values.pop())
        if is_view(producer(value)) or in_place(value):
            values += {value.all_input_nodes[0]} - found
    return found


def _without_unused_views(lines: list[_Line], needed: set[int]) -> list[_Line]:
    kept = []
    for line in reversed(lines):
        if not (line.is_view and needed.isdisjoint(line.writes)):
            kept.append(line)
            needed.update(line.reads)
    return kept[::-1]


def _in_order(lines: list[_Line], given: set[int]) -> list[_Line]:
    """Sorts each line after those that it reads from, and otherwise as in the original graph.

    A write to an input waits until nothing else can run, so that whatever can read the old values has.
    """
    ranks = [(line.overwrites is not None, line.rank) for line in lines]
    waiting = [set(line.reads) - given for line in lines]
    readers: dict[int, list[int]] = {}
    for at, numbers in enumerate(waiting):
        for number in numbers:
            readers.setdefault(number, []).append(at)
    ready = sorted((rank, at) for at, rank in enumerate(ranks) if not waiting[at])
    ordered = []
    while ready:
        line = lines[heapq.heappop(ready)[1]]
        ordered.append(line)
        for number in line.writes:
            for at in readers.get(number, ()):
                waiting[at].remove(number)
                if not waiting[at]:
                    heapq.heappush(ready, (ranks[at], at))
    assert len(ordered) == len(lines), "the partitions form a cycle"
    return ordered
