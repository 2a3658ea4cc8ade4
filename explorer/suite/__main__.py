"""Time eager, torch.compile and the explorer on the gallery. Writes suite.json, suite.md and suite.png."""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from explorer.errors import ExplorerError, choice
from explorer.execute.building.executors import choose
from explorer.execute.kernel import EXECUTORS
from explorer.files import as_path, write_text
from explorer.gallery.workloads import MAX_SCALE, WORKLOADS
from explorer.suite import tables
from explorer.suite.cases import ALL_MODELS, Case, Setup, cases_for
from explorer.suite.report import PARTS, Report
from explorer.suite.run import run_cases
from explorer.suite.turns import Turns

NAMES = (*WORKLOADS, *ALL_MODELS)
DTYPES = ("bfloat16", "float16", "float32")
MODES = {"both": (False, True), "forward": (False,), "backward": (True,)}
CPU_SCALE = 128


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m explorer.suite", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", metavar="PART", help=f"of: {', '.join(PARTS)} (default: all)")
    add("--names", nargs="+", metavar="NAME", help=f"of: {', '.join(NAMES)} (default: all)")
    add("--mode", default="both", help="forward, backward (forward + backward) or both, for the workloads")
    add("--dtype", help=f"{', '.join(DTYPES)} (default: the gallery's own)")
    add(
        "--scale",
        type=int,
        help=f"divides the leading size, and above 1 makes the models small (GPU: 1, CPU: {CPU_SCALE})",
    )
    add("--device", help="cuda or cpu (default: cuda if there is a GPU)")
    add("--executor", default="auto", help=", ".join(EXECUTORS))
    add("--no-torch-compile", action="store_true", help="leave torch.compile out")
    add("--details", action="store_true", help="also record the models' kernels and partitions")
    add("--jobs", type=int, default=1, help="processes that compile at once; they are timed one at a time")
    add(
        "--out",
        default="suite-results",
        help="the folder for the results; rows already there are kept unless run again",
    )
    add("--combine", nargs="+", metavar="JSON", help="run nothing: add the rows of these suite.json files to --out")
    return parser


def _chosen(setting: str, words: Sequence[str] | None, allowed: Iterable[str]) -> list[str]:
    given = [word for text in words or allowed for word in text.replace(",", " ").split()]
    return list(dict.fromkeys(choice(setting, word, allowed) for word in given))


def _selection(given: argparse.Namespace, locks: Path) -> tuple[list[Case], Setup]:
    device = choice("--device", given.device or ("cuda" if torch.cuda.is_available() else "cpu"), ("cuda", "cpu"))
    if device == "cuda" and not torch.cuda.is_available():
        raise ExplorerError("There is no CUDA GPU here. Pass --device cpu.")
    scale = (1 if device == "cuda" else CPU_SCALE) if given.scale is None else given.scale
    if not 1 <= scale <= MAX_SCALE:
        raise ExplorerError(f"--scale must be from 1 to {MAX_SCALE}, not {scale}.")
    if given.jobs < 1:
        raise ExplorerError(f"--jobs must be at least 1, not {given.jobs}.")
    executor = choice("--executor", given.executor, EXECUTORS)
    choose(executor, torch.device(device))
    parts = [
        part
        for part in _chosen("--parts", given.parts, PARTS)
        if device == "cuda" or part not in ("cuda_graph", "graphed")
    ]
    dtype = given.dtype and choice("--dtype", given.dtype, DTYPES)
    modes = MODES[choice("--mode", given.mode, MODES)]
    cases = cases_for(parts, _chosen("--names", given.names, NAMES), modes, dtype, scale)
    if not cases:
        raise ExplorerError(
            "That selects nothing. Models are only in the parts 'models' and 'graphed', and CUDA graphs need a GPU."
        )
    turns = Turns(locks if given.jobs > 1 else None)
    return cases, Setup(device, executor, not given.no_torch_compile, given.details, given.jobs, turns)


def _write(report: Report, folder: Path) -> None:
    report.save(folder / "suite.json")
    write_text(folder / "suite.md", tables.markdown(report))


def _run(given: argparse.Namespace, locks: Path) -> Report:
    from explorer.suite.plot import plot_suite

    folder = as_path(given.out)
    report = Report.load(folder / "suite.json") if (folder / "suite.json").exists() else Report()
    for path in given.combine or ():
        report = report.updated(Report.load(path).entries)
    selection = None if given.combine else _selection(given, locks)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ExplorerError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    _write(report, folder)
    start = time.monotonic()
    for done, entries in enumerate(run_cases(*selection) if selection else (), 1):
        report = report.updated(entries)
        _write(report, folder)
        for entry in entries:
            cells = "  ".join(f"{name} {text}" for name, text in list(tables.record(entry).items())[1:] if text)
            summary = f"FAILED: {entry.failure}" if entry.failure else cells
            print(f"[{done}, {time.monotonic() - start:.0f} s] {entry.part}: {entry.title}  {summary}", flush=True)
    plot_suite(report).savefig(folder / "suite.png")
    print(f"\n{tables.bars_table(report)}\n\nThe rows are in {folder / 'suite.md'}.")
    return report


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if a row failed, was wrong or fell back. A missed bar alone is no error."""
    given = _parser().parse_args(arguments)
    try:
        with tempfile.TemporaryDirectory(prefix="explorer-") as locks:
            report = _run(given, Path(locks))
    except ExplorerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"Interrupted. The finished rows are in {given.out}.", file=sys.stderr)
        return 130
    return int(any(entry.fault for entry in report.entries))


if __name__ == "__main__":
    sys.exit(main())
