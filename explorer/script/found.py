"""What the watch of a script has seen of its steps, and the one step that it reports."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.capture.dry.run import DryRun
from explorer.capture.dynamo.as_written import OwnCompiles
from explorer.errors import ExplorerError
from explorer.script.window import Window
from explorer.step.step import Step
from explorer.torch_internals import pytree
from explorer.wording import listed

Shape = tuple[int, ...]


@dataclass
class Seen:
    """One step. `shapes` has that of the first input, for each call of a model in it."""

    shapes: list[Shape] = field(default_factory=list)
    window: Window | None = None

    def note_call(self, args: Any, kwargs: Any) -> None:
        tensors = (leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        self.shapes += [tuple(tensor.shape) for tensor in tensors if not tensor.is_nested][:1]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def heard(self) -> Step | None:
        step = self.window and self.window.step()
        return step if isinstance(step, Step) else None

    def __str__(self) -> str:
        return listed(dict.fromkeys(str(list(shape)) for shape in self.shapes))


@dataclass(frozen=True)
class FoundStep:
    """`what` is a phrase that says which part of the script `step` is.

    compiled_with: Inductor's settings, if the script calls torch.compile.
    others: steps that cost something else, by what they are called.
    """

    step: Step
    what: str
    notes: tuple[str, ...] = ()
    compiled_with: Mapping[str, Any] | None = None
    others: Mapping[str, Step] = field(default_factory=dict)


class History:
    """The steps so far. The last is the one that is running."""

    def __init__(self) -> None:
        self.steps = [Seen()]

    @property
    def is_generation(self) -> bool:
        """A first call that takes whole sequences, and later ones that take one more token each."""
        if len(self.steps) < 3 or not (self.steps[0].shapes and self.steps[1].shapes and self.steps[0].window):
            return False
        return self.steps[1].shapes[-1][1:2] == (1,) and self.steps[0].size > self.steps[1].size

    @property
    def alike(self) -> list[Seen]:
        """The steps that have ended, and that should have equal shapes."""
        return [seen for seen in self.steps[int(self.is_generation) : -1] if seen.shapes]

    @property
    def shapes_vary(self) -> bool:
        """The first step may have had an evaluation before it, so only its last call counts."""
        return len({seen.shapes[-1] for seen in self.alike}) > 1

    def found(self, step: Step | ExplorerError, what: str, notes: list[str], seen: Seen | None) -> Any:
        """The finding for a recorded step. `seen` is its place in the history, if it had a window."""
        if isinstance(step, ExplorerError):
            return step
        others = {}
        plain = self.steps[1] if len(self.steps) > 2 else Seen()
        if step.subject.card is None or step.device.type == "cuda":
            step = replace(step, plain=_if_alike(plain, seen, step))
        if self.is_generation and (prefill := self.steps[0].heard()):
            others["prefill"], what = prefill, f"{what}, which is a decode step"
        if self.shapes_vary:
            smallest, largest = (choose(self.alike, key=lambda each: each.size) for choose in (min, max))
            notes = [
                *notes,
                f"Shapes vary between steps: in {len(self.alike)} steps the model's first input went from {smallest} "
                f"to {largest}. The recorded step has {seen or self.alike[-1]}.",
            ]
            if largest.size > (seen or self.alike[-1]).size and (heard := largest.heard()):
                others["largest"] = heard
        own = OwnCompiles.current
        step = replace(step, recompiles=own.recompiles.in_order() if own else ())  # the script's own, and not ours
        if DryRun.current:
            step = replace(step, stand_ins=tuple(dict.fromkeys(DryRun.current.stand_ins)))
        return FoundStep(step, what, tuple(notes), own.options[-1] if own and own.options else None, others)


def _if_alike(plain: Seen, seen: Seen | None, step: Step) -> Step | None:
    """The step with no Dynamo, unless it had other shapes, or ran the CPU's ops for a card."""
    is_on_card = step.recording and step.recording.uses_cuda
    return plain.heard() if is_on_card and (seen is None or plain.shapes == seen.shapes) else None
