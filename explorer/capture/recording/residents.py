"""Tells the tensors that outlive a recorded call, such as weights and an optimizer's state, from those it passes on."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch

from explorer.graph.ops import Graph
from explorer.torch_internals.autograd import input_position


class Residents:
    def __init__(self) -> None:
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()
        self._held: WeakSet[torch.UntypedStorage] = WeakSet()
        self._leaves: dict[int, torch.Tensor] = {}
        self._bytes: Counter[str] = Counter()
        self._passing: dict[str, set[int]] = defaultdict(set)
        self._follows_backward: dict[str, bool] = {}
        self.backward_ran = False  # since the last graph

    def note_inputs(self, graph: str, tensors: Sequence[torch.Tensor]) -> None:
        self._leaves.update({id(tensor): tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad})
        if self.backward_ran:
            self.note_outputs(leaf.grad for leaf in self._leaves.values())
        self._follows_backward.setdefault(graph, self.backward_ran)
        self.backward_ran = False
        for at, tensor in enumerate(tensors):
            if tensor.layout != torch.strided or (storage := tensor.untyped_storage()) in self._held:
                continue
            if storage in self._made or not tensor.is_leaf:
                self._passing[graph].add(at)
            else:
                self._held.add(storage)
                self._bytes[graph] += tensor.nbytes

    def note_outputs(self, values: Iterable[Any]) -> None:
        dense = (value for value in values if isinstance(value, torch.Tensor) and value.layout == torch.strided)
        self._made.update(tensor.untyped_storage() for tensor in dense)

    def marked(self, graph: Graph) -> Graph:
        if graph.is_backward:
            return graph
        passing = frozenset(node.name for node in graph.inputs if input_position(node) in self._passing[graph.name])
        follows = self._follows_backward[graph.name]
        return replace(graph, held_bytes=self._bytes[graph.name], passing_inputs=passing, follows_backward=follows)
