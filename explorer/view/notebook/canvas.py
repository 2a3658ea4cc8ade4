"""The anywidget that shows overviews and carries the browser's questions to Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from explorer.errors import ExplorerError
from explorer.view import assets
from explorer.view.data.overview import Json


class Canvas(anywidget.AnyWidget):
    _esm = assets.script("live.js")
    _css = assets.styles("controls.css")

    overview = traitlets.Dict().tag(sync=True)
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


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, ExplorerError) else f"{type(error).__name__}: {error}"
