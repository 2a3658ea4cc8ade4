"""The places where a script read a value that nobody computed, and whether a branch or a shape rested on it."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals.dynamo import is_scaffolding

_OURS = tuple(str(Path(__file__).parents[2] / folder) for folder in ("capture", "torch_internals", "step", "script"))
_PASSES_IT_ON = ("_tensor.py", "_device.py", "overrides.py", "_ops.py", "_compile.py")  # files of torch's
_TAKE_SIZES = frozenset(
    {"range", "view", "reshape", "split", "narrow", "expand", "repeat", "topk", "pad", "arange", "one_hot"}
    | {prefix + name for prefix in ("", "new_") for name in ("zeros", "ones", "empty", "full", "rand", "randn")}
)
_Function = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)


@dataclass(frozen=True)
class StandIn:
    """A made-up value was read from the card. `use` is "branch", "shape", or "value" if neither rested on it.

    source: the line of the branch or the shape, or else of the read.
    """

    source: str
    use: str

    def __str__(self) -> str:
        return f"{self.source}: a {self.use} that rests on a stand-in"


def stand_ins_here(use: str | None = None) -> list[StandIn]:
    """For the read that is being made. Unless its `use` is known, it is found in the code that reads."""
    stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    places = [place for place in stack if not (place[0].startswith((*_OURS, "<eval_with")) or is_scaffolding(place[0]))]
    reader = next(place for place in places if not (is_torchs(place[0]) and place[0].endswith(_PASSES_IT_ON)))
    shown = next((place for place in places if not is_torchs(place[0])), reader)
    uses = [(reader[1], use)] if use else _uses(*reader) or [(reader[1], "value")]
    return [StandIn(str(Origin.at(shown[0], line if shown == reader else shown[1])), how) for line, how in uses]


@functools.cache
def _uses(file: str, line: int) -> list[tuple[int, str]]:
    """The lines that branch or take a size from what a line reads, or from a variable that it is assigned to."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell may hold more than Python
        return []
    scope = [node for node in ast.walk(tree) if isinstance(node, _Function) and _holds(node, line)][-1]
    tainted: set[str] = set()

    def rests_on_it(expression: ast.AST) -> bool:
        nodes = list(ast.walk(expression))
        return any(_is_read(node, line) or (isinstance(node, ast.expr) and _name(node) in tainted) for node in nodes)

    assignments = [node for node in ast.walk(scope) if isinstance(node, (ast.Assign, ast.AugAssign, ast.NamedExpr))]
    for assignment in sorted(assignments, key=lambda node: (node.lineno < line, node.lineno)):
        if rests_on_it(assignment.value):
            targets = assignment.targets if isinstance(assignment, ast.Assign) else [assignment.target]
            tainted.update(_name(each) for target in targets for each in getattr(target, "elts", [target]))
    tainted.discard("")
    return sorted({(part.lineno, use) for part, use in _deciding(scope) if rests_on_it(part)})


def _deciding(scope: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """Each expression that decides a branch or a shape."""
    for node in ast.walk(scope):
        if isinstance(node, (ast.If, ast.While, ast.IfExp, ast.Assert)):
            yield node.test, "branch"
        elif isinstance(node, ast.comprehension):
            yield from ((test, "branch") for test in node.ifs)
        elif isinstance(node, ast.Slice):
            yield from ((bound, "shape") for bound in (node.lower, node.upper, node.step) if bound)
        elif isinstance(node, ast.Call) and _name(node.func).rpartition(".")[2] in _TAKE_SIZES:
            yield from ((argument, "shape") for argument in node.args)


def _is_read(node: ast.AST, line: int) -> bool:
    if not (isinstance(node, ast.Call) and _holds(node, line)):
        return False
    return getattr(node.func, "attr", _name(node.func)) in ("item", "tolist", "cpu", "to", "float", "int", "bool")


def _holds(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", line))


def _name(node: ast.expr) -> str:
    """`self.best`, or nothing for any other kind of expression."""
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
