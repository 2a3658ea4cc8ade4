"""Reads the integer expressions and conditions of a kernel's CUDA source. What it cannot follow is unknown."""

from __future__ import annotations

import ast
import functools
import operator
import re
from dataclasses import dataclass

from explorer.execute.nvfuser.safety.integers import Divisions, Sum, Variable, ranging
from explorer.execute.nvfuser.safety.memory import ITEM_BYTES, Buffer

_CAST_OR_SUFFIX = re.compile(r"\((?:nvfuser_index_t|u?int(?:32|64)_t|int|bool)\)|(?<=\d)U?LL\b")
_IN_PYTHON = {"&&": " and ", "||": " or ", "!": " not "}
_OF_CONSTANTS = {ast.BitAnd: operator.and_, ast.LShift: operator.lshift, ast.RShift: operator.rshift}


@dataclass(frozen=True)
class Condition:
    """The sums that are known to be at least 0 where it holds, and where it does not."""

    if_true: tuple[Sum, ...] = ()
    if_false: tuple[Sum, ...] = ()

    def negated(self) -> Condition:
        return Condition(self.if_false, self.if_true)


@dataclass(frozen=True)
class Address:
    """`offset` bytes into a buffer. Adding 1 moves it on by `step` bytes."""

    buffer: Buffer
    offset: Sum
    step: int


Value = Sum | Condition | Address | None
TRUE = Condition((), (Sum(-1),))


class Scope:
    """The names of one launch, with their values so far."""

    def __init__(self, numbers: dict[str, Sum], buffers: dict[str, Buffer]) -> None:
        self.values: dict[str, Value] = {"true": TRUE, "false": TRUE.negated(), **numbers}
        self.buffers, self.divisions = dict(buffers), Divisions()

    def value(self, text: str) -> Value:
        tree = _parsed(text)
        return self._value(tree) if tree else None

    def condition(self, text: str) -> Condition:
        return _as_condition(self.value(text))

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(int(number)):
                return Sum(number)
            case ast.Name(name):
                return self.values.get(name)
            case ast.Attribute(ast.Name(name), "data") if name in self.buffers:
                return Address(self.buffers[name], Sum(), self.buffers[name].item_bytes)
            case ast.Attribute(ast.Name(name), field):
                return self.values.get(f"{name}.{field}")
            case ast.Subscript(ast.Attribute(ast.Name(name), field), ast.Constant(int(at))):
                return self.values.get(f"{name}.{field}[{at}]")
            case ast.UnaryOp(ast.USub(), operand):
                return -value if isinstance(value := self._value(operand), Sum) else None
            case ast.UnaryOp(ast.Not(), operand):
                return _as_condition(self._value(operand)).negated()
            case ast.BoolOp(ast.And(), operands):
                return Condition(tuple(s for each in operands for s in _as_condition(self._value(each)).if_true))
            case ast.BoolOp(ast.Or(), operands):
                return Condition((), tuple(s for each in operands for s in _as_condition(self._value(each)).if_false))
            case ast.Compare(left, [sign], [right]):
                a, b = self._value(left), self._value(right)
                return _compared(sign, a - b) if isinstance(a, Sum) and isinstance(b, Sum) else None
            case ast.BinOp(left, sign, right):
                return self._combined(sign, self._value(left), self._value(right))
            case ast.Call(ast.Name(name), arguments):
                return self._called(name, arguments)
        return None

    def _combined(self, sign: ast.operator, a: Value, b: Value) -> Value:
        if isinstance(a, Address) and isinstance(b, Sum) and isinstance(sign, ast.Add):
            return Address(a.buffer, a.offset + b * a.step, a.step)
        if not (isinstance(a, Sum) and isinstance(b, Sum)):
            return None
        match sign:
            case ast.Add():
                return a + b
            case ast.Sub():
                return a - b
            case ast.Mult() if not (a.terms and b.terms):
                return a * b.constant if a.terms else b * a.constant
            case ast.Div() | ast.Mod() if not b.terms and b.constant > 0:
                return self.divisions.divided(a, b.constant)[isinstance(sign, ast.Mod)]
        if type(sign) in _OF_CONSTANTS and not (a.terms or b.terms):
            return Sum(_OF_CONSTANTS[type(sign)](a.constant, b.constant))
        return None

    def _called(self, name: str, arguments: list[ast.expr]) -> Value:
        match name, arguments:
            case "sizeof", [ast.Name(item)] if item in ITEM_BYTES:
                return Sum(ITEM_BYTES[item])
            case "toSmem", [ast.Name(buffer)] if buffer in self.buffers:
                return Address(self.buffers[buffer], Sum(), 1)
            case "__to_index", [ast.Subscript()]:
                # The lookup's definition keeps this within its table, so only the rest of the address is in doubt.
                return Sum.of(Variable(LOOKED_UP, 0, 0))
        match name, [self._value(argument) for argument in arguments]:
            case "__to_index" | "__to_int32" | "__to_int64", [Sum() as a]:
                return a
            case "ceilDiv", [Sum() as a, Sum() as b]:
                return self._combined(ast.Div(), a + b - 1, b)
            case "alignBufferSize", [Sum(size, terms), Sum(multiple)] if not terms:
                return Sum(-(-size // multiple) * multiple)
            case "max", [Sum() as a, Sum() as b]:
                return ranging(name, max(a.least, b.least), max(a.most, b.most))
            case "min", [Sum() as a, Sum() as b]:
                return ranging(name, min(a.least, b.least), min(a.most, b.most))
        return None


LOOKED_UP = "a looked-up position"


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> ast.expr | None:
    """nvFuser puts brackets round every operation, so C's precedence and Python's agree."""
    text = re.sub(r"&&|\|\||!(?!=)", lambda sign: _IN_PYTHON[sign[0]], _CAST_OR_SUFFIX.sub("", text))
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        return None


def _as_condition(value: Value) -> Condition:
    return value if isinstance(value, Condition) else Condition()


def _compared(sign: ast.cmpop, difference: Sum) -> Condition | None:
    at_least, at_most = Condition((difference,), (-difference - 1,)), Condition((-difference,), (difference - 1,))
    equal = Condition((difference, -difference))
    conditions = {ast.GtE: at_least, ast.LtE: at_most, ast.Eq: equal}
    conditions |= {ast.Lt: at_least.negated(), ast.Gt: at_most.negated(), ast.NotEq: equal.negated()}
    return conditions.get(type(sign))
