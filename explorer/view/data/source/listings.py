"""The text of the Source view, which no rule and no card changes, ready for JSON."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from explorer.explain.boundary import links, working_ops
from explorer.explain.sequence import reason_of
from explorer.graph.modules import is_within, merged_modules
from explorer.graph.ops import Graph
from explorer.graph.origin import Origin
from explorer.graph.source_file import SourceFile, source_file
from explorer.partition.grouping import Grouping
from explorer.view.data.source.rows import Listing, Row, Rows
from explorer.view.data.source.scopes import Scope, lines_to_show, texts_of
from explorer.view.highlight import highlighted
from explorer.wording import listed

Json = dict[str, Any]
_LONGEST_CALL = 5  # lines


def listings_of(grouping: Grouping, rows: Rows) -> Json:
    """`ops` has each row's ops by graph, and `links` the first two ops that pass data between two rows."""
    graphs = [p.graph for p in grouping.graphs.values()]
    breaks = {(each.origin.file, each.origin.line): reason_of(each) for each in grouping.breaks}
    return {
        "listings": [_listing(listing, rows, breaks) for listing in rows.listings.values()],
        "ops": {graph.name: _ops(graph, rows) for graph in graphs},
        "links": {graph.name: _links(graph, rows) for graph in graphs},
    }


def lone_line(origin: Origin) -> Json:
    """A line to go to, with what it takes to show it if no listing has it."""
    html = highlighted(origin.text(), "python").removesuffix("\n")
    return {"file": origin.file, "line": origin.line, "title": origin.title, "path": _path(origin), "html": html}


def name_of(listing: Listing) -> str:
    if listing.function:
        return listing.function.name
    return next(iter(listing.rows.values())).origin.title if listing.file else "torch's layers"


def layer_name(row: Row) -> str:
    """`gate_proj`, or `0–40` for layers that share a row."""
    return listed(merged_modules(origin.module.rpartition(".")[2] for origin in row.origins))


def _listing(listing: Listing, rows: Rows, breaks: dict[tuple[str, int], str]) -> Json:
    entry = {"id": listing.id, "name": name_of(listing)}
    if listing.file is None:
        return entry | {"rows": [each for row in listing.rows.values() for each in _layer(row, rows)]}
    source, first = rows.sources[listing.file], next(iter(listing.rows.values())).origin
    origins = rows.origins_in(each for row in listing.rows.values() for each in (row, *row.parts.values()))
    return entry | {
        "file": listing.file,
        "title": first.title,
        "path": _path(first),
        "modules": _outermost(map(_caller, origins)),
        "note": _note(source, [row.origin.line for row in listing.rows.values()]),
        "rows": list(_lines(listing, listing.file, rows, breaks)),
    }


def _path(origin: Origin) -> str:
    return origin.path.removesuffix(f":{origin.line}")


def _lines(listing: Listing, file: str, rows: Rows, breaks: dict[tuple[str, int], str]) -> Iterator[Json]:
    """What a line runs, and where it is cut, follows the last line of its statement."""
    marked = {row.origin.line for row in listing.rows.values()}
    if listing.function:
        marked |= {line for line in listing.function.own if (file, line) in breaks}
    scopes = {line: _scope(rows, (file, line), listing.rows.get(line)) for line in sorted(marked)}
    wanted = {line for scope in scopes.values() for line in (*scope.heads, *scope.statement)}
    numbers = lines_to_show(listing.function, wanted) if listing.function else sorted(wanted)
    texts = highlighted("\n".join(texts_of(rows.sources[file], numbers)) + "\n", "python").split("\n")
    ending = defaultdict(list)
    for line, scope in scopes.items():
        ending[scope.statement[-1]].append(line)
    for at, (number, html) in enumerate(zip(numbers, texts, strict=False)):
        if at and number > numbers[at - 1] + 1:
            yield {"kind": "gap"}
        row = listing.rows.get(number)
        yield {"kind": "line", "number": number, "html": html, "id": row and row.id}
        for line in ending[number]:
            if line in listing.rows:
                yield from _parts(listing.rows[line], rows)
            if (file, line) in breaks:
                yield {"kind": "break", "text": breaks[file, line]}


def _scope(rows: Rows, line: tuple[str, int], row: Row | None) -> Scope:
    """A long statement that only calls another listing is cut down to the line of the call."""
    scope = rows.scope(line)
    if row and len(scope.statement) > _LONGEST_CALL and not any(each.origins for each in (row, *row.parts.values())):
        return scope._replace(statement=range(line[1], line[1] + 1))
    return scope


def _parts(row: Row, rows: Rows) -> Iterator[Json]:
    yield {"kind": "cuts", "of": row.id}
    for part in row.parts.values():
        if part.callee:
            yield {"kind": "call", "id": part.id, "text": name_of(part.callee), "callee": part.callee.id}
        else:
            yield from (each | {"line": row.id} for each in _layer(part, rows, layer_name(part)))


def _layer(row: Row, rows: Rows, name: str = "") -> list[Json]:
    modules = list(merged_modules(origin.module for origin in rows.origins_in([row])))
    layer = {"kind": "layer", "id": row.id, "text": name or listed(modules), "layer": row.origin.layer}
    return [layer | {"path": row.origin.path, "modules": modules}, {"kind": "cuts", "of": row.id}]


def _caller(origin: Origin) -> str:
    """The module whose code the line is. One of torch's layers is called by its parent, past any containers."""
    return re.sub(r"(^|\.)\w+(\.[\d*]+)*$", "", origin.module) if origin.layer else origin.module


def _outermost(names: Iterable[str]) -> list[str]:
    """These modules without those inside another, and with repeated layers merged."""
    outermost: list[str] = []
    modules = dict.fromkeys(names)
    for module in sorted(modules, key=lambda module: module.split(".")):
        if not (outermost and is_within(module, outermost[-1])):
            outermost.append(module)
    kept = set(outermost)
    return list(merged_modules(module for module in modules if module in kept))


def _note(source: SourceFile, lines: list[int]) -> str:
    if any(map(source.was_edited, lines)):
        return "This file was edited after Python loaded it, so these lines are left out. Import it again to see them."
    if not any(map(source.text, lines)):
        return "This source cannot be read, so only its line numbers are shown."
    if source_file(source.name).lines != source.lines:
        return "This file has changed since. It is shown as it was captured."
    return ""


def _ops(graph: Graph, rows: Rows) -> dict[int, list[str]]:
    """Those that do a row's work come first."""
    found = defaultdict(list)
    for op in graph.ops:
        if row := rows.row_with(graph, op):
            found[row.id].append(op)
    return {id_: [op.name for op in dict.fromkeys([*working_ops(ops), *ops])] for id_, ops in found.items()}


def _links(graph: Graph, rows: Rows) -> dict[str, list[str]]:
    ops = working_ops(graph.ops)
    found: dict[str, list[str]] = {}
    for pair in links(ops, ops):
        giver, taker = (rows.row_with(graph, op) for op in pair)
        if giver and taker:
            found.setdefault(f"{giver.id} {taker.id}", [op.name for op in pair])
    return found
