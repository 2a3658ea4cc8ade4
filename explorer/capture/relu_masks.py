"""Relu's backward needs only the sign of its result. Spelling that out gives min-cut something smaller to save."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from explorer.graph.ops import is_getitem, is_view, specs_of
from explorer.torch_internals import private_ops

aten = torch.ops.aten
_TRAINING_BATCH_NORMS = {  # where each has its `training` flag
    private_ops.batch_norm_functional.default: 5,
    private_ops.batch_norm.no_stats: 3,
}


def save_less_for_relu(joint: fx.Graph) -> None:
    for node in joint.find_nodes(op="call_function", target=aten.threshold_backward.default):
        result = node.all_input_nodes[-1]
        if result.target is not aten.relu.default or node.args[1:] != (result, 0):
            continue
        with joint.inserting_before(node):
            signed = _batch_norm_again(node, result.all_input_nodes[0])
            if signed is None and not is_saved_anyway(result, node):
                signed = _call(node, aten.ne.Scalar, result, 0)
            if signed is not None and signed.meta["val"].dtype != result.meta["val"].dtype:
                signed = _call(node, private_ops.to_copy.default, signed, dtype=result.meta["val"].dtype)
        if signed is not None and specs_of(signed) == specs_of(result):
            node.update_arg(1, signed)


def is_saved_anyway(value: fx.Node, apart_from: fx.Node | None = None) -> bool:
    return any(
        user.meta.get("partitioner_tag") == "is_backward" or (is_view(user) and is_saved_anyway(user, apart_from))
        for user in value.users
        if user is not apart_from
    )


def _call(user: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node that counts as part of `user`."""
    node = user.graph.call_function(op, args, kwargs)
    with user.meta["val"].fake_mode:
        value = op(*fx.node.map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
    node.meta = {name: item for name, item in user.meta.items() if name != "tensor_meta"} | {"val": value}
    return node


def _batch_norm_again(user: fx.Node, value: fx.Node) -> fx.Node | None:
    """Batch norm's backward reads its input anyway, so the sign costs a multiply-add in place of a second tensor."""
    norm: Any = value.args[0] if is_getitem(value) else None
    if norm is None or norm.target not in _TRAINING_BATCH_NORMS or not norm.args[_TRAINING_BATCH_NORMS[norm.target]]:
        return None
    x, weight, bias = norm.args[:3]
    statistics = {item.args[1]: item for item in norm.users}
    if not {1, 2} <= statistics.keys() or statistics[1].meta["val"].dtype.itemsize < 4:
        return None  # rounded statistics would give other signs than forward's
    shape = [-1] + [1] * (x.meta["val"].ndim - 2)

    def per_channel(values: fx.Node) -> fx.Node:
        return _call(user, aten.view.default, values, shape)

    scale = statistics[2] if weight is None else _call(user, aten.mul.Tensor, statistics[2], weight)
    result = _call(
        user, aten.mul.Tensor, _call(user, aten.sub.Tensor, x, per_channel(statistics[1])), per_channel(scale)
    )
    return result if bias is None else _call(user, aten.add.Tensor, result, per_channel(bias))
