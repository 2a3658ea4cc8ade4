"""A partition's code at each level, highlighted and drawn for the canvas's drawer."""

from __future__ import annotations

from explorer.graph.recipe import Recipe
from explorer.primitives.table import PRIMITIVES
from explorer.view.data.overview import Json
from explorer.view.graph.connectors import shorten_edges
from explorer.view.graph.diagram import Box, Diagram, Edge, Node, shortened
from explorer.view.graph.layout import lay_out
from explorer.view.graph.shown import ShownGraph
from explorer.view.graph.svg import draw
from explorer.view.highlight import highlighted

MAX_PRIMITIVES_DRAWN = 150


def code_views(
    shown: ShownGraph, id: int, drawn: dict[str, str | None] | None = None, *, colours_files: bool = True
) -> Json:
    """Each view by its name. `drawn` keeps the pictures of recipes between calls, since layers repeat them.

    colours_files: whether to highlight the views that can be downloaded, which are the long ones.
    """
    drawn, grouping = {} if drawn is None else drawn, shown.grouping
    views: Json = {}
    for name, view in grouping.fuser.code_views(grouping, shown.name, id, shown.own_timings).items():
        language = "text" if view.file and not colours_files else view.language
        entry = {"note": view.note, "html": view.text and highlighted(view.text, language), "file": view.file}
        if view.recipe:
            if view.recipe.key not in drawn:
                drawn[view.recipe.key] = _primitives_svg(view.recipe)
            entry["svg"] = drawn[view.recipe.key]
        views[name] = {key: value for key, value in entry.items() if value or key == "svg"}
    return views


def _primitives_svg(recipe: Recipe) -> str | None:
    if len(recipe.steps) > MAX_PRIMITIVES_DRAWN:
        return None
    nodes = [Node(f"t{n}", "end", f"t{n}", shortened(str(spec))) for n, spec in enumerate(recipe.inputs)]
    edges = []
    for ref, step in recipe.numbered():
        row = PRIMITIVES[step.primitive]
        title, note = f"{ref!r} {step.primitive}", shortened(str(step.spec))
        nodes.append(Node(repr(ref), "op", title, note, classes=("view",) * row.is_view, support=row.op_set))
        edges += [Edge(nodes[source], nodes[ref]) for source in dict.fromkeys(step.refs)]
    for position, ref in enumerate(recipe.outputs):
        nodes.append(Node(f"out{position}", "end", f"output {position}"))
        edges.append(Edge(nodes[ref], nodes[-1]))
    diagram = Diagram(Box("root", "root", children=[*nodes]), edges)
    shorten_edges(diagram)
    layout = lay_out(diagram)
    width, height = layout.width + 4, layout.height + 4
    return (
        f'<svg class="fx-picture" role="img" aria-label="The primitives as a graph" width="{width * 0.9:.0f}" '
        f'viewBox="-2 -2 {width:.0f} {height:.0f}">{draw(diagram, layout, interactive=False)}</svg>'
    )
