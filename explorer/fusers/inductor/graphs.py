"""The program's own ops, under their captured names, in the forward and backward graphs that Inductor made."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from typing import Any

from torch import fx, nn

from explorer.capture.tracing.joint import is_autograd_no_op
from explorer.fusers.inductor.trace import Traced
from explorer.graph.ops import Graph, is_getitem, is_op, is_view, producer, specs_of
from explorer.graph.origin import Origin
from explorer.torch_internals.scheduler.schedule import OPS, stamps_in


class OpGraphs:
    """A forward op that backward computes again is in both. What forward computes for a backward op is not its own."""

    def __init__(self, traced: Traced, captured: Collection[Graph]) -> None:
        self._traced, self._schedules = traced, traced.compilation.schedules
        nodes = traced.compilation.traced.nodes
        ops = [node for node in nodes if is_op(node) and not is_autograd_no_op(node)]
        self.names = _captured_names(ops, traced, captured)  # by the traced name, as are the others here
        self._backward = {op.name for op in ops if "backward" in op.meta.get("partitioner_tag", "")}
        self._forward = self.names.keys() - self._backward
        self._numbers = {op.name: op.meta.get("seq_nr") for op in ops}
        self._by_number = {n: name for name, n in reversed(self._numbers.items()) if name in self._forward}
        # A file may have been edited since the capture, and the code that was traced again is still the old one.
        sources = {origin.file: origin.source for graph in captured for origin in graph.origins.values()}
        self._origins = {
            name: replace(origin, source=sources.get(origin.file, origin.source))
            for name, origin in traced.origins.items()
        }
        self.graphs: dict[str, Graph] = {}
        self.owners: dict[str, dict[fx.Node, tuple[fx.Node, ...]]] = {}  # the ops behind each of Inductor's nodes
        for side in self._schedules:
            self._add(side)

    def _add(self, side: str) -> None:
        theirs, traced = self._schedules[side].graph, self._traced
        wanted = self._forward if side == "forward" else self._backward | (stamps_in(theirs) & self._forward)
        graph, ops = fx.Graph(), dict[str, fx.Node]()
        inputs = {node: _source(graph, node, self._input_name(node)) for node in theirs.nodes if _is_source(node)}
        copies = {node.name: copy for node, copy in inputs.items() if node.op == "placeholder"}
        copies = {name: copy for name, copy in copies.items() if name in traced.input_labels}

        def copied(node: fx.Node) -> fx.Node:
            if is_autograd_no_op(node):
                return copied(node.all_input_nodes[0])
            if node.name not in copies:  # an operand that this graph never holds as such
                is_result = is_getitem(node) and producer(node).name in wanted
                name = f"_{self.names.get(node.name, node.name)}"
                copies[node.name] = (
                    graph.node_copy(node, copied) if is_result else _source(graph, node, name, "get_attr")
                )
            return copies[node.name]

        for node in traced.compilation.traced.nodes:
            if node.name in wanted:
                args, kwargs = fx.map_arg((node.args, node.kwargs), copied)
                op = graph.create_node("call_function", node.target, args, kwargs, self.names[node.name])  # type: ignore[arg-type]
                op.meta["val"] = node.meta.get("val")
                ops[node.name] = copies[node.name] = op

        owners = self.owners[side] = _owners(theirs, ops, inputs)
        values: Any = theirs.output_node().args[0]
        returned = traced.compilation.returned if side == "forward" else None
        returned = len(values) if returned is None else returned
        results = [_result(graph, value, owners, at >= returned) for at, value in enumerate(values)]
        graph.output(tuple(results))
        origins = {op.name: self._origins[name] for name, op in ops.items() if name in self._origins}
        found = Graph(side, _module(graph), self._labels(side, graph), traced.state_inputs, origins)
        if side == "forward":
            self.graphs[side] = replace(found, saved=tuple(results[returned:]))
            return
        sources = {op.name: self._forward_op(name) for name, op in ops.items()}
        forward_ops = {name: self.names[source] for name, source in sources.items() if source}
        self.graphs[side] = replace(found, forward_ops=forward_ops, saved=self.graphs["forward"].saved)

    def _input_name(self, node: fx.Node) -> str:
        """Inductor's name for a saved value may be that of one of the user's ops."""
        return node.name if node.name in self._traced.input_labels else f"saved_{node.name}"

    def _labels(self, side: str, graph: fx.Graph) -> dict[str, str]:
        inputs = graph.find_nodes(op="placeholder")
        labels = {
            n.name: self._traced.input_labels.get(n.name, n.name).replace("tangents_", "grad_output") for n in inputs
        }
        if side == "backward":
            forward = self.graphs["forward"]
            for node, kept in zip(inputs, forward.saved, strict=False):
                labels[node.name] = forward.input_labels.get(kept.name, producer(kept).name)
        return labels

    def _forward_op(self, name: str) -> str | None:
        if name in self._forward:
            return name
        return self._by_number.get(self._numbers[name])  # type: ignore[arg-type]


def _is_source(node: fx.Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def _source(graph: fx.Graph, like: fx.Node, name: str, kind: str | None = None) -> fx.Node:
    node = graph.create_node(kind or like.op, name, name=name)
    node.meta["val"] = like.meta.get("val")
    return node


def _module(graph: fx.Graph) -> fx.GraphModule:
    """It is never run, so no code is generated for it."""
    module = fx.GraphModule(nn.Module(), fx.Graph())
    module.__dict__["_graph"] = graph
    return module


def _owners(
    theirs: fx.Graph, ops: dict[str, fx.Node], inputs: dict[fx.Node, fx.Node]
) -> dict[fx.Node, tuple[fx.Node, ...]]:
    """A node that no op here accounts for, such as a seed or a mask for backward, goes with a neighbour."""
    owners: dict[fx.Node, tuple[fx.Node, ...]] = {}
    calls = [node for node in theirs.nodes if node.op == "call_function"]
    for node in calls:
        stamps = producer(node).meta.get(OPS, ())
        own = tuple(sorted({ops[name] for name in stamps if name in ops}))
        neighbours = reversed(node.all_input_nodes) if stamps else ()
        if found := own or next((owners[other] for other in neighbours if other in owners), ()):
            owners[node] = found
    for sweep, side in ((reversed(calls), "users"), (calls, "all_input_nodes")):
        for node in sweep:
            if node not in owners and (near := [owners[other] for other in getattr(node, side) if other in owners]):
                owners[node] = near[0]
    for node in calls:  # work on an input alone, done early for backward
        if node not in owners:
            base = next((each for each in _ancestors(node) if each in inputs), None)
            readers = [user for user in inputs[base].users if is_op(user)] if base else []
            owners[node] = tuple(readers[:1] or itertools.islice(ops.values(), 1))
    return owners | {node: (copy,) for node, copy in inputs.items()}


def _ancestors(node: fx.Node) -> Iterable[fx.Node]:
    while node.all_input_nodes:
        yield (node := node.all_input_nodes[0])


def _result(graph: fx.Graph, value: Any, owners: dict[fx.Node, tuple[fx.Node, ...]], is_saved: bool) -> Any:
    """Inductor may save a value from the middle of an op, so each output is shown as one of its op's results."""
    if not isinstance(value, fx.Node):
        return value
    base = value
    while is_view(base):
        base = base.all_input_nodes[0]
    if _is_source(base) and (is_saved or base is value):
        return owners[base][0]
    op = owners[value][-1]
    result = graph.create_node("call_function", operator.getitem, (op, value.name), name=f"result_{value.name}")
    result.meta["val"] = value.meta.get("val")
    return result


def _captured_names(ops: list[fx.Node], traced: Traced, captured: Collection[Graph]) -> dict[str, str]:
    """A library may run other ops when it is compiled, which shifts the numbers. So ops are matched by their lines."""

    def key(op: fx.Node, origin: Origin | None) -> Hashable:
        return op.target, origin, tuple(spec.shape for spec in specs_of(op))

    known: dict[Hashable, dict[str, None]] = defaultdict(dict)
    for graph in captured:
        for op in graph.ops:
            known[key(op, graph.origins.get(op.name))][op.name] = None
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for op in ops:
        alike[key(op, traced.origins.get(op.name))].append(op.name)
    names: dict[str, str] = {}
    for each, own in alike.items():
        theirs = sorted(known[each], key=lambda name: (len(name), name))
        is_kept = set(own) <= set(theirs)
        names |= zip(own, own if is_kept else theirs, strict=False)
    taken = {op.name for graph in captured for op in graph.ops}
    in_capture = {op.name: op.target for graph in captured for op in graph.ops}
    taken -= {op.name for op in ops if in_capture.get(op.name) is op.target} - set(names.values())
    for op in ops:
        if op.name not in names:
            stem = op.name.rstrip("0123456789").removesuffix("_") if op.name[-1].isdigit() else op.name
            options = itertools.chain([op.name], (f"{stem}_{number}" for number in itertools.count(1)))
            names[op.name] = next(name for name in options if name not in taken)
            taken.add(names[op.name])
    return names
