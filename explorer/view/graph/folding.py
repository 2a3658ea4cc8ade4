"""Which groups of an outline are open. What is drawn never passes MAX_NODES, so layout never hangs."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from explorer.view.graph.flow import OpPiece
from explorer.view.graph.outline import Fold, Outline

MAX_NODES = 240
OPENING_NODES = 16
LEVELS = 3  # the opening picture; every module open; every partition open too
_MODULES, _EVERYTHING = ("module",), ("module", "partition", "eager", "range")


class Folding:
    def __init__(self, outline: Outline, keys: Iterable[str] = ()) -> None:
        self.outline = outline
        self._open = dict.fromkeys(key for key in keys if key in outline.groups)  # oldest first

    @classmethod
    def at_level(cls, outline: Outline, level: int) -> Folding:
        if outline.is_small:
            return cls(outline, outline.groups)
        folding = cls(outline)
        folding._open_overview()
        if level >= 1:
            folding._open_all(*_MODULES)
        if level >= 2:
            folding._open_all(*_EVERYTHING)
        elif folding.size() == 1:  # one box would say nothing
            folding._open_all("partition", "eager")
        return folding

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(self._open)

    def is_open(self, item: Fold | OpPiece) -> bool:
        return isinstance(item, Fold) and item.key in self._open

    def shown(self, group: Fold) -> Iterator[Fold | OpPiece]:
        """The children of an open group. Neighbouring closed layers come as one series, keyed by the first."""
        for child in group.children:
            if not (isinstance(child, Fold) and child.kind == "series"):
                yield child
                continue
            layers = [layer for layer in child.children if isinstance(layer, Fold)]
            for is_open, alike in itertools.groupby(layers, key=self.is_open):
                run = list(alike)
                if is_open or len(run) == 1:
                    yield from run
                else:
                    yield Fold(run[0].key, "series", _span(run), [*run])

    def leaves(self, group: Fold | None = None) -> Iterator[Fold | OpPiece]:
        """What is drawn as one node."""
        for child in self.shown(group or self.outline.root):
            if isinstance(child, Fold) and self.is_open(child):
                yield from self.leaves(child)
            else:
                yield child

    def size(self) -> int:
        return sum(1 for _ in self.leaves())

    def open(self, key: str) -> None:
        if group := self.outline.groups.get(key):
            self._make_room(self._touch([group, *self.outline.above(group)]))

    def expand(self) -> None:
        """One step more: modules, then partitions, then the later layers. Nothing closes."""
        before = self.keys
        for kinds, every_layer in ((_MODULES, False), (_EVERYTHING, False), (_MODULES, True)):
            if self.keys == before:
                self._open_all(*kinds, every_layer=every_layer)

    def close(self, key: str) -> None:
        self._open.pop(key, None)

    def reveal(self, ops: Iterable[str], *, inside_partitions: bool = True) -> None:
        """Open what hides these ops. Where all do not fit, the first ones win."""
        wanted = Folding(self.outline)
        for op in ops:
            groups = [group for piece in self.outline.pieces_named(op) for group in self.outline.above(piece)]
            if not inside_partitions:
                groups = [group for group in groups if group.partition is None and group.kind != "eager"]
            if all(group.key in wanted._open for group in groups if group.kind not in ("root", "series")):
                continue
            before = dict(wanted._open)
            wanted._touch(groups)
            if before and wanted.size() > MAX_NODES:
                wanted._open = before
                break
        self._make_room(self._touch([self.outline.groups[key] for key in reversed(wanted._open)]))

    def carried_to(self, outline: Outline) -> Folding:
        """The same view of another plan. Partitions are renumbered, so their ops say which stay open."""
        folding = Folding(outline, (key for key in self._open if not key.startswith(("partition:", "range:P"))))
        folding._make_room(set())
        pieces = (leaf for leaf in self.leaves() if isinstance(leaf, OpPiece))
        folding.reveal(piece.op.name for piece in pieces if outline.is_small or piece.partition is not None)
        return folding

    def _touch(self, innermost_first: list[Fold]) -> set[str]:
        keys = [group.key for group in reversed(innermost_first) if group.kind not in ("root", "series")]
        for key in keys:
            self._open.pop(key, None)
            self._open[key] = None
        return set(keys)

    def _make_room(self, kept: set[str]) -> None:
        for key in [key for key in self._open if key not in kept]:
            if self.size() <= MAX_NODES:
                return
            del self._open[key]

    def _open_overview(self) -> None:
        """The modules that hold partitions, while the picture stays small enough to take in at once."""
        for group, is_layer in self._outermost_first():
            if group.kind != "module" or (is_layer and self.size() > 2):
                continue
            if 2 * len(group.pieces) > len(self.outline.root.pieces) and self.size() < OPENING_NODES:
                self._try_opening(group, MAX_NODES)  # most of the model is inside
            elif any(piece.partition is not None for piece in group.pieces):
                self._try_opening(group, OPENING_NODES)

    def _open_all(self, *kinds: str, every_layer: bool = False) -> None:
        for group, _ in self._outermost_first(every_layer):
            if group.kind in kinds:
                self._try_opening(group, MAX_NODES)

    def _try_opening(self, group: Fold, limit: int) -> None:
        self._open[group.key] = None
        if self.size() > limit:
            self.close(group.key)

    def _outermost_first(self, every_layer: bool = False) -> Iterator[tuple[Fold, bool]]:
        """The closed groups as they come into view, and whether each is one of repeated layers.

        Of such layers, the open ones stand for all, or else the first.
        """
        queue = deque([self.outline.root])
        while queue:
            for child in queue.popleft().children:
                groups = child.children if isinstance(child, Fold) and child.kind == "series" else [child]
                for group in groups if every_layer else list(filter(self.is_open, groups)) or groups[:1]:
                    if isinstance(group, Fold) and not self.is_open(group):
                        yield group, group is not child
                    if isinstance(group, Fold) and self.is_open(group):
                        queue.append(group)


def _span(layers: list[Fold]) -> str:
    """`h.1–11`"""
    prefix, dot, _ = layers[0].label.rpartition(".")
    numbers = [int(layer.label.rpartition(".")[2]) for layer in layers]
    return f"{prefix}{dot}{min(numbers)}–{max(numbers)}"
