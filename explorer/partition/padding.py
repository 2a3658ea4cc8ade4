"""Which matrix products a plan pads to aligned sizes, and the copies that this takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import fx

from explorer.graph.ops import Graph, kind_name, specs_of
from explorer.graph.spec import TensorSpec
from explorer.partition.rules import Rules, selects

MULTIPLE = 8  # half-precision elements: the 16 bytes that the tensor cores' fastest kernels load at once
MIN_FLOPS = 2**33  # a smaller product gains less than its copies take to launch
# FLOPs for each byte that is copied, from which padding pays. On an H200 an odd size makes a product 5 to 8 times
# slower, and another misaligned one 3 times.
_PAYS_IF_ODD, _PAYS_IF_EVEN = 200, 450
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_TRANSPOSES = ("aten.t", "aten.transpose", "aten.permute")


class Copy(NamedTuple):
    """A matrix with zeros added, up to `shape`. Its dimensions are in memory's order, so its transpose shares it."""

    base: fx.Node
    matrix: TensorSpec
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.matrix.dtype.itemsize


@dataclass(frozen=True)
class Padding:
    """How one product is padded.

    sizes: each that grows, and what it becomes. copies: for each of its two matrices, or None if it is taken as it is.
    made: those copies that no earlier product made. result: as it comes from the padded product.
    """

    sizes: Mapping[int, int]
    copies: tuple[Copy | None, ...]
    made: tuple[Copy, ...]
    result: TensorSpec
    is_result_copied: bool

    @property
    def moved(self) -> list[int]:
        """The bytes that each of its copying kernels reads, and writes again."""
        moved = [copy.nbytes for copy in self.made]
        return [*moved, self.result.nbytes] if self.is_result_copied else moved

    @property
    def traffic(self) -> int:
        """The bytes that its copies add, read and written."""
        return 2 * sum(self.moved)

    @property
    def held_bytes(self) -> int:
        """What it holds beside eager's tensors while it runs."""
        return sum(copy.nbytes for copy in self.copies if copy) + (self.result.nbytes if self.is_result_copied else 0)

    def __str__(self) -> str:
        return " and ".join(f"{size:,} to {padded:,}" for size, padded in self.sizes.items())


def paddings(graph: Graph, rules: Rules | None) -> dict[fx.Node, Padding]:
    """The products that these rules pad."""
    if not (rules and rules.pad and graph.is_compiled):
        return {}
    found, earlier = {}, set[Copy]()
    for op in graph.ops:
        if op.target in _PRODUCTS and not selects(rules.eager, op) and (padding := _padding_of(op)):
            found[op] = replace(padding, made=tuple(copy for copy in padding.made if copy not in earlier))
            earlier.update(padding.made)
    return found


def is_column_major(spec: TensorSpec) -> bool:
    return spec.stride[0] == 1 != spec.stride[1]


def runs_on_tensor_cores(spec: TensorSpec) -> bool:
    return spec.device.type == "cuda" and spec.dtype in (torch.float16, torch.bfloat16)


def _padding_of(op: fx.Node) -> Padding | None:
    """Only a size that runs along memory in one of the three matrices needs padding."""
    *bias, left, right = (arg for arg in op.args if isinstance(arg, fx.Node))
    (a,), (b,), (result,) = specs_of(left), specs_of(right), specs_of(op)
    (m, k), n = a.shape, b.shape[1]
    if not runs_on_tensor_cores(result) or 2 * m * k * n < MIN_FLOPS or any(specs_of(x)[0].shape != (n,) for x in bias):
        return None
    rows = _aligned(m) if is_column_major(a) else m
    inner = k if is_column_major(a) and not is_column_major(b) else _aligned(k)
    columns = _aligned(n)
    sizes = {size: padded for size, padded in ((m, rows), (k, inner), (n, columns)) if size != padded}
    copies = _copy_of(left, (rows, inner)), _copy_of(right, (inner, columns))
    made = tuple(dict.fromkeys(filter(None, copies)))
    padding = Padding(sizes, copies, made, result.changed(shape=(rows, columns)), is_result_copied=columns != n)
    least = _PAYS_IF_ODD if any(size % 2 for size in sizes) else _PAYS_IF_EVEN
    return padding if sizes and 2 * m * k * n >= least * sum(padding.moved) else None


def _aligned(size: int) -> int:
    return size + -size % MULTIPLE


def _copy_of(matrix: fx.Node, shape: tuple[int, int]) -> Copy | None:
    (spec,) = specs_of(matrix)
    if spec.shape == shape:
        return None
    while kind_name(matrix) in _TRANSPOSES and len(specs_of(matrix)[0].shape) == 2:
        matrix = matrix.all_input_nodes[0]
    if is_column_major(spec):
        return Copy(matrix, replace(spec, shape=spec.shape[::-1], stride=spec.stride[::-1]), shape[::-1])
    return Copy(matrix, spec, shape)
