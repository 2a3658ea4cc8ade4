"""What was recorded of one GPT's training step on an H100: its peak memory, and two profiler traces.

A reader can edit the model, so a recording is given only for a program that has the ops of the one that ran.
"""

import functools
import gzip
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from course.recorded_gpt.sameness import is_recorded_model, is_recorded_step
from explorer.plan import Plan
from explorer.program import Program

FOLDER = Path(__file__).parent
COMPILED_TRACE, EAGER_TRACE = FOLDER / "gpt_compiled.json.gz", FOLDER / "gpt.json.gz"
COSTS = json.loads((FOLDER / "costs.json").read_text())
ORIGIN = f"Recorded for the course, on {COSTS['card']} with torch {COSTS['torch']}"
_NAME_WIDTH = 56


class NotRecorded(Exception):
    """The program is not the one that was recorded."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [str(self)]


class Launches(NamedTuple):
    """The kernels that one op launched for one set of shapes. `seconds` is their mean."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    blocks: int
    seconds: float


def print_peaks(program: Program) -> None:
    """Prints a whole step's predicted peaks, beside the recorded ones if it is the step that was recorded."""
    predicted = program.inductor().predict()
    rows = ("eager", "gpt", predicted.eager_peak_bytes), ("torch.compile", "gpt --compile", predicted.peak_bytes)
    is_recorded = is_recorded_step(program)
    print(f"{'peak memory':14}{'predicted':>10}{'recorded' if is_recorded else '':>10}")
    for label, name, peak in rows:
        recorded = f"{COSTS['scripts'][name]['peak_bytes'] / 1e9:.2f} GB" if is_recorded else ""
        print(f"{label:14}{peak / 1e9:7.2f} GB{recorded:>10}")
    print(f"{ORIGIN}." if is_recorded else _no_recording("recorded peak"))


def compiled_trace(plan: Plan) -> Path:
    """The trace of the step under torch.compile. It raises `NotRecorded` unless `plan` is what that ran."""
    if not is_recorded_model(plan.program):
        raise NotRecorded(f"{_no_recording('trace')} explorer.explore(plan) still shows its prediction.")
    if plan.to_dict()["inductor"] != {}:
        raise NotRecorded("The trace is of torch.compile with its default settings, whose plan is program.inductor().")
    return COMPILED_TRACE


@functools.cache
def launches(trace: Path, *names: str) -> tuple[Launches, ...]:
    """Reads the launches of the ops whose names start with one of `names`, in the order of the trace."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    ops = {event["args"]["External id"]: event for event in events if event["cat"] == "cpu_op"}
    times = defaultdict(list)
    for kernel in sorted((event for event in events if event["cat"] == "kernel"), key=lambda event: event["ts"]):
        op = ops.get(kernel["args"]["External id"])
        if op and op["name"].startswith(names):
            shapes = tuple(tuple(shape) for shape in op["args"].get("Input Dims", ()) if shape)
            x, y, z = kernel["args"]["grid"]
            times[op["name"], shapes, x * y * z].append(kernel["dur"] / 1e6)
    return tuple(Launches(*key, statistics.fmean(each)) for key, each in times.items())


def print_launches(trace: Path, *names: str) -> None:
    """Prints `launches` as a table."""
    found = launches(trace, *names)
    if not found:
        print(f"No op in {trace.name} that launches a kernel starts with {' or '.join(map(repr, names))}.")
        return
    print(f"{'time':>11}{'blocks':>8}  op, and the shapes of its arguments")
    for each in found:
        name = each.op if len(each.op) <= _NAME_WIDTH else f"{each.op[: _NAME_WIDTH - 1]}…"
        print(f"{each.seconds * 1e6:8,.1f} µs{each.blocks:8,}  {name}")
        print(" " * 22, *(list(shape) for shape in each.shapes))
    print(f"{ORIGIN}. Times are means for one launch.")


def _no_recording(kind: str) -> str:
    return (
        f"There is no {kind} for this program: its ops, sizes or card are not those that were recorded. "
        "To get it back, undo your edit and run the cells again from there."
    )
