"""Tells that a script's first steps only warm up for a CUDA graph, which it has yet to capture when it is stopped."""

from __future__ import annotations

import linecache
import re

from explorer.graph.origin import Origin
from explorer.script.stack import Stack

WARMS_UP = (
    "This step warms up for the CUDA graph at {line}. A replay of that graph takes little more than the kernel time."
)
_CAPTURES = re.compile(r"^[^#]*(cuda\.graph|\.capture_begin)\(")


def capture_ahead(stack: Stack) -> Origin | None:
    """A line that captures a CUDA graph, further down in one of the user's functions that are running."""
    for place in stack:
        file, lines = place.code.co_filename, place.code.co_lines() if place.is_users else ()
        for line in sorted({line for _, _, line in lines if line and line > place.line}):
            if _CAPTURES.search(linecache.getline(file, line)):
                return Origin.at(file, line)
    return None
