"""Keeps `cache[:, 5] = values` from making a tensor as large as the cache.

A functional graph first copies the values into a new tensor that is laid out like the slice, gaps and all.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from explorer.graph.ops import is_getitem, is_view
from explorer.torch_internals.autograd import returned_values

_PACKED = "packed"


def pack_slice_copies(graph: fx.Graph) -> None:
    """Takes the gaps out of the result of each copy, unless something could tell."""
    returned = returned_values(graph)
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        views = _with_views(copy)
        addresses_memory = any(_addresses(user, view) for view in views for user in view.users)
        if returned.isdisjoint(views) and not addresses_memory:
            with copy.meta["val"].fake_mode:
                copy.meta["val"] = torch.empty_like(copy.meta["val"])
                for view in views[1:]:
                    args: Any = fx.node.map_arg(view.args, lambda node: node.meta["val"])
                    view.meta["val"] = view.target(*args, **view.kwargs)  # type: ignore[operator]
            copy.meta[_PACKED] = True


def is_packed_copy(op: fx.Node) -> bool:
    return _PACKED in op.meta


def packed_copy(target: torch.Tensor, values: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Runs a packed copy. The op's own kernel would clone all of the memory under its target."""
    return torch.empty_like(target).copy_(values, non_blocking)


def _with_views(node: fx.Node) -> list[fx.Node]:
    """A node and all its views, each after what it is a view of."""
    found = [node]
    for value in found:
        found += [user for user in value.users if (is_view(user) or is_getitem(user)) and user.args[0] is value]
    return found


def _addresses(user: fx.Node, value: fx.Node) -> bool:
    """Whether the result of `user` depends on where `value` lies in its memory."""
    name = str(user.target)
    return ("as_strided" in name or name.endswith("_scatter.default")) and user.args[0] is value
