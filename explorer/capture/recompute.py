"""Has backward compute a large value again where min-cut, which sees only eager's coarse ops, would save it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from explorer.graph.ops import is_getitem, is_view, kind_name, specs_of
from explorer.torch_internals import private_ops

aten = torch.ops.aten
_TRAINING_BATCH_NORMS = {  # where each has its `training` flag
    private_ops.batch_norm_functional.default: 5,
    private_ops.batch_norm.no_stats: 3,
}
MANY_CLASSES = 1024
MANY_ELEMENTS = 2**20
_LOSS_OPS = ("aten.nll_loss_forward", "aten.nll_loss_backward", "aten._log_softmax_backward_data")
_SMOOTH_GRADIENTS = (aten.silu_backward.default, aten.gelu_backward.default)


def save_less(joint: fx.Graph) -> None:
    _for_relu(joint)
    for node in list(joint.nodes):
        if kind_name(node) == "aten._log_softmax":
            _for_cross_entropy(node)
        elif node.target in _SMOOTH_GRADIENTS:
            _for_group_norm(node)


def _for_cross_entropy(log_softmax: fx.Node) -> None:
    """The loss reads one number from each row. Saving them all would be its only large write."""
    is_large = specs_of(log_softmax)[0].shape[-1:] >= (MANY_CLASSES,)
    if is_large and all(kind_name(user) in _LOSS_OPS for user in log_softmax.users):
        _recomputed(log_softmax)


def _for_group_norm(gradient: fx.Node) -> None:
    """Its backward reads its input anyway, so an activation's operand costs a multiply-add in place of a tensor."""
    value: Any = gradient.args[1]
    norm: Any = value.args[0] if is_getitem(value) else value
    if norm.target is not aten.native_group_norm.default or None in norm.args[1:3] or is_saved_anyway(value, gradient):
        return
    statistics, spec = {item.args[1]: item for item in norm.users}, specs_of(value)[0]
    if spec.numel < MANY_ELEMENTS or not {1, 2} <= statistics.keys():
        return
    x, weight, bias, batch, channels, _, groups, _ = norm.args
    call, wide = functools.partial(_call, gradient), torch.promote_types(spec.dtype, torch.float32)
    with gradient.graph.inserting_before(gradient):
        mean, rstd = (call(aten.unsqueeze.default, statistics[at], 2) for at in (1, 2))
        weight, bias = (call(aten.view.default, each, [groups, -1]) for each in (weight, bias))
        scale = call(aten.mul.Tensor, call(private_ops.to_copy.default, rstd, dtype=wide), weight)
        shift = call(aten.sub.Tensor, bias, call(aten.mul.Tensor, mean, scale))
        shape = [batch, channels] + [1] * (len(spec.shape) - 2)
        scaled = _recomputed(call(aten.mul.Tensor, x, call(aten.view.default, scale, shape)))
        again = _recomputed(call(aten.add.Tensor, scaled, call(aten.view.default, shift, shape)))
        again = again if wide == spec.dtype else _recomputed(call(private_ops.to_copy.default, again, dtype=spec.dtype))
    if specs_of(again) == [spec]:
        gradient.update_arg(1, again)


def _recomputed(node: fx.Node) -> fx.Node:
    node.meta = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0} | node.meta  # a checkpoint's own wins
    return node


def _for_relu(joint: fx.Graph) -> None:
    """Its backward needs only the sign of its result. Spelling that out gives min-cut something smaller to save."""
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
