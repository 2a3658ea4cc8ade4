"""What the command line prints of a recorded step."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from explorer.cost.advice.item import Advice, Ranked
from explorer.cost.lines import lines_of
from explorer.cost.prediction import LIMITS, Prediction
from explorer.cost.pricing import Pricing
from explorer.cost.totals import Cost
from explorer.errors import ExplorerError
from explorer.files import shortest_path
from explorer.fusers.offered import inductor_as_written
from explorer.graph.origin import Origin
from explorer.plan import Plan
from explorer.program import Program
from explorer.script.found import FoundStep
from explorer.script.line_table import LineTable, place_in_full
from explorer.trace.groups import COMPILED, EAGER
from explorer.trace.measured import Measured
from explorer.trace.trace import Trace
from explorer.wording import counted, format_bytes, format_seconds, listed, wrapped

FORMAT = 1
TOP_ADVICE, TOP_BREAKS, TOP_SLOW = 5, 5, 3
WRITTEN = {EAGER: "in eager", COMPILED: "with torch.compile"}
OTHER_STEPS = {"prefill": "prefill", "largest": "largest step"}
_OPENINGS = {"prefill": "The prefill, which reads the prompt,", "largest": "The largest step"}


class Report:
    """A script that compiles gets Inductor's plan, and any other gets ours.

    gpu: as in `Plan.predict`. folder: the one that paths are relative to. ops: whether to name the ops.
    """

    def __init__(self, found: FoundStep, gpu: str | None, folder: str | None = None, *, ops: bool = False) -> None:
        self._gpu, self._folder, self._names_ops = gpu, folder or os.getcwd(), ops
        self.notes = list(found.notes)
        self._fuser = None
        if found.compiled_with is not None:
            self._fuser, left_out = inductor_as_written(found.compiled_with)
            if left_out:
                self.notes.append(f"Inductor's plan is that without {listed(left_out)}, which would need a real run.")
        self._is_eager = self._fuser is None
        self._as_written = EAGER if self._is_eager else COMPILED
        self.plan = self._plan_of(Program(found.step))
        self._prediction = self.plan.predict(gpu)
        self._others = {name: self._plan_of(Program(other)).predict(gpu) for name, other in found.others.items()}
        self._measured: Measured | None = None

    def add_trace(self, trace: Trace) -> None:
        """Put its times beside the predicted ones, here and in the plan's page."""
        try:
            self._measured = self.plan.measured(trace, gpu=self._gpu)
        except ExplorerError:
            if not (trace.is_compiled and self._is_eager):
                raise
            raise ExplorerError(
                f"{trace.name} is of a step under torch.compile, and the script did not call it here. "
                "Give the script the arguments that it was traced with."
            ) from None

    def lead(self) -> str:
        """What the script costs as it is written, at which lines, and then the prediction's table."""
        prediction, how = self._prediction, WRITTEN[self._as_written]
        kind = "a decode step" if "prefill" in self._others else "a step"
        sentences = [f"As written, {how}, {kind} is {prediction.label} to take {self._cost(prediction)}."]
        sentences += [f"{_OPENINGS[name]} takes {self._cost(other)}." for name, other in self._others.items()]
        if measured := self._measured:
            sentences.append(
                f"In {measured.trace.name}, {measured.trace.label} with the profiler running, a step "
                f"{WRITTEN[measured.ran]} took {format_seconds(measured.wall)}, with {format_seconds(measured.kernel)} "
                f"of kernel time, of which {measured.matched:.1%} is placed on the lines."
            )
        table = f"{prediction.table()}\n{wrapped(self._about_columns())}"
        parts = [paragraphs(sentences), self._lines().text(), paragraphs(self._about_trace()), table]
        return "\n\n".join(filter(None, parts))

    def details(self) -> str:
        """The prediction's notes, the graph breaks and the advice."""
        placed = {str(each): f"{self._path(each.origin)}: {each.reason}" for each in self.plan.program.recompiles}
        notes = [placed.get(note, note) for note in self._prediction.notes]
        items = [f"{number}. {self._in_words(item)}" for number, item in enumerate(self._advice[:TOP_ADVICE], 1)]
        if len(self._advice) > TOP_ADVICE:
            items.append(f"And {len(self._advice) - TOP_ADVICE} more, in the page and in --json.")
        return "\n\n".join(map(paragraphs, filter(None, [notes, self._breaks(), [self._advice.headline, *items]])))

    def as_data(self) -> dict[str, Any]:
        program = self.plan.program
        breaks = [
            {"source": each.source, "reason": each.reason, "routine": each.is_routine, **place_in_full(each.origin)}
            for each in program.breaks
        ]
        recompiles = [
            {name: value for name, value in vars(each).items() if name != "origin"} | place_in_full(each.origin)
            for each in program.recompiles
        ]
        data = {
            "as_written": self._as_written,
            "breaks": breaks,
            "recompiles": recompiles,
            "stand_ins": [vars(each) for each in program.stand_ins],
            "prediction": self._prediction.to_dict(),
            **{name: other.to_dict() for name, other in self._others.items()},
            "lines": self._lines().to_list(),
            "advice": self._advice.to_dict(),
        }
        if self._measured:
            data["measured"] = self._measured.to_dict()
        return data

    @cached_property
    def _advice(self) -> Ranked:
        return self.plan.advice(self._gpu)

    def _lines(self) -> LineTable:
        lines = lines_of(self.plan.grouping, Pricing.of(self.plan.grouping, self._gpu))
        return LineTable(lines, self._measured, self._folder, is_eager=self._is_eager, ops=self._names_ops)

    def _plan_of(self, program: Program) -> Plan[Program]:
        return program.partition() if self._fuser is None else program.plan_of(program.explored.grouping(self._fuser))

    def _breaks(self) -> list[str]:
        """Those that every training step has are only counted, unless they leave some code out."""
        breaks = self.plan.program.breaks
        own = [each for each in breaks if not each.is_routine or each.abandons_function]
        heading = counted(len(own), "graph break") if own else "No graph breaks"
        if self._is_eager:
            heading += " if it were compiled"
        if len(own) < len(breaks):
            heading += f", besides {len(breaks) - len(own)} that every training step has"
        lines = [f"{self._path(each.origin)}: {each.reason}" for each in own[:TOP_BREAKS]]
        if len(own) > TOP_BREAKS:
            lines.append(f"And {len(own) - TOP_BREAKS} more, in the page and in --json.")
        return [f"{heading}{':' if own else '.'}", *lines]

    def _in_words(self, item: Advice) -> str:
        text = str(replace(item, source=self._path(item.origin)) if item.origin else item)
        return f"{text} Ops in {item.graph}: {listed(item.ops)}." if self._names_ops and item.ops else text

    def _about_trace(self) -> list[str]:
        """What the table of lines does not show."""
        if not (measured := self._measured):
            return []
        sentences = []
        if measured.slow:
            sentences.append("Far slower than their bytes allow:")
            slow = (replace(each, source=shortest_path(each.source, self._folder)) for each in measured.slow)
            sentences += [f"{each}." for each in islice(slow, TOP_SLOW)]
        if measured.left_over:
            names = listed(f"{each.name} ({format_seconds(each.seconds)})" for each in measured.left_over)
            sentences.append(f"In the trace, and on no line: {names}.")
        return [*sentences, *measured.notes]

    def _about_columns(self) -> str:
        if self._is_eager:
            return (
                '"Eager" is the script as written. "This plan" is our partitioner\'s, with any optimizer left as it is.'
            )
        title = self.plan.grouping.title
        return f'"This plan" is the script as written: the script calls torch.compile, so it is grouped {title}.'

    def _cost(self, of: Prediction) -> str:
        cost, limit = cost_as_written(vars(of), self._is_eager), of.eager_limit if self._is_eager else of.limit
        return (
            f"{format_seconds(cost.wall)}, limited by {LIMITS[limit]}, with {format_seconds(cost.kernel)} of kernel "
            f"time and a peak of {format_bytes(cost.peak_bytes)}"
        )

    def _path(self, origin: Origin) -> str:
        return shortest_path(origin.path, self._folder)


def cost_as_written(prediction: Mapping[str, Any], is_eager: bool) -> Cost:
    """From a prediction's fields, those of the side that the script runs."""
    names = ("eager_wall", "eager", "eager_peak_bytes") if is_eager else ("wall", "fused", "peak_bytes")
    return Cost(*(prediction[name] for name in names))


def about_files(held_back: Sequence[str], new_files: Sequence[str]) -> list[str]:
    sentences = []
    if held_back:
        sentences.append(f"Held back its writes to {listed(held_back)}.")
    if new_files:
        folder = os.path.commonpath(new_files)
        sentences.append(f"Kept what it downloaded, for the real run: {counted(len(new_files), 'file')} in {folder}.")
    return sentences


def paragraphs(texts: Sequence[str]) -> str:
    return "\n".join(map(wrapped, texts))
