"""The tree that a graph folds along: modules, runs of repeated layers, partitions and ranges."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import fx

from explorer.graph.ops import Graph, is_view, kind_name, producer
from explorer.remembered import remembered
from explorer.view.graph.flow import Flow, OpPiece

SMALL_GRAPH = 40  # ops; up to here, modules would only add boxes
MAX_CHILDREN = 64  # so that opening one group never adds more nodes than this
RANGE_LENGTH = 32

Path = tuple[str, ...]


@dataclass(eq=False)
class Fold:
    """`kind` is "root", "module", "series", "partition", "eager" or "range".

    A series holds repeated layers. An eager group is one eager op with the eager views round it.
    """

    key: str
    kind: str
    label: str
    children: list[Fold | OpPiece]
    partition: int | None = None  # the one that all of it lies in
    pieces: list[OpPiece] = field(init=False)

    def __post_init__(self) -> None:
        self.pieces = [piece for child in self.children for piece in pieces_of(child)]


def pieces_of(item: Fold | OpPiece) -> list[OpPiece]:
    return item.pieces if isinstance(item, Fold) else [item]


class Outline:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        graph = flow.partitioning.graph
        self.is_small = len(graph.ops) <= SMALL_GRAPH
        modules, self._shapes = _modules_in(graph, self.is_small)
        self._modules = dict(modules)
        self._windows = _windows(flow)
        self._lift_shared_views()
        units = [(self._home(unit), unit) for unit in self._units()]
        self.root = Fold("root", "root", "", _in_ranges("root", self._children((), units)))
        self.groups = {group.key: group for group in _walk(self.root)}
        self._parents = {child: group for group in self.groups.values() for child in group.children}
        self._pieces: dict[str, list[OpPiece]] = {}
        for piece in flow.pieces:
            self._pieces.setdefault(piece.op.name, []).append(piece)

    def above(self, item: Fold | OpPiece) -> list[Fold]:
        """The groups that hold `item`, innermost first."""
        groups = []
        while item in self._parents:
            item = self._parents[item]
            groups.append(item)
        return groups

    def pieces_named(self, op: str) -> list[OpPiece]:
        return self._pieces.get(op, [])

    def _lift_shared_views(self) -> None:
        """Moves a forward view that backward takes again out to the module that holds all of its readers.

        Every layer may read the first one's view of a mask, and in backward the first layer runs last.
        """
        forward_ops = self.flow.partitioning.graph.forward_ops
        for source, target, _ in reversed(self.flow.links):
            if isinstance(source, OpPiece) and isinstance(target, OpPiece) and is_view(source.op):
                name = source.op.name
                if forward_ops.get(name) == name and name in self._modules:
                    reader = self._modules.get(target.op.name, ())
                    while reader[: len(self._modules[name])] != self._modules[name]:
                        self._modules[name] = self._modules[name][:-1]

    def _units(self) -> list[Fold | OpPiece]:
        """Partitions, and eager ops with their views, in graph order."""
        hosts = {} if self.is_small else _hosts_of_views(self.flow)
        members: dict[int | OpPiece, list[Fold | OpPiece]] = {}
        for piece in self.flow.pieces:
            members.setdefault(hosts.get(piece, piece) if piece.partition is None else piece.partition, []).append(
                piece
            )
        units: list[Fold | OpPiece] = []
        for unit, pieces in members.items():
            if isinstance(unit, int):
                units.append(
                    Fold(f"partition:{unit}", "partition", f"P{unit}", _in_ranges(f"P{unit}", pieces, unit), unit)
                )
            elif len(pieces) > 1:
                units.append(Fold(f"eager:{unit.op.name}", "eager", unit.op.name, _in_ranges(unit.key, pieces)))
            else:
                units.append(unit)
        return units

    def _home(self, unit: Fold | OpPiece) -> Path:
        """The module to draw a unit in: the innermost that has more than half of the ops which say where it runs."""
        ops = main_ops(piece.op for piece in pieces_of(unit))
        if unit.partition is not None:
            ops = self._windows[unit.partition].narrowed(ops)
        paths = [self._modules.get(op.name, ()) for op in ops]
        if len(set(paths)) == 1:
            return paths[0]
        home: Path = ()
        while inner := Counter(p[: len(home) + 1] for p in paths if len(p) > len(home) and p[: len(home)] == home):
            path, count = inner.most_common(1)[0]
            if path[-1].isdecimal():  # one that straddles two layers still belongs among the layers
                count = inner.total()
            if 2 * count <= len(paths):
                break
            home = path
        return home

    def _children(self, path: Path, units: list[tuple[Path, Fold | OpPiece]]) -> list[Fold | OpPiece]:
        slots: dict[str | Fold | OpPiece, list[tuple[Path, Fold | OpPiece]]] = {}
        for home, unit in units:
            slots.setdefault(home[len(path)] if len(home) > len(path) else unit, []).append((home, unit))
        runs = self._runs(path, [name for name in slots if isinstance(name, str)])
        children: list[Fold | OpPiece] = []
        for name, inside in slots.items():
            if not isinstance(name, str):
                children.append(name)
            elif name not in runs:
                module = self._module((*path, name), inside)
                children.append(module.children[0] if len(module.children) == 1 else module)
            elif name == runs[name][0]:
                layers: list[Fold | OpPiece] = [self._module((*path, layer), slots[layer]) for layer in runs[name]]
                children.append(Fold(f"series:{'.'.join((*path, name))}", "series", "", layers))
        return children

    def _module(self, path: Path, units: list[tuple[Path, Fold | OpPiece]]) -> Fold:
        label = ".".join(path)
        return Fold(f"module:{label}", "module", label, _in_ranges(label, self._children(path, units)))

    def _runs(self, path: Path, names: list[str]) -> dict[str, list[str]]:
        """For each numbered module that repeats its neighbour, the whole run in graph order."""
        runs: dict[str, list[str]] = {}
        order = {name: position for position, name in enumerate(names)}
        numbered = enumerate(sorted(filter(str.isdecimal, names), key=int))
        for _, alike in itertools.groupby(numbered, lambda at: (int(at[1]) - at[0], self._shapes[(*path, at[1])])):
            if len(run := sorted((name for _, name in alike), key=order.__getitem__)) > 1:
                runs |= dict.fromkeys(run, run)
        return runs


@remembered
def _modules_in(graph: Graph, is_small: bool) -> tuple[dict[str, Path], dict[Path, frozenset[Path]]]:
    """Each op's module, and what makes layers alike: their submodules, or else their kinds of op."""
    named = ((name, origin.module) for name, origin in graph.origins.items() if origin.module and not is_small)
    modules = {name: tuple(module.split(".")) for name, module in named}
    kinds: dict[Path, set[Path]] = {}
    for op in graph.ops:
        kinds.setdefault(modules.get(op.name, ()), set()).add((kind_name(op),))
    inner: dict[Path, set[Path]] = {}
    for path in kinds:
        for depth in range(len(path)):
            inner.setdefault(path[:depth], set()).add(path[depth:])
    return modules, {path: frozenset(shape) for path, shape in (kinds | inner).items()}


def main_ops(ops: Iterable[fx.Node]) -> list[fx.Node]:
    """Without the views, unless there is nothing else."""
    ops = list(ops)
    return [op for op in ops if not is_view(op)] or ops


@dataclass
class _Window:
    """When a partition can run: after the last op that it waits for, and before the first that waits for it."""

    after: list[fx.Node] = field(default_factory=list)
    before: list[fx.Node] = field(default_factory=list)

    def narrowed(self, ops: list[fx.Node]) -> list[fx.Node]:
        """Those of its ops that the program has in that time. It may recompute many from a module long finished."""
        last, first = max(self.after, default=None), min(self.before, default=None)
        ops = [op for op in ops if last is None or op >= last] or ops
        return [op for op in ops if first is None or op <= first] or ops


def _windows(flow: Flow) -> dict[int, _Window]:
    windows: dict[int, _Window] = defaultdict(_Window)
    for source, target, _ in flow.links:
        if isinstance(source, OpPiece) and isinstance(target, OpPiece) and source.partition != target.partition:
            if target.partition is not None:
                windows[target.partition].after.append(source.op)
            if source.partition is not None:
                windows[source.partition].before.append(target.op)
    return windows


def _hosts_of_views(flow: Flow) -> dict[OpPiece, OpPiece]:
    """An eager view goes with the eager op that it reads, or else with the only one that reads it."""
    eager = {piece.op: piece for piece in flow.pieces if piece.partition is None and not piece.primitives}
    hosts: dict[OpPiece, OpPiece] = {}
    for op, piece in eager.items():
        viewed = eager.get(producer(op.all_input_nodes[0])) if is_view(op) else None
        hosts[piece] = hosts[viewed] if viewed else piece
    readers: dict[OpPiece, set[OpPiece]] = {}
    for source, target, _ in flow.links:
        if (
            isinstance(source, OpPiece)
            and isinstance(target, OpPiece)
            and source in hosts
            and is_view(hosts[source].op)
        ):
            readers.setdefault(hosts[source], set()).add(hosts.get(target, target))
    moves = {}
    for chain, reading in readers.items():
        reader, *others = reading - {chain} or {chain}
        if not others and reader in hosts and not is_view(reader.op):
            moves[chain] = reader
    return {piece: moves.get(host, host) for piece, host in hosts.items()}


def _in_ranges(owner: str, children: list[Fold | OpPiece], partition: int | None = None) -> list[Fold | OpPiece]:
    while len(children) > MAX_CHILDREN:
        ranges: list[Fold | OpPiece] = []
        for start in range(0, len(children), RANGE_LENGTH):
            part = children[start : start + RANGE_LENGTH]
            first, last = pieces_of(part[0])[0].op.name, pieces_of(part[-1])[-1].op.name
            group = Fold(f"range:{owner}:{len(children)}:{start}", "range", f"{first} … {last}", part, partition)
            ranges.append(group if len(part) > 1 else part[0])
        children = ranges
    return children


def _walk(group: Fold) -> Iterator[Fold]:
    yield group
    for child in group.children:
        if isinstance(child, Fold):
            yield from _walk(child)
