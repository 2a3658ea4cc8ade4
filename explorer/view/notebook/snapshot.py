"""The picture that a reopened notebook shows, where JupyterLab would only say "model not found".

It is an output of its own above the widget's. It stays empty unless the canvas fills it, which it does only where
controls.css can hide it behind the live widget. Python cannot fill it: a browser forgets display ids when it reloads.
"""

from __future__ import annotations

import base64

from IPython.display import publish_display_data

from explorer.view.notebook.kernel import main_loop

_HTML = """<div class="fx-snapshot">
<style>.jp-OutputArea-child:has(.fx-snapshot) + :not(:has(.fx-widget)) {{ display: none; }}</style>
<p>The widget is not running, and this is a picture of it. Run the cell to use it.</p>
<img alt="The graph and its partitions" src="data:image/svg+xml;base64,{}">
</div>"""


def reserve_snapshot(channel_id: str) -> None:
    """Add the empty output, with the mark by which snapshot.js finds it."""
    if main_loop():
        publish_display_data({}, {"explorer_snapshot": channel_id})


def snapshot_of(svg: str) -> str:
    return _HTML.format(base64.b64encode(svg.encode()).decode())
