"""Run a PyTorch script for a few steps, record one, and say where its time goes and what to change.

Given a trace from torch.profiler in place of a script, say where its time went.
"""

from __future__ import annotations

import argparse
import json
import sys
import traceback
from collections.abc import Sequence

from explorer.cost.calibration import DEFAULT_CARD
from explorer.errors import ExplorerError
from explorer.script.baseline import DEFAULT_THRESHOLD
from explorer.script.launch import ERROR, launch, show
from explorer.script.options import Options
from explorer.script.report import FORMAT
from explorer.trace.trace import load_trace

_USAGE = """%(prog)s [options] (train.py | -m pkg.train) [its own arguments]
       %(prog)s [options] torchrun [torchrun's options] train.py [its own arguments]
       %(prog)s [--json] trace.json"""
_TRACES = (".json", ".gz")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m explorer", _USAGE, __doc__, allow_abbrev=False)
    add = parser.add_argument
    add("-o", "--out", metavar="PAGE", help="write the interactive page here, as in out.html")
    add(
        "--gpu",
        help=f"a card or a calibration file. Default: that of the trace, baseline or script, or an {DEFAULT_CARD}",
    )
    add("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    add("--ops", action="store_true", help="also name the ops of each line and each piece of advice")
    add("--trace", metavar="FILE", help="a trace of the script from torch.profiler, to put measured times on its lines")
    add("--baseline", metavar="FILE", help="an earlier --json: say what changed, and exit with 1 if the step got worse")
    add(
        "--threshold",
        metavar="PERCENT",
        help=f"how far time or memory may grow past the baseline's. Default: {DEFAULT_THRESHOLD:g}",
    )
    add("-m", nargs=argparse.REMAINDER, dest="module", help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="the script, and then its own arguments")
    return parser


def _parsed(arguments: Sequence[str] | None) -> argparse.Namespace:
    """A trace in the script's place is read as --trace, so options may follow it, and even a script."""
    parser = _parser()
    given = parser.parse_args(arguments)
    given.script = given.script[given.script[:1] == ["--"] :]
    if given.script and not given.module and given.script[0].strip().lower().endswith(_TRACES):
        if given.trace is not None:
            parser.error("give one trace")
        given.trace, *rest = given.script
        given = parser.parse_args(rest, given)
    if given.module or given.script:
        return given
    if given.trace is None:
        parser.error("give a script, as in train.py, a module, as in -m pkg.train, or a trace, as in trace.json")
    for name in ("out", "gpu", "baseline", "threshold"):
        if getattr(given, name) is not None:
            parser.error(f"--{name} needs a script, as in: --trace {given.trace} train.py")
    return given


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parsed(arguments)
    try:
        if given.module or given.script:
            return launch(Options.checked(given))
        trace = load_trace(given.trace)
        show(json.dumps({"format": FORMAT, **trace.to_dict()}, indent=1) if given.json else repr(trace))
        return 0
    except ExplorerError as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:  # Python would exit with 1, which says that a step got worse
        traceback.print_exc()
    return ERROR


if __name__ == "__main__":
    sys.exit(main())
