"""The loop that a running script is in, and its body as a function that Dynamo can trace."""

from __future__ import annotations

import ast
import copy
import functools
import linecache
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from explorer.capture.dynamo.breaks import LOOP_BODY
from explorer.graph.origin import Origin
from explorer.script.stack import Place, Stack


@dataclass(frozen=True)
class Loop:
    code: types.CodeType
    node: ast.For | ast.While

    @classmethod
    def around(cls, first: Stack, second: Stack) -> Loop | None:
        """The innermost loop that holds both moments, unless it is a library's."""
        earlier = {(place.call, place.code): place.line for place in first}
        for place in second:
            line = earlier.get((place.call, place.code))
            if line and (found := [loop for loop in cls._holding(place) if loop.holds(line)]):
                return max(found, key=lambda loop: loop.node.lineno) if place.is_users else None
        return None

    @classmethod
    def is_any_in(cls, stack: Stack) -> bool:
        return any(map(cls._holding, stack))

    @classmethod
    def _holding(cls, place: Place) -> list[Loop]:
        loops = (cls(place.code, node) for node in _loops_in(place.code.co_filename))
        return [loop for loop in loops if loop.node.lineno >= place.code.co_firstlineno and loop.holds(place.line)]

    def holds(self, line: int) -> bool:
        """Whether a line is in the body."""
        return self.node.body[0].lineno <= line <= (self.node.body[-1].end_lineno or 0)

    def spans(self, line: int) -> bool:
        """Whether a line is in the head or the body."""
        return self.node.lineno <= line <= (self.node.body[-1].end_lineno or 0)

    def starts_pass(self, before: int, line: int) -> bool:
        """Whether a pass starts as Python goes from one line to another."""
        is_one_line = self.holds(self.node.lineno)
        return self.holds(line) and (before == line if is_one_line else not self.holds(before))

    def body(self, frame: types.FrameType) -> tuple[Callable[..., Any], dict[str, Any]]:
        """A function with the body's own file and lines, and the frame's variables as its keyword arguments."""
        block = _AsFunction().visit(ast.Module(copy.deepcopy(self.node.body), []))
        statements = _KeepResults(block).visit(block).body
        local = {"_result", *self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars}
        mentioned = {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}
        given = {name: value for name, value in frame.f_locals.items() if name in local & mentioned}
        # Dynamo skips a frame that has no tensor among its locals, as when a script's variables are all global.
        given |= {"_results": [torch.empty(0)], "_result": None}
        mentioned -= {"_results"}
        statements += ast.increment_lineno(ast.parse("return _results"), (self.node.end_lineno or 1) - 1).body
        unset = sorted(local & mentioned - given.keys())
        scopes = [f"global {name}" for name in sorted(mentioned - local)]
        for node in [node for each in statements for node in ast.walk(each)]:
            if isinstance(node, (ast.For, ast.While, ast.Try)) and _can_stand_alone(node.body):
                shared = [*scopes, *(f"nonlocal {name}" for name in sorted(local & mentioned))]
                call = ast.increment_lineno(ast.parse(f"{LOOP_BODY}()"), node.lineno - 1)
                node.body = [_function(f"{LOOP_BODY}()", shared, node.body, node.lineno), *call.body]
        declared = [*scopes, *(f"{name}: object" for name in unset)]
        module = ast.Module([_function(f"{LOOP_BODY}({', '.join(given)})", declared, statements, self.node.lineno)], [])
        compiled = compile(module, self.code.co_filename, "exec", dont_inherit=True)
        code = next(each for each in compiled.co_consts if isinstance(each, types.CodeType))
        return types.FunctionType(code, frame.f_globals, f"the loop at {self}"), given

    def __str__(self) -> str:
        return str(Origin.at(self.code.co_filename, self.node.lineno))


def _function(signature: str, declarations: list[str], body: list[ast.stmt], line: int) -> ast.stmt:
    function: Any = ast.parse(f"def {signature}: {'; '.join([*declarations, 'pass'])}").body[0]
    ast.increment_lineno(function, line - 1)
    function.body += body
    return function  # type: ignore[no-any-return]


def _can_stand_alone(block: list[ast.stmt]) -> bool:
    """Dynamo cannot go on after backward() in a loop or a try block. It can in a function that the block calls."""
    nodes = [node for each in block for node in ast.walk(each)]
    leaves = any(isinstance(node, (ast.Break, ast.Continue, ast.Return)) for node in nodes)
    return not leaves and any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in nodes)


class _AsFunction(ast.NodeTransformer):
    """To go on to the next pass is to return. The loop's own end is passed over, since a whole step is wanted."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.Break, ast.Continue)):
            return ast.copy_location(ast.Pass() if isinstance(node, ast.Break) else ast.Return(None), node)
        if isinstance(node, ast.AnnAssign) and node.value:  # a global takes no annotation
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        return node if isinstance(node, (ast.For, ast.While, ast.FunctionDef)) else self.generic_visit(node)


class _KeepResults(ast.NodeTransformer):
    """Eager computes a result that nothing reads, such as that of a bare `model(x)`. A trace would drop it."""

    def __init__(self, block: ast.AST) -> None:
        names = (node for node in ast.walk(block) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        self._last_read = {name.id: name.lineno for name in sorted(names, key=lambda name: name.lineno)}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            node = ast.fix_missing_locations(
                ast.copy_location(ast.Assign([ast.Name("_result", ast.Store())], node.value), node)
            )
        if not isinstance(node, ast.Assign):
            return node if isinstance(node, ast.FunctionDef) else self.generic_visit(node)
        names = (each for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name))
        stored = (name.id for name in names if isinstance(name.ctx, ast.Store))
        unread = [name for name in stored if self._last_read.get(name, 0) <= node.lineno]
        keeping = ast.parse("; ".join(f"_results.append({name})" for name in unread))
        return [node, *ast.increment_lineno(keeping, node.lineno - 1).body]


@functools.cache
def _loops_in(file: str) -> list[ast.For | ast.While]:
    tree = ast.parse("".join(linecache.getlines(file)))
    return [node for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While))]
