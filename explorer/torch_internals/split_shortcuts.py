"""Spares torch's partitioners, which split a joint graph into forward and backward, work that cannot change the split.

They copy the graph several times over, and search all of it for a minimum cut.
"""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._functorch import partitioners

from explorer.torch_internals.fake_cuda import in_this_thread

if TYPE_CHECKING:
    from networkx import DiGraph


@contextlib.contextmanager
def split_shortcuts() -> Iterator[None]:
    """Inside, this thread's splits give the same graphs sooner."""
    import networkx  # torch's own dependency, which it too loads only now

    extract = "_extract_graph_with_inputs_outputs"
    with (
        in_this_thread(partitioners, extract, functools.partial(_extract_needed, getattr(partitioners, extract))),
        in_this_thread(networkx, "minimum_cut", functools.partial(_cut_undecided, networkx.minimum_cut)),
        in_this_thread(fx.Node, "is_impure", _asked_once_for_each_op(fx.Node.is_impure)),
        in_this_thread(fx.Graph, "node_copy", _node_copy),
        in_this_thread(fx.Graph, "lint", lambda _: None),
    ):
        yield


def _extract_needed(
    extract: Callable[..., fx.Graph],
    joint: fx.Graph,
    inputs: list[fx.Node],
    outputs: list[Any],
    *rest: Any,
    **options: Any,
) -> fx.Graph:
    """Shows `extract` only the nodes that it may keep. It would copy all of forward into backward, and erase it."""
    given, needed = set(inputs), {output for output in outputs if isinstance(output, fx.Node)}
    for node in reversed(joint.nodes):
        is_pure = node.op == "call_function" and not (
            isinstance(node.target, torch._ops.HigherOrderOperator) or node.is_impure()
        )
        if node not in given and node.op != "output" and (node in needed or not is_pure):
            needed.add(node)
            needed.update(node.all_input_nodes)
    shown = types.SimpleNamespace(nodes=[node for node in joint.nodes if node in needed])
    graph = extract(shown, inputs, outputs, *rest, **options)
    graph._graph_namespace._used_names.update(
        node.name for node in joint.nodes
    )  # ops are matched by name across splits
    return graph


def _asked_once_for_each_op(is_impure: Callable[[fx.Node, bool], bool]) -> Callable[..., bool]:
    known: dict[tuple[int, bool], bool] = {}

    def answer(node: fx.Node, impure_random: bool = True) -> bool:
        if type(node.target) is not torch._ops.OpOverload:
            return is_impure(node, impure_random)
        if (key := (id(node.target), impure_random)) not in known:
            known[key] = is_impure(node, impure_random)
        return known[key]

    return answer


def _node_copy(graph: fx.Graph, node: fx.Node, arg_transform: Callable[[fx.Node], Any] = lambda node: node) -> fx.Node:
    """`Graph.node_copy`, without checking again the arguments that the original was made with."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), arg_transform)
    copy = graph.create_node(node.op, node.target, name=node.name, type_expr=node.type)
    copy._update_args_kwargs(args, kwargs)
    copy.meta.update(node.meta)
    return copy


def _cut_undecided(
    minimum_cut: Callable[..., Any], network: DiGraph, source: Hashable, sink: Hashable
) -> tuple[float, tuple[set[Hashable], set[Hashable]]]:
    """The same cut, found with each vertex merged into the end that unlimited edges tie it to. Few are left."""
    if source not in network or sink not in network:
        return minimum_cut(network, source, sink)  # type: ignore[no-any-return]
    with_source, with_sink = _tied_to(source, network.succ), _tied_to(sink, network.pred)
    if not with_source.isdisjoint(with_sink):
        return minimum_cut(network, source, sink)  # type: ignore[no-any-return]  # it raises what torch expects
    merged = dict.fromkeys(with_source, source) | dict.fromkeys(with_sink, sink)
    capacities: dict[tuple[Hashable, Hashable], float] = {}
    for start, end, capacity in network.edges(data="capacity"):
        start, end = merged.get(start, start), merged.get(end, end)
        if start != end and start != sink and end != source:
            capacities[start, end] = capacities.get((start, end), 0) + capacity
    smaller = type(network)()
    smaller.add_nodes_from((source, sink))
    smaller.add_edges_from((*edge, {"capacity": capacity}) for edge, capacity in capacities.items())
    value, (_, behind_cut) = minimum_cut(smaller, source, sink)
    behind_cut |= with_sink
    return value, (set(network) - behind_cut, behind_cut)


def _tied_to(end: Hashable, neighbours: Mapping[Hashable, Mapping[Hashable, Any]]) -> set[Hashable]:
    tied, waiting = {end}, [end]
    while waiting:
        for vertex, edge in neighbours[waiting.pop()].items():
            if edge["capacity"] == math.inf and vertex not in tied:
                tied.add(vertex)
                waiting.append(vertex)
    return tied
