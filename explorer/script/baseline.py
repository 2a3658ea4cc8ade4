"""Holds a step's report against an earlier one from --json."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from explorer.cost.change_text import lines_text, totals_text
from explorer.cost.line_changes import LineCost, line_changes
from explorer.cost.prediction import label_of
from explorer.cost.totals import Cost, Total, Totals
from explorer.errors import ExplorerError
from explorer.files import as_path
from explorer.script.report import FORMAT, OTHER_STEPS, WRITTEN, cost_as_written
from explorer.trace.groups import EAGER
from explorer.wording import format_bytes, listed, wrapped

DEFAULT_THRESHOLD = 5.0  # percent
MAX_BYTES = 100_000_000
_AGAIN = "Write it with `python -m explorer --json train.py > old.json`."


@dataclass(frozen=True)
class Costs:
    """What a report says of the script as written.

    steps: the cost of its "step", and of its "prefill" or "largest" step if it has one.
    lines: None if the report has none.
    """

    gpu: str
    calibrated: bool
    as_written: str
    steps: Mapping[str, Cost]
    lines: list[LineCost] | None

    @classmethod
    def of(cls, report: Mapping[str, Any]) -> Costs:
        """Raises a KeyError, TypeError, ValueError or AttributeError where the report is not as we write it."""
        as_written, prediction = report["as_written"], report["prediction"]
        if as_written not in WRITTEN:
            raise ValueError(f"{as_written!r:.40} is neither {' nor '.join(WRITTEN)}")
        predictions = {"step": prediction} | {name: report[name] for name in OTHER_STEPS if name in report}
        steps = {name: cost_as_written(each, as_written == EAGER) for name, each in predictions.items()}
        for cost in steps.values():
            for value in cost:
                _number(value)
        lines = list(map(_line, report["lines"])) if "lines" in report else None
        card = _text(prediction["gpu"]), bool(prediction["calibrated"])
        return cls(*card, as_written, steps, lines)

    @property
    def label(self) -> str:
        return label_of(self.gpu, self.calibrated)


@dataclass(frozen=True)
class Baseline:
    """`threshold` is the growth that is allowed, in percent."""

    file: str
    costs: Costs
    threshold: float

    @classmethod
    def read(cls, file: str, threshold: float) -> Baseline:
        report = _report_in(file)
        try:
            return cls(file, Costs.of(report), threshold)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ExplorerError(f"The baseline {file} is damaged: {cause}. {_AGAIN}") from None


class Verdict:
    """What changed since a baseline. `grown` has the totals that are past its threshold."""

    def __init__(self, baseline: Baseline, now: Costs) -> None:
        self._baseline, self._now, old = baseline, now, baseline.costs
        self._totals = {name: Totals.of(old.steps[name], cost) for name, cost in now.steps.items() if name in old.steps}
        self._lines = None if old.lines is None else line_changes(old.lines, now.lines or [])
        self.grown = [
            _named(step, total) for step, totals in self._totals.items() for total in _past(totals, baseline.threshold)
        ]

    def text(self, *, ops: bool) -> str:
        baseline, old, now = self._baseline, self._baseline.costs, self._now
        title = f"Against {baseline.file}, the step as written is {self._totals['step'].verdict}, {now.label}:"
        parts = [totals_text(title, [_named(step, each) for step, own in self._totals.items() for each in own])]
        if old.as_written != now.as_written:
            parts.append(f"The baseline ran {WRITTEN[old.as_written]}, and this runs {WRITTEN[now.as_written]}.")
        if self._lines is None:
            parts.append("The baseline has no lines. Write it again to see where the time changes.")
        else:
            parts.append(lines_text(self._lines, ops=ops, rest_in="--json"))
        threshold = f"the threshold of {baseline.threshold:g}%"
        if self.grown:
            parts.append(wrapped(f"FAILED: {listed(total.name for total in self.grown)} grew past {threshold}."))
        else:
            parts.append(f"Passed: the step's time and memory did not grow past {threshold}.")
        return "\n\n".join(parts)

    def to_dict(self) -> dict[str, Any]:
        totals = [_named(step, each) for step, own in self._totals.items() for each in own]
        return {
            "provenance": "predicted",
            "file": self._baseline.file,
            "threshold": self._baseline.threshold,
            "passed": not self.grown,
            "grown": [total.name for total in self.grown],
            "totals": {total.name: [total.before, total.after] for total in totals},
            "lines": self._lines and [vars(line) for line in self._lines],
        }


def _past(totals: Totals, threshold: float) -> list[Total]:
    """More kernel time is no loss in a step that now ends sooner, as under a CUDA graph."""
    allowed = threshold / 100 + 1e-9  # sums in another order differ in their last digits
    counted = [totals.wall, totals.memory] if totals.wall.growth < -allowed else totals
    return [total for total in counted if total.growth > allowed]


def _named(step: str, total: Total) -> Total:
    return total if step == "step" else total._replace(name=f"{total.name} of the {OTHER_STEPS[step]}")


def _report_in(file: str) -> dict[str, Any]:
    try:
        with as_path(file).open("rb") as opened:
            data = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise ExplorerError(f"Cannot read the baseline {file}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ExplorerError(f"{file} is no baseline: it is larger than {format_bytes(MAX_BYTES)}. {_AGAIN}")
    if not data.strip():
        raise ExplorerError(
            f"The baseline {file} is empty. The run that wrote it may have failed, and `> {file}` empties it before "
            f"this one starts. {_AGAIN}"
        )
    try:
        report = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ExplorerError(
            f"The baseline {file} is not JSON: {error}. It may be cut off, or hold other output too. {_AGAIN}"
        ) from None
    if not (isinstance(report, dict) and {"format", "script"} <= report.keys()):
        raise ExplorerError(f"{file} is no baseline: it is not the report of a script. {_AGAIN}")
    if report["format"] != FORMAT:
        raise ExplorerError(
            f"The baseline {file} has format {report['format']!r:.20}, and this package reads {FORMAT}."
        )
    if not {"as_written", "lines"} & report.keys():
        raise ExplorerError(
            f"The baseline {file} is from an earlier release. That had no lines, and recorded and priced a step in "
            f"another way, so its figures would show changes that your code did not make. {_AGAIN}"
        )
    return report


def _line(entry: Mapping[str, Any]) -> LineCost:
    by_module = {name: _number(seconds) for name, seconds in entry["by_module"].items()}
    return LineCost(_text(entry["source"]), _text(entry["text"]), by_module, entry.get("ops", {}))


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e30:
        raise ValueError(f"{value!r:.40} should be a number, and not negative")
    return float(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.40} should be text")
    return value
