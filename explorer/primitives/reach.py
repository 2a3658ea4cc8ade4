"""The part of a backward graph that eager would run when some of forward's outputs get no gradient.

Zeros in their place will not do: times an infinite derivative they give NaN, and a parameter that only those
outputs use would get a gradient of zeros, on which weight decay and momentum then act.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from torch import fx

from explorer.graph.ops import Graph, is_getitem, is_view, kind_name, producer
from explorer.torch_internals.autograd import formula_of

_ZERO_IF_ANY_IS = frozenset(f"aten.{name}" for name in ("mul", "mm", "bmm"))
_ZERO_IF_FIRST_IS = frozenset(f"aten.{name}" for name in ("div", "neg", "sum", "clone", "_to_copy"))
_SUMS = ("aten.add", "aten.sub")


@dataclass(frozen=True)
class Reach:
    kept: frozenset[fx.Node]  # the nodes that run
    zeros: frozenset[fx.Node]  # those that do not, and that a kept one reads as zeros
    absent: frozenset[fx.Node]  # those that stand for no gradient, which as an output is None


def reach_of(graph: Graph, unused: Collection[int]) -> Reach:
    """`unused` are the positions of the inputs whose gradient is None."""
    missing = {graph.inputs[at] for at in unused}
    live = _depending_on(graph, set(graph.inputs[len(graph.saved) :]) - missing)
    entered = {formula_of(node) for node in live if node.op == "call_function"} - {None}
    absent = set(missing)
    for node in graph.nodes[:-1]:
        if node not in live and not absent.isdisjoint(node.all_input_nodes) and _is_absent(node, absent, entered):
            absent.add(node)

    kept: set[fx.Node] = set()
    zeros: set[fx.Node] = set()
    waiting = [node for node in graph.nodes[-1].all_input_nodes if node not in absent]
    waiting += (op for op in graph.ops if op not in absent and op.is_impure(impure_random=False))
    while waiting:
        node = waiting.pop()
        if node in absent and not is_view(producer(node)):  # a view of zeros stays, so that its partition does
            zeros.add(node)
        elif node not in kept:
            kept.add(node)
            waiting += node.all_input_nodes
    return Reach(frozenset(kept), frozenset(zeros), frozenset(absent))


def _depending_on(graph: Graph, found: set[fx.Node]) -> set[fx.Node]:
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _is_absent(node: fx.Node, absent: set[fx.Node], entered: set[int | None]) -> bool:
    """For a node that reads an absent value, and no gradient that is there."""
    kind, formula = kind_name(node), formula_of(node)
    if formula is None and kind in _SUMS:  # two gradients meet, and a custom function may have made one from nothing
        return absent.issuperset(node.all_input_nodes)
    if formula not in entered or is_getitem(node) or is_view(node) or kind in _ZERO_IF_ANY_IS:
        return True
    # Another result of the same op has a gradient. Then a custom function is given zeros, and may do anything.
    if kind in _SUMS:
        return all(isinstance(arg, fx.Node) and arg in absent for arg in node.args)
    return kind in _ZERO_IF_FIRST_IS and node.args[0] in absent
