"""Where a script is at one moment.

No frame is kept. It would keep a finished function's tensors alive, and they would count in the next step's peak.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from explorer.capture.state.code import is_users
from explorer.graph.origin import Origin


class Place(NamedTuple):
    """The line that one running function is at. `call` tells it from other calls of the same code."""

    code: CodeType
    line: int
    call: int
    module: str
    is_users: bool

    @classmethod
    def of(cls, frame: FrameType) -> Place:
        line = frame.f_lineno or 0  # Dynamo's code may have none
        return cls(frame.f_code, line, id(frame), str(frame.f_globals.get("__name__")), is_users(frame))


Stack = Sequence[Place]  # innermost first


def stack_now() -> Stack:
    return [Place.of(frame) for frame, _ in traceback.walk_stack(sys._getframe(1))]


def users_line(stack: Stack) -> Origin | None:
    """The innermost that is not in a library."""
    return next((Origin.at(place.code.co_filename, place.line) for place in stack if place.is_users), None)
