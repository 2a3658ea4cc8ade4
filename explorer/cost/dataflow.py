"""Follows values through a forward pass. An uncompiled graph also holds their gradients, which are left out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from explorer.graph.ops import GRADIENT_OF, Graph, is_getitem, is_view, kind_name, producer


def name_of(node: fx.Node) -> str:
    """`mul`, for `aten.mul.Tensor` and `aten.mul_.Scalar` alike."""
    return kind_name(node).removeprefix("aten.").rstrip("_") if node.op == "call_function" else ""


def arguments_of(op: fx.Node) -> tuple[Any, ...]:
    """Its positional arguments, whose types the op's schema has settled."""
    return op.args


def passes_on(node: fx.Node) -> bool:
    return is_getitem(node) or is_view(node)


def keeps_values(node: fx.Node) -> bool:
    """Whether it is a view, a cast or a copy."""
    return passes_on(node) or name_of(node) in ("_to_copy", "clone")


def is_gradient(node: fx.Node) -> bool:
    return GRADIENT_OF in producer(node).meta


def users_of(node: fx.Node) -> list[fx.Node]:
    """The forward ops that take a value."""
    return [user for user in node.users if user.op != "output" and not is_gradient(user)]


def source_of(node: fx.Node, through: Callable[[fx.Node], bool] = passes_on) -> fx.Node:
    """What a value comes from, looking back through each op's first operand."""
    while node.op == "call_function" and node.all_input_nodes and through(node):
        node = node.all_input_nodes[0]
    return node


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The ops that read a value or a view of it, and the graph's output node if it is returned."""
    users = (user for user in node.users if not is_gradient(user))
    return [reader for user in users for reader in (readers_of(user) if passes_on(user) else [user])]


def results_of(graph: Graph) -> list[fx.Node]:
    """A forward graph's outputs, but for those that are there only for backward."""
    return [out for out in graph.outputs[: len(graph.outputs) - len(graph.saved)] if isinstance(out, fx.Node)]
