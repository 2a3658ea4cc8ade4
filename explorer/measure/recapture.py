"""Captures a program again, here or in the worker, and checks that it still gives the ops that the plan shows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from explorer.capture.call import Autocast, Call, autocasting
from explorer.capture.state.walk import Seen
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.execute.stepwise import check_not_pretended
from explorer.graph.ops import specs_of
from explorer.primitives.lowered import Lowered, Subject, lower_subject
from explorer.primitives.recorded import Recorded


class Changed(ExplorerError):
    """The program no longer gives the graphs that were captured."""


@dataclass(frozen=True)
class CaptureFacts:
    """All that a run needs of the user's capture, which itself cannot be pickled."""

    fingerprint: str
    device: torch.device
    backward: bool  # a step differentiates the result
    has_effects: bool
    autocast: Autocast
    dtypes: frozenset[torch.dtype]  # of every tensor in the graphs
    grad_enabled: bool = False  # even if no step differentiates the result
    names: Mapping[str, str] | None = None  # a recorded program's, for its graphs

    @property
    def is_recorded(self) -> bool:
        return self.names is not None

    @classmethod
    def of(cls, lowered: Lowered | Recorded) -> CaptureFacts:
        nodes = [node for graph in lowered.graphs.values() for node in graph.nodes]
        dtypes = frozenset(spec.dtype for node in nodes for spec in specs_of(node))
        backward = any(graph.is_backward for graph in lowered.graphs.values())
        facts = cls(lowered.fingerprint, lowered.device, backward, True, lowered.autocast, dtypes)
        if isinstance(lowered, Lowered):
            return replace(facts, has_effects=lowered.capture.has_effects)
        backward &= not lowered.calls_backward
        return replace(facts, backward=backward, grad_enabled=lowered.grad_enabled, names=dict(lowered.names))


def check_runnable(lowered: Lowered | Recorded) -> None:
    check_not_pretended(lowered)
    kind = lowered.device.type
    if kind == "meta":
        raise ExplorerError("Meta tensors hold no data, so there is nothing to run. Capture with real tensors to time.")
    if kind not in ("cpu", "cuda"):
        raise ExplorerError(f"Only programs on the CPU or on CUDA can be timed, and this one is on {kind}.")


def call_of(subject: Subject, autocast: Autocast, seen: tuple[Seen, ...] = ()) -> Call:
    with autocasting(autocast):
        return Call(subject.fn, subject.args, subject.kwargs, seen)


def capture_again(subject: Subject, autocast: Autocast) -> Lowered:
    """The user saw this capture's warnings the first time."""
    with autocasting(autocast), warnings.catch_warnings(action="ignore", category=ExplorerWarning):
        return lower_subject(subject)


def fits(known: Lowered, subject: Subject, facts: CaptureFacts) -> bool:
    return call_of(subject, facts.autocast, known.seen).key == known.key


def current_capture(subject: Subject, facts: CaptureFacts, known: Lowered | None) -> Lowered:
    """A capture that fits `subject` as it is now, and has the ops that the plan shows."""
    if known and fits(known, subject, facts):
        return known
    lowered = capture_again(subject, facts.autocast)
    if lowered.fingerprint != facts.fingerprint:
        raise Changed(
            "The program no longer gives the ops that were captured, so its timings would not be this plan's. "
            "Its code, mode (train or eval), attributes or inputs have changed since. Capture it again."
        )
    return lowered
