"""What the watch of a script has seen of its steps, and the one step that it reports."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from explorer.capture.dry.run import DryRun
from explorer.capture.dynamo.as_written import OwnCompiles
from explorer.capture.recording.allocations import dense_tensors
from explorer.errors import ExplorerError
from explorer.graph.ops import specs_of
from explorer.graph.origin import Origin
from explorer.script.model_call import ModelCall
from explorer.script.stack import Stack
from explorer.script.window import AS_WRITTEN, NOTHING, Window
from explorer.step.step import Step
from explorer.step.usage import Usage
from explorer.wording import counted, listed

Shape = tuple[int, ...]
_FIRST_STEP = "That is the script's only step, so it also makes the optimizer's state, which later steps would hold."
_NO_UPDATE = "One of its models has an optimizer that made no update in {steps} steps, so that work is left out."


class Inputs(NamedTuple):
    """The shapes that a model was called with. `chief` is that of its tokens, or else of its first batch of data."""

    chief: Shape
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, call: ModelCall) -> Inputs:
        tensors = dense_tensors((call.args, call.kwargs))
        chief = min(tensors, key=lambda each: (each.ndim < 2, each.is_floating_point()), default=None)
        return cls(() if chief is None else tuple(chief.shape), tuple(tuple(each.shape) for each in tensors))


@dataclass(eq=False)
class Seen:
    """One step. `calls` has the inputs of each call of a model in it, and `main` those of the main model's."""

    calls: list[Inputs] = field(default_factory=list)
    main: list[Inputs] = field(default_factory=list)
    weights: set[frozenset[int]] = field(default_factory=set)  # of each model
    backwards: Counter[object] = field(default_factory=Counter)  # by where they were called
    updates: dict[torch.optim.Optimizer, Origin | None] = field(default_factory=dict)  # with the user's line
    update_counts: Counter[torch.optim.Optimizer] = field(default_factory=Counter)
    is_partial: bool = False  # it called a model whose optimizer made no update
    window: Window | None = None
    is_recorded: bool = False  # its window gives the step that is reported
    passes: int = 0  # of the loop
    trained: int = 0  # calls with gradients, which an evaluation before the first step does not make
    skipped: int = 0  # calls that only repeated earlier ones
    recompiles: int = 0  # in the whole run, as it ended

    def note_call(self, call: ModelCall, *, is_main: bool) -> None:
        self.calls.append(Inputs.of(call))
        self.weights.add(call.weights)
        self.trained += call.trains
        if is_main:
            self.main.append(self.calls[-1])

    def note_backward(self, stack: Stack) -> None:
        self.backwards[tuple((place.code, place.line) for place in stack)] += 1

    def note_update(self, optimizer: torch.optim.Optimizer, line: Origin | None) -> None:
        self.updates[optimizer] = line
        self.update_counts[optimizer] += 1

    def note_optimizers(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """As it ends, with all that the script has."""
        waiting = _weights_of(optimizers) - _weights_of(self.updates)
        self.is_partial = bool(self.updates) and any(not waiting.isdisjoint(each) for each in self.weights)

    def close(self) -> None:
        if self.window:
            self.window.close()

    @property
    def is_empty(self) -> bool:
        return not (self.calls or self.backwards)

    @property
    def accumulated(self) -> int:
        """How many backward passes one line ran."""
        return max(self.backwards.values(), default=0)

    @property
    def accumulates(self) -> bool:
        """Whether those passes add up. They do not if each has its own update, as each of LBFGS's has."""
        searches = any(isinstance(each, torch.optim.LBFGS) for each in self.updates)
        return self.accumulated > max(self.update_counts.values(), default=1) and not searches

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for inputs in self.main for shape in inputs.shapes)

    @property
    def work(self) -> tuple[int, int]:
        """The largest step has the most."""
        return len(self.updates), self.size

    def heard(self) -> Step | None:
        step = self.window and self.window.step()
        return step if isinstance(step, Step) else None

    def __str__(self) -> str:
        return listed(dict.fromkeys(str(list(inputs.chief)) for inputs in self.main))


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
    """`steps` are those that have ended."""

    def __init__(self) -> None:
        self.steps: list[Seen] = []
        self.current = Seen()

    def end_step(self) -> None:
        self.current.recompiles = OwnCompiles.current.recompiles.count if OwnCompiles.current else 0
        self.steps.append(self.current)
        self.drop_step()

    def drop_step(self) -> None:
        self.current.close()
        self.current = Seen()

    def has_seen(self, call: ModelCall) -> bool:
        return any(call.weights in seen.weights for seen in (*self.steps, self.current))

    @property
    def recorded(self) -> Seen | None:
        return next((seen for seen in reversed(self.steps) if seen.is_recorded), None)

    @property
    def is_recompiling(self) -> bool:
        return self.steps[-1].recompiles > self.steps[0].recompiles

    @property
    def is_generation(self) -> bool:
        """Inference whose first call takes whole sequences, and whose later steps take one more token each."""
        if len(self.steps) < 2 or not all(seen.main and not seen.backwards for seen in self.steps):
            return False
        first, *later = self.steps
        return first.calls[0].chief[1:2] > (1,) and all(seen.main[-1].chief[1:2] == (1,) for seen in later)

    @property
    def shapes_vary(self) -> bool:
        return not self.is_generation and len({frozenset(seen.main) for seen in self._comparable()}) > 1

    @property
    def steps_differ(self) -> bool:
        """In their shapes, in how often they call the main model, or in which optimizers update."""
        calls_differ = not self.is_generation and len({tuple(seen.main) for seen in self._comparable()}) > 1
        return calls_differ or any(seen.is_partial for seen in self.steps[1:])

    def found(
        self, step: Step | ExplorerError, what: str, notes: list[str], seen: Seen | None, usage: Usage
    ) -> FoundStep | ExplorerError:
        """The finding for a recorded step. `seen` is its place in the history, if it had a window."""
        if isinstance(step, ExplorerError):
            return step
        own, others = OwnCompiles.current, {}
        options = own.options if own else None
        last = seen or (self.steps[-1] if self.steps else Seen())
        if last.accumulates:
            what += f", whose gradients accumulate over {last.accumulated} passes"
        elif last.passes > 1:
            what += f", which goes round it {last.passes} times"
        if last.skipped:
            notes.append(f"{last.skipped} of its calls of the model repeat an earlier one, and are counted as that.")
        if seen and seen is self.steps[0]:
            notes.append(_FIRST_STEP)
        if self.is_generation and (prefill := self.steps[0].heard()):
            others["prefill"], what = prefill, f"{what}, which is the decode step that follows the prefill"
        if self.steps_differ:
            updates = self._about_updates(last)
            notes += [self._about_shapes(last), *updates] if self.shapes_vary else updates or [self._about_calls(last)]
            largest = max(self._comparable() or [last], key=lambda each: (each.work, each.window is not None))
            is_as_written = largest.window and (options is None or largest.window.compiles == AS_WRITTEN)
            if largest.work > last.work and is_as_written and (heard := largest.heard()):
                others["largest"] = heard
        elif not (seen or _takes(step, last)):
            notes.append(f"Shapes vary between steps: the model's input was {last} in the steps before this one.")
        # On the host the ops heard with no Dynamo are the CPU's, and no better a guide to the card's.
        if step.recording and step.recording.uses_cuda:
            step = replace(step, plain=self._plain(step, seen))
        step = replace(step, recompiles=own.recompiles.in_order() if own else ())  # the script's own, and not ours
        step = replace(step, usage=replace(usage, shapes_vary=self.shapes_vary, is_generation=self.is_generation))
        if DryRun.current:
            step = replace(step, stand_ins=tuple(dict.fromkeys(DryRun.current.stand_ins)))
        return FoundStep(step, what, tuple(notes), options, others)

    def _comparable(self) -> list[Seen]:
        """The steps that should have equal shapes. An evaluation may have come before the first one's own calls."""
        later = [seen for seen in self.steps[1:] if seen.main]
        if not later or len(self.steps[0].main) < len(later[0].main):
            return later
        return [replace(self.steps[0], main=self.steps[0].main[-len(later[0].main) :]), *later]

    def _plain(self, step: Step, seen: Seen | None) -> Step | None:
        """A step that was heard with no Dynamo, and had the shapes of `step`. A decode step's cache cannot."""
        for other in self.steps:
            if other.window and other.window.compiles == NOTHING:
                is_alike = (other.calls == seen.calls or self.is_generation) if seen else _takes(step, other)
                if is_alike and not (seen and seen.updates.keys() != other.updates.keys()):
                    return other.heard()
        return None

    def _about_updates(self, recorded: Seen) -> list[str]:
        """Those that only some steps make."""
        steps, notes = self.steps[1:], []
        lines = {optimizer: line for seen in steps for optimizer, line in seen.updates.items()}
        for optimizer, line in lines.items():
            if (count := sum(optimizer in seen.updates for seen in steps)) < len(steps):
                update = f"{type(optimizer).__name__}'s update" + (f" at {line}" if line else "")
                has = "has" if optimizer in recorded.updates else "lacks"
                notes.append(f"Steps differ: {update} ran in {count} of {len(steps)}. The recorded step {has} it.")
        return notes or ([_NO_UPDATE.format(steps=len(steps))] if all(seen.is_partial for seen in steps) else [])

    def _about_calls(self, recorded: Seen) -> str:
        counts = [len(seen.main) for seen in self._comparable()]
        return (
            f"Steps differ: they called the model from {min(counts)} to {max(counts)} times. "
            f"The recorded step has {counted(len(recorded.main), 'call')}."
        )

    def _about_shapes(self, recorded: Seen) -> str:
        steps = self._comparable()
        sizes = [seen.size for seen in steps]
        smallest, largest = (steps[sizes.index(choose(sizes))] for choose in (min, max))
        growing = ", and was still growing" if len(sizes) > 3 and sizes == sorted(set(sizes)) else ""
        return (
            f"Shapes vary between steps: in {len(steps)} steps the model's input went from {smallest} to {largest}"
            f"{growing}. The recorded step has {recorded}."
        )


def _weights_of(optimizers: Iterable[torch.optim.Optimizer]) -> set[int]:
    return {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}


def _takes(step: Step, seen: Seen) -> bool:
    """Whether a step has tensors of all the shapes that the main model took in another."""
    shapes = {spec.shape for graph in step.graphs.values() for node in graph.nodes for spec in specs_of(node)}
    return all(inputs.chief in shapes for inputs in seen.main if inputs.chief)
