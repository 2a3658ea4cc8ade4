"""One HTML file that works with no kernel and no network."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
from html import escape
from string import Template

from explorer.collector import collector_paused
from explorer.explored import Explored
from explorer.files import PathLike
from explorer.partition.grouping import Grouping
from explorer.progress import Progress
from explorer.view import assets
from explorer.view.data.runs import Runs
from explorer.view.export.archive import archive_of
from explorer.view.graph.diagram import printable

FORMAT = 1


@collector_paused()
def page(
    explored: Explored, grouping: Grouping, runs: Runs, gpu: PathLike | None = None, progress: Progress | None = None
) -> str:
    """The page, whose predictions open on `gpu`."""
    archive = archive_of(explored, grouping, runs, gpu, progress)
    data = json.dumps(archive, separators=(",", ":"), check_circular=False).encode()
    script = assets.script("page.js")
    return Template(assets.read("page.html")).substitute(
        title=escape(printable(grouping.name)),
        styles=assets.styles("page.css"),
        format=FORMAT,
        data=base64.b64encode(gzip.compress(data, 4, mtime=0)).decode(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
