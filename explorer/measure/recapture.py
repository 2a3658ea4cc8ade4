"""Captures a program again, here or in the worker, and checks that it still gives the ops that the plan shows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from explorer.capture.call import Autocast, Call, autocasting
from explorer.capture.state.walk import Seen
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.graph.ops import dtypes_of
from explorer.primitives.lowered import LoweredCapture, Subject
from explorer.step.step import Step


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
    def of(cls, step: Step) -> CaptureFacts:
        recording, dtypes = step.recording, frozenset(dtypes_of(step.graphs.values()))
        has_effects = step.whole is None or step.whole.capture.has_effects
        facts = cls(step.fingerprint, step.device, step.leaves_backward, has_effects, step.autocast, dtypes)
        return replace(facts, grad_enabled=recording.grad_enabled, names=dict(recording.names)) if recording else facts


def check_runnable(step: Step) -> None:
    step.check_not_pretended()
    kind = step.device.type
    if kind == "meta":
        raise ExplorerError("Meta tensors hold no data, so there is nothing to run. Capture with real tensors to time.")
    if kind not in ("cpu", "cuda"):
        raise ExplorerError(f"Only programs on the CPU or on CUDA can be timed, and this one is on {kind}.")


def call_of(subject: Subject, autocast: Autocast, seen: tuple[Seen, ...] = ()) -> Call:
    with autocasting(autocast):
        return Call(subject.fn, subject.args, subject.kwargs, seen)


def capture_again(subject: Subject, autocast: Autocast) -> Step:
    """Capture quietly, since the user saw the warnings the first time."""
    with autocasting(autocast), warnings.catch_warnings(action="ignore", category=ExplorerWarning):
        return Step.capture(subject)


def fits(known: LoweredCapture, subject: Subject, facts: CaptureFacts) -> bool:
    return call_of(subject, facts.autocast, known.seen).key == known.key


def current_capture(subject: Subject, facts: CaptureFacts, known: LoweredCapture | None) -> LoweredCapture:
    """A capture that fits `subject` as it is now, and has the ops that the plan shows."""
    if known and fits(known, subject, facts):
        return known
    lowered = capture_again(subject, facts.autocast).whole
    if not lowered or lowered.fingerprint != facts.fingerprint:
        raise Changed(
            "The program no longer gives the ops that were captured, so its timings would not be this plan's. "
            "Its code, mode (train or eval), attributes or inputs have changed since. Capture it again."
        )
    return lowered
