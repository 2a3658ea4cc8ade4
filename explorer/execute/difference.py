"""Compares a tensor's numbers with those that were expected. Each caller says how much difference it allows.

A NaN or an infinity matches only its like, in the same place. Integers and bools match only exactly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

_CHUNK = 1 << 22  # elements at a time, so that a comparison needs little memory beside a large tensor


class Gap(NamedTuple):
    """The norm of a difference, and of what was expected. Integers count the elements that differ."""

    distance: float
    scale: float

    @property
    def relative(self) -> float:
        return self.distance / (self.scale or 1)


def gap(actual: torch.Tensor, expected: torch.Tensor) -> Gap:
    """Measures the difference as a whole, in double precision. An unmatched NaN or infinity makes it infinite."""
    if not _is_inexact(expected):
        return Gap(float(count_far(actual, expected)), expected.numel())
    wide = torch.complex128 if expected.is_complex() else torch.float64
    distance = scale = 0.0
    for ours, theirs in _chunks(actual, expected, wide):
        errors = (ours - theirs).masked_fill_(_matches(ours, theirs), 0)
        distance = math.hypot(distance, float(torch.linalg.vector_norm(errors)))
        scale = math.hypot(scale, float(torch.linalg.vector_norm(theirs.masked_fill(~theirs.isfinite(), 0))))
    return Gap(math.inf if math.isnan(distance) else distance, scale)


def count_far(actual: torch.Tensor, expected: torch.Tensor, *, atol: float = 0.0, rtol: float = 0.0) -> int:
    """Counts the elements that are off by more than `atol + rtol * abs(expected)`, in the dtype that both fit."""
    chunks = _chunks(actual, expected, torch.promote_types(actual.dtype, expected.dtype))
    return sum(int((~_matches(ours, theirs, atol, rtol)).count_nonzero()) for ours, theirs in chunks)


def _matches(actual: torch.Tensor, expected: torch.Tensor, atol: float = 0.0, rtol: float = 0.0) -> torch.Tensor:
    if not _is_inexact(expected):
        return actual == expected  # isclose would round large integers to float32
    return torch.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def _chunks(
    actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    split = (tensor.to_dense().flatten().split(_CHUNK) for tensor in (actual, expected))
    for ours, theirs in zip(*split, strict=True):
        yield ours.to(dtype), theirs.to(dtype)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
