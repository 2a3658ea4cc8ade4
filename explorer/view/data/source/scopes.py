"""Which function a line lies in, and which lines are shown with it. No other part of a file leaves Python."""

from __future__ import annotations

import ast
import textwrap
import warnings
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from explorer.graph.source_file import SourceFile

_LONGEST_RUN = 4  # of lines with no op, that is shown whole
_MAX_WIDTH = 400


class Function(NamedTuple):
    """`Block.forward`. `own` has its lines, without its docstring and the bodies of what it defines."""

    name: str
    first: int
    own: frozenset[int]
    is_forward: bool  # a module's, and no wrapper that only passes its arguments on


class Scope(NamedTuple):
    """A line's function, which is None at the top level, and the lines of its statement or its lambda.

    heads: the first line of each `if`, `for` or `with` that it lies in, within its function.
    """

    function: Function | None
    statement: range
    heads: tuple[int, ...] = ()
    is_lambda: bool = False

    @property
    def lines(self) -> Collection[int]:
        """All that may be shown on this line's account."""
        return self.function.own if self.function and not self.is_lambda else self.statement


def scope_of(source: SourceFile, line: int) -> Scope:
    alone = Scope(None, range(line, line + 1))
    return _scopes(source).get(line, alone) if source.text(line) else alone


def lines_to_show(function: Function, statements: Collection[int]) -> list[int]:
    """A function's lines, without each long run that has none of `statements`."""
    shown = {function.first, *statements}
    for _, lines in groupby(sorted(function.own), statements.__contains__):
        run = list(lines)
        shown.update(run if len(run) <= _LONGEST_RUN else ())
    return sorted(shown)


def texts_of(source: SourceFile, lines: Collection[int]) -> list[str]:
    """These lines, without the indent that they share."""
    text = "\n".join(source.text(line).expandtabs(4)[:_MAX_WIDTH] for line in lines)
    return textwrap.dedent(text).split("\n")


@lru_cache(maxsize=64)
def _scopes(source: SourceFile) -> dict[int, Scope]:
    try:
        with warnings.catch_warnings(action="ignore"):  # the import has given them
            tree = ast.parse("".join(source.lines))
    except SyntaxError:
        return {}
    # Inner scopes come later, so they win.
    return {line: scope for scope in _scopes_in(tree, None, "", ()) for line in scope.statement}


def _scopes_in(node: ast.AST, function: Function | None, prefix: str, heads: tuple[int, ...]) -> Iterator[Scope]:
    for child in ast.iter_child_nodes(node):
        inner, inner_prefix, inner_heads = function, prefix, heads
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            is_forward = child.name == "forward" and len(child.args.args) > 1
            inner = Function(prefix + child.name, child.lineno, _own_lines(child), is_forward)
            inner_prefix, inner_heads = "", ()
        elif isinstance(child, ast.ClassDef):
            inner_prefix = f"{child.name}."
        elif isinstance(child, ast.stmt):
            inner_heads = (*heads, child.lineno)
        if isinstance(child, ast.stmt):
            yield Scope(inner, _head(child), heads if inner is function else ())
        elif isinstance(child, ast.Lambda):
            yield Scope(function, _span(child), is_lambda=True)
        yield from _scopes_in(child, inner, inner_prefix, inner_heads)


def _own_lines(function: ast.FunctionDef | ast.AsyncFunctionDef) -> frozenset[int]:
    lines = set(_span(function))
    if ast.get_docstring(function):
        lines.difference_update(_span(function.body[0]))
    for node in ast.walk(function):
        if node is not function and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            lines.difference_update(_span(node)[1:])
    return frozenset(lines)


def _head(statement: ast.stmt) -> range:
    """Its lines, without those of the statements inside it."""
    inside = (node.lineno for node in ast.walk(statement) if isinstance(node, ast.stmt) and node is not statement)
    return range(statement.lineno, max(next(inside, _span(statement).stop), statement.lineno + 1))


def _span(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
