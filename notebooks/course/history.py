"""Tells from the cells that the kernel has run whether the running one is an experiment as it was recorded.

A recording keeps a digest of each cell that made it. The running cell has to be one of those, and so does every cell
that gave it a value, however indirectly.
"""

import ast
import dis
import hashlib
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

from IPython import get_ipython
from IPython.core.inputtransformer2 import TransformerManager

_TIMING_MAGIC = re.compile(r"^%%?time\b *", re.MULTILINE)
_IN_PLACE = re.compile(r"[a-z]\w*_|to|half|bfloat16|float|double|train|eval|apply|load_state_dict|append|insert|pop")
_PRECISION = re.compile(r"set_float32_matmul_precision\('(\w+)'\)")


@dataclass(eq=False)
class _Value:
    """What a global name was bound to."""

    name: str
    changed_in: int | None = None  # the number of the reader's cell that made or altered it
    is_imported: bool = False
    made_from: set["_Value"] = field(default_factory=set)
    looks_up: set[str] = field(default_factory=set)  # the globals that its code reads whenever it is called


def cells_run() -> list[str]:
    """The source of each cell by its number, ending with the running one. Empty where no cell is running."""
    shell, frame = get_ipython(), inspect.currentframe()
    while shell and frame:
        if frame.f_globals is shell.user_global_ns:
            return list(shell.history_manager.input_hist_raw)
        frame = frame.f_back
    return []


def departure(cells: Sequence[str], recordings: Iterable[Sequence[str]]) -> str | None:
    """How the last of `cells` differs from what was recorded, or None. `recordings` has each notebook's digests."""
    trees = [_parsed(source) for source in cells]
    codes = [ast.unparse(tree) for tree in trees]  # so that comments and spacing do not count
    code_of = {digest: code for source, code in zip(cells, codes, strict=True) for digest in _digests(source)}
    notebooks = ([code_of.get(digest) for digest in digests] for digests in recordings)
    recorded = next((notebook for notebook in notebooks if codes[-1] in notebook), None)
    if recorded is None:
        return "this cell has been edited"

    values: dict[str, _Value] = {}
    for number, (tree, code) in enumerate(zip(trees, codes, strict=True)):
        used = _follow(tree, values, changed_in=None if code in recorded else number)
    if changed := sorted((value.changed_in, value.name) for value in used if value.changed_in is not None):
        number = changed[-1][0]
        names = ", ".join(dict.fromkeys(f"`{name}`" for each, name in changed if each == number))
        return f"this cell depends on {names}, from the new or edited cell that ran as [{number}]"

    now, then = _precision(codes), _precision(recorded[: recorded.index(codes[-1]) + 1])
    return None if now == then else f'the precision of float32 products is now `"{now}"`, and was `"{then}"`'


def _digests(source: str) -> list[str]:
    """As `run.digests` makes them. IPython's history drops a last newline."""
    return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in (source, f"{source}\n")]


def _parsed(source: str) -> ast.Module:
    try:
        tree = ast.parse(TransformerManager().transform_cell(_TIMING_MAGIC.sub("", source)))
        _compiled(tree.body)
    except (SyntaxError, ValueError):  # then it did not run either
        return ast.Module([], [])
    return tree


def _compiled(statements: list[ast.stmt]) -> CodeType:
    return compile(ast.Module(statements, []), "cell", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def _follow(cell: ast.Module, values: dict[str, _Value], changed_in: int | None) -> set[_Value]:
    """Brings `values` up to date with a cell, and returns all that the cell depended on."""
    used = set()
    for statement in cell.body:
        code = _compiled([statement])
        reads, binds = _globals_of(code)
        looks_up = {name for inner in _functions_in(code) for name in _globals_of(inner)[0]}
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        sources = _reached(reads if is_definition else reads | looks_up, values)
        used |= sources
        if changed_in is not None:
            for name in _altered_by(statement) & values.keys():
                values[name].changed_in = changed_in
        is_import = isinstance(statement, ast.Import | ast.ImportFrom)
        for name in binds:
            if is_import and (name not in values or values[name].is_imported):
                values[name] = _Value(name, is_imported=True)
            else:
                values[name] = _Value(name, changed_in, is_import, sources, looks_up)
    return used


def _globals_of(code: CodeType) -> tuple[set[str], set[str]]:
    """The names that it reads before it binds them, and those that it binds."""
    reads, binds = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            binds.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL") and instruction.argval not in binds:
            reads.add(instruction.argval)
    return reads, binds


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _functions_in(constant)


def _reached(names: set[str], values: dict[str, _Value]) -> set[_Value]:
    """The values of these names, what they were made from, and what their code would look up now."""
    found, waiting = set(), [values[name] for name in names & values.keys()]
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += [*value.made_from, *(values[name] for name in value.looks_up & values.keys())]
    return found


def _altered_by(node: ast.AST) -> set[str]:
    """The names whose objects it changes, as in `model.head = ...`, `x[0] = 1` and `model.half()`."""
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            return set()
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return _root_of(node)
        case ast.Expr(ast.Call(ast.Attribute(owner, method))) if _IN_PLACE.fullmatch(method):
            return _root_of(owner)
    return {name for child in ast.iter_child_nodes(node) for name in _altered_by(child)}


def _root_of(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _precision(codes: Iterable[str | None]) -> str:
    """What these cells leave torch's switch for TF32 at."""
    return ["highest", *_PRECISION.findall("\n".join(filter(None, codes)))][-1]
