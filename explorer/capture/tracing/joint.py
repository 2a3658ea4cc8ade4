"""Tells apart the nodes of AOT Autograd's joint graph, which holds forward and backward before they are split."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

_NO_OPS = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def is_gradient_op(node: fx.Node) -> bool:
    """Whether autograd's backward made the node. A forward op that backward computes again does not count."""
    return node.meta.get("partitioner_tag") == "is_backward"


def is_autograd_no_op(node: fx.Node) -> bool:
    """Whether it is one of the no-ops in which autograd wraps what it saves. They are not the user's."""
    return node.target in _NO_OPS and all(user.op != "output" for user in node.users)


def add_op(user: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node that counts as part of `user`."""
    node = user.graph.call_function(op, args, kwargs)
    with args[0].meta["val"].fake_mode:
        value = op(*fx.node.map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
    node.meta = {name: item for name, item in user.meta.items() if name != "tensor_meta"} | {"val": value}
    return node
