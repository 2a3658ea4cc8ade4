"""Follows the memory behind a real call's tensors: who made it, and from when to when it lived."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from explorer.torch_internals import pytree


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage. Times are ticks of `Allocations.now`.

    maker: the run of a compiled graph that has it to itself. How much such a run needs depends on the plan.
    """

    nbytes: int
    device: torch.device
    made: int  # 0 if it was there before the call
    maker: object = None
    freed: int | None = None


class Allocations:
    """Holds no tensor, so that each is freed when it would be in eager."""

    def __init__(self) -> None:
        self.now = 0
        self._all: list[Allocation] = []
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Allocation] = weakref.WeakKeyDictionary()
        self._watched: dict[int, tuple[Any, Allocation]] = {}
        self._freed: list[Any] = []  # weak references. A builtin appends them, since Dynamo would compile a function

    def tick(self) -> int:
        """Move on to the next moment."""
        while self._freed:
            self._watched.pop(id(self._freed.pop()))[1].freed = self.now
        self.now += 1
        return self.now

    @property
    def uses_cuda(self) -> bool:
        return any(each.device.type == "cuda" for each in self._all)

    def known(self, tensor: torch.Tensor) -> Allocation | None:
        return self._by_storage.get(tensor.untyped_storage())

    def shared(self, tensor: torch.Tensor, *, is_new: bool = False) -> Allocation:
        """The memory of a tensor that lives outside the compiled graphs. Unless `is_new`, an unknown one is old."""
        allocation = self.known(tensor) or self._add(tensor, self.now if is_new else 0)
        allocation.maker = None
        allocation.nbytes = max(allocation.nbytes, tensor.untyped_storage().nbytes())
        return allocation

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

    def shared_bytes(self, counts: Callable[[torch.device], bool]) -> list[int]:
        """For each tick, the bytes that lived outside the compiled graphs, on the devices that count."""
        changes = [0] * (self.tick() + 2)
        for each in self._all:
            if (each.maker is None or each.freed is None) and counts(each.device):
                changes[each.made] += each.nbytes
                changes[self.now + 1 if each.freed is None else each.freed + 1] -= each.nbytes
        return list(itertools.accumulate(changes))

    def _add(self, tensor: torch.Tensor, made: int) -> Allocation:
        storage = tensor.untyped_storage()
        allocation = self._by_storage[storage] = Allocation(storage.nbytes(), tensor.device, made)
        reference = weakref.ref(storage, self._freed.append)
        self._watched[id(reference)] = reference, allocation
        self._all.append(allocation)
        return allocation


def is_dense(value: object) -> bool:
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_strided and not (value.is_nested or value.is_quantized)  # type: ignore[attr-defined]


def dense_tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if is_dense(leaf)]
