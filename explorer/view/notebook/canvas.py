"""The anywidget that draws the graph, and the channel between it and Python."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import anywidget
import ipywidgets as widgets
import traitlets

from explorer.view import assets
from explorer.view.data.overview import Json
from explorer.view.notebook.controls import message_of
from explorer.view.notebook.runner import cancel_background_work


class Reply(NamedTuple):
    """The way back to one question of the canvas."""

    channel: Channel
    id: str

    def answer(self, answer: Any) -> None:
        self._send(answer=answer)

    def error(self, text: str) -> None:
        self._send(error=text)

    def progress(self, done: int, total: int, text: str) -> None:
        """Tell the canvas that the answer is on its way."""
        self._send(progress={"share": done / max(total, 1), "text": text})

    def _send(self, **content: Any) -> None:
        self.channel.send({"id": self.id, "serial": self.channel.overview["serial"], **content})


class Later(NamedTuple):
    """In place of an answer that takes long. `start` is given the reply to send it to."""

    start: Callable[[Reply], None]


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
        reply = Reply(self, message["id"])
        try:
            answer = self._respond(message["question"], **message["details"])
            if isinstance(answer, Later):
                answer.start(reply)
            else:
                reply.answer(answer)
        except KeyboardInterrupt:
            cancel_background_work()
            reply.error("The kernel was interrupted before it could answer.")
        except Exception as error:
            reply.error(message_of(error))


class Canvas(anywidget.AnyWidget):
    _esm = assets.script("live.js")
    _css = assets.styles("controls.css")

    channel = traitlets.Instance(Channel).tag(sync=True, **widgets.widget_serialization)
