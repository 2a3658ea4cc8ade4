"""The calls that a padded matrix product makes."""

from __future__ import annotations

from dataclasses import replace

from explorer.cost.op_call import OpCall
from explorer.graph.spec import TensorSpec
from explorer.partition.padding import Padding, is_column_major


def padded_calls(product: OpCall, padding: Padding) -> list[OpCall]:
    """The product at its padded sizes, and each copy of an operand or of the result."""
    *bias, a, b = product.args
    matrices = [_grown(spec, copy.shape) if copy else spec for spec, copy in zip((a, b), padding.copies, strict=True)]
    calls = [
        replace(
            product,
            args=(*(each.changed(shape=padding.result.shape[1:]) for each in bias), *matrices),
            result=padding.result,
        )
    ]
    copied = [(copy.matrix.shape, copy.shape) for copy in padding.made]
    if padding.is_result_copied:
        copied.append((product.result.shape, padding.result.shape))
    for shape, padded_shape in copied:
        dense = padding.result.changed(shape=shape)
        inside = replace(dense, stride=dense.changed(shape=padded_shape).stride)
        calls.append(OpCall("aten.clone.default", (inside,), {}, dense, 2 * dense.nbytes))
    return calls


def _grown(matrix: TensorSpec, shape_in_memory: tuple[int, ...]) -> TensorSpec:
    copy = matrix.changed(shape=shape_in_memory)
    return replace(copy, shape=copy.shape[::-1], stride=copy.stride[::-1]) if is_column_major(matrix) else copy
