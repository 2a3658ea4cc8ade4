"""A capture together with its verdicts: all that is computed once, whatever the rules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx

from explorer.capture.call import Call, autocast_state
from explorer.capture.state.walk import Seen
from explorer.capture.tracing.on_card import pretending
from explorer.capture.tracing.trace import Capture, trace
from explorer.collector import collector_paused
from explorer.graph.cards import Card
from explorer.graph.ops import Graph, backward_name, digest
from explorer.graph.target import is_dry
from explorer.primitives.support import Verdict, verdicts_of


@dataclass(frozen=True, eq=False)
class Subject:
    """What the user handed over."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool = False
    recompute: bool = True
    card: Card | None = None


@dataclass(frozen=True, eq=False)
class LoweredCapture:
    """One traced function, forward and backward, with a verdict for each op and the key of the calls it fits."""

    capture: Capture
    verdicts: Mapping[str, Mapping[fx.Node, Verdict]]  # by graph name
    key: Hashable  # a call with this key and these overlaps can use the capture
    overlaps: Hashable
    autocast: tuple[tuple[str, torch.dtype], ...]
    seen: tuple[Seen, ...]  # the code that ran, which a call needs to have this key
    pretended: Card | None = None  # traced as on this card, from inputs that are not on CUDA

    @property
    def graphs(self) -> Mapping[str, Graph]:
        return self.capture.graphs

    @property
    def name(self) -> str:
        """That of its forward graph."""
        return next(iter(self.graphs))

    @property
    def device(self) -> torch.device:
        return self.graphs[self.name].device

    @cached_property
    def fingerprint(self) -> str:
        """Equal for captures with the same ops, in any process."""
        return digest(line for graph in self.graphs.values() for line in graph.described())

    def fits(self, call: Call) -> bool:
        if call.key != self.key or (self.capture.has_effects and call.overlaps() != self.overlaps):
            return False
        return self.capture.holds_for(call)

    def named(self, forward: str) -> LoweredCapture:
        """With graphs such as `forward_1` and `backward_1`."""
        names = {"forward": forward, "backward": backward_name(forward)}
        graphs = {names[old]: graph.named(names[old]) for old, graph in self.graphs.items()}
        verdicts = {names[old]: verdicts for old, verdicts in self.verdicts.items()}
        return replace(self, capture=replace(self.capture, graphs=graphs), verdicts=verdicts)


@collector_paused()
def lower(call: Call, *, backward: bool, recompute: bool, card: Card | None = None) -> LoweredCapture:
    pretended = None if any(tensor.is_cuda for tensor in call.tensors) and not is_dry(card) else card
    capture, call = trace(call, backward=backward, recompute=recompute, card=pretended)
    with pretending(pretended), torch.autocast("cuda", enabled=False) if pretended else contextlib.nullcontext():
        verdicts = {name: verdicts_of(graph, pretended) for name, graph in capture.graphs.items()}
    return LoweredCapture(capture, verdicts, call.key, call.overlaps(), autocast_state(), call.seen, pretended)


def lower_subject(subject: Subject) -> LoweredCapture:
    call = Call(subject.fn, subject.args, subject.kwargs)
    return lower(call, backward=subject.backward, recompute=subject.recompute, card=subject.card)
