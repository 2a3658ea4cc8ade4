"""Scenes as labelled DOT, for people who want to restyle or lay out the graph themselves."""

from __future__ import annotations

from collections.abc import Sequence

import graphviz

from explorer.view.assets import colour
from explorer.view.layout import SAFE_RANKING, run_graphviz
from explorer.view.scene import Box, Node, Scene, printable
from explorer.view.summary import legend_of, summary_of
from explorer.view.survey import Survey
from explorer.view.svg import GLYPHS


class Digraph(graphviz.Digraph):
    """Shows itself in a notebook with no `dot` program installed."""

    def _repr_image_svg_xml(self) -> str:
        return run_graphviz(self.source, "svg")


def to_dot(pictures: Sequence[tuple[Survey, Scene]]) -> Digraph:
    first = pictures[0][0]
    font = {"fontname": "monospace", "fontsize": "11"}
    legend = "   ".join(f"{glyph} {words}" for _, glyph, words in legend_of(first) if glyph)
    heading = _text(f"{first.plan.program.name} under {first.plan.rules!r}", f"{legend}   dashed: view")
    dot = Digraph(
        "plan",
        comment="Fusion Explorer, format 1",
        graph_attr={"label": heading, "labelloc": "t", "ranksep": "0.3", **SAFE_RANKING, **font},
        node_attr={"shape": "box", "style": "rounded,filled", "fillcolor": colour("paper"), "height": "0.3", **font},
        edge_attr={"color": colour("wire"), "arrowsize": "0.6", **font},
    )
    for survey, scene in pictures:
        names = {item: f"{survey.name}_{number}" for number, item in enumerate(scene.root.walk())}
        part = graphviz.Digraph(f"cluster_{survey.name}")
        part.attr(label=_text(*filter(None, summary_of(survey).values())), peripheries="0")
        _add_children(part, scene.root, names)
        for edge in scene.edges:
            style = {"color": colour("ink"), "label": _text(f" {edge.label}")} if edge.cut else {}
            part.edge(names[edge.source], names[edge.target], **style)
        dot.subgraph(part)
    return dot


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
        dashes = ",dashed" if "view" in child.classes or child.kind == "stub" else ""
        text = _text(*filter(None, [title, child.note, child.detail]))
        dot.node(names[child], text, color=colour(line), fillcolor=colour(fill), style=f"rounded,filled{dashes}")


def _text(*lines: str) -> str:
    """Graphviz reads backslashes and entities even in a quoted label."""
    escaped = (printable(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
    return graphviz.nohtml("\\n".join(escaped))  # type: ignore[no-any-return]
