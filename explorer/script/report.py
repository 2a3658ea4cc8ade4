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
        self._prediction = self.plan.predict(gpu)
        self._others = {name: self._plan_of(Program(other)).predict(gpu) for name, other in found.others.items()}

    def lead(self) -> str:
        """What the script costs as it is written, and then the table."""
        prediction = self._prediction
        how = "in eager" if self._fuser is None else "with torch.compile"
        kind = "a decode step" if "prefill" in self._others else "a step"
        sentences = [f"As written, {how}, {kind} is {prediction.label} to take {self._cost(prediction)}."]
        sentences += [f"{_OTHER_STEPS[name]} takes {self._cost(other)}." for name, other in self._others.items()]
        return f"{wrapped(sentences)}\n\n{prediction.table()}\n{wrapped([self._about_columns()])}"

    def details(self) -> str:
        """Breaks that every training step has are only counted, unless they leave some code out."""
        breaks, advice = self.plan.program.breaks, self.plan.advice(self._gpu)
        own = [each for each in breaks if not each.is_routine or each.abandons_function]
        heading = counted(len(own), "graph break") if own else "No graph breaks"
        if self._fuser is None:
            heading += " if it were compiled"
        if len(own) < len(breaks):
            heading += f", besides {len(breaks) - len(own)} that every training step has"
        items = [f"{number}. {item}" for number, item in enumerate(advice[:TOP_ADVICE], 1)]
        if len(advice) > TOP_ADVICE:
            items.append(f"And {len(advice) - TOP_ADVICE} more, in the page and in --json.")
        parts = [self._prediction.notes, [f"{heading}{':' if own else '.'}", *map(str, own)], [advice.headline, *items]]
        return "\n\n".join(map(wrapped, filter(None, parts)))

    def as_data(self) -> dict[str, Any]:
        program = self.plan.program
        return {
            "as_written": "eager" if self._fuser is None else "torch.compile",
            "breaks": [{"source": b.source, "reason": b.reason, "routine": b.is_routine} for b in program.breaks],
            "recompiles": [vars(each) for each in program.recompiles],
            "stand_ins": [vars(each) for each in program.stand_ins],
            "prediction": self._prediction.to_dict(),
            **{name: other.to_dict() for name, other in self._others.items()},
            "advice": self.plan.advice(self._gpu).to_dict(),
        }

    def _plan_of(self, program: Program) -> Plan[Program]:
        return program.partition() if self._fuser is None else program.plan_of(program.explored.grouping(self._fuser))

    def _about_columns(self) -> str:
        if self._fuser is None:
            return (
                '"Eager" is the script as written. "This plan" is our partitioner\'s, with any optimizer left as it is.'
            )
        title = self.plan.grouping.title
        return f'"This plan" is the script as written: the script calls torch.compile, so it is grouped {title}.'

    def _cost(self, of: Prediction) -> str:
        """The figures of the side that the script runs."""
        wall, kernels, limit, peak = of.wall, of.fused, of.limit, of.peak_bytes
        if self._fuser is None:
            wall, kernels, limit, peak = of.eager_wall, of.eager, of.eager_limit, of.eager_peak_bytes
        return (
            f"{format_seconds(wall)}, limited by {LIMITS[limit]}, with {format_seconds(kernels)} of kernel time and a "
            f"peak of {format_bytes(peak)}"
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
