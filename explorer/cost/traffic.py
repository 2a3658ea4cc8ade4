"""Bytes to and from memory, predicted from shapes. Each kernel reads an operand once and writes a result once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import fx

from explorer.capture.runtime.writes import in_place, is_part_write, overwritten
from explorer.graph.ops import Graph, is_view, specs_of
from explorer.graph.origin import Origin
from explorer.graph.recipe import LOOKUPS
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.partition.rules import names_for
from explorer.primitives.checks import checked_values
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.memory import Region, regions_of, value_bytes, writes_in_place
from explorer.primitives.support import NONE, Verdict
from explorer.remembered import remembered
from explorer.wording import format_bytes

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


class _Eager(NamedTuple):
    """What no rule changes."""

    op_bytes: dict[fx.Node, int]
    floor: int


_EAGER: WeakKeyDictionary[Graph, _Eager] = WeakKeyDictionary()
_AS_EAGER: WeakKeyDictionary[Graph, GroupedGraph] = WeakKeyDictionary()  # a value must not hold its key
_SHARES: WeakKeyDictionary[Graph, dict[fx.Node, int]] = WeakKeyDictionary()


@remembered
def traffic(p: GroupedGraph) -> Traffic:
    fused, partitions = p.fuser.moved_bytes(p)
    return Traffic(sum(eager_bytes(p).values()), fused, _eager(p.unfused or p).floor, dict(partitions.items()))


def as_eager(p: GroupedGraph) -> GroupedGraph:
    """The ops that eager runs in this graph's place, with no partitions. It recomputes nothing, and repeats ops."""
    p = p.unfused or p
    if p.graph not in _AS_EAGER:
        graph = replace(p.graph.eager or p.graph, calls=p.graph.calls, has_gpu=p.graph.has_gpu, eager=None)
        known = {op.name: verdict for op, verdict in p.verdicts.items()}
        verdicts = {op: known.get(op.name, Verdict(NONE, "")) for op in graph.ops}
        _AS_EAGER[p.graph] = GroupedGraph.without_partitions(graph, verdicts, p.fuser)
    return _AS_EAGER[p.graph]


def eager_bytes(p: GroupedGraph) -> dict[fx.Node, int]:
    """For each op that eager runs, but the views."""
    p = p.unfused or p
    return _eager(as_eager(p) if p.graph.eager else p).op_bytes


def eager_shares(p: GroupedGraph) -> dict[fx.Node, int]:
    """The part of eager's bytes that each of the graph's ops stands for.

    An op that eager does not run, as a recomputed or a decomposed one, shares in what else eager runs for its line.
    """
    own, real = _eager(p).op_bytes, eager_bytes(p)
    if own is real:
        return own
    if p.graph not in _SHARES:
        ours, theirs = p.graph.origins, as_eager(p).graph.origins
        unmatched = Counter((theirs.get(op.name), op.target, nbytes) for op, nbytes in real.items())
        names, shares = {op.name for op in real}, {}
        for op in sorted(own, key=lambda op: op.name not in names):
            if unmatched[key := (ours.get(op.name), op.target, own[op])]:
                unmatched[key] -= 1
                shares[op] = own[op]
        spare: Counter[Origin | None] = Counter()
        claimed: Counter[Origin | None] = Counter()
        for (origin, _, nbytes), count in unmatched.items():
            spare[origin] += nbytes * count
        others = {op: ours.get(op.name) for op in own if op not in shares and own[op]}
        for op, origin in others.items():
            claimed[origin] += own[op]
        _SHARES[p.graph] = shares | {op: spare[origin] * own[op] // claimed[origin] for op, origin in others.items()}
    return _SHARES[p.graph]


@remembered
def unfused_bytes(p: GroupedGraph) -> dict[fx.Node, int]:
    """What each op moves outside the partitions: all of its bytes, or those of the primitives that it left there."""
    regions, found = regions_of(p.primitives), {}
    for op, nbytes in _eager(p).op_bytes.items():
        members = p.primitives.members[op]
        strays = [number for number in members if number not in p.partition_of]
        if len(strays) == len(members):
            found[op] = nbytes
        elif any(regions[number].base == number for number in strays):
            found[op] = sum(_kernel_bytes(p.primitives, regions, [number]) for number in strays)
    # Eager's op writes straight to a view. Ours makes a new tensor, which is then copied there.
    return found | {op: 2 * write.nbytes for op, write in writes_in_place(p.primitives).items() if is_part_write(op)}


def partitioned_bytes(p: GroupedGraph) -> tuple[int, dict[int, tuple[int, int]]]:
    """`Fuser.moved_bytes`, where each partition is one kernel and every other op runs as it does in eager."""
    regions, replaced = regions_of(p.primitives), _by_partition(p, eager_shares(p))
    fused = [_kernel_bytes(p.primitives, regions, members) for members in p.partitions]
    copied = sum(padding.traffic for padding in p.padded.values())
    return sum(unfused_bytes(p).values()) + sum(fused) + copied, dict(enumerate(zip(replaced, fused, strict=True)))


@remembered
def fallback_bytes(p: GroupedGraph) -> list[int]:
    """What each partition moves if its own ops run one at a time, recomputed ones too."""
    return _by_partition(p, _eager(p).op_bytes)


def _by_partition(p: GroupedGraph, op_bytes: Mapping[fx.Node, int]) -> list[int]:
    regions, found = regions_of(p.primitives), [0] * len(p.partitions)
    for op, nbytes in op_bytes.items():
        members = p.primitives.members[op]
        places = Counter(p.partition_of.get(number) for number in members if regions[number].base == number)
        for id_, count in places.items():  # a split op is shared out by its primitives
            if id_ is not None:
                found[id_] += nbytes * count // places.total()
    return found


def total(grouping: Grouping) -> Traffic:
    """For one call of the program, which may run a graph several times."""
    parts = {name: (traffic(p), p.graph.calls) for name, p in grouping.graphs.items()}
    return Traffic(
        sum(part.eager * calls for part, calls in parts.values()),
        sum(part.fused * calls for part, calls in parts.values()),
        sum(part.floor * calls for part, calls in parts.values()),
        {(name, id_): pair for name, (part, _) in parts.items() for id_, pair in enumerate(part.partitions.values())},
    )


def _touched(regions: list[Region], touched: Iterable[Region]) -> int:
    """Parts of one tensor add up, but to no more than the whole."""
    by_base: dict[int, int] = {}
    for region in set(touched):
        by_base[region.base] = by_base.get(region.base, 0) + region.nbytes
    return sum(min(nbytes, regions[base].nbytes) for base, nbytes in by_base.items())


def _kernel_bytes(primitives: PrimitiveGraph, regions: list[Region], members: Iterable[int]) -> int:
    inside, checked = set(members), checked_values(primitives)
    touched, read_back = [], 0
    for number in inside:
        node, base = primitives.nodes[number], regions[number].base
        if node.step and base == number and not node.is_getitem:
            read = [regions[ref] for ref in node.step.refs]
            if node.step.primitive in LOOKUPS:
                table = read[0]
                read[0] = Region(table.base, number, min(node.step.spec.nbytes, table.nbytes))
                if table.base in inside:  # a table must be in memory, so it is written and then read
                    touched.append(regions[table.base])
                    read_back += read[0].nbytes
            touched += [region for region in read if region.base not in inside]
        # Views at the end run outside the kernel, which writes the tensor behind them.
        if base in inside and (node.is_returned or number in checked or not inside.issuperset(node.users)):
            touched.append(regions[base])
    return _touched(regions, touched) + read_back


def _eager(p: GroupedGraph) -> _Eager:
    graph = p.graph
    if graph not in _EAGER:
        aten = PrimitiveGraph(graph, {})
        regions = regions_of(aten)
        reads = {op: _reads(p, op, aten, regions) for op in graph.ops if not is_view(op)}
        op_bytes = {
            op: _touched(regions, read) + (0 if "empty" in names_for(op)[1] else value_bytes(op))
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
        _EAGER[graph] = _Eager(op_bytes, floor)
    return _EAGER[graph]


def _reads(p: GroupedGraph, op: fx.Node, aten: PrimitiveGraph, regions: list[Region]) -> list[Region]:
    """What eager reads of each operand: nothing if it gives only a shape, and only the chosen rows in a lookup."""
    operands = [regions[aten.value[node]] for node in op.all_input_nodes if node not in overwritten(op)]
    kind, recipe = names_for(op)[1], p.verdicts[op].recipe
    if write := in_place(op):  # it reads what it replaces only to add to it
        adds = kind.endswith(("_add", "_reduce")) or "reduce" in op.kwargs or op.args[3:] == (True,)
        replaced = [Region(operands[0].base, aten.value[op], write.nbytes)] if adds else []
        return [] if write.is_done else replaced + operands[1:]
    if kind in _GATHERS or kind in ("aten.nll_loss_forward", "aten.nll_loss2d_forward"):
        table, chosen = op.all_input_nodes[0], op if kind in _GATHERS else op.all_input_nodes[1]
        if specs_of(table) and specs_of(chosen):
            nbytes = specs_of(chosen)[0].numel * specs_of(table)[0].dtype.itemsize
            operands[0] = Region(operands[0].base, aten.value[op], min(nbytes, operands[0].nbytes))
        return operands
    if recipe:
        read = {ref for step in recipe.steps for ref in step.refs}
        return [region for ref, region in enumerate(operands) if ref in read]
    if kind.endswith("_like") or kind.startswith("aten.new_"):
        return operands[1:]
    return operands
