"""Two groupings side by side, as HTML with no script: for a notebook's output, and for a page."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from html import escape

from explorer.cost.change import Change, places_in_words
from explorer.cost.change_text import NOWHERE, WHERE, rest_of
from explorer.cost.differences import SIDES, Difference, group_text
from explorer.cost.line_changes import LineChange, largest
from explorer.cost.line_words import ops_in_words
from explorer.partition.grouping import Grouping
from explorer.view.data.compared import Table
from explorer.view.export.pictures import pictures_of
from explorer.view.export.svg import to_svg
from explorer.view.graph.diagram import printable
from explorer.view.graph.outline import SMALL_GRAPH

MAX_ROWS, MAX_GROUPS, MAX_LINES = 100, 12, 20
_LEFT = 'style="text-align: left"'  # inline, since an untrusted notebook drops the style sheet
_STYLE = """
.fx-compare { font: 13px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
.fx-compare table { width: 100%; margin: 8px 0; border-collapse: collapse; table-layout: fixed; font-size: 13px; }
.fx-compare :is(th, td) { padding: 4px 10px 4px 0; vertical-align: top; }
.fx-compare tr { background: none !important; }
.fx-compare :is(tbody, section) { border-top: 1px solid #8886; }
.fx-compare table.fx-figures { width: auto; table-layout: auto; }
.fx-compare .fx-figures td:not(:last-child) { padding-right: 24px; white-space: nowrap; }
.fx-compare summary { display: list-item; margin-bottom: 6px; cursor: pointer; }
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


def comparison_html(change: Change, tables: Sequence[Table], names_ops: bool) -> str:
    """Without `names_ops`, the ops of each difference are folded away."""
    groupings, found = change.groupings, change.differences
    heads = _row(
        "th", [_text(f"{side}: {each.name} {each.title}") for side, each in zip(SIDES, groupings, strict=True)]
    )
    rows = "".join(_difference(each, names_ops) for each in found[:MAX_ROWS])
    rest = f"<p>The first {MAX_ROWS} of {len(found):,}.</p>" if len(found) > MAX_ROWS else ""
    names = dict.fromkeys(name for each in groupings for name in each.graphs)
    pictures = "".join(f"<tbody>{_row('td', [_picture(each, name) for each in groupings])}</tbody>" for name in names)
    return (
        f'<div class="fx-compare mathjax_ignore tex2jax_ignore"><style>{_STYLE}</style>'
        f"{''.join(map(_totals, tables))}<table><thead>{heads}</thead></table>{_lines(change.lines, names_ops)}"
        f"<p><b>{_text(places_in_words(change))}</b></p>{rows}{rest}<table>{pictures}</table></div>"
    )


def comparison_page(change: Change, tables: Sequence[Table], names_ops: bool) -> str:
    title = " and ".join(dict.fromkeys(each.name for each in change.groupings))
    return _PAGE.format(title=_text(title), body=comparison_html(change, tables, names_ops))


def _totals(table: Table) -> str:
    rows = (_row("td", [_text(cell) for cell in (each.name, each.values, each.change)]) for each in table.totals)
    return f'<p><b>{_text(table.title)}</b></p><table class="fx-figures">{"".join(rows)}</table>'


def _lines(changes: Sequence[LineChange], names_ops: bool) -> str:
    if not changes:
        return f"<p><b>{_text(NOWHERE)}</b></p>"
    shown, rows = largest(changes, MAX_LINES), []
    for each in shown:
        notes = [each.text, *ops_in_words(each.ops if names_ops else {})]
        place = _text(each.place) + "".join(f"<br><code>{_text(note)}</code>" for note in notes if note)
        rows.append(_row("td", [_text(each.total.step), _text(each.total.values), place]))
    rest = f"<p>And {_text(rest_of(changes, shown))}.</p>" if len(changes) > len(shown) else ""
    return f'<p><b>{WHERE}:</b></p><table class="fx-figures">{"".join(rows)}</table>{rest}'


def _difference(found: Difference, is_open: bool) -> str:
    cells = []
    for groups in found.groups:
        lines = [
            f"<div{' class=fx-is-fused' * (group.kind == 'fused')}>{_text(group_text(group))}</div>"
            for group in groups[:MAX_GROUPS]
        ]
        more = f"<p>and {len(groups) - MAX_GROUPS:,} more</p>" * (len(groups) > MAX_GROUPS)
        cells.append("".join(lines) + more or "<p>nothing</p>")
    cuts = "".join(f"<p>{_text(cut)}</p>" for cut in found.cuts)
    return (
        f"<section><p><b>{_text(found.place)}</b> · {_text(found.change)}<br>{_text(found.reason)}</p>"
        f"<details{' open' if is_open else ''}><summary>Ops</summary>"
        f'<table>{_row("td", cells)}<tr><td colspan="2" {_LEFT}>{cuts}</td></tr></table></details></section>'
    )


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
