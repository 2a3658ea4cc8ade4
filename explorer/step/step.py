"""The graphs that one call runs, in order and with nothing left out."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from explorer.capture.call import Autocast, callable_name
from explorer.capture.dry.reads import StandIn
from explorer.capture.dry.run import check_outside_dry_run
from explorer.capture.dynamo.breaks import Break
from explorer.capture.dynamo.recompiles import Recompile
from explorer.errors import ExplorerError
from explorer.graph.cards import Card, card_named
from explorer.graph.ops import Graph, device_of
from explorer.graph.runs import Run
from explorer.graph.target import is_dry
from explorer.primitives.lowered import LoweredCapture, Subject, lower_subject
from explorer.primitives.support import Verdict
from explorer.step.assembly import Heard
from explorer.step.recording import Recording
from explorer.step.runs import captured_runs
from explorer.step.usage import Usage


@dataclass(frozen=True, eq=False)
class Step:
    """All that is known of a program before any fuser groups it.

    whole: if it was captured, the one trace that stands in for the call.
    recording: if it was recorded, what runs its Python again and hands over each of its graphs.
    plain: the same call with no Dynamo, if it was heard so too. Libraries run other ops then, and those are eager's.
    usage: how the user runs it, as far as its ops do not tell.
    """

    subject: Subject
    graphs: Mapping[str, Graph]
    verdicts: Mapping[str, Mapping[fx.Node, Verdict]]  # by graph name
    runs: tuple[Run, ...]
    breaks: tuple[Break, ...]
    fingerprint: str  # equal for steps that compile the same ops, in any process
    autocast: Autocast
    whole: LoweredCapture | None = None
    recording: Recording | None = None
    recompiles: tuple[Recompile, ...] = ()
    stand_ins: tuple[StandIn, ...] = ()
    plain: Step | None = None
    usage: Usage = Usage()  # noqa: RUF009

    __deepcopy__ = Graph.__deepcopy__

    @classmethod
    def capture(cls, subject: Subject) -> Step:
        """Trace the subject without running it."""
        return cls.of(subject, lower_subject(subject))

    @classmethod
    def of(cls, subject: Subject, lowered: LoweredCapture, breaks: Sequence[Break] = ()) -> Step:
        """The step that is this one trace of the subject."""
        graphs, runs = lowered.graphs, captured_runs(subject, lowered)
        return cls(
            subject, graphs, lowered.verdicts, runs, tuple(breaks), lowered.fingerprint, lowered.autocast, lowered
        )

    @classmethod
    def record(cls, subject: Subject, names: Mapping[str, str] | None = None) -> Step:
        """Call the subject once. With the `names` of an earlier recording, the same graphs keep their names."""
        recording = Recording(subject, names)
        return cls.heard_by(recording, recording.call_once())

    @classmethod
    def heard_by(cls, recording: Recording, heard: Heard) -> Step:
        return cls(recording.subject, **heard._asdict(), autocast=recording.autocast, recording=recording)

    @property
    def name(self) -> str:
        return callable_name(self.subject.fn)

    @cached_property
    def device(self) -> torch.device:
        return device_of(graph.device for graph in self.graphs.values())

    @cached_property
    def card(self) -> Card | None:
        """The one that was named, or else the one that the program is on, if we know it."""
        if self.subject.card is None and self.device.type == "cuda" and torch.cuda.is_available():
            with contextlib.suppress(ExplorerError):
                return card_named(torch.cuda.get_device_name(self.device))
        return self.subject.card

    @property
    def has_backward(self) -> bool:
        return any(graph.is_backward for graph in self.graphs.values())

    @property
    def leaves_backward(self) -> bool:
        """Whether the step has a backward pass that the call leaves to its caller."""
        return any(run.is_assumed for run in self.runs)

    def check_not_pretended(self) -> None:
        if is_dry(self.subject.card):
            raise ExplorerError(
                f"This program comes from a dry run, so its tensors have no values and it cannot run. Its predictions "
                f"for the {self.subject.card} need no run. To measure it, capture or record it on a real GPU."
            )
        check_outside_dry_run()
        if self.whole and self.whole.pretended:
            raise ExplorerError(
                f'This program was traced as on a GPU (gpu="{self.whole.pretended}"), and its inputs are not on one, '
                "so it cannot run. Capture it with inputs on CUDA, or without gpu= to run it on the CPU."
            )
