"""Tells which of a real call's allocations are weights, gradients and optimizer state."""

from __future__ import annotations

import gc
import math
from typing import Any

import torch
from torch import nn

from explorer.capture.dry.run import DryRun
from explorer.capture.recording.allocations import Allocation, Allocations
from explorer.capture.state.kept import kept_by
from explorer.graph.runs import GRADIENTS, WEIGHTS
from explorer.torch_internals.storages import stored_parts

_WEIGHTS_LOOKED_AT = 8


class Owners:
    """Made as the call starts. It looks among all live objects, since a library may keep a model anywhere.

    on_cards: the bytes that each GPU's allocator had given out by then.
    """

    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self._keepers: list[Any] = []
        self._trained: dict[int, torch.Tensor] = {}  # by id
        cards = set()
        wanted = torch.Tensor, nn.Module, torch.optim.Optimizer
        for found in [each for each in gc.get_objects() if issubclass(type(each), wanted)]:
            if not issubclass(type(found), torch.Tensor):
                self._keepers.append(found)
            for part in _parts(found):
                if part.device.type == "cuda":  # the call may free it without reading it, as it does the last loss
                    cards.add(allocations.watched(part).device)
                elif type(part) is nn.Parameter:
                    allocations.watched(part)
        self.on_cards = {card: torch.cuda.memory_allocated(card) for card in cards}
        self._note_kept()
        self._weights = list(self._trained.values())
        self._gradients: list[list[Allocation] | None] = [None] * len(self._weights)
        self._note_gradients()
        self._was_in_backward = False

    def look(self, *, is_in_backward: bool) -> None:
        """Call it at each tick. A model's gradients come and go together, so a few weights stand for the rest."""
        if self._weights and not is_in_backward:
            stride = math.ceil(len(self._weights) / _WEIGHTS_LOOKED_AT)
            places = range(self._allocations.now % stride, len(self._weights), stride)
            has_changed = any((self._weights[at].grad is None) != (self._gradients[at] is None) for at in places)
            if has_changed or self._was_in_backward:
                self._note_gradients()
        elif is_in_backward and not self._was_in_backward:
            self._note_gradients(ticks_ago=1)  # a compiled backward pass starts at the tick before its first op
        self._was_in_backward = is_in_backward

    def note_gradient(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> list[Allocation]:
        """A sparse gradient's indices are left out, since they are the batch's own memory."""
        found = [self._allocations.watched(part) for part in _parts(gradient) if part.dtype != torch.int64]
        for allocation in found:
            allocation.kind, allocation.weight, allocation.maker = GRADIENTS, self._memory_of(leaf), None
        return found

    def close(self) -> None:
        """Note the state that the call made, and let go of every object."""
        self._note_gradients()
        self._note_kept()
        self._keepers, self._trained, self._weights = [], {}, []

    def _note_kept(self) -> None:
        for tensor, kind, name, weight in kept_by(self._keepers):
            parts = _parts(tensor)
            is_trained = bool(parts) and kind == WEIGHTS and tensor.requires_grad and tensor.is_leaf
            if is_trained:
                self._trained[id(tensor)] = tensor
            for allocation in map(self._allocations.watched, parts):
                if not allocation.name:
                    allocation.kind, allocation.name, allocation.is_trained = kind, name, is_trained
                    allocation.weight = self._memory_of(weight)

    def _note_gradients(self, ticks_ago: int = 0) -> None:
        for at, weight in enumerate(self._weights):
            if weight.grad is None:
                for allocation in self._gradients[at] or ():  # the recording may keep it alive, to rewind to
                    self._allocations.release(allocation, ticks_ago)
            self._gradients[at] = None if weight.grad is None else self.note_gradient(weight, weight.grad)

    def _memory_of(self, weight: torch.Tensor | None) -> Allocation | None:
        return next(map(self._allocations.watched, _parts(weight)), None)


def _parts(tensor: Any) -> list[torch.Tensor]:
    """Its stored parts, without what an earlier dry run left and this one has not used."""
    run = DryRun.current
    return [part for part in stored_parts(tensor) if not (run and run.is_left_over(part))]
