"""Diagrams as labelled DOT, for people who want to restyle or lay out the graph themselves."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import graphviz

from explorer.capture.dynamo.breaks import Break
from explorer.view.assets import colour
from explorer.view.data.summary import legend_of, summary_of
from explorer.view.export.pictures import Picture, break_lines, in_sequence
from explorer.view.graph.diagram import Box, Diagram, Node, printable
from explorer.view.graph.layout import SAFE_RANKING, run_graphviz
from explorer.view.graph.shown import ShownGraph
from explorer.view.graph.svg import GLYPHS

_BREAK_COLUMNS = 70


class Digraph(graphviz.Digraph):
    """Shows itself in a notebook with no `dot` program installed."""

    def _repr_image_svg_xml(self) -> str:
        return run_graphviz(self.source, "svg")


def to_dot(pictures: Sequence[Picture]) -> Digraph:
    first = pictures[0][0]
    font = {"fontname": "monospace", "fontsize": "11"}
    legend = "   ".join(f"{glyph} {words}" for _, glyph, words in legend_of(*(shown for shown, _ in pictures)) if glyph)
    heading = _text(f"{first.grouping.name} {first.grouping.title}", f"{legend}   dashed: view")
    dot = Digraph(
        "plan",
        comment="Fusion Explorer, format 1",
        graph_attr={"label": heading, "labelloc": "t", "ranksep": "0.3", **SAFE_RANKING, **font},
        node_attr={"shape": "box", "style": "rounded,filled", "fillcolor": colour("paper"), "height": "0.3", **font},
        edge_attr={"color": colour("wire"), "arrowsize": "0.6", **font},
    )
    above: list[str] = []
    for number, item in enumerate(in_sequence(pictures)):
        if isinstance(item, Break):
            tops = bottoms = [f"break_{number}"]
            lines = _text(*break_lines(item, _BREAK_COLUMNS))
            dot.node(tops[0], lines, color=colour("alert"), fontcolor=colour("alert"), style="dashed")
        else:
            ends = [_add_graph(dot, *picture) for picture in item]
            tops, bottoms = ([name for each in ends for name in each[side]] for side in (0, 1))
        # No tensor is known to pass along these: they only keep the running order from top to bottom.
        for upper, lower in itertools.product(above, tops):
            dot.edge(upper, lower, style="invis", minlen="2")
        above = bottoms
    return dot


def _add_graph(dot: graphviz.Digraph, shown: ShownGraph, diagram: Diagram) -> tuple[list[str], list[str]]:
    """Returns the names of the nodes that nothing leads to, and of those that lead nowhere."""
    names = {item: f"{shown.name}_n{number}" for number, item in enumerate(diagram.root.walk())}
    part = graphviz.Digraph(f"cluster_{shown.name}")
    summary = (text for name, text in summary_of(shown).items() if text and name != "breaks")
    part.attr(label=_text(*summary), peripheries="0")
    _add_children(part, diagram.root, names)
    for edge in diagram.edges:
        style = {"color": colour("ink"), "label": _text(f" {edge.label}")} if edge.cut else {}
        part.edge(names[edge.source], names[edge.target], **style)
    dot.subgraph(part)
    fed, feeding = {edge.target for edge in diagram.edges}, {edge.source for edge in diagram.edges}
    tops, bottoms = ([names[node] for node in diagram.nodes if node not in inner] for inner in (fed, feeding))
    return tops, bottoms


def _add_children(dot: graphviz.Digraph, box: Box, names: dict[Node | Box, str]) -> None:
    for child in box.children:
        line, fill = ("fused-line", "fused") if child.kind == "partition" else ("wire", "paper")
        if isinstance(child, Box):
            cluster = graphviz.Digraph(f"cluster_{names[child]}")
            cluster.attr(label=_text(child.title), labeljust="l", style="rounded,filled", peripheries="1")
            cluster.attr(color=colour(line), fillcolor=colour(fill))
            _add_children(cluster, child, names)
            dot.subgraph(cluster)
            continue
        title = child.title
        if child.support:
            title, line, fill = f"{GLYPHS[child.support]} {title}", f"{child.support}-line", child.support
        dashes = ",dashed" if "view" in child.classes or child.kind == "connector" else ""
        text = _text(*filter(None, [title, child.note, child.detail]))
        dot.node(names[child], text, color=colour(line), fillcolor=colour(fill), style=f"rounded,filled{dashes}")


def _text(*lines: str) -> str:
    """Graphviz reads backslashes and entities even in a quoted label."""
    escaped = (printable(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
    return graphviz.nohtml("\\n".join(escaped))  # type: ignore[no-any-return]
