"""Division of whole numbers, which on a CPU is an error for a divisor of zero."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from explorer.graph.ops import kind_name, specs_of

DIVISIONS = ("div", "fmod", "remainder")  # the primitives
_KINDS = ("aten.floor_divide", *(f"aten.{name}" for name in DIVISIONS))


def divisor_of(op: fx.Node) -> Any:
    """The divisor of a division of whole numbers on a CPU, or None. A GPU divides by zero with no error."""
    if kind_name(op) not in _KINDS:
        return None
    result = specs_of(op)[0]
    is_whole = not (result.dtype.is_floating_point or result.dtype.is_complex)
    return op.args[1] if is_whole and result.device.type == "cpu" else None


def without_zeros(divisor: Any) -> Any:
    """A CPU's instruction would end the process, before the check beside the kernel could raise."""
    if not torch.is_tensor(divisor) or not divisor.is_cpu or divisor.is_floating_point() or divisor.is_complex():
        return divisor
    return torch.where(divisor == 0, 1, divisor)
