"""The picture that a reopened notebook shows, where JupyterLab would only say "model not found".

It is an output of its own above the widget's. It stays empty unless the canvas asks for it, which it does only where
controls.css can hide it behind the live widget.
"""

from __future__ import annotations

import base64

from IPython.display import DisplayHandle, display

from explorer.view.notebook.kernel import main_loop

_HTML = """<div class="fx-snapshot">
<style>.jp-OutputArea-child:has(.fx-snapshot) + :not(:has(.fx-widget)) {{ display: none; }}</style>
<p>The widget is not running, and this is a picture of it. Run the cell to use it.</p>
<img alt="The graph and its partitions" src="data:image/svg+xml;base64,{}">
</div>"""


class Snapshots:
    def __init__(self) -> None:
        self._outputs: list[DisplayHandle] = []

    def reserve(self) -> None:
        if main_loop():
            self._outputs.append(display(display_id=True))

    def update(self, svg: str) -> None:
        for output in self._outputs:
            output.update({"text/html": _HTML.format(base64.b64encode(svg.encode()).decode())}, raw=True)
