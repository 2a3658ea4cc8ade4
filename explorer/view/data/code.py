"""A partition from its primitives down to CUDA, as the views of the canvas's drawer."""

from __future__ import annotations

from functools import lru_cache

import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from explorer.execute.code import code_of
from explorer.execute.peer import kernel_code
from explorer.graph.recipe import Recipe
from explorer.primitives.table import PRIMITIVES
from explorer.results import tables
from explorer.view.data.overview import Json
from explorer.view.graph.connectors import shorten_edges
from explorer.view.graph.diagram import Box, Diagram, Edge, Node, shortened
from explorer.view.graph.layout import lay_out
from explorer.view.graph.shown import ShownGraph
from explorer.view.graph.svg import draw
from explorer.wording import partition_names

MAX_PRIMITIVES_DRAWN = 150


def code_views(shown: ShownGraph, id: int, drawn: dict[str, str | None] | None = None) -> Json:
    """`drawn` keeps the pictures of recipes between calls, since layers repeat them."""
    if shown.partitioning.inductor:
        return _kernel_views(shown, id)
    code, timing = code_of(shown.partitioning, id), shown.measured.get(id)
    drawn = {} if drawn is None else drawn
    if code.recipe.key not in drawn:
        drawn[code.recipe.key] = _primitives_svg(code.recipe)
    stem = f"{shown.name}_p{id}"
    kernels = timing.kernels if timing else ()
    listing = "\n".join(f"{tables.duration(k.seconds):>9}  {k.scheduler or '':<18}{k.name}" for k in kernels)
    cuda = timing.cuda_source if timing else None
    ran = f"This partition ran with the {shown.row.executor} executor on {shown.timings.hardware}. " if (
        shown.row and shown.timings
    ) else ""  # fmt: skip
    return {
        "Primitives": {"svg": drawn[code.recipe.key], "html": _highlighted(code.primitives, "python")},
        "nvFuser": {
            "note": f'plan.inspect({id}, graph="{shown.name}").save("kernel.py") writes it as a module to import.',
            "html": _highlighted(code.definition, "python"),
        },
        "Kernels": {"note": f"{ran}It became these kernels.", "html": _highlighted(listing, "text")}
        if kernels
        else {"note": f"{ran}Kernels are listed after a Run on a GPU."},
        "CUDA": {"html": _highlighted(cuda, "cuda"), "file": f"{stem}.cu"}
        if cuda
        else {"note": f"{ran}CUDA source is shown after a Run in which nvFuser compiled the partition."},
        "Repro": {
            "note": "A script that runs this partition alone.",
            "html": _highlighted((timing and timing.repro) or code.repro, "python"),
            "file": f"repro_{stem}.py",
        },
    }


def _kernel_views(shown: ShownGraph, id: int) -> Json:
    kernel, log = kernel_code(shown.partitioning, id), shown.partitioning.inductor
    if not kernel.source:
        return {kernel.language: {"note": f"Inductor could not generate its source here: {log and log.no_source}"}}
    lexer, suffix = ("python", "py") if kernel.language == "Triton" else ("cpp", "cpp")
    sharers = [launch.partition for launch in shown.partitioning.launches or () if launch.name == kernel.name]
    holds = f" This one function holds the loops of {partition_names(sharers)}." * (lexer == "cpp" and len(sharers) > 1)  # type: ignore[arg-type]
    head, mark, body = kernel.source.rpartition(f"@triton.jit\ndef {kernel.name}")
    cut = f" Its imports and launch settings are in plan.inspect({id}).source." * bool(head)
    note = f"Generated {shown.grouping.title}.{holds}{cut}"
    return {
        kernel.language: {"note": note, "html": _highlighted(mark + body, lexer), "file": f"{kernel.name}.{suffix}"}
    }


@lru_cache(maxsize=128)
def _highlighted(source: str, language: str) -> str:
    formatter = HtmlFormatter(nowrap=True, classprefix="fx-")
    return pygments.highlight(source, get_lexer_by_name(language), formatter)  # type: ignore[no-any-return]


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
