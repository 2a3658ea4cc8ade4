"""The scripts and styles under web/."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

_WEB = Path(__file__).parent / "web"


def read(name: str) -> str:
    return (_WEB / name).read_text(encoding="utf-8")


def script(entry: str) -> str:
    """`entry` and all that it imports, as `npm run build` bundled them."""
    return read(f"bundled/{entry}")


def styles(*more: str) -> str:
    sheets = "graph.css", "marks.css", "app.css", "sequence.css", "budget.css", "memory.css", "source.css"
    return "\n".join(map(read, (*sheets, *more)))


def static_styles() -> str:
    """graph.css in its light colours with no variables, which many SVG readers lack, and under a class of its own."""
    rules = "".join(line for line in read("graph.css").splitlines() if line.startswith(".fx-picture"))
    return re.sub(r"var\(--(.+?)\)", lambda match: colour(match[1]), rules).replace(".fx-picture", ".fx-static")


@cache
def colour(name: str) -> str:
    return re.findall(rf"--{name}: (#\w+);", read("graph.css"))[0]  # type: ignore[no-any-return]
