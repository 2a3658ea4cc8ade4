"""What the command line prints of a recorded step."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence
from typing import Any

from explorer.cost.prediction import LIMITS, Prediction
from explorer.fusers.offered import inductor_as_written
from explorer.plan import Plan
from explorer.program import Program
from explorer.script.found import FoundStep
from explorer.wording import counted, format_bytes, format_seconds, listed

TOP_ADVICE = 5
_WRAP = textwrap.TextWrapper(110, subsequent_indent="   ", break_long_words=False, break_on_hyphens=False)
_OTHER_STEPS = {"prefill": "The prefill, which reads the prompt,", "largest": "The largest step"}


class Report:
    """A script that compiles gets Inductor's plan, and any other gets ours. `gpu` is as in `Plan.predict`."""

    def __init__(self, found: FoundStep, gpu: str | None) -> None:
        self._found, self._gpu, self.notes = found, gpu, list(found.notes)
        self._fuser = None
        if found.compiled_with is not None:
            self._fuser, left_out = inductor_as_written(found.compiled_with)
            if left_out:
                self.notes.append(f"Inductor's plan is that without {listed(left_out)}, which would need a real run.")
        self.plan = self._plan_of(Program(found.step))

    def as_text(self) -> str:
        """Breaks that every training step has are only counted, unless they leave some code out."""
        breaks, advice = self.plan.program.breaks, self.plan.advice(self._gpu)
        own = [each for each in breaks if not each.is_routine or each.abandons_function]
        heading = counted(len(own), "graph break") if own else "No graph breaks"
        if len(own) < len(breaks):
            heading += f", besides {len(breaks) - len(own)} that every training step has"
        items = [f"{number}. {item}" for number, item in enumerate(advice[:TOP_ADVICE], 1)]
        if len(advice) > TOP_ADVICE:
            items.append(f"And {len(advice) - TOP_ADVICE} more, in the page and in --json.")
        prediction = self.plan.predict(self._gpu)
        others = [self._about(name, other) for name, other in self._other_steps().items()]
        return "\n\n".join(
            [
                wrapped([f"{heading}{':' if own else '.'}", *map(str, own)]),
                f"{wrapped([self._as_written()])}\n{prediction.table()}",
                *([wrapped([*others, *prediction.notes])] if others or prediction.notes else []),
                wrapped([advice.headline, *items]),
            ]
        )

    def as_data(self) -> dict[str, Any]:
        program = self.plan.program
        return {
            "as_written": "eager" if self._fuser is None else "torch.compile",
            "breaks": [{"source": b.source, "reason": b.reason, "routine": b.is_routine} for b in program.breaks],
            "recompiles": [vars(each) for each in program.recompiles],
            "stand_ins": [vars(each) for each in program.stand_ins],
            "prediction": self.plan.predict(self._gpu).to_dict(),
            **{name: other.to_dict() for name, other in self._other_steps().items()},
            "advice": self.plan.advice(self._gpu).to_dict(),
        }

    def _plan_of(self, program: Program) -> Plan[Program]:
        return program.partition() if self._fuser is None else program.plan_of(program.explored.grouping(self._fuser))

    def _as_written(self) -> str:
        if self._fuser is None:
            return 'As written, the script runs in eager. "This plan" is what our partitioner would make of it.'
        return f'As written, the script calls torch.compile. "This plan" is its own, {self.plan.grouping.title}.'

    def _other_steps(self) -> dict[str, Prediction]:
        return {name: self._plan_of(Program(step)).predict(self._gpu) for name, step in self._found.others.items()}

    def _about(self, name: str, other: Prediction) -> str:
        return (
            f"{_OTHER_STEPS[name]} is predicted at {format_seconds(other.fused)} of kernel time and "
            f"{format_seconds(other.wall)} of wall time as written, limited by {LIMITS[other.limit]}, with a peak of "
            f"{format_bytes(other.peak_bytes)}."
        )


def about_files(held_back: Sequence[str], new_files: Sequence[str]) -> list[str]:
    sentences = []
    if held_back:
        sentences.append(f"Held back its writes to {listed(held_back)}.")
    if new_files:
        folder = os.path.commonpath(new_files)
        sentences.append(f"Kept what it downloaded, for the real run: {counted(len(new_files), 'file')} in {folder}.")
    return sentences


def wrapped(lines: Sequence[str]) -> str:
    return "\n".join(map(_WRAP.fill, lines))
