"""Takes out the copies that autograd makes for an `as_strided` that moves no element.

Pooling a channels_last tensor to one pixel ends in one, so each squeeze-and-excitation gate would launch three more.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from explorer.capture.tracing.joint import add_op, is_gradient_op

aten = torch.ops.aten


def skip_idle_scatters(joint: fx.Graph) -> None:
    """Where a gradient is scattered over all of a tensor in its own order, a view of it serves."""
    for scatter in filter(is_gradient_op, joint.find_nodes(op="call_function", target=aten.as_strided_scatter.default)):
        copy: Any = scatter.args[1]
        if copy.target is not aten.copy.default or not _covers(scatter, gradient := copy.args[1]):
            continue
        for user in list(scatter.users):
            if user.target is aten.as_strided.default and _is_dense(user, scatter.meta["val"].numel()):
                with joint.inserting_before(user):
                    user.replace_all_uses_with(add_op(user, aten.view.default, gradient, user.args[1]))
                joint.erase_node(user)


def _covers(scatter: fx.Node, gradient: fx.Node) -> bool:
    flat, value = scatter.meta["val"], gradient.meta["val"]
    placed = (list(value.shape), list(value.stride()), 0)
    return (
        flat.ndim == 1 and flat.dtype == value.dtype and scatter.args[2:] == placed and _is_dense(gradient, len(flat))
    )


def _is_dense(node: fx.Node, count: int) -> bool:
    value = node.meta["val"]
    return bool(value.is_contiguous() and value.numel() == count)
