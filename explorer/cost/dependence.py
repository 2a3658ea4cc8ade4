"""Follows what each value of a step is made from. That tells its kind, and whether it grows with the batch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import fx

from explorer.capture.runtime.writes import in_place, memory_of
from explorer.cost.groups import RECURRENT, kind_named
from explorer.cost.op_call import OpCall
from explorer.graph.ops import Graph, is_attention, is_getitem, is_view, kind_name, producer
from explorer.graph.runs import GRADIENTS, OPTIMIZER, WEIGHTS, Held, Run, results_of
from explorer.remembered import remembered
from explorer.step.step import Step

aten = torch.ops.aten

_COUNTING = (aten.arange, aten.linspace, aten.eye, aten.empty, aten.empty_strided)  # what they make is never data
_LAYERS = ("embedding", "rnn", "lstm", "_transformer_encoder", "linear")  # besides products and convolutions


class Basis(IntEnum):
    """What a value is made from. An op's result has the highest of its operands'."""

    CONSTANTS = 0
    WEIGHTS = 1  # or their gradients, or the optimizer's state
    DATA = 2
    BATCH = 3  # data whose size goes with the batch


Bases = dict[fx.Node, Basis]


class Batch(NamedTuple):
    """The first data that meets a weight. What grows with its first dimension, `size`, grows with the batch."""

    size: int
    shape: tuple[int, ...]
    is_second: bool = False  # its sequences come first

    @property
    def samples(self) -> int:
        return self.shape[self.is_second]


@remembered
def dependence_of(step: Step, graphs: Mapping[str, Graph]) -> Dependence:
    """With all of the step's runs followed through these graphs, which are the same under any rules."""
    runs = [(run, graphs[run.graph]) for run in step.runs]
    dependence = Dependence(_batch_of(runs))
    for run, graph in runs:
        dependence.follow(run, graph)
    return dependence


def _batch_of(runs: Sequence[tuple[Run, Graph]]) -> Batch | None:
    """That of the first layer's largest call. An agent acts on one sample before it learns from many."""
    calls = list(_layer_calls(runs))
    if not calls:
        return None
    weights, first = calls[0]
    shape = max(shape for others, shape in calls if others == weights and shape[1:] == first[1:])
    return Batch(shape[0], shape, _has_sequences_first(shape, {graph for _, graph in runs}))


def _layer_calls(runs: Sequence[tuple[Run, Graph]]) -> Iterator[tuple[set[object], tuple[int, ...]]]:
    """Gives the weights and the data's shape wherever data meets a weight."""
    dependence = Dependence(None)
    for run, graph in runs:
        bases = dependence.follow(run, graph)
        for op in graph.ops:
            if bases[op] == Basis.DATA and _is_layer(op) and Basis.WEIGHTS in map(bases.get, op.all_input_nodes):
                data = [node for node in op.all_input_nodes if bases[node] == Basis.DATA]
                if data and (shape := _shape(_as_first_made(data[0], bases))) and shape[0]:
                    weights = (memory_of(node) for node in op.all_input_nodes if bases[node] == Basis.WEIGHTS)
                    yield {run.memory.get(node.name, node) for node in weights}, shape


def _has_sequences_first(shape: tuple[int, ...], graphs: Iterable[Graph]) -> bool:
    """Whether attention or a recurrent layer takes the first dimension for a length, and the second for the batch."""
    for op in (op for graph in graphs for op in graph.ops if op.all_input_nodes):
        first = _shape(op.all_input_nodes[0])
        if kind_name(op) == RECURRENT[0] and not OpCall.of(op, 0).named["batch_first"] and first[:2] == shape[:2]:
            return len(first) == 3
        if is_attention(kind_name(op)) and len(first) == 4:
            return shape[:2] == (first[2], first[0])
    return False


class Dependence:
    """Give it a step's runs in order. With no `batch`, no value has the basis BATCH."""

    def __init__(self, batch: Batch | None) -> None:
        self.batch, self._batch_size = batch, batch.size if batch else None
        self.gradients: list[list[fx.Node]] = []  # by the run's place
        self._followed: list[tuple[Graph, Bases]] = []
        self._of_held: dict[Held, Basis] = {}
        self._weight_shapes: set[tuple[int, ...]] = set()

    def follow(self, run: Run, graph: Graph) -> Bases:
        bases: Bases = {}
        if run.forward is not None:
            forward, known = self._followed[run.forward]
            bases |= {node: known[saved] for node, saved in zip(graph.inputs, forward.saved, strict=False)}
        elif graph.is_compiled and any(held.kind in (GRADIENTS, OPTIMIZER) for held in run.memory.values()):
            # Dynamo makes constants of an optimizer's tensors, and eager's own ops have other names for them.
            bases |= {node: Basis.WEIGHTS for node in graph.inputs if node.name not in run.memory}
        self._followed.append((graph, bases))
        for node in graph.nodes[:-1]:
            held = run.memory.get(node.name)
            if held and held.is_trained and held.spec:
                self._weight_shapes.add(tuple(sorted(held.spec.shape)))
            if is_getitem(node):
                bases[node] = bases[node.all_input_nodes[0]]
            elif node.op == "call_function":
                bases[node] = self._of_op(node, bases, run)
            elif node not in bases:
                bases[node] = self.of_held(held) if held else self._of_unknown(_shape(node), _is_backward(run))
            if held and node.op == "call_function" and not is_view(producer(node)):
                self._of_held[held] = max(bases[node], self._of_held.get(held, Basis.CONSTANTS))
            if (write := in_place(node)) and (written := run.memory.get(write.input.name)):
                self._of_held[written] = max(bases[node], self._of_held.get(written, Basis.CONSTANTS))
        for value, held in zip(results_of(graph), run.results, strict=False):
            if held and value in bases:
                self._of_held.setdefault(held, bases[value])
        self.gradients.append(self._gradients_in(run, graph, bases))
        for node in _summed_over_batch(self.gradients[-1], bases):
            bases[node] = Basis.WEIGHTS
            if held := run.memory.get(node.name):
                self._of_held[held] = Basis.WEIGHTS
        return bases

    def bases_at(self, place: int) -> Bases:
        return self._followed[place][1]

    def _gradients_in(self, run: Run, graph: Graph, bases: Bases) -> list[fx.Node]:
        """The values that are gradients of weights, or of what is made from weights alone."""
        if run.forward is not None:
            forward, known = self._followed[run.forward]
            pairs = zip(forward.inputs, graph.outputs, strict=False)
            return [gradient for node, gradient in pairs if gradient in bases and known[node] == Basis.WEIGHTS]
        if run.is_assumed:  # nothing ties such ops to the call's tensors
            return [value for value in graph.outputs if tuple(sorted(_shape(value))) in self._weight_shapes]
        return [node for node in bases if (held := run.memory.get(node.name)) and held.kind == GRADIENTS]

    def of_held(self, held: Held) -> Basis:
        if held.kind in (WEIGHTS, GRADIENTS, OPTIMIZER):
            return Basis.WEIGHTS
        if held.made and held in self._of_held:
            return self._of_held[held]
        return self._of_unknown(held.spec.shape if held.spec else (), may_be_flattened=bool(held.made))

    def grows(self, held: Held) -> bool:
        """A module's buffer does if it is filled from the batch, as a cache of keys and values is."""
        if held.kind == WEIGHTS and held.spec:
            return self._of_held.get(held) == Basis.BATCH and held.spec.shape[:1] == (self._batch_size,)
        return self.of_held(held) == Basis.BATCH

    def _of_unknown(self, shape: tuple[int, ...], may_be_flattened: bool) -> Basis:
        if (
            shape
            and self._batch_size
            and (shape[0] % self._batch_size == 0 if may_be_flattened else shape[0] == self._batch_size)
        ):
            return Basis.BATCH
        return Basis.DATA if math.prod(shape) > 1 else Basis.CONSTANTS

    def _of_op(self, op: fx.Node, bases: Bases, run: Run) -> Basis:
        operands, shape = op.all_input_nodes, _shape(op)
        if reads_update(operands, run):
            return Basis.WEIGHTS
        basis = max(map(bases.__getitem__, operands), default=Basis.CONSTANTS)
        if basis == Basis.CONSTANTS and math.prod(shape) > 1 and _makes_data(op):
            basis = Basis.DATA
        if basis == Basis.BATCH or shape[:1] != (self._batch_size,):
            return basis
        if basis == Basis.WEIGHTS and math.prod(shape) <= max(math.prod(_shape(node)) for node in operands):
            return basis  # a weight whose width happens to be the batch's size
        return Basis.BATCH


def reads_update(operands: Iterable[fx.Node], run: Run) -> bool:
    """Whether one of them is a gradient or an optimizer's state."""
    return any((held := run.memory.get(node.name)) and held.kind in (GRADIENTS, OPTIMIZER) for node in operands)


def _is_backward(run: Run) -> bool:
    return run.forward is not None or run.is_assumed


def _shape(node: fx.Node) -> tuple[int, ...]:
    value = node.meta.get("val")
    first = value[0] if isinstance(value, (tuple, list)) and value else value
    return tuple(first.shape) if isinstance(first, torch.Tensor) and not first.is_nested else ()


def _makes_data(op: fx.Node) -> bool:
    if op.all_input_nodes:
        return torch.Tag.nondeterministic_seeded in getattr(op.target, "tags", ())
    return getattr(op.target, "overloadpacket", None) not in _COUNTING


def _is_layer(op: fx.Node) -> bool:
    name = kind_name(op)
    return kind_named(name) in ("matmul", "convolution") or any(word in name for word in _LAYERS)


def _same_size(node: fx.Node) -> list[fx.Node]:
    """The operands that have as many elements as the op's result."""
    count = math.prod(_shape(node))
    return [] if is_getitem(node) else [each for each in node.all_input_nodes if math.prod(_shape(each)) == count]


def _as_first_made(data: fx.Node, bases: Bases) -> fx.Node:
    """Goes back through casts and reshapes, since a layer folds the batch into its rows."""
    while earlier := [node for node in _same_size(data) if bases[node] == Basis.DATA and len(_shape(node)) > 1]:
        data = earlier[0]
    return data


def _summed_over_batch(gradients: Sequence[fx.Node], bases: Bases) -> set[fx.Node]:
    """Gradients of weights, and what each is cast, viewed or added up from, back to the op that sums the batch away."""
    found, waiting = set(), list(gradients)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            if is_pointwise or is_view(node) or node.target in (aten._to_copy.default, aten.copy_.default):  # noqa: SLF001
                waiting += (each for each in _same_size(node) if bases[each] != Basis.CONSTANTS)
    return found
