"""The scripts and styles under web/, joined into what a page needs."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

_WEB = Path(__file__).parent / "web"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)


def read(name: str) -> str:
    return (_WEB / name).read_text(encoding="utf-8")


def script(entry: str) -> str:
    """One module made of `entry` and all that it imports. They share a scope, so top-level names must differ."""
    names = [entry]
    for name in names:
        names += [found for found in _IMPORT.findall(read(name)) if found not in names]
    return "\n".join(_IMPORT.sub("", read(name)) for name in reversed(names))


def styles(*more: str) -> str:
    return "\n".join(map(read, ("graph.css", "marks.css", "app.css", "sequence.css", *more)))


def static_styles() -> str:
    """graph.css in its light colours with no variables, which many SVG readers lack, and under a class of its own."""
    sheet = read("graph.css")
    colours = dict(reversed(re.findall(r"(--[\w-]+): (#\w+);", sheet)))
    rules = "".join(line for line in sheet.splitlines() if line.startswith(".fx-picture"))
    return re.sub(r"var\((.+?)\)", lambda match: colours[match[1]], rules).replace(".fx-picture", ".fx-static")


@cache
def colour(name: str) -> str:
    return re.findall(rf"--{name}: (#\w+);", read("graph.css"))[0]  # type: ignore[no-any-return]
