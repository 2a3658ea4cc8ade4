"""Writes down a stretch of ops that ran outside Dynamo's graphs, and makes a graph of it to draw and price."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from explorer.capture.recording.allocations import Allocation, Allocations, dense_tensors, is_dense
from explorer.capture.runtime.writes import mark_written_by_eager
from explorer.graph.ops import GRADIENT_OF, Graph
from explorer.graph.origin import Origin
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import FakeTensorMode, pytree
from explorer.torch_internals.dispatch import fake_tensor, written_arguments
from explorer.torch_internals.private_ops import sparse_product

aten = torch.ops.aten

ELSEWHERE = -1  # the place of an op that is not on this tape
_SAME_VALUE = (aten.detach.default, aten.lift_fresh.default)  # they only give a tensor another Python object
_PRODUCTS = tuple(getattr(aten, name).default for name in ("mm", "addmm", "bmm", "mv", "addmv"))
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor on a tape, by its number."""

    number: int


class TapedOp(NamedTuple):
    """`cause` is a clause that says why it is not compiled. `gives` is a value, or a tuple with values in it."""

    target: Any
    args: Any
    kwargs: Mapping[str, Any]
    gives: Any
    written: tuple[Value, ...]
    origin: Origin
    cause: str
    is_tracked: bool  # autograd recorded it
    gradient_of: int | None = None  # if it is part of a gradient: the place of its forward op, or else `ELSEWHERE`


class Tape:
    """The ops from one compiled graph to the next. `names` has the user's names for tensors, by their ids."""

    def __init__(self, allocations: Allocations, names: Mapping[int, str]) -> None:
        self._allocations, self._names = allocations, names
        self.ops: list[TapedOp] = []
        self.specs: list[TensorSpec | None] = []  # by value, and None for one that is not dense
        self.memory: list[Allocation | None] = []  # by value too
        self.inputs: dict[Value, str] = {}  # with the user's name, if there is one
        self.needs_grad: set[Value] = set()  # of the inputs
        self.passed_on: set[Value] = set()  # what a later graph reads
        self._latest: dict[Any, Value] = {}  # by a tensor's place in memory, which autograd's saving keeps

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any, origin: Origin, cause: str) -> None:
        """Write down an op that has just run, unless it neither makes nor changes a tensor."""
        if op is aten.record_stream.default or torch.Tag.inplace_view in getattr(op, "tags", ()):
            return  # their schemas say that they write, but they touch no value
        if op in _SAME_VALUE:
            for tensor in dense_tensors(result):
                self._allocations.shared(tensor, is_new=op is aten.lift_fresh.default)
            return
        written = written_arguments(op, args, kwargs)
        if str(op).startswith("aten._fused_") and kwargs.get("grad_scale") is None:
            written.pop("grads", None)  # a fused optimizer writes them only to unscale them
        written_tensors = dense_tensors(list(written.values()))
        if not any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(result)):
            result = tuple(written_tensors)
            if not result:
                return
        is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in dense_tensors((args, kwargs)))
        if op in _PRODUCTS and not all(map(is_dense, args[-2:])):  # cuSPARSE's work, which no dense product's rate fits
            op, args, kwargs = sparse_product.default, args[-2:], {}
        args, kwargs = pytree.tree_map(self._argument, (args, kwargs))
        targets = tuple(map(self._argument, written_tensors))
        gives = pytree.tree_map(self._result, tuple(result) if isinstance(result, (tuple, list)) else result)
        self.ops.append(TapedOp(op, args, kwargs, gives, targets, origin, cause, is_tracked))

    def note_gradient(self, forward: int) -> None:
        """The latest op is part of the gradient of the op at that place."""
        self.ops[-1] = self.ops[-1]._replace(gradient_of=forward)

    def note_passed_on(self, tensors: Iterable[torch.Tensor]) -> None:
        places = (self._place(tensor) for tensor in tensors)
        self.passed_on.update(self._latest[place] for place in places if place in self._latest)

    @property
    def does_work(self) -> bool:
        return not all(getattr(op.target, "is_view", False) for op in self.ops)

    def key(self) -> str:
        """Equal for tapes with the same ops from the same lines."""
        return repr((self.ops, self.specs))

    def results(self) -> list[Value]:
        """What a later graph reads, and what no op here reads."""
        read = {leaf for op in self.ops for leaf in values_in((op.args, op.kwargs))}
        made = (value for op in self.ops for value in values_in(op.gives))
        return [value for value in made if value in self.passed_on or value not in read]

    def graph(self, name: str, card: torch.device | None) -> tuple[Graph, dict[fx.Node, str]]:
        """The graph, and each op's cause. With a `card`, every tensor is taken to be on it."""
        module = fx.GraphModule(torch.nn.Module(), fx.Graph())  # it is never run, so no code is made for its nodes
        graph, fake = module.graph, functools.cache(functools.partial(_fake, FakeTensorMode(), card))
        nodes: dict[Value, fx.Node] = {}
        origins, causes, names = {}, {}, list[str]()

        def value_of(value: Value) -> Any:
            return fake(self.specs[value.number])

        for value in self.inputs:
            nodes[value] = graph.placeholder(f"input_{value.number}")
            nodes[value].meta["val"] = value_of(value)
        for op in self.ops:
            args, kwargs = pytree.tree_map_only(Value, nodes.__getitem__, (op.args, op.kwargs))
            packet = getattr(op.target, "overloadpacket", op.target)
            node = graph.create_node("call_function", op.target, tuple(args), dict(kwargs), packet.__name__)
            is_single = isinstance(op.gives, Value)
            node.meta["val"] = value_of(op.gives) if is_single else tuple(map(value_of, values_in(op.gives)))
            origins[node.name], causes[node] = op.origin, op.cause
            names.append(node.name)
            if op.gradient_of is not None:
                node.meta[GRADIENT_OF] = "" if op.gradient_of == ELSEWHERE else names[op.gradient_of]
            if op.written:
                mark_written_by_eager(node, [nodes[value] for value in op.written])
            if is_single:
                nodes[op.gives] = node
                continue
            for at, value in enumerate(values_in(op.gives)):
                nodes[value] = graph.call_function(operator.getitem, (node, at))
                nodes[value].meta["val"] = value_of(value)
        for value, node in nodes.items():
            node.meta["value"] = value.number
        graph.output(tuple(nodes[value] for value in self.results()))
        labels = {nodes[value].name: label or "earlier value" for value, label in self.inputs.items()}
        state = frozenset(nodes[value].name for value, label in self.inputs.items() if "." in label)
        return Graph(name, module, labels, state, origins, is_compiled=False), causes

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, _PLAIN) else type(value).__name__
        if is_dense(value) and (known := self._latest.get(self._place(value))):
            return known
        given = self._new_value(value, is_new=False)
        self.inputs[given] = self._names.get(id(value), "")
        if value.requires_grad:
            self.needs_grad.add(given)
        return given

    def _result(self, value: Any) -> Value | None:
        return self._new_value(value, is_new=True) if isinstance(value, torch.Tensor) else None

    def _new_value(self, tensor: torch.Tensor, *, is_new: bool) -> Value:
        value = Value(len(self.specs))
        spec = TensorSpec.of(tensor) if is_dense(tensor) else None
        allocation = self._allocations.shared(tensor, is_new=is_new) if spec else None
        self.specs.append(spec)
        self.memory.append(allocation)
        if allocation:
            self._latest[allocation, tensor.storage_offset(), spec] = value
        return value

    def _place(self, tensor: torch.Tensor) -> Any:
        return self._allocations.known(tensor), tensor.storage_offset(), TensorSpec.of(tensor)


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Value)]


def _fake(mode: FakeTensorMode, card: torch.device | None, spec: TensorSpec | None) -> torch.Tensor | None:
    if spec is None:
        return None
    return fake_tensor(mode, replace(spec, device=torch.device("meta")).empty(), card or spec.device)
