"""Writes an nvFuser `FusionDefinition` as Python source. The text that users read is the text that is run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from explorer.primitives.numbers import PYTHON_DTYPES, held_as

NVFUSER_DTYPES = {
    torch.bool: "Bool",
    torch.int32: "Int32",
    torch.int64: "Int",
    torch.float8_e4m3fn: "Float8_e4m3fn",
    torch.float8_e5m2: "Float8_e5m2",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}
# nvFuser's Python API has no types for these. They are computed in int32 and wrapped around after each step.
NARROW_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16})
HALVES = frozenset({torch.float16, torch.bfloat16})


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in HALVES else x


class Code(str):
    """An expression in the definition."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def call(function: str, *args: Any, **kwargs: Any) -> Code:
    listed = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return Code(f"{function}({', '.join(listed)})")


class _Ops:
    def __getattr__(self, name: str) -> Callable[..., Code]:
        return lambda *args, **kwargs: call(f"fd.ops.{name}", *args, **kwargs)


ops = _Ops()


def data_type(dtype: torch.dtype) -> Code:
    return Code(f"DataType.{NVFUSER_DTYPES[torch.int32 if dtype in NARROW_INTEGERS else dtype]}")


def operand(value: Any) -> Any:
    """A tensor as it is, or a Python number at full width."""
    return _scalar(value, PYTHON_DTYPES[type(value)]) if type(value) in PYTHON_DTYPES else value


def operand_as(value: Any, dtype: torch.dtype) -> Any:
    """Like `operand`, where no tensor beside it would keep a number from making the result double."""
    if type(value) not in PYTHON_DTYPES:
        return value
    return _scalar(held_as(value, dtype), torch.float32 if dtype in HALVES else dtype)


def cast(value: Code, dtype: torch.dtype) -> Code:
    value = ops.cast(value, data_type(dtype))
    if dtype not in NARROW_INTEGERS:
        return value
    limits = torch.iinfo(dtype)
    masked = ops.bitwise_and(ops.sub(value, operand(limits.min)), operand(limits.max - limits.min))
    return ops.cast(ops.add(masked, operand(limits.min)), data_type(dtype))


def _scalar(value: Any, dtype: torch.dtype) -> Code:
    has_literal = not isinstance(value, complex) and math.isfinite(value)
    written = value if has_literal else call(type(value).__name__, repr(value))
    return call("fd.define_scalar", written, data_type(dtype))
