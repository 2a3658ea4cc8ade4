"""Has a listener hear a part of its timeline again, in place of a call that would only repeat it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.capture.recording.allocations import Allocation
from explorer.capture.recording.listener import CallListener, GraphRun, Stretch
from explorer.graph.spec import TensorSpec


class Excerpt:
    """What a listener hears from when this is made to its `end`. With no listener it is empty.

    course: equal for excerpts in which the same ops ran.
    """

    def __init__(self, listener: CallListener | None) -> None:
        self.listener = listener
        self.items: Sequence[GraphRun | Stretch] = ()
        self.allocations: Sequence[Allocation] = ()
        self.results: set[Allocation | None] = set()
        self.start = self.stop = 0
        if listener:
            listener.end_stretch()
            self._earlier = len(listener.timeline), len(listener.allocations.all)
            self.start = listener.allocations.tick()

    def end(self, results: Sequence[torch.Tensor] = ()) -> None:
        if listener := self.listener:
            listener.end_stretch(passed_on=results)
            self.items = listener.timeline[self._earlier[0] :]
            self.allocations = listener.allocations.all[self._earlier[1] :]
            self.results = set(map(listener.allocations.known, results))
            self.stop = listener.allocations.tick()

    @property
    def course(self) -> list[object]:
        return [item.tape if isinstance(item, Stretch) else item.name for item in self.items]


class Echo:
    """One more call like that which gave the excerpts, with memory of its own."""

    def __init__(self, forward: Excerpt, backward: Excerpt | None) -> None:
        self._forward, self._backward = forward, backward
        self._memory: dict[Any, Allocation] = {}  # by the original, as `_runs` is
        self._runs: dict[GraphRun | None, GraphRun] = {}

    def forward(self, specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
        """Hear the call, and give new tensors for its results."""
        listener = self._forward.listener
        if not listener:
            return [spec.empty() for spec in specs]
        self._hear(listener, self._forward)
        for original, copy in self._memory.items():
            if original in self._forward.results or not self._backward:
                listener.allocations.release(copy)
        listener.allocations.tick()
        with listener.paused():
            results = [spec.empty() for spec in specs]
        for tensor in results:
            listener.allocations.shared(tensor, is_new=True)
        return results

    def backward(self, gradients: Sequence[torch.Tensor]) -> None:
        """Hear its backward pass, which uses up the `gradients` of its results as it starts."""
        if self._backward and (listener := self._backward.listener):
            for tensor in gradients:
                listener.allocations.release(listener.allocations.watched(tensor))
            self._hear(listener, self._backward)
            for copy in self._memory.values():
                listener.allocations.release(copy)

    def _hear(self, listener: CallListener, excerpt: Excerpt) -> None:
        listener.end_stretch()
        allocations = listener.allocations
        shift = allocations.tick() - excerpt.start
        for each in excerpt.allocations:
            if each.made and each.maker is None and not each.kind:
                self._memory[each] = replace(each, made=each.made + shift, freed=None)
                allocations.all.append(self._memory[each])
        for original, copy in self._memory.items():
            if copy.freed is None and original.freed is not None and original.freed <= excerpt.stop:
                copy.freed = max(original.freed, excerpt.start) + shift
        listener.timeline += [self._shifted(item, shift) for item in excerpt.items]
        allocations.now = excerpt.stop + shift

    def _shifted(self, item: GraphRun | Stretch, shift: int) -> GraphRun | Stretch:
        def own(allocations: Sequence[Allocation | None]) -> list[Allocation | None]:
            return [self._memory.get(each, each) for each in allocations]

        if isinstance(item, Stretch):
            ticks, backward_ticks = ([tick + shift for tick in each] for each in (item.ticks, item.backward_ticks))
            return Stretch(
                item.tape, item.start + shift, item.end + shift, own(item.allocations), ticks, backward_ticks
            )
        self._runs[item] = GraphRun(
            item.name,
            item.start + shift,
            self._runs.get(item.forward),
            inputs=own(item.inputs),
            results=own(item.results),
        )
        return self._runs[item]
