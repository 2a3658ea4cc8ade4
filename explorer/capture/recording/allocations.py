"""Follows the memory behind a real call's tensors: who made it, and from when to when it lived."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from explorer.graph.runs import WEIGHTS
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import pytree


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage, while it keeps one size. Times are ticks of `Allocations.now`.

    maker: the run of a compiled graph that has it to itself. How much such a run needs depends on the plan.
    weight: the one that it is a gradient or an optimizer's state for.
    is_used: an op of the call read or wrote it.
    """

    nbytes: int
    spec: TensorSpec
    made: int  # 0 if it was there before the call
    maker: object = None
    freed: int | None = None
    kind: str = ""
    name: str = ""
    weight: Allocation | None = None
    is_trained: bool = False
    is_used: bool = False

    @property
    def device(self) -> torch.device:
        return self.spec.device


class Allocations:
    """Holds no tensor, so that each is freed when it would be in eager."""

    def __init__(self) -> None:
        self.now = 0
        self.all: list[Allocation] = []
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Allocation] = weakref.WeakKeyDictionary()
        self._resized: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )  # while unknown
        self._watched: dict[int, tuple[Any, Allocation]] = {}
        self._freed: list[Any] = []  # weak references. A builtin appends them, since Dynamo would compile a function

    def tick(self) -> int:
        """Move on to the next moment."""
        while self._freed:
            self.release(self._watched.pop(id(self._freed.pop()))[1])
        self.now += 1
        return self.now

    @property
    def uses_cuda(self) -> bool:
        return any(each.is_used and each.device.type == "cuda" for each in self.all)

    def known(self, tensor: torch.Tensor) -> Allocation | None:
        return self._by_storage.get(tensor.untyped_storage())

    def watched(self, tensor: torch.Tensor) -> Allocation:
        """The memory of a tensor that the call may never use. An unknown one is old."""
        allocation = self.known(tensor) or self._add(tensor, 0)
        _note_parameter(allocation, tensor)
        return allocation

    def shared(self, tensor: torch.Tensor, *, is_new: bool = False) -> Allocation:
        """The memory of a tensor that lives outside the compiled graphs. Unless `is_new`, an unknown one is old."""
        storage = tensor.untyped_storage()
        allocation = self._by_storage.get(storage) or self._add(tensor, self.now if is_new else 0)
        if allocation.nbytes != storage.nbytes():  # an op has resized it
            allocation = self._renewed(storage, self.now)
        allocation.maker, allocation.freed, allocation.is_used = None, None, True
        return allocation

    def release(self, allocation: Allocation, ticks_ago: int = 0) -> None:
        if allocation.freed is None:
            allocation.freed = self.now - ticks_ago

    def note_resized(self, storage: torch.UntypedStorage) -> None:
        """FSDP frees and gathers its weights this way, between two ops."""
        if storage not in self._by_storage:
            self._resized[storage] = self.now + 1
        elif self._by_storage[storage].nbytes != storage.nbytes():
            self._renewed(storage, self.now + 1)

    def note_inside(self, run: object, operands: Iterable[torch.Tensor], results: Iterable[torch.Tensor]) -> None:
        """Note an op of a compiled graph's backward. What it reads from another run is shared."""
        old = set()
        for tensor in operands:
            old.add(tensor.untyped_storage())
            if (allocation := self.known(tensor)) and allocation.maker is not run:
                allocation.maker = None
        for tensor in results:
            if tensor.untyped_storage() not in old and not self.known(tensor):
                self._add(tensor, self.now).maker = run

    def _renewed(self, storage: torch.UntypedStorage, made: int) -> Allocation:
        old = self._by_storage[storage]
        self.release(old)
        return self._follow(storage, replace(old, nbytes=storage.nbytes(), made=made, freed=None, is_used=True))

    def _add(self, tensor: torch.Tensor, made: int) -> Allocation:
        storage = tensor.untyped_storage()
        allocation = Allocation(storage.nbytes(), TensorSpec.of(tensor), made or self._resized.get(storage, 0))
        _note_parameter(allocation, tensor)
        return self._follow(storage, allocation)

    def _follow(self, storage: torch.UntypedStorage, allocation: Allocation) -> Allocation:
        reference = weakref.ref(storage, self._freed.append)
        self._by_storage[storage], self._watched[id(reference)] = allocation, (reference, allocation)
        self.all.append(allocation)
        return allocation


def _note_parameter(allocation: Allocation, tensor: torch.Tensor) -> None:
    """A parameter is a weight even if no module has it, as none has those that FSDP gathers."""
    if type(tensor) is torch.nn.Parameter and not allocation.kind:
        allocation.kind, allocation.is_trained = WEIGHTS, tensor.requires_grad


def is_dense(value: object) -> bool:
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_strided and not (value.is_nested or value.is_quantized)  # type: ignore[attr-defined]


def dense_tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if is_dense(leaf)]
