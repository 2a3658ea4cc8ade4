"""Bytes to and from memory, predicted from shapes. Each kernel reads an operand once and writes a result once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import fx

from explorer.capture.graph import Graph, TensorSpec, is_view, producer, specs_of
from explorer.capture.writes import InPlace, in_place, is_part_write
from explorer.partition.partitioner import Partitioning
from explorer.partition.rules import names_for
from explorer.partition.wording import format_bytes
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.table import PRIMITIVES

_GATHERS = frozenset(f"aten.{name}" for name in ("embedding", "gather", "index", "index_select", "take"))


@dataclass(frozen=True)
class Traffic:
    """Predicted bytes. `floor` is the inputs and outputs alone: what one kernel for everything would move.

    `partitions` holds (eager, fused) by partition id, or by (graph, id) in the sum that a plan gives.
    """

    eager: int
    fused: int
    floor: int
    partitions: Mapping[int | tuple[str, int], tuple[int, int]] = field(repr=False)

    def __str__(self) -> str:
        eager, fused, floor = map(format_bytes, (self.eager, self.fused, self.floor))
        return f"predicted traffic {eager} → {fused} (floor {floor})"


class Region(NamedTuple):
    """The memory behind a value: `nbytes` of node `base`. `part` is the node that last narrowed it."""

    base: int
    part: int
    nbytes: int


class _Eager(NamedTuple):
    """What no rule changes."""

    value_bytes: dict[fx.Node, int]
    op_bytes: dict[fx.Node, int]
    floor: int


_EAGER: WeakKeyDictionary[Graph, _Eager] = WeakKeyDictionary()
_REGIONS: WeakKeyDictionary[PrimitiveGraph, list[Region]] = WeakKeyDictionary()


def traffic(p: Partitioning) -> Traffic:
    eager, regions = _eager(p), regions_of(p)
    fused = [_kernel_bytes(p.primitives, regions, members) for members in p.partitions]
    replaced = [0] * len(fused)
    # Eager's op writes straight to a view. Ours makes a new tensor, which is then copied there.
    outside = sum(2 * write.nbytes for op, write in writes_in_place(p.primitives).items() if is_part_write(op))
    for op, nbytes in eager.op_bytes.items():
        members = p.primitives.members[op]
        places = Counter(p.partition_of.get(number) for number in members if regions[number].base == number)
        if not any(number in p.partition_of for number in members):
            outside += nbytes
            continue
        for id_, count in places.items():  # a split op is shared out by its primitives
            if id_ is not None:
                replaced[id_] += nbytes * count // places.total()
        if None in places:
            strays = (number for number in members if number not in p.partition_of)
            outside += sum(_kernel_bytes(p.primitives, regions, [number]) for number in strays)
    by_partition: dict[int | tuple[str, int], tuple[int, int]] = dict(enumerate(zip(replaced, fused, strict=True)))
    return Traffic(sum(eager.op_bytes.values()), outside + sum(fused), eager.floor, by_partition)


def writes_in_place(primitives: PrimitiveGraph) -> dict[fx.Node, InPlace]:
    """The ops that run on an input's own memory. One that is lowered makes a new tensor, so then none of them does."""
    marked = {op: write for op in primitives.graph.ops if (write := in_place(op))}
    copied = {write.input for op, write in marked.items() if op in primitives.results}
    return {op: write for op, write in marked.items() if write.input not in copied}


def total(partitionings: Mapping[str, Partitioning]) -> Traffic:
    """For one call of the program, which may run a graph several times."""
    parts = {name: (traffic(p), p.graph.calls) for name, p in partitionings.items()}
    return Traffic(
        sum(part.eager * calls for part, calls in parts.values()),
        sum(part.fused * calls for part, calls in parts.values()),
        sum(part.floor * calls for part, calls in parts.values()),
        {(name, id_): pair for name, (part, _) in parts.items() for id_, pair in enumerate(part.partitions.values())},
    )


def regions_of(p: Partitioning) -> list[Region]:
    """For each node, the memory that reading it touches."""
    if p.primitives not in _REGIONS:
        _REGIONS[p.primitives] = _regions(p.primitives, _eager(p).value_bytes)
    return _REGIONS[p.primitives]


def _regions(primitives: PrimitiveGraph, value_bytes: Mapping[fx.Node, int]) -> list[Region]:
    regions: list[Region] = []
    for number, node in enumerate(primitives.nodes):
        if node.step:
            nbytes, aliases = _stored(node.step.spec), PRIMITIVES[node.step.primitive].is_view
        else:
            nbytes, aliases = value_bytes[node.op], is_view(producer(node.op))
        if not aliases:
            regions.append(Region(number, number, nbytes))
        else:
            whole = regions[node.inputs[0]]
            regions.append(Region(whole.base, number, nbytes) if nbytes < whole.nbytes else whole)
    return regions


def _stored(spec: TensorSpec) -> int:
    """Windows that overlap, as those of unfold do, hold no more than the memory that they span."""
    span = 1 + sum((size - 1) * step for size, step in zip(spec.shape, spec.stride, strict=True))
    return min(spec.nbytes, max(span, 0) * spec.dtype.itemsize)


def _touched(regions: list[Region], touched: Iterable[Region]) -> int:
    """Parts of one tensor add up, but to no more than the whole."""
    by_base: dict[int, int] = {}
    for region in set(touched):
        by_base[region.base] = by_base.get(region.base, 0) + region.nbytes
    return sum(min(nbytes, regions[base].nbytes) for base, nbytes in by_base.items())


def _kernel_bytes(primitives: PrimitiveGraph, regions: list[Region], members: Iterable[int]) -> int:
    inside = set(members)
    touched = []
    for number in inside:
        node, base = primitives.nodes[number], regions[number].base
        if node.step and base == number and not node.is_getitem:
            touched += [regions[ref] for ref in node.step.refs if regions[ref].base not in inside]
        # Views at the end run outside the kernel, which writes the tensor behind them.
        if base in inside and (node.is_returned or not inside.issuperset(node.users)):
            touched.append(regions[base])
    return _touched(regions, touched)


def _eager(p: Partitioning) -> _Eager:
    graph = p.graph
    if graph not in _EAGER:
        value_bytes = {node: sum(map(_stored, specs_of(node))) for node in graph.nodes if node.op != "output"}
        aten = PrimitiveGraph(graph, {})
        regions = _regions(aten, value_bytes)
        reads = {op: _reads(p, op, aten, regions) for op in graph.ops if not is_view(op)}
        op_bytes = {
            op: _touched(regions, read) + (0 if "empty" in names_for(op)[1] else value_bytes[op])
            for op, read in reads.items()
        }
        writes = {op: write for op in graph.ops if (write := in_place(op))}
        for op, write in writes.items():
            op_bytes[op] = 0 if is_part_write(op) else _touched(regions, reads[op]) + write.nbytes
        given = {number for number, node in enumerate(aten.nodes) if node.op.op != "call_function"}
        given |= {aten.value[op] for op in writes}  # these are the input still
        ends = [region for read in reads.values() for region in read if region.base in given]
        ends += [r for r, node in zip(regions, aten.nodes, strict=True) if node.is_returned and r.base not in given]
        floor = _touched(regions, ends) + sum(write.nbytes for write in writes.values())
        _EAGER[graph] = _Eager(value_bytes, op_bytes, floor)
    return _EAGER[graph]


def _reads(p: Partitioning, op: fx.Node, aten: PrimitiveGraph, regions: list[Region]) -> list[Region]:
    """What eager reads of each operand: nothing if it gives only a shape, and only the chosen rows in a lookup."""
    operands = [regions[aten.value[node]] for node in op.all_input_nodes]
    kind, recipe = names_for(op)[1], p.verdicts[op].recipe
    if write := in_place(op):  # it reads what it replaces only to add to it
        adds = kind.endswith(("_add", "_reduce")) or "reduce" in op.kwargs or op.args[3:] == (True,)
        replaced = [Region(operands[0].base, aten.value[op], write.nbytes)] if adds else []
        return [] if write.is_done else replaced + operands[1:]
    if recipe:
        read = {ref for step in recipe.steps for ref in step.refs}
        return [region for ref, region in enumerate(operands) if ref in read]
    if kind.endswith("_like") or kind.startswith("aten.new_"):
        return operands[1:]
    if kind in _GATHERS or kind == "aten.nll_loss_forward":
        table, chosen = op.all_input_nodes[0], op if kind in _GATHERS else op.all_input_nodes[1]
        if specs_of(table) and specs_of(chosen):
            nbytes = specs_of(chosen)[0].numel * specs_of(table)[0].dtype.itemsize
            operands[0] = Region(operands[0].base, aten.value[op], min(nbytes, operands[0].nbytes))
    return operands
