"""Has backward compute a large value again where min-cut, which sees only eager's coarse ops, would save it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from explorer.capture.runtime.writes import memory_of
from explorer.capture.tracing.joint import add_op, is_gradient_op
from explorer.capture.tracing.restrides import skip_idle_scatters
from explorer.graph.ops import is_getitem, is_view, kind_name, producer, specs_of
from explorer.torch_internals import private_ops

aten = torch.ops.aten
_TRAINING_BATCH_NORMS = {  # where each has its `training` flag
    private_ops.batch_norm_functional.default: 5,
    private_ops.batch_norm.no_stats: 3,
}
_CONVOLUTIONS = {aten.convolution.default: 1, aten.convolution_backward.default: 2}  # where each has its weight
_TIE = "after"
MANY_CLASSES = 1024
MANY_ELEMENTS = 2**20
_LOSS_OPS = ("aten.nll_loss_forward", "aten.nll_loss_backward", "aten._log_softmax_backward_data")
_SMOOTH_GRADIENTS = (aten.silu_backward.default, aten.gelu_backward.default)
_ACTIVATION_GRADIENTS = (  # each has the activation's operand as its second
    *_SMOOTH_GRADIENTS,
    aten.hardtanh_backward.default,
    aten.hardswish_backward.default,
    aten.leaky_relu_backward.default,
    aten.mish_backward.default,
)


def save_less(joint: fx.Graph) -> None:
    """Rewrites and marks a joint graph, so that its split saves fewer bytes for backward."""
    skip_idle_scatters(joint)
    _for_relu(joint)
    _for_extrema(joint)
    _for_logsumexp(joint)
    for node in list(joint.nodes):
        if kind_name(node) in ("aten._log_softmax", "aten._softmax"):
            _for_loss(node)
        elif node.target in _ACTIVATION_GRADIENTS:
            _for_batch_norm(node)
            if node.target in _SMOOTH_GRADIENTS:
                _for_group_norm(node)
        elif node.target is aten.native_group_norm.default and node.all_input_nodes[0].target is aten.clone.default:
            _recomputed(node.all_input_nodes[0])  # on CUDA it copies a channels_last input
    _for_convolutions(joint)
    for node in joint.find_nodes(op="call_function", target=aten.convolution.default):
        _without_bias(node)


def _for_extrema(joint: fx.Graph) -> None:
    """Saves the operand of a maximum or minimum.

    Backward finds a maximum's place by `==`. Computed again, its operand may round otherwise and match nowhere.
    """
    for comparison in filter(is_gradient_op, joint.find_nodes(op="call_function", target=aten.eq.Tensor)):
        compared = _read_from_forward(comparison)
        for result in compared:
            if not _is_pointwise(result):
                for operand in compared.intersection(map(_op_behind, result.all_input_nodes)):
                    operand.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
                    _recomputed(comparison)


def _for_logsumexp(joint: fx.Graph) -> None:
    """Saves a logsumexp's operand if that is a half.

    Backward takes `exp(operand - result)`. Computed again, a large half operand would not be rounded as it was.
    """
    for target in (aten.logsumexp.default, aten.logcumsumexp.default):
        for node in joint.find_nodes(op="call_function", target=target):
            if specs_of(node)[0].dtype.itemsize == 2 and not is_gradient_op(node):
                _op_behind(node.all_input_nodes[0]).meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _read_from_forward(node: fx.Node) -> set[fx.Node]:
    met, waiting = {node}, [node]
    while waiting:
        fresh = set(waiting.pop().all_input_nodes) - met
        met |= fresh
        waiting += filter(is_gradient_op, fresh)
    return {_op_behind(each) for each in met if not is_gradient_op(each)}


def _op_behind(node: fx.Node) -> fx.Node:
    return producer(memory_of(node))


def _for_loss(softmax: fx.Node) -> None:
    """Recomputes a large softmax or log-softmax of which forward keeps only a loss.

    Saving it would be forward's only large write.
    """
    spec, (x, dim, _) = specs_of(softmax)[0], softmax.args
    is_cross_entropy = all(kind_name(user) in _LOSS_OPS for user in softmax.users)
    if spec.shape[-1:] < (MANY_CLASSES,) or not (is_cross_entropy or _is_only_summed(softmax)):
        return
    if spec.numel < MANY_ELEMENTS or "recompute" in softmax.meta:
        if is_cross_entropy:
            _recomputed(softmax)
        return
    # With two numbers saved for each row, backward has no reduction left.
    call = functools.partial(add_op, softmax)
    with softmax.graph.inserting_before(softmax):
        wide = _cast(softmax, x, torch.promote_types(spec.dtype, torch.float32))
        shifted = _recomputed(call(aten.sub.Tensor, wide, most := call(aten.amax.default, wide, [dim], True)))
        total = call(aten.log.default, call(aten.sum.dim_IntList, call(aten.exp.default, shifted), [dim], True))
        again = _recomputed(call(aten.sub.Tensor, shifted, total))
        if kind_name(softmax) == "aten._softmax":
            again = _recomputed(call(aten.exp.default, again))
        again = _cast(softmax, again, spec.dtype)
    if specs_of(again) == [spec]:
        _saved_before(softmax, most, total)
        softmax.replace_all_uses_with(again, lambda user: kind_name(user) != _LOSS_OPS[0])


def _is_only_summed(value: fx.Node) -> bool:
    """Whether forward takes it through pointwise ops to sums and means, and nowhere else."""
    met, waiting = {value}, [value]
    while waiting:
        for user in set(waiting.pop().users) - met:
            if is_gradient_op(user) or kind_name(user) in ("aten.sum", "aten.mean", _LOSS_OPS[0]):
                continue
            if not (is_view(user) or kind_name(user) == "aten._to_copy" or _is_pointwise(user)):
                return False
            met.add(user)
            waiting.append(user)
    return True


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _for_batch_norm(gradient: fx.Node) -> None:
    """Recomputes a large batch norm's result for its activation's gradient."""
    value: Any = gradient.args[1]
    if specs_of(value)[0].numel < MANY_ELEMENTS or is_saved_anyway(value, gradient):
        return
    with gradient.graph.inserting_before(gradient):
        if (again := _batch_norm_again(gradient, value)) is not None:
            again = _cast(gradient, again, specs_of(value)[0].dtype)
    if again is not None and specs_of(again) == specs_of(value):
        gradient.update_arg(1, again)


def _cast(user: fx.Node, value: Any, dtype: torch.dtype) -> Any:
    if value.meta["val"].dtype == dtype:
        return value
    return _recomputed(add_op(user, private_ops.to_copy.default, value, dtype=dtype))


def _for_group_norm(gradient: fx.Node) -> None:
    """Recomputes a group norm's result for its activation's gradient.

    Its backward reads its input anyway, so an activation's operand costs a multiply-add in place of a tensor.
    """
    value: Any = gradient.args[1]
    norm: Any = value.args[0] if is_getitem(value) else value
    if norm.target is not aten.native_group_norm.default or None in norm.args[1:3] or is_saved_anyway(value, gradient):
        return
    statistics, spec = {item.args[1]: item for item in norm.users}, specs_of(value)[0]
    if spec.numel < MANY_ELEMENTS or not {1, 2} <= statistics.keys():
        return
    x, weight, bias, batch, channels, _, groups, _ = norm.args
    activation, wide = min(value.users), torch.promote_types(spec.dtype, torch.float32)
    call = functools.partial(add_op, activation)
    with gradient.graph.inserting_before(activation):
        mean, rstd = (call(aten.unsqueeze.default, statistics[at], 2) for at in (1, 2))
        weight, bias = (call(aten.view.default, each, [groups, -1]) for each in (weight, bias))
        scale = call(aten.mul.Tensor, call(private_ops.to_copy.default, rstd, dtype=wide), weight)
        shift = call(aten.sub.Tensor, bias, call(aten.mul.Tensor, mean, scale))
    call = functools.partial(add_op, gradient)
    with gradient.graph.inserting_before(gradient):
        shape = [batch, channels] + [1] * (len(spec.shape) - 2)
        scaled = _recomputed(call(aten.mul.Tensor, x, call(aten.view.default, scale, shape)))
        again = _recomputed(call(aten.add.Tensor, scaled, call(aten.view.default, shift, shape)))
        again = _cast(gradient, again, spec.dtype)
    if specs_of(again) == [spec]:
        gradient.update_arg(1, again)
        _saved_before(activation, scale, shift)


def _for_convolutions(joint: fx.Graph) -> None:
    """Spells out the copy that a channels_last convolution makes of another operand, in forward and backward.

    That copy is then saved in the operand's place, and joins the kernel that makes it.
    """
    copies: dict[fx.Node, fx.Node] = {}
    for node in list(joint.nodes):
        if node.target not in _CONVOLUTIONS:
            continue
        *operands, weight = node.all_input_nodes[: _CONVOLUTIONS[node.target] + 1]
        if not (_is_channels_last(weight) and _is_on_cuda(weight)):
            continue
        for operand in operands:
            maker = producer(operand)
            is_fused = "group_norm" in str(maker.target) or _is_pointwise(maker)
            if is_fused and not _is_channels_last(operand) and operand.meta["val"].numel() >= MANY_ELEMENTS:
                if operand not in copies:
                    with joint.inserting_before(node):
                        copies[operand] = add_op(node, aten.clone.default, operand, memory_format=torch.channels_last)
                    if node.target is aten.convolution.default:
                        copies[operand].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
                node.replace_input_with(operand, copies[operand])


def _without_bias(convolution: fx.Node) -> None:
    """Splits off a convolution's bias and its gradient, to join their neighbours. cuDNN gives each a kernel."""
    _, weight, bias, *settings = convolution.args
    result = convolution.meta["val"]
    is_cudnns = _is_on_cuda(convolution) and (settings[-1] == 1 or _is_channels_last(convolution))
    if bias is None or not is_cudnns or result.numel() < MANY_ELEMENTS or "recompute" in convolution.meta:
        return
    graph, users = convolution.graph, list(convolution.users)
    with graph.inserting_before(convolution.next):
        spread = add_op(convolution, aten.view.default, bias, [-1] + [1] * (result.ndim - 2))
        total = add_op(convolution, aten.add.Tensor, convolution, spread)
    if specs_of(total) != specs_of(convolution):
        return
    convolution.update_arg(2, None)
    convolution.replace_all_uses_with(total, users.__contains__)
    for backward in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        if backward.args[2] is not weight:
            continue
        for item in [user for user in backward.users if user.args[1] == 2 and user.users]:
            with graph.inserting_before(backward):
                summed = add_op(backward, aten.sum.dim_IntList, backward.args[0], [0, *range(2, result.ndim)])
            item.replace_all_uses_with(summed)
            graph.erase_node(item)
            backward.update_arg(len(backward.args) - 1, [*backward.args[-1][:2], False])
            backward.meta["val"] = (*backward.meta["val"][:2], None)


def _is_on_cuda(node: fx.Node) -> bool:
    return bool(node.meta["val"].is_cuda)


def _is_channels_last(node: fx.Node) -> bool:
    value = node.meta["val"]
    return bool(value.is_contiguous(memory_format=torch.channels_last) and not value.is_contiguous())


def _saved_before(op: fx.Node, *values: fx.Node) -> None:
    """Makes an op of forward's need these values. Min-cut would otherwise compute them in backward."""
    op.update_kwarg(_TIE, values)
    for value in values:
        value.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def untie(module: fx.GraphModule) -> None:
    """Removes the operands that `_saved_before` added, once the graph is split."""
    for node in module.graph.nodes:
        if _TIE in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != _TIE}
    module.recompile()


def _recomputed(node: fx.Node) -> fx.Node:
    node.meta = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0} | node.meta  # a checkpoint's own wins
    return node


def _for_relu(joint: fx.Graph) -> None:
    """Has a relu's backward read only the sign of its result, which gives min-cut something smaller to save."""
    for node in joint.find_nodes(op="call_function", target=aten.threshold_backward.default):
        result = node.all_input_nodes[-1]
        if result.target is not aten.relu.default or node.args[1:] != (result, 0):
            continue
        with joint.inserting_before(node):
            signed = _batch_norm_again(node, result.all_input_nodes[0])
            if signed is None and not is_saved_anyway(result, node):
                signed = add_op(node, aten.ne.Scalar, result, 0)
            if signed is not None and signed.meta["val"].dtype != result.meta["val"].dtype:
                signed = add_op(node, private_ops.to_copy.default, signed, dtype=result.meta["val"].dtype)
        if signed is not None and specs_of(signed) == specs_of(result):
            node.update_arg(1, signed)


def is_saved_anyway(value: fx.Node, apart_from: fx.Node | None = None) -> bool:
    """Whether backward reads a value or a view of it, in an op other than `apart_from`."""
    return any(
        is_gradient_op(user) or (is_view(user) and is_saved_anyway(user, apart_from))
        for user in value.users
        if user is not apart_from
    )


def _batch_norm_again(user: fx.Node, value: fx.Node) -> fx.Node | None:
    """Computes a batch norm's result again, or gives None. Its backward reads its input anyway."""
    norm: Any = value.args[0] if is_getitem(value) else None
    if norm is None or norm.target not in _TRAINING_BATCH_NORMS or not norm.args[_TRAINING_BATCH_NORMS[norm.target]]:
        return None
    x, weight, bias = norm.args[:3]
    statistics = {item.args[1]: item for item in norm.users}
    if not {1, 2} <= statistics.keys() or statistics[1].meta["val"].dtype.itemsize < 4:
        return None  # rounded statistics would give other signs than forward's
    shape = [-1] + [1] * (x.meta["val"].ndim - 2)

    def per_channel(values: fx.Node) -> fx.Node:
        return add_op(user, aten.view.default, values, shape)

    scale = statistics[2] if weight is None else add_op(user, aten.mul.Tensor, statistics[2], weight)
    result = add_op(
        user, aten.mul.Tensor, add_op(user, aten.sub.Tensor, x, per_channel(statistics[1])), per_channel(scale)
    )
    return result if bias is None else add_op(user, aten.add.Tensor, result, per_channel(bias))
