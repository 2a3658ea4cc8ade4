"""The rows of the Source view that have ops or time, and which of them each op counts in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from torch import fx

from explorer.cost.eager_side import eager_side
from explorer.cost.lines import line_of
from explorer.cost.traffic import as_eager
from explorer.graph.modules import layer_pattern
from explorer.graph.ops import Graph
from explorer.graph.origin import Origin
from explorer.graph.source_file import source_file
from explorer.partition.grouping import Grouping
from explorer.view.data.source.scopes import Function, Scope, scope_of

_MOST_LAYERS = 24  # on one line; above this, layers of one class share a row
Line = tuple[str, int]


@dataclass(eq=False)
class Row:
    """A line, one of torch's layers that a line runs, or a line's call of another listing.

    origins: those of its own ops. parts: a line's layers and calls, in running order.
    """

    id: int
    origin: Origin
    origins: list[Origin] = field(default_factory=list)
    parts: dict[Hashable, Row] = field(default_factory=dict)
    callee: Listing | None = None
    is_layer: bool = False


@dataclass(eq=False)
class Listing:
    """A function, a file's lines that are in none, or with no `file` the layers of torch's that no user's line runs."""

    id: int
    file: str | None
    function: Function | None
    rows: dict[Hashable, Row] = field(default_factory=dict)  # by line number, or by layer


class Rows:
    """Every listing and row has an id, by which its times are sent. Ids are the same under any of a fuser's rules."""

    WHOLE, NO_LINE = 0, 1

    def __init__(self, grouping: Grouping) -> None:
        self._count = 2
        self.listings: dict[Hashable, Listing] = {}
        self._homes: dict[Hashable, tuple[Row, list[int]]] = {}
        planned = [origin for p in grouping.graphs.values() for origin in _origins(p.graph)]
        in_eager = (origin for p in eager_side(grouping).graphs.values() for origin in _origins(as_eager(p).graph))
        origins = {_key(origin): origin for origin in (*planned, *in_eager)}
        self._planned = set(planned)
        # Inductor traces again later, when a file may have been edited.
        captured = (origin for graph in grouping.step.graphs.values() for origin in graph.origins.values())
        self.sources = {origin.file: origin.source for origin in (*origins.values(), *captured)}
        for file in {file for origin in origins.values() for file, _ in origin.callers} - self.sources.keys():
            if any("def forward(" in text for text in source_file(file).lines):  # the rest of the stack is not parsed
                self.sources[file] = source_file(file)
        own_lines = {(origin.file, origin.line) for origin in origins.values() if not _is_bare_layer(origin)}
        scopes = ((file, self.scope((file, line))) for file, line in own_lines)
        self._functions = {(file, scope.function) for file, scope in scopes if not scope.is_lambda}
        self._parents = {origin.module.rpartition(".")[0] for origin in origins.values()}
        self._layers: dict[Line, set[Hashable]] = defaultdict(set)
        for origin in origins.values():
            if origin.layer:
                self._layers[origin.file, origin.line].add(self._layer_key(origin))
        for key, origin in origins.items():
            self._homes[key] = self._add(origin)

    def row_with(self, graph: Graph, op: fx.Node) -> Row | None:
        return self.row_of(line_of(graph, op))

    def row_of(self, origin: Origin | None) -> Row | None:
        """The row that holds an op of this origin."""
        return self._homes[_key(origin)][0] if origin else None

    def ids_of(self, origin: Origin | None) -> list[int]:
        """Of all that the time of an op of this origin counts in."""
        return self._homes[_key(origin)][1] if origin else [self.WHOLE, self.NO_LINE]

    def origins_in(self, rows: Iterable[Row]) -> list[Origin]:
        """Those of the plan's ops if it has any, since eager's recording may name the modules in another way."""
        origins = [origin for row in rows for origin in row.origins]
        return [origin for origin in origins if origin in self._planned] or origins

    def scope(self, line: Line) -> Scope:
        return scope_of(self.sources[line[0]], line[1])

    def _add(self, origin: Origin) -> tuple[Row, list[int]]:
        if _is_bare_layer(origin):
            listing = self._listing(None, None)
            own = self._row(listing.rows, self._pattern(origin), origin)
            own.is_layer = True
            own.origins.append(origin)
            return own, [self.WHOLE, listing.id, own.id]
        place = origin.file, origin.line
        chain = [self._line(line) for line in (*filter(self._is_listed, origin.callers), place)]
        listing, own = chain[-1]
        ids = {self.WHOLE, listing.id, own.id}
        for (caller, row), (callee, _) in pairwise(chain):
            if callee is not caller:
                call = self._row(row.parts, callee, row.origin)
                call.callee = callee
                ids.add(call.id)
        if origin.layer and len(self._layers[place]) > 1:
            key = self._layer_key(origin) if len(self._layers[place]) <= _MOST_LAYERS else origin.layer
            own = self._row(own.parts, key, origin)
            own.is_layer = True
        own.origins.append(origin)
        return own, [*ids | {own.id}]

    def _pattern(self, origin: Origin) -> str:
        """The same for repeated blocks, which are the numbered layers that hold others."""
        is_block = origin.module in self._parents
        return layer_pattern(f"{origin.module}.")[:-1] if is_block else layer_pattern(origin.module)

    def _layer_key(self, origin: Origin) -> Hashable:
        return self._pattern(origin).rpartition(".")[2], origin.layer

    def _is_listed(self, line: Line) -> bool:
        """Whether its function, or its file's top level, has ops of its own, or it is in a module's forward."""
        if line[0] not in self.sources:
            return False
        function = self.scope(line).function
        return (line[0], function) in self._functions or bool(function and function.is_forward)

    def _line(self, line: Line) -> tuple[Listing, Row]:
        listing = self._listing(line[0], self.scope(line).function if self._is_listed(line) else None)
        return listing, listing.rows.get(line[1]) or self._row(listing.rows, line[1], Origin.at(*line))

    def _listing(self, file: str | None, function: Function | None) -> Listing:
        if (file, function) not in self.listings:
            self.listings[file, function] = Listing(self._next_id(), file, function)
        return self.listings[file, function]

    def _row(self, rows: dict[Hashable, Row], key: Hashable, origin: Origin) -> Row:
        if key not in rows:
            rows[key] = Row(self._next_id(), origin)
        return rows[key]

    def _next_id(self) -> int:
        self._count += 1
        return self._count - 1


def _origins(graph: Graph) -> Iterator[Origin]:
    return (origin for op in graph.ops if (origin := line_of(graph, op)))


def _key(origin: Origin) -> Hashable:
    return origin, origin.callers, origin.layer


def _is_bare_layer(origin: Origin) -> bool:
    return bool(origin.layer) and origin.is_internal
