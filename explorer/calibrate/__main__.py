"""Time each class of kernel on this GPU, and write a file for plan.predict(gpu=FILE). It needs the GPU for a minute."""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from explorer.calibrate import samples, timing
from explorer.calibrate.fit import fitted
from explorer.calibrate.host import host_samples
from explorer.calibrate.programs import Draw
from explorer.cost.calibration import DEFAULT_CARD, calibration_for
from explorer.errors import ExplorerError
from explorer.files import as_path, write_text

SECONDS = 52
LARGEST = 2**26  # elements of a tensor
_BYTES_FOR_EACH = 400  # of those elements, since several programs are held at once


def measure(path: Path) -> None:
    limit = min(LARGEST, torch.cuda.mem_get_info()[0] // _BYTES_FOR_EACH)
    draw, start = functools.partial(Draw, device="cuda", limit=limit), time.monotonic()

    def eager(at: int) -> Iterable[samples.Sample]:
        left, family = max(start + SECONDS - time.monotonic(), SECONDS / 5), timing.FAMILIES[at]
        return timing.eager_samples(family, draw, left * family.share / sum(f.share for f in timing.FAMILIES[at:]))

    parts: list[tuple[str, Callable[[], Iterable[samples.Sample]]]] = [
        ("hardware", timing.hardware_samples),
        ("host", lambda: host_samples("cuda")),
        ("fused", lambda: timing.fused_samples(draw, 33, 3.5)),
        *((family.name, functools.partial(eager, at)) for at, family in enumerate(timing.FAMILIES)),
    ]
    for name, part in parts:
        found: list[samples.Sample] = []
        try:
            found += part()
        except (RuntimeError, ExplorerError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
        samples.append(path, found)
        torch.cuda.empty_cache()
        print(f"[{time.monotonic() - start:.0f} s] {name}: {len(found)} samples", flush=True)


def _run(out: Path, raw: Path, afresh: bool) -> None:
    if out.suffix.lower() != ".json" or not (out.parent.is_dir() and raw.parent.is_dir()):
        raise ExplorerError("-o must end in .json, and the folders of -o and --samples must exist.")
    if not raw.exists():
        if not torch.cuda.is_available():
            raise ExplorerError("There is no CUDA GPU here. Run this on the machine that has the card.")
        measure(raw)
    try:
        calibration = fitted(samples.load(raw), {} if afresh else calibration_for(DEFAULT_CARD).rates)
    except (StopIteration, KeyError, TypeError, ValueError):
        raise ExplorerError(f"{raw} does not hold the samples of a whole calibration.") from None
    write_text(out, calibration.to_json())
    print(f"Fitted {len(calibration.rates)} classes for the {calibration.card}. Use plan.predict(gpu={str(out)!r}).")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m explorer.calibrate", description=__doc__)
    parser.add_argument("-o", "--out", default="calibration.json", help="default: calibration.json")
    parser.add_argument("--samples", help="keep the raw times in this file. If it exists, fit to it and run nothing")
    parser.add_argument("--afresh", action="store_true", help="do not start the fit from the H100's rates")
    given = parser.parse_args(arguments)
    try:
        with tempfile.TemporaryDirectory(prefix="explorer-") as folder:
            _run(as_path(given.out), as_path(given.samples or f"{folder}/samples.jsonl.gz"), given.afresh)
    except ExplorerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
