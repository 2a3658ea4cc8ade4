"""Runs a matrix product on operands that are padded with zeros, and gives its result eager's shape and strides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from explorer.graph.ops import specs_of
from explorer.partition.padding import Padding
from explorer.torch_internals import fastest_entry


def with_zeros(matrix: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """Unlike `F.pad`, it writes each element once."""
    padded, (rows, columns) = matrix.new_empty(shape), matrix.shape
    padded[:rows, :columns] = matrix
    if rows < shape[0]:
        padded[rows:].zero_()
    if columns < shape[1]:
        padded[:rows, columns:].zero_()
    return padded


def padded_product(op: fx.Node, padding: Padding) -> Callable[..., torch.Tensor]:
    """Takes the op's own arguments, but its matrices padded."""
    product, (rows, columns) = fastest_entry(op.target), specs_of(op)[0].shape
    added = padding.result.shape[1] - columns

    def run(*operands: torch.Tensor, **factors: Any) -> torch.Tensor:
        if not padding.is_result_copied:
            return product(*operands, **factors).resize_(rows, columns)  # type: ignore[no-any-return]
        *bias, a, b = operands
        return product(*(F.pad(each, (0, added)) for each in bias), a, b, **factors)[:rows, :columns].contiguous()  # type: ignore[no-any-return]

    return run
