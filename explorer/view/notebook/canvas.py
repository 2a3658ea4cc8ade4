"""The anywidget that draws the graph, and the channel between it and Python."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from explorer.view import assets
from explorer.view.data.overview import Json
from explorer.view.notebook.controls import message_of


class Channel(widgets.Widget):
    """A plain widget, because an anywidget that takes over two seconds to start drops every later message."""

    overview = traitlets.Dict().tag(sync=True, to_json=lambda overview, _widget: json.dumps(overview))
    dark = traitlets.Bool(False).tag(sync=True)

    def __init__(self, overview: Json, respond: Callable[..., Any]) -> None:
        super().__init__(overview=overview | {"serial": 0})
        self._respond = respond
        self.on_msg(self._reply)

    def show(self, overview: Json) -> None:
        self.overview = overview | {"serial": self.overview["serial"] + 1}

    def _reply(self, _widget: object, message: Json, _buffers: object) -> None:
        try:
            reply = {"answer": self._respond(message["question"], **message["details"])}
        except Exception as error:
            reply = {"error": message_of(error)}
        self.send({"id": message["id"], "serial": self.overview["serial"], **reply})


class Canvas(anywidget.AnyWidget):
    _esm = assets.script("live.js")
    _css = assets.styles("controls.css")

    channel = traitlets.Instance(Channel).tag(sync=True, **widgets.widget_serialization)
