"""One HTML file that works with no kernel and no network."""

from __future__ import annotations

import base64
import functools
import gzip
import hashlib
import json
from html import escape
from string import Template
from typing import TYPE_CHECKING

from explorer.results.timings import Timings
from explorer.view import assets
from explorer.view.export.archive import archive_of
from explorer.view.graph.scene import printable

if TYPE_CHECKING:
    from explorer.plan import Plan

FORMAT = 1


def page(plan: Plan, timings: Timings | None) -> str:
    data = json.dumps(archive_of(plan, timings), separators=(",", ":")).encode()
    script = assets.script("page.js")
    return Template(assets.read("page.html")).substitute(
        title=escape(printable(plan.program.name)),
        styles=assets.styles("page.css"),
        format=FORMAT,
        data=base64.b64encode(gzip.compress(data, 6, mtime=0)).decode(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def timings_of(plan: Plan) -> Timings | None:
    """Those of every benchmarked plan of the program, unless the program changed between the runs."""
    runs = sorted(plan.program._timings.values(), key=lambda run: run is plan._timings)
    comparable = [run for run in runs if run.fingerprint == runs[-1].fingerprint]
    return functools.reduce(Timings.merged, comparable) if comparable else None
