"""The groups that each row of the Source view lands in under one plan, and the cuts after it, ready for JSON."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

from torch import fx

from explorer.cost.lines import Share
from explorer.cost.pricing import Priced
from explorer.explain.cuts import crossings
from explorer.explain.paths import consumers, producers
from explorer.graph.ops import is_view
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.view.data.source.listings import layer_name
from explorer.view.data.source.rows import Row, Rows
from explorer.view.graph.compose import kinds_of
from explorer.view.graph.outline import main_ops
from explorer.wording import format_bytes

Json = dict[str, Any]
_LEAST_WITHIN = 0.01  # of the largest cut. A smaller one within a row is not shown
_SHORT_NAMES = {"matmul": "mm", "convolution": "conv", "attention": "attn"}


def marks_of(grouping: Grouping, rows: Rows, shares: Sequence[Share]) -> list[Json]:
    """For forward and for backward, the `groups` and the `cuts` by row."""
    passes = []
    for is_backward in (False, True):
        graphs = [p for p in grouping.graphs.values() if p.graph.is_backward == is_backward]
        own = [share for share in shares if share.is_backward == is_backward]
        passes.append({"groups": _groups(rows, own), "cuts": _cuts(rows, graphs)})
    return passes


def _groups(rows: Rows, shares: Sequence[Share]) -> dict[int, list[Json]]:
    """Groups that hold the same rows, as they do in repeated layers, are one mark. Its `members` name them all."""
    holding: dict[Priced, dict[int, None]] = defaultdict(dict)
    for share in shares:
        if row := rows.row_of(share.origin):
            holding[share.priced][row.id] = None
    marks: dict[int, dict[Hashable, Json]] = defaultdict(dict)
    for priced, ids in holding.items():
        group, kinds = priced.group, kinds_of(main_ops(priced.ops))
        is_fused = group.partition is not None
        name = None if is_fused else _SHORT_NAMES.get(group.kind, kinds)
        for id_ in ids:
            alike = (group.graph, frozenset(ids)) if is_fused else name
            mark = marks[id_].setdefault(alike, {"graph": group.graph, "name": name, "holds": kinds, "members": []})
            if mark["graph"] == group.graph:
                mark["members"].append(group.partition if is_fused else main_ops(priced.ops)[0].name)
    return {id_: sorted(own.values(), key=_rank) for id_, own in marks.items()}


def _rank(mark: Json) -> int:
    """A row has room for few marks, so library calls come first, and then fused groups."""
    return 0 if mark["name"] in _SHORT_NAMES.values() else 2 if mark["name"] else 1


def _cuts(rows: Rows, graphs: Sequence[GroupedGraph]) -> dict[int, list[Json]]:
    """The first cut of each size that leaves a row, largest first, with every row that reads one."""
    found: dict[int, dict[int, Json]] = defaultdict(dict)
    by_graph = {p: crossings(p) for p in graphs}
    reader_of = cache(_reader)  # naming a layer goes through all of its repeats
    largest = max((cut.nbytes for own in by_graph.values() for cut in own), default=0)
    for p, own in by_graph.items():
        ops = {op.name: op for op in p.graph.ops}
        for cut in own:
            if not (cut.nbytes and cut.producer in ops and cut.consumer in ops):
                continue
            ends = _past_views(ops[cut.producer], ops[cut.consumer])
            giver, taker = (rows.row_with(p.graph, op) for op in ends)
            if giver and taker and (giver is not taker or cut.nbytes >= _LEAST_WITHIN * largest):
                entry: Json = {"graph": p.graph.name, "ops": [op.name for op in ends], "tensor": cut.tensor}
                entry = found[giver.id].setdefault(cut.nbytes, entry | {"size": format_bytes(cut.nbytes), "to": []})
                if (reader := reader_of(giver, taker)) not in entry["to"]:
                    entry["to"].append(reader)
    return {id_: [cuts[nbytes] for nbytes in sorted(cuts, reverse=True)] for id_, cuts in found.items()}


def _past_views(giver: fx.Node, taker: fx.Node) -> tuple[fx.Node, fx.Node]:
    """A view may lie on either side of a cut, so its lines are those of the ops beyond."""
    while is_view(giver) and (source := next(producers(giver))).op == "call_function":
        giver = source
    while is_view(taker) and (user := next(consumers(taker), None)):
        taker = user
    return giver, taker


def _reader(giver: Row, taker: Row) -> str:
    if taker.is_layer:
        name = layer_name(taker)
        return "this layer" if taker is giver else f"{name} {taker.origin.layer}" if name[0].isdecimal() else name
    if taker.origin.file != giver.origin.file:
        return str(taker.origin)
    return "this line" if taker.origin.line == giver.origin.line else f"line {taker.origin.line}"
