"""Assertions that a GPU makes by itself, so that the host does not wait and a CUDA graph can hold them.

An exported module gets a copy of these functions, so they use nothing of this package.
"""

from __future__ import annotations

import torch

from explorer.torch_internals import assert_async


def assert_index(index: torch.Tensor, size: int, wraps: bool = False, ignored: int | None = None) -> None:
    """Asserts that each index is in range, by a lookup in a table that repeats one byte, which takes one launch."""
    if 0 in index.stride():  # an expanded dimension repeats its values
        shape = [length if step else 1 for length, step in zip(index.shape, index.stride(), strict=True)]
        index = index.as_strided(shape, index.stride())
    if index.dtype != torch.int64:
        index = index.long()
    if ignored is not None:
        index = index * (index != ignored)
    if wraps:
        index.new_empty_strided((size,), (0,), dtype=torch.uint8).take(index)
    else:
        shape = [size, *index.shape[1:]]
        index.new_empty_strided(shape, [0] * len(shape), dtype=torch.uint8).gather(0, index)


def assert_between(values: torch.Tensor, low: float, high: float) -> None:
    """Asserts that each value lies between `low` and `high`. NaN fails."""
    least, greatest = values.aminmax()
    assert_async((least >= low) & (greatest <= high), f"values must lie between {low} and {high}")
