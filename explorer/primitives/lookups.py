"""What a lookup means, in torch and in nvFuser.

No kernel can raise, and nvFuser checks no bounds. So a position outside the table reads its first entry and gives NaN.
The error comes from a check beside the kernel: see `checks.py`.
"""

from __future__ import annotations

import enum
import math
from typing import Any

import torch
from torch import Tensor

from explorer.graph.spec import TensorSpec, dtype_name
from explorer.primitives.definition import Code, operand, operand_as, ops


class Positions(enum.Enum):
    """Which positions are valid."""

    FROM_START = "from_start"
    FROM_EITHER_END = "from_either_end"  # a negative one counts from the end
    OWN = "own"  # the decomposition made them, so all are

    def __repr__(self) -> str:
        return self.value


def check(out: TensorSpec, table: TensorSpec, index: TensorSpec, dim: int, size: int, rule: Positions) -> str | None:
    if rule is Positions.OWN or table.dtype.is_floating_point:
        return None
    return (
        f"it looks up {dtype_name(table.dtype)} values, which have no NaN to mark an index out of range; "
        "a table of floats fuses"
    )


def in_torch(name: str, out: TensorSpec, table: Tensor, index: Tensor, dim: int, size: int, rule: Positions) -> Tensor:
    if rule is Positions.FROM_EITHER_END:
        index = torch.where(index < 0, index + size, index)
    is_valid = (index >= 0) & (index < size)
    found: Tensor = getattr(torch, name)(table, dim, torch.where(is_valid, index, 0))
    if rule is Positions.OWN:
        return found
    return torch.where(is_valid if index.ndim == table.ndim else is_valid.view(_along(out, dim)), found, math.nan)


def in_nvfuser(name: str, out: TensorSpec, table: Code, index: Code, dim: int, size: int, rule: Positions) -> Any:
    """Even our own positions are checked, since a kernel's first run can be on memory that holds anything."""
    zero, end = operand(0), operand(size)
    if rule is Positions.FROM_EITHER_END:
        index = ops.where(ops.lt(index, zero), ops.add(index, end), index)
    is_valid = ops.bitwise_and(ops.ge(index, zero), ops.lt(index, end))
    look_up = ops.take_along_axis if name == "gather" else ops.index_select  # nvFuser's own gather never fuses
    found = look_up(table, ops.where(is_valid, index, zero), dim)
    if rule is Positions.OWN:
        return found
    if name != "gather" and len(out.shape) > 1:
        is_valid = ops.broadcast_in_dim(is_valid, _along(out, dim), [dim])
    return ops.where(is_valid, found, operand_as(math.nan, out.dtype))


def _along(out: TensorSpec, dim: int) -> list[int]:
    return [size if axis == dim else 1 for axis, size in enumerate(out.shape)]
