"""Finds the ops that can run on an input's own memory, so that writing a few rows does not copy them all.

A functional graph returns a written input's new value. Often that is the old one with a part replaced.
The graph stays functional: torch's re-inplacing passes either leave inputs alone or yield Inductor's own ops, and
in-place nodes would not tell the partitioner what must come first.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from explorer.graph.ops import Graph, is_getitem, is_op, is_view, kind_name, producer, specs_of

aten = torch.ops.aten

_VIEW_WRITTEN: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
_INDEXED = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name, overloads in {
        "index_put": ["default"],
        "index_copy": ["default"],
        "index_add": ["default"],
        "index_reduce": ["default"],
        "index_fill": ["int_Scalar", "int_Tensor"],
        "scatter": ["src", "value", "reduce", "value_reduce"],
        "scatter_add": ["default"],
        "scatter_reduce": ["two"],
        "put": ["default"],
    }.items()
    for overload in overloads
}
_OVERWRITES = re.compile(r"aten\.(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random|exponential)_")


@dataclass(frozen=True)
class InPlace:
    """How an op runs on the memory of its first operand, which it returns."""

    input: fx.Node  # whose memory that is
    run: Callable[..., torch.Tensor]
    nbytes: int  # how much it writes
    is_done: bool = False  # its values were written where they belong, so it has nothing to do


def in_place(op: fx.Node) -> InPlace | None:
    return op.meta.get("in_place")


def is_part_write(op: fx.Node) -> bool:
    """Whether an op puts values into a view of an input. Eager has no kernel for it: it wrote them there."""
    return op.target in _VIEW_WRITTEN and in_place(op) is not None


def is_view_write(op: fx.Node) -> bool:
    """Whether an op stands for a write to a view: it puts back a part of its first operand that was changed."""
    if op.target not in _VIEW_WRITTEN or len(op.all_input_nodes) != 2:
        return False
    whole, values = op.all_input_nodes
    changed = producer(memory_of(values))
    return bool(changed.all_input_nodes) and memory_of(changed.all_input_nodes[0]) is memory_of(whole)


def indexed_bytes(op: fx.Node) -> int | None:
    """How much of its first operand an op such as `scatter` can replace. None for any other op."""
    return _elements_indexed(op) * specs_of(op)[0].dtype.itemsize if op.target in _INDEXED and specs_of(op) else None


def overwritten(op: fx.Node) -> Sequence[fx.Node]:
    """The operands that an op of eager's writes without reading them."""
    return op.meta.get("overwritten", ())  # type: ignore[no-any-return]


def mark_written_by_eager(op: fx.Node, targets: Sequence[fx.Node]) -> None:
    """Note how much of its `targets` an in-place op really touches."""
    functional = next((plain for plain, in_place_op in _INDEXED.items() if in_place_op is op.target), None)
    if functional and specs_of(op):
        run, op.target = op.target, functional
        op.meta["in_place"] = InPlace(targets[0], run, _elements_indexed(op) * specs_of(op)[0].dtype.itemsize)  # type: ignore[arg-type]
    elif "out" in op.kwargs or _OVERWRITES.fullmatch(kind_name(op)):
        op.meta["overwritten"] = targets


def copied_when_saved(graph: fx.Graph) -> frozenset[int]:
    """The outputs that backward needs a copy of, because the input under them may change before it runs."""
    return graph.output_node().meta.get("copied", frozenset())  # type: ignore[no-any-return]


def mark_copied_when_saved(graph: fx.Graph, returned: int, changing: set[fx.Node]) -> None:
    outputs: Any = graph.output_node().args[0]
    graph.output_node().meta["copied"] = frozenset(
        at for at in range(returned, len(outputs)) if memory_of(outputs[at]) in changing
    )


def memory_of(node: fx.Node) -> fx.Node:
    """The op or input that a value is a view of, or else itself."""
    while is_view(producer(node)):
        node = producer(node).all_input_nodes[0]
    return node


def mark_in_place(given: fx.Node, updated: fx.Node, saved: Sequence[fx.Node]) -> bool:
    """Mark the ops that lead from an input to its `updated` value, if all of them can run on its memory."""
    search = _InPlaceSearch(given)
    if not search.leads(given, updated) or not search.marks:
        return False
    kept = {memory_of(node) for node in saved}
    if not kept.isdisjoint(search.marks) or not search.keeps_layouts():
        return False
    for op, mark in search.marks.items():
        op.meta["in_place"] = mark
    return True


def copy_marks(marked: Graph, twin: Graph) -> None:
    """Copies the in-place marks to another split of the same trace, whose nodes have the same names."""
    nodes = {node.name: node for node in twin.nodes}
    for op in marked.ops:
        if (write := in_place(op)) and op.name in nodes:
            nodes[op.name].meta["in_place"] = replace(write, input=nodes[write.input.name])


class _InPlaceSearch:
    """Replays views on meta tensors, to learn where each value would lie in the input's memory."""

    def __init__(self, given: fx.Node) -> None:
        self.marks: dict[fx.Node, InPlace] = {}
        self._given, value = given, given.meta["val"]
        [spec] = specs_of(given)
        memory = torch.empty(value.storage_offset() + max(spec.span, 0), dtype=spec.dtype, device="meta")
        self._places: dict[fx.Node, Any] = {given: memory.as_strided(spec.shape, spec.stride, value.storage_offset())}
        self._path: set[fx.Node] = set()

    def leads(self, start: fx.Node, end: fx.Node) -> bool:
        """Whether `end` is `start` with parts replaced."""
        path = []
        while end is not start:
            if not _replaces_part(end) and not _is_whole_view(end):
                return False
            path.append(end)
            end = end.all_input_nodes[0]
        return all(map(self._follow, reversed(path))) and (not path or self._lies_at(path[0], self._place(start)))

    def keeps_layouts(self) -> bool:
        """Whether other ops, which were traced on new tensors, find the same strides in the input's memory."""
        addresses_memory = any("as_strided" in str(node.target) for node in self._given.graph.nodes)
        for node in self._path:
            traced, place = node.meta["val"], self._places[node]
            differs = _layout(traced)[:2] != _layout(place)[:2]
            differs |= addresses_memory and traced.storage_offset() != place.storage_offset()
            if differs and any(user not in self._path and user.op != "output" for user in node.users):
                return False
        return True

    def _follow(self, node: fx.Node) -> bool:
        place = self._place(node.all_input_nodes[0])
        if _replaces_part(node):
            if place is None or any(size > 1 and not step for size, step in zip(*_layout(place)[:2], strict=True)):
                return False
            self._places[node] = place
            self.marks[node] = self._mark(node, place)
        self._path.add(node)
        return self._place(node) is not None

    def _mark(self, op: fx.Node, place: torch.Tensor) -> InPlace:
        if op.target in _INDEXED:
            return InPlace(self._given, _INDEXED[op.target], _elements_indexed(op) * place.itemsize)
        view = _VIEW_WRITTEN[op.target]
        part = view(place, *op.args[2:], **op.kwargs)
        if self._is_written_already(op, part):
            return InPlace(self._given, lambda whole, *_, **__: whole, 0, is_done=True)

        def write(whole: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            view(whole, *args, **kwargs).copy_(values)
            return whole

        return InPlace(self._given, write, part.numel() * part.itemsize)

    def _is_written_already(self, op: fx.Node, part: torch.Tensor) -> bool:
        """Whether an op only puts back what is there, as `x[0, 2:4] = y` does with all of `x[0]`."""
        whole, values = op.all_input_nodes[0], op.all_input_nodes[-1]
        start = values
        while _replaces_part(start) or _is_whole_view(start):
            start = start.all_input_nodes[0]
        if values in (start, whole) or memory_of(start) is not memory_of(whole) or not self._lies_at(start, part):
            return False
        before = dict(self.marks), set(self._path)
        if self.leads(start, values):
            return True
        self.marks, self._path = before
        return False

    def _lies_at(self, node: fx.Node, place: torch.Tensor) -> bool:
        found = self._place(node)
        return found is not None and found.dtype == place.dtype and _layout(found) == _layout(place)

    def _place(self, node: fx.Node) -> Any:
        if node not in self._places and (is_view(node) or is_getitem(node)):
            whole = self._place(node.all_input_nodes[0])
            try:
                self._places[node] = None if whole is None else node.target(whole, *node.args[1:], **node.kwargs)  # type: ignore[operator]
            except (RuntimeError, ValueError):  # a reshape that only a new tensor's strides allow
                return None
        return self._places.get(node)


def _replaces_part(node: fx.Node) -> bool:
    return node.target in _VIEW_WRITTEN or node.target in _INDEXED


def _is_whole_view(node: fx.Node) -> bool:
    if not (is_op(node) and is_view(node) and isinstance(node.meta.get("val"), torch.Tensor)):
        return False
    value, whole = node.meta["val"], node.all_input_nodes[0].meta["val"]
    return bool(value.numel() == whole.numel() and not (value.is_conj() or value.is_neg()))


def _layout(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """A tensor's shape, strides and offset. The stride of a dimension of size 1 says nothing, and is 0 here."""
    stride = tuple(step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tuple(tensor.shape), stride, int(tensor.storage_offset())


def _elements_indexed(op: fx.Node) -> int:
    """The most elements that an indexed write can touch. A mask may choose them all."""
    args: Any = fx.node.map_arg(op.args, lambda node: node.meta["val"])
    whole, name = args[0], op.target.overloadpacket.__name__  # type: ignore[union-attr]
    if name == "index_put":
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
            return int(whole.numel())
        indexed = {dim for dim, index in enumerate(args[1]) if index is not None}
        rest = torch.Size(size for dim, size in enumerate(whole.shape) if dim not in indexed)
        return int(torch.broadcast_shapes(*(index.shape for index in indices)).numel() * rest.numel())
    if name.startswith("index"):
        return int(args[2].numel() * whole.numel() // max(whole.shape[args[1]] if whole.ndim else 1, 1))
    return int(args[1 if name == "put" else 2].numel())
