"""Turns a folded outline into a diagram."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from torch import fx

from explorer.explain.cuts import Crossing
from explorer.graph.ops import is_view, kind_name, specs_of, target_name
from explorer.partition.grouping import GroupedGraph
from explorer.partition.rules import counts_as_view
from explorer.primitives.graph import is_view_primitive
from explorer.primitives.support import GENERATED, LIBRARY, NO_KERNEL
from explorer.view.graph.connectors import shorten_edges
from explorer.view.graph.diagram import Box, Diagram, Edge, Node, shortened
from explorer.view.graph.flow import End, Link, OpPiece
from explorer.view.graph.folding import Folding
from explorer.view.graph.outline import Fold, main_ops
from explorer.view.graph.shown import ShownGraph
from explorer.wording import counted, format_bytes, format_seconds, listed

ROLE_NAMES = {
    "input": "An input",
    "parameter": "A parameter or buffer",
    "constant": "A constant",
    "saved": "Saved by forward",
    "output": "An output",
    "gradient": "A gradient",
    "kept": "Saved for backward",
}
MAX_SEPARATE_ENDS = 3  # more than this at one node are drawn as one
MAX_ENDS = 32  # nodes of one role
MAX_STATE_SHOWN = 8
MAX_DETAIL, MAX_ONE_LINE = 26, 20  # characters
NEGLIGIBLE = 0.002  # of the largest cut in the picture


def shows_state_at_first(shown: ShownGraph) -> bool:
    return shown.outline.is_small and sum(end.is_state for end in shown.outline.flow.ends) <= MAX_STATE_SHOWN


def compose(shown: ShownGraph, folding: Folding, shows_state: bool) -> Diagram:
    return _Composer(shown, folding).diagram(shows_state)


def kinds_of(ops: Iterable[fx.Node]) -> str:
    """`layer_norm, add ×2`: what a group is about, so views come last."""
    names = (kind_name(op).removeprefix("aten.").lstrip("_").removeprefix("native_") for op in sorted(ops, key=is_view))
    return _tally(names)


def _tally(names: Iterable[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in Counter(names).items())


def _note(p: GroupedGraph, piece: OpPiece) -> str:
    if piece.op in p.removed:
        return f"({p.removed[piece.op]})"
    if piece.primitives and piece.partition is not None and p.is_recomputed(piece.op, piece.partition):
        return "(recomputed)"
    return "(part)" if _is_part(p, piece) else shortened(spec_text(piece.op))


def _is_part(p: GroupedGraph, piece: OpPiece) -> bool:
    """Whether the piece is only some of its op's primitives."""
    return bool(piece.primitives) and not (p.fuser.repeats_views and is_view(piece.op))


def spec_text(node: fx.Node) -> str:
    specs = specs_of(node)
    return f"{specs[0]}{f' +{len(specs) - 1}' if len(specs) > 1 else ''}" if specs else ""


class _Composer:
    def __init__(self, shown: ShownGraph, folding: Folding) -> None:
        self.shown, self.folding = shown, folding
        self.partitioning = shown.partitioning
        self.nodes: dict[OpPiece | End, Node] = {}

    def diagram(self, shows_state: bool) -> Diagram:
        flow = self.shown.outline.flow
        root = Box("root", "root", children=self._children(self.shown.outline.root, ""))
        links = [
            link
            for link in flow.links
            if shows_state or not any(isinstance(side, End) and side.is_state for side in link[:2])
        ]
        sources, sinks = self._ends([end for end in flow.ends if shows_state or not end.is_state], links)
        root.children = [*sources, *root.children, *sinks] or [Node("empty", "end", "no ops", hint="An empty graph")]
        bundles: dict[tuple[Node, Node], list[Link]] = {}
        for link in links:
            source, target = self.nodes[link.source], self.nodes[link.target]
            if source is not target:
                bundles.setdefault((source, target), []).append(link)
        diagram = Diagram(root, [self._edge(*ends, bundle) for ends, bundle in bundles.items()])
        if not self.shown.outline.is_small:
            _slim(diagram)
        shorten_edges(diagram)
        return diagram

    def _children(self, group: Fold, module: str) -> list[Node | Box]:
        children: list[Node | Box] = []
        for child in self.folding.shown(group):
            if isinstance(child, OpPiece):
                children.append(self._op(child, module))
            elif self.folding.is_open(child):
                children.append(self._box(child, module))
            elif child.kind == "eager":
                children.append(self._op_with_views(child, module))
            else:
                children.append(self._closed(child, module))
        return children

    def _op(self, piece: OpPiece, module: str) -> Node:
        p, op = self.partitioning, piece.op
        support = p.verdicts[op].support
        if support in (GENERATED, LIBRARY):  # one op may have a piece of each
            support = LIBRARY if piece.partition is None else GENERATED
        labels, rules = p.fuser.labels, p.fuser.rules
        place = labels.leftover if piece.partition is None else f"in P{piece.partition}"
        placed = ", ".join(filter(None, [labels.supports[support], place]))
        origin = self.shown.graph.origins.get(op.name)
        has_only_views = piece.primitives and all(map(is_view_primitive, piece.primitives))
        node = self.nodes[piece] = Node(
            piece.key,
            "op",
            shortened(op.name, 30),
            note=_note(p, piece),
            detail=shortened(_tally(n.rpartition(".")[2] for n in piece.primitives)) if _is_part(p, piece) else "",
            hint=f"{op.name}: {target_name(op)}\n{placed}" + (f"\n{origin}" if origin else ""),
            classes=("view",) if has_only_views or (counts_as_view(op, rules) if rules else is_view(op)) else (),
            support=support,
            ops=[op.name],
            partition=piece.partition,
        )
        is_folded = not self.shown.outline.is_small and piece.partition is None and not piece.primitives
        if is_folded and origin and origin.module != module and not is_view(op):  # its module has no box to name it
            node.note, node.detail = "", shortened(_relative(origin.module, module), MAX_DETAIL)
        if op in p.padded:
            node.detail = "padded to " + ", ".join(map(str, p.padded[op].sizes.values()))
        return node

    def _op_with_views(self, group: Fold, module: str) -> Node:
        node = self._op(next(piece for piece in group.pieces if piece.op.name == group.label), module)
        views = [piece.op.name for piece in group.pieces if piece.op.name != group.label]
        node.key, node.kind, node.note = group.key, "eager", f"+ {counted(len(views), 'view')}"
        node.ops += views
        node.hint += f"\nClick to open, with the views {listed(views)}"
        self.nodes.update(dict.fromkeys(group.pieces, node))
        return node

    def _box(self, group: Fold, module: str) -> Box:
        inner = group.label if group.kind == "module" else module
        box = Box(group.key, group.kind, self._title(group, module), children=self._children(group, inner))
        if group.kind == "partition":
            box.title = f"{box.title} · {self._size(group)}"
            box.classes = ("fallback",) if self.shown.fell_back(group.partition) else ()
            box.partition = group.partition
        return box

    def _closed(self, group: Fold, module: str) -> Node:
        ops = list(dict.fromkeys(piece.op for piece in group.pieces))
        ids = sorted({piece.partition for piece in group.pieces if piece.partition is not None})
        fallbacks = sum(map(self.shown.fell_back, ids))
        p, labels = self.partitioning, self.partitioning.fuser.labels
        detail = kinds_of(main_ops(ops))
        if ids and group.partition is None:
            outside = sum(not p.fused_in(op) and p.verdicts[op].support != NO_KERNEL for op in ops)
            detail = f"{counted(len(ids), labels.group)} + {outside:,} {labels.outside}"
            if fallbacks:
                detail += f", ⚠ {fallbacks}"
        elif not ids and labels.leftover:
            detail = f"{labels.leftover}: {detail}"
        title = self._title(group, module)
        node = Node(
            group.key,
            group.kind,
            f"{title} ×{len(group.children)}" if group.kind == "series" else title,
            note=self._size(group),
            detail=detail
            if len(detail) <= MAX_DETAIL
            else f"{detail[:MAX_DETAIL].rpartition(',')[0] or detail[:MAX_DETAIL]} …",
            hint=f"{group.label}: {counted(len(ops), 'op')}\n{detail[:300]}\nClick to open",
            classes=("fallback",) if fallbacks else (),
            mix=Counter(self.partitioning.verdicts[op].support for op in ops),
            ops=[op.name for op in ops],
            partition=group.partition,
            partitions=ids,
        )
        self.nodes.update(dict.fromkeys(group.pieces, node))
        return node

    def _title(self, group: Fold, module: str) -> str:
        if group.kind == "partition":
            return group.label + (" ⚠ fell back" if self.shown.fell_back(group.partition) else "")
        if group.kind == "eager":
            return self.partitioning.fuser.labels.leftover or "with its views"
        return shortened(_relative(group.label, module))

    def _size(self, group: Fold) -> str:
        seconds = self._seconds(group)
        ops = counted(len({piece.op for piece in group.pieces}), "op")
        if not seconds:
            return ops
        return f"{ops} · {format_seconds(seconds)}{'' if group.kind == 'partition' else ' fused'}"

    def _seconds(self, group: Fold) -> float | None:
        if group.kind == "range" and group.partition is not None:  # only a whole partition is timed
            return None
        return sum(self.shown.seconds(id_) or 0 for id_ in {piece.partition for piece in group.pieces}) or None

    def _ends(self, ends: list[End], links: list[Link]) -> tuple[list[Node], list[Node]]:
        """Sources and sinks. Where there are many, those that first touch the same node are drawn as one."""
        first: dict[End, Node] = {}
        for link in links:
            for end, other in (link[:2], link[1::-1]):
                if isinstance(end, End) and isinstance(other, OpPiece):
                    first.setdefault(end, self.nodes[other])
        by_role: dict[str, dict[Node | None, list[End]]] = {}
        for end in ends:
            by_role.setdefault(end.role, {}).setdefault(first.get(end), []).append(end)
        sources: list[Node] = []
        sinks: list[Node] = []
        for role, by_node in by_role.items():
            for bundle in _bundled(list(by_node.values())):
                node = _end_node(bundle)
                self.nodes.update(dict.fromkeys(bundle, node))
                (sinks if role in ("output", "gradient", "kept") else sources).append(node)
        return sources, sinks

    def _edge(self, source: Node, target: Node, links: list[Link]) -> Edge:
        nodes = self.partitioning.primitives.nodes
        cut: dict[tuple[int, str], Crossing] = {}  # by the value and its buffer
        for _, reader, value in links:
            if isinstance(reader, OpPiece):
                for crossing in self.shown.crossings.get((value, reader.op, reader.partition), ()):
                    cut.setdefault((value, crossing.buffer), crossing)
        tensors = [crossing.tensor for crossing in cut.values()]
        crossed = {value for value, _ in cut}
        for value in dict.fromkeys(link.value for link in links):
            if value not in crossed and (nodes[value].step or specs_of(nodes[value].op)):
                tensors.append(str(nodes[value].spec))
        edge = Edge(source, target, hint=listed(tensors))
        if cut:
            nbytes = sum(crossing.nbytes for crossing in cut.values())
            costliest = max(cut.values(), key=lambda crossing: crossing.nbytes)
            edge.classes, edge.cut = ("cut",), (costliest.producer, costliest.consumer)
            edge.label, edge.nbytes = format_bytes(nbytes) if nbytes else "", nbytes
            edge.hint += f"\nA cut: {format_bytes(nbytes)} through memory"
        return edge


def _relative(path: str, module: str) -> str:
    """`path` as seen from inside `module`. A bare number keeps the name of its list."""
    inner = path.removeprefix(f"{module}.") if module else path
    return f"{module.rpartition('.')[2]}.{inner}" if inner != path and inner[:1].isdecimal() else inner


def _slim(diagram: Diagram) -> None:
    """A folded model is wide and short, so long labels take two lines and negligible cuts lose theirs."""
    for node in diagram.nodes:
        if node.partition is None and not node.detail and len(node.title) + len(node.note) > MAX_ONE_LINE:
            node.note, node.detail = "", node.note
    largest = max((edge.nbytes for edge in diagram.edges), default=0)
    for edge in diagram.edges:
        if edge.nbytes < largest * NEGLIGIBLE:
            edge.label = ""


def _bundled(by_node: list[list[End]]) -> list[list[End]]:
    apart = [
        bundle for ends in by_node for bundle in ([ends] if len(ends) > MAX_SEPARATE_ENDS else [[end] for end in ends])
    ]
    if len(apart) <= MAX_ENDS:
        return apart
    step = math.ceil(len(by_node) / MAX_ENDS)
    return [[end for ends in by_node[start : start + step] for end in ends] for start in range(0, len(by_node), step)]


def _end_node(ends: list[End]) -> Node:
    end, *others = ends
    lines = [f"{each.label}: {spec_text(each.value)}".removesuffix(": ") for each in ends[:12]]
    hint = "\n".join([ROLE_NAMES[end.role], *lines, *["…"] * (len(ends) > 12)])
    title = f"saved {end.label}" if end.role == "saved" else end.label
    note = f"+{len(others):,} more" if others else spec_text(end.value)
    return Node(end.key, "end", shortened(title, 32), note=shortened(note), hint=hint)
