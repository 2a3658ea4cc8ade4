"""Two groupings side by side, as HTML with no script: for a notebook's output, and for a page."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from html import escape

from explorer.cost.differences import SIDES, Difference, group_text
from explorer.partition.grouping import Grouping
from explorer.view.export.pictures import pictures_of
from explorer.view.export.svg import to_svg
from explorer.view.graph.diagram import printable
from explorer.view.graph.outline import SMALL_GRAPH

MAX_ROWS, MAX_GROUPS = 100, 12
_LEFT = 'style="text-align: left"'  # inline, since an untrusted notebook drops the style sheet
_STYLE = """
.fx-compare { font: 13px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
.fx-compare table { width: 100%; margin: 8px 0; border-collapse: collapse; table-layout: fixed; font-size: 13px; }
.fx-compare :is(th, td) { padding: 4px 10px 4px 0; vertical-align: top; }
.fx-compare tr { background: none !important; }
.fx-compare tbody { border-top: 1px solid #8886; }
.fx-compare tbody th span { font-weight: 400; }
.fx-compare td div { margin: 2px 0; padding: 1px 6px; border-left: 3px solid #7d8691; font: 12px/1.5 monospace; }
.fx-compare td div.fx-is-fused { border-color: #009e73; background: #009e7318; }
.fx-compare td p { margin: 0 0 3px; opacity: 0.8; }
.fx-compare img { max-width: 100%; }
"""
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title} · Fusion Explorer</title>
</head>
<body style="max-width: 1500px; margin: 14px auto; padding: 0 20px">{body}</body>
</html>
"""


def comparison_html(groupings: Sequence[Grouping], summary: str, found: Sequence[Difference]) -> str:
    heads = _row(
        "th", [_text(f"{side}: {each.name} {each.title}") for side, each in zip(SIDES, groupings, strict=True)]
    )
    rows = "".join(map(_difference, found[:MAX_ROWS]))
    rest = f"<p>The first {MAX_ROWS} of {len(found):,}.</p>" if len(found) > MAX_ROWS else ""
    names = dict.fromkeys(name for each in groupings for name in each.graphs)
    pictures = "".join(f"<tbody>{_row('td', [_picture(each, name) for each in groupings])}</tbody>" for name in names)
    return (
        f'<div class="fx-compare mathjax_ignore tex2jax_ignore"><style>{_STYLE}</style><p><b>{_text(summary)}</b></p>'
        f"<table><thead>{heads}</thead>{rows}</table>{rest}<table>{pictures}</table></div>"
    )


def comparison_page(groupings: Sequence[Grouping], summary: str, found: Sequence[Difference]) -> str:
    title = " and ".join(dict.fromkeys(each.name for each in groupings))
    return _PAGE.format(title=_text(title), body=comparison_html(groupings, summary, found))


def _difference(found: Difference) -> str:
    cells = []
    for groups in found.groups:
        lines = [
            f"<div{' class=fx-is-fused' * (group.kind == 'fused')}>{_text(group_text(group))}</div>"
            for group in groups[:MAX_GROUPS]
        ]
        more = f"<p>and {len(groups) - MAX_GROUPS:,} more</p>" * (len(groups) > MAX_GROUPS)
        cells.append("".join(lines) + more or "<p>nothing</p>")
    cuts = "".join(f"<p>{_text(cut)}</p>" for cut in found.cuts)
    head = f'<tr><th colspan="2" {_LEFT}>{_text(found.place)}<span> · {_text(found.change)}</span></th></tr>'
    return f'<tbody>{head}{_row("td", cells)}<tr><td colspan="2" {_LEFT}>{cuts}</td></tr></tbody>'


def _picture(grouping: Grouping, graph: str) -> str:
    if graph not in grouping.graphs:
        return ""
    svg = to_svg(pictures_of(grouping, graph, len(grouping.graphs[graph].graph.ops) <= SMALL_GRAPH))
    alt = _text(f"The {graph} graph of {grouping.name}")
    return f'<img alt="{alt}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag} {_LEFT}>{cell}</{tag}>' for cell in cells)}</tr>"


def _text(text: str) -> str:
    return escape(printable(text))
