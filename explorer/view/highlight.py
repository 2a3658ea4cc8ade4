"""Code as HTML."""

from __future__ import annotations

from functools import lru_cache

import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

_FORMATTER = HtmlFormatter(nowrap=True, classprefix="fx-")


@lru_cache(maxsize=128)
def highlighted(source: str, language: str) -> str:
    """Escaped, and with a line for each of its lines."""
    return pygments.highlight(source, get_lexer_by_name(language, stripnl=False), _FORMATTER)  # type: ignore[no-any-return]
