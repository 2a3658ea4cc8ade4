"""What a Python number becomes beside a tensor."""

from __future__ import annotations

import math
from typing import Any

import torch

from explorer.torch_internals.modes import no_modes

PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def held_as(value: Any, dtype: torch.dtype) -> Any:
    """`value` as a tensor of this dtype would hold it: rounded, or wrapped round."""
    with no_modes():
        own = torch.uint64 if type(value) is int and value >= 2**63 else PYTHON_DTYPES[type(value)]
        return torch.tensor(value, dtype=own, device="cpu").to(dtype).item()


def in_range_of(dtype: torch.dtype, value: Any) -> Any:
    """Each executor has its own way with a number that does not fit. One that fits stays as it was typed."""
    if type(value) not in (int, float) or dtype.is_complex or not math.isfinite(value):
        return value
    if dtype.is_floating_point:
        fits = not value or torch.finfo(dtype).tiny <= abs(value) <= torch.finfo(dtype).max
    elif dtype == torch.bool:
        fits = False
    else:
        fits = type(value) is int and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    return value if fits else held_as(value, dtype)
