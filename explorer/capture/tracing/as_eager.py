"""Rewrites a plain split into forward and backward, so that backward has the kernels that eager runs.

Eager runs a checkpoint's function again, and on real tensors autograd takes shorter formulas than it does in a trace.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from explorer.capture.tracing.joint import add_op, is_gradient_op
from explorer.graph.ops import is_op, producer
from explorer.torch_internals.autograd import formula_of
from explorer.torch_internals.checkpoints import Checkpoint, checkpoint_of

aten = torch.ops.aten
Call = Callable[..., fx.Node]
_RUN = "run_by_eager"


def rewrite_as_eager(forward: fx.Graph, backward: fx.Graph, returned: int) -> None:
    """`returned` is how many of forward's outputs are not saved for backward. The graphs can no longer be run."""
    split, checkpoints = _Split(forward, backward, returned), defaultdict(list)
    for node in forward.nodes:
        if node.target in _FORMULAS:
            _use_formula(split, node)
        if checkpoint := checkpoint_of(node):
            checkpoints[checkpoint].append(node)
    for checkpoint, nodes in checkpoints.items():
        _run_again(split, checkpoint, nodes)
    split.save_what_is_read()


def is_run_by_eager(node: fx.Node) -> bool:
    """Whether eager runs an op even if no other uses its result."""
    return _RUN in node.meta


class _Split:
    """`saved` gives backward's input for each value that forward keeps."""

    def __init__(self, forward: fx.Graph, backward: fx.Graph, returned: int) -> None:
        self.forward, self.backward = forward, backward
        outputs: Any = forward.output_node().args[0]
        self.results, inputs = outputs[:returned], backward.find_nodes(op="placeholder")
        self.saved: dict[fx.Node, fx.Node] = dict(zip(outputs[returned:], inputs, strict=False))
        self._after_saved = inputs[len(self.saved) - 1].next if self.saved else next(iter(backward.nodes))
        self._given_up: set[fx.Node] = set()
        self.formulas: dict[int | None, list[fx.Node]] = defaultdict(list)  # by the number of the autograd node
        for node in filter(is_gradient_op, backward.nodes):
            if node.op == "call_function":
                self.formulas[formula_of(node)].append(node)

    def read(self, value: fx.Node) -> fx.Node:
        """A value of forward's, as backward has it."""
        if value not in self.saved:
            with self.backward.inserting_before(self._after_saved):
                self.saved[value] = self.backward.placeholder(f"{value.name}_saved")
            self.saved[value].meta["val"] = value.meta.get("val")
        return self.saved[value]

    def give_up(self, readers: list[fx.Node]) -> None:
        """What these ops read is no longer saved, unless another reads it."""
        self._given_up.update(operand for reader in readers for operand in reader.all_input_nodes)

    def save_what_is_read(self) -> None:
        for value, given in list(self.saved.items()):
            if given in self._given_up and not given.users:
                self.backward.erase_node(self.saved.pop(value))
        self.forward.output_node().args = ((*self.results, *self.saved),)


def _run_again(split: _Split, checkpoint: Checkpoint, nodes: list[fx.Node]) -> None:
    """Puts a checkpoint's ops into backward, before the first gradient that needs one of their operands or results."""
    own = [node for number in checkpoint.numbers for node in split.formulas[number]]
    saved = set(split.saved.values())
    readers = [node for node in own if not saved.isdisjoint(node.all_input_nodes)]
    first = min(readers if checkpoint.stops_early else own, default=None)
    if first is None:
        return
    if checkpoint.stops_early:
        read = {operand for reader in readers for operand in reader.all_input_nodes}
        last_number = max(formula_of(reader) or 0 for reader in readers)
        before_last = sum(node.meta.get("seq_nr", 0) < last_number for node in nodes)
        last_read = max((at for at, node in enumerate(nodes) if split.saved.get(node) in read), default=-1)
        nodes = nodes[: max(before_last, last_read + 1)]
    split.give_up(readers)
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        if producer(node).name in checkpoint.cached:
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda value: copies.get(value) or split.read(value))
        with split.backward.inserting_before(first):
            copies[node] = split.backward.create_node(node.op, node.target, args, kwargs, f"{node.name}_again")  # type: ignore[arg-type]
        copies[node].meta = node.meta | {"partitioner_tag": "is_backward", _RUN: True}
        if node in split.saved:
            split.saved[node].replace_all_uses_with(copies[node], readers.__contains__)


def _use_formula(split: _Split, op: fx.Node) -> None:
    """Replaces the traced gradient of an op that has one operand."""
    traced = split.formulas[op.meta.get("seq_nr", -1)]
    known = {*traced, *split.saved.values()}
    given = {each for node in traced for each in node.all_input_nodes if each not in known and each.op != "get_attr"}
    results = [node for node in traced if not known.issuperset(node.users)]
    if len(given) != 1 or len(results) != 1 or op.all_input_nodes[0].meta["val"].numel() <= 1:
        return
    x, result, earlier = split.read(op.all_input_nodes[0]), split.read(op), results[0].prev
    with split.backward.inserting_before(results[0]):
        gradient = _FORMULAS[op.target](functools.partial(add_op, results[0]), *given, x, result, *op.args[1:])
    results[0].replace_all_uses_with(gradient)
    added = []
    while (earlier := earlier.next) is not results[0]:
        earlier.meta[_RUN] = True
        added.append(earlier)
    split.give_up(traced)
    for node in reversed(traced):
        split.backward.erase_node(node)
    traced[:] = filter(is_op, added)


# These look for a zero first. With none, which is the usual case, they divide by the operand.
def _cumprod_gradient(call: Call, gradient: fx.Node, x: fx.Node, result: fx.Node, dim: int) -> fx.Node:
    weighted = call(aten.mul.Tensor, result, gradient)
    call(aten.any.default, call(aten.eq.Scalar, x, 0))
    summed = call(aten.flip.default, call(aten.cumsum.default, call(aten.flip.default, weighted, [dim]), dim), [dim])
    return call(aten.div.Tensor, summed, x)


def _prod_gradient(
    call: Call, gradient: fx.Node, x: fx.Node, result: fx.Node, dim: int | None = None, keepdim: bool = False
) -> fx.Node:
    zeros = call(aten.eq.Scalar, x, 0)
    call(aten.sum.default, zeros if dim is None else call(aten.sum.dim_IntList, zeros, [dim], True))
    if dim is not None and not keepdim:
        gradient, result = (call(aten.unsqueeze.default, each, dim) for each in (gradient, result))
    return call(aten.mul.Tensor, gradient, call(aten.div.Tensor, result, x))


_FORMULAS: dict[Any, Callable[..., fx.Node]] = {
    aten.cumprod.default: _cumprod_gradient,
    aten.prod.default: _prod_gradient,
    aten.prod.dim_int: _prod_gradient,
}
