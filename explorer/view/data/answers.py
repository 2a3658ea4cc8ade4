"""Answers to what the canvas asks about a selection, ready for JSON."""

from __future__ import annotations

from functools import lru_cache

from torch import fx

from explorer.cost.traffic import traffic
from explorer.explain.paths import neighbours
from explorer.explain.reason import reason_for
from explorer.explain.why import explanation
from explorer.graph.ops import Graph, is_view, kind_name, producer, specs_of, target_name
from explorer.graph.origin import Origin
from explorer.graph.source_file import SourceFile
from explorer.partition.lookup import names_repeat
from explorer.partition.rules import in_graph
from explorer.remembered import remembered
from explorer.results import tables
from explorer.view.data.overview import Json, cut_entry, modules_of
from explorer.view.data.source.scopes import scope_of, texts_of
from explorer.view.graph.shown import ShownGraph
from explorer.wording import counted, format_bytes, listed

CONTEXT_LINES = 3
MAX_LISTED = 8


def index(shown: ShownGraph) -> Json:
    """What search looks through. An op's place is a position in `places`."""
    graph, places = shown.graph, _places(shown.graph)
    origins = {(origin.file, origin.line): origin for origin in graph.origins.values()}
    ops = []
    for op in graph.ops:
        origin = graph.origins.get(op.name)
        module, place = (origin.module, places[origin.file, origin.line]) if origin else ("", None)
        ops.append([op.name, target_name(op), module, place, is_view(op)])
    return {"ops": ops, "places": [[str(origins[place]), origins[place].text()] for place in places]}


def op_details(shown: ShownGraph, name: str) -> Json:
    """What no rule changes."""
    op, graph, p = shown.ops[name], shown.graph, shown.partitioning
    origin, support = graph.origins.get(name), p.verdicts[op].support
    takes = [str(spec) for operand in op.all_input_nodes for spec in specs_of(operand)]
    return {
        "target": target_name(op),
        "selector": in_graph(shown.name, name) if names_repeat(shown.grouping.graphs) else name.lower(),
        "kind": kind_name(op).lower(),
        "support": support,
        "supportName": p.fuser.labels.supports[support],
        "isView": is_view(op),
        "takes": _first_few(takes),
        "gives": _first_few([str(spec) for spec in specs_of(op)]),
        "primitives": ", ".join(p.fuser.primitive_names(p, op)),
        "module": origin and origin.module,
        "source": origin and _source(graph, origin),
        "forward": _forward_op(shown, name),
        "isSaved": not graph.is_backward and op in _savers(graph),
        "neighbours": list(dict.fromkeys(other.name for other in neighbours(op) if other.name in shown.ops))[
            :MAX_LISTED
        ],
    }


def placement(shown: ShownGraph, name: str) -> Json:
    """Where these rules put an op. A partition of None is eager."""
    op, pieces = shown.ops[name], shown.outline.pieces_named(name)
    return {
        "text": reason_for(shown.partitioning, op),
        "partitions": [piece.partition for piece in pieces],
        "shares": [[piece.partition, ", ".join(piece.primitives)] for piece in pieces if piece.primitives],
    }


def answer(shown: ShownGraph, ops: list[str]) -> Json:
    """Why some ops are together or apart, without the search for a remedy."""
    found = explanation(shown.partitioning, *(shown.ops[name] for name in ops))
    return {"text": found.text, "together": found.together, "path": list(found.path)}


def partition_details(shown: ShownGraph, id: int) -> Json:
    p = shown.partitioning
    ops = [op.name for op in p.partition_ops[id]]
    primitives = sum(not p.primitives.nodes[number].is_getitem for number in p.partitions[id])
    eager, fused = traffic(shown.partitioning).partitions[id]
    facts = [
        ["Modules", listed(modules_of(shown, id))],
        ["Traffic", f"{format_bytes(eager)} in eager → {format_bytes(fused)}, predicted"],
    ]
    facts += map(list, p.fuser.facts(p, id).items())
    if (timing := shown.measured.get(id)) and shown.timings and shown.row:
        against = f", against {tables.duration(timing.eager_seconds)} in eager" if timing.eager_seconds else ""
        facts += [
            ["Ran", f"{timing.status}, {shown.row.executor} executor, {shown.timings.hardware}"],
            [
                "Time",
                f"{tables.duration(timing.seconds)}{against}, {shown.timings.provenance}" if timing.seconds else "",
            ],
            ["Kernels", tables.kernel_list(timing)],
            ["Bandwidth", f"{timing.bandwidth_share:.0%} of this card's" if timing.bandwidth_share else ""],
            ["Tuning", timing.tuning or ""],
        ]
    by_op = _cuts_by_op(shown)
    costliest = sorted({at for op in ops for at in by_op.get(op, ())})[:MAX_LISTED]
    return {
        "size": f"{counted(len(ops), 'op')}, {counted(primitives, 'primitive')}",
        "views": p.fuser.view_names(p, id),
        "ops": ops,
        "facts": facts,
        "error": timing.error if timing and shown.fell_back(id) else None,
        "cuts": [cut_entry(shown.cuts[at]) for at in costliest],
    }


@remembered
def _cuts_by_op(shown: ShownGraph) -> dict[str, list[int]]:
    """The positions in `shown.cuts` of each op's costliest."""
    found: dict[str, list[int]] = {}
    for at, cut in enumerate(shown.cuts):
        for op in {cut.producer, cut.consumer}:
            if len(own := found.setdefault(op, [])) < MAX_LISTED:
                own.append(at)
    return found


@remembered
def _places(graph: Graph) -> dict[tuple[str, int], int]:
    origins = (graph.origins.get(op.name) for op in graph.ops)
    lines = dict.fromkeys((origin.file, origin.line) for origin in origins if origin)
    return {line: number for number, line in enumerate(lines)}


@remembered
def _savers(graph: Graph) -> set[fx.Node]:
    return set(map(producer, graph.saved))


def _source(graph: Graph, origin: Origin) -> Json:
    places = _places(graph)
    around = _lines_around(origin.source, origin.line)
    lines = [[number, text, places.get((origin.file, number))] for number, text in around]
    return {"place": places[origin.file, origin.line], "title": origin.title, "lines": lines}


@lru_cache(maxsize=1024)
def _lines_around(source: SourceFile, line: int) -> list[tuple[int, str]]:
    own = scope_of(source, line).lines
    numbers = [n for n in range(line - CONTEXT_LINES, line + CONTEXT_LINES + 1) if n == line or n in own]
    return list(zip(numbers, texts_of(source, numbers), strict=True))


def _forward_op(shown: ShownGraph, name: str) -> Json | None:
    source = shown.graph.forward_ops.get(name)
    if source is None:
        return None
    exists = source in shown.forward.graph.origins
    return {"role": "Recomputes" if source == name else "Gradient of", "name": source, "exists": exists}


def _first_few(items: list[str]) -> list[str]:
    return (
        items if len(items) <= MAX_LISTED else [*items[: MAX_LISTED - 1], f"and {len(items) - MAX_LISTED + 1:,} more"]
    )
