"""Finds in a function's source the branches and shapes that rest on one expression's value."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from typing import NamedTuple

_TAKE_SIZES = frozenset(
    {"range", "view", "reshape", "split", "narrow", "expand", "repeat", "topk", "pad", "arange", "one_hot"}
    | {prefix + name for prefix in ("", "new_") for name in ("zeros", "ones", "empty", "full", "rand", "randn")}
)
_GIVE_NO_VALUE = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "nelement", "len", "nbytes", "itemsize", "element_size", "data_ptr"}
    | {"dtype", "device", "layout", "is_contiguous", "is_floating_point", "is_cuda", "isinstance", "print"}
)
_READS = frozenset({"item", "tolist", "cpu", "to", "float", "int", "bool"})
_KEEP_IT = frozenset({"append", "extend", "add", "update"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Read(NamedTuple):
    """An expression that reads from the card.

    end: the line and column at which it ends, if they are known.
    is_test: Python itself asked whether a tensor is true.
    """

    file: str
    line: int
    end: tuple[int | None, int | None] = (None, None)
    is_test: bool = False


@functools.cache
def uses_of(read: Read) -> tuple[list[tuple[int, str]], bool]:
    """Each line that takes a "branch" or a "shape" from the value, and whether the function returns it."""
    if read.is_test:
        return [(read.line, "branch")], False
    try:
        tree = ast.parse("".join(linecache.getlines(read.file)))
    except SyntaxError:  # a notebook's cell may hold more than Python
        return [], False
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS) and _holds(node, read.line)]
    nodes = list(_within(functions[-1] if functions else tree))
    ending = (node for node in nodes if isinstance(node, ast.expr) and _ends_at(node, read))
    reader = next(reversed(list(ending)), None)  # the innermost
    tainted: set[str] = set()

    def rests_on_it(node: ast.AST) -> bool:
        if node is reader or (isinstance(node, ast.expr) and _name(node) in tainted):
            return True
        return not _gives_no_value(node) and any(map(rests_on_it, ast.iter_child_nodes(node)))

    for target, value in sorted(_assignments(nodes), key=lambda pair: (pair[1].lineno < read.line, pair[1].lineno)):
        if rests_on_it(value):
            tainted.update(filter(None, map(_name, getattr(target, "elts", [target]))))
    uses = {(part.lineno, use) for node in nodes for part, use in _deciding(node) if rests_on_it(part)}
    if reader and _takes_sizes(reader):  # it was given the tensor itself
        uses.add((read.line, "shape"))
    return sorted(uses), any(isinstance(node, ast.Return) and rests_on_it(node) for node in nodes)


def _within(scope: ast.AST) -> Iterator[ast.AST]:
    """Its nodes, outer before inner, without those of the functions that it defines."""
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, _FUNCTIONS):
            yield child
            yield from _within(child)


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target, with what it is given."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    yield from zip(target.elts, node.value.elts, strict=False)
                else:
                    yield target, node.value
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            yield node.target, node.value
        elif isinstance(node, (ast.For, ast.comprehension)):
            counts = _called(node.iter) == "enumerate" and isinstance(node.target, ast.Tuple)
            yield node.target.elts[-1] if counts else node.target, node.iter  # type: ignore[attr-defined]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _KEEP_IT:
            yield from ((node.func.value, argument) for argument in node.args)


def _deciding(node: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """Those of its parts that decide a branch or a shape."""
    if isinstance(node, (ast.If, ast.While, ast.IfExp, ast.Assert)):
        yield node.test, "branch"
    elif isinstance(node, ast.comprehension):
        yield from ((test, "branch") for test in node.ifs)
    elif isinstance(node, ast.Slice):
        yield from ((bound, "shape") for bound in (node.lower, node.upper, node.step) if bound)
    elif isinstance(node, ast.Call) and _takes_sizes(node):
        yield from ((argument, "shape") for argument in node.args)


def _takes_sizes(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return any(isinstance(part, ast.Slice) and (part.lower or part.upper) for part in ast.walk(node.slice))
    return _called(node) in _TAKE_SIZES


def _gives_no_value(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        return isinstance(node.ops[0], (ast.Is, ast.IsNot))
    return (node.attr if isinstance(node, ast.Attribute) else _called(node)) in _GIVE_NO_VALUE


def _called(node: ast.AST) -> str:
    return getattr(node.func, "attr", _name(node.func)) if isinstance(node, ast.Call) else ""


def _ends_at(node: ast.expr, read: Read) -> bool:
    if read.end[1] is None:
        return _called(node) in _READS and _holds(node, read.line)
    return (node.end_lineno, node.end_col_offset) == read.end and not isinstance(node, (ast.Name, ast.Constant))


def _holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or line)


def _name(node: ast.expr) -> str:
    """`self.best` or `logs["loss"]`, or nothing for what cannot be assigned to."""
    return ast.unparse(node) if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) else ""
