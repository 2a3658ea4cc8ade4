"""The command's options for a script, checked before the script is run."""

from __future__ import annotations

import argparse
import contextlib
import math
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch

from explorer.cost.calibration import DEFAULT_CARD, calibration_for
from explorer.cost.prediction import label_of
from explorer.errors import ExplorerError
from explorer.files import as_path, check_writable
from explorer.graph.cards import CARDS, card_named
from explorer.script.baseline import DEFAULT_THRESHOLD, Baseline
from explorer.trace.trace import Trace, load_trace


@dataclass(frozen=True)
class Options:
    command: list[str]  # the script, or -m and a module, and then its arguments
    gpu: str | None  # a card or a calibration file, or None for the script's own
    is_dry: bool  # that card is not here
    page: Path | None
    wants_json: bool
    names_ops: bool
    baseline: Baseline | None
    trace: Trace | None

    @classmethod
    def checked(cls, given: argparse.Namespace) -> Options:
        script = given.script
        command = ["-m", *given.module, *script] if given.module else [_checked_script(script[0]), *script[1:]]
        try:
            _check_placing(command)
            page = None if given.out is None else _checked_page(given.out)
            baseline = _checked_baseline(given.baseline, given.threshold)
            trace = None if given.trace is None else load_trace(given.trace)
            gpu = _chosen_card(given.gpu, trace, baseline)
        except ExplorerError as error:
            raise ExplorerError(f"{error} The script was not run.") from None
        return cls(command, gpu, not _is_here(gpu), page, given.json, given.ops, baseline, trace)


def _checked_page(text: str) -> Path:
    page = as_path(text).absolute()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise ExplorerError(f"-o takes the name of a page to write, such as out.html, not {text}.")
    check_writable(page)
    return page


def _checked_script(text: str) -> str:
    """A file, or a command that was installed with this Python, such as torchrun."""
    for script in (text, str(Path(sysconfig.get_path("scripts"), text))):
        if Path(script).is_file():
            return script
    raise ExplorerError(f"There is no file {text}. Give the script's path, as in: train.py --epochs 3")


def _checked_baseline(file: str | None, threshold: str | None) -> Baseline | None:
    if file is None:
        if threshold is not None:
            raise ExplorerError("--threshold needs a --baseline to compare with.")
        return None
    if threshold is None:
        return Baseline.read(file, DEFAULT_THRESHOLD)
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(threshold.strip().removesuffix("%"))) < math.inf:
            return Baseline.read(file, percent)
    raise ExplorerError(f"--threshold takes a percentage that is not negative, such as 2.5, not {threshold!r}.")


def _check_placing(command: Sequence[str]) -> None:
    """After the script, a baseline of ours would go to the script, and a check in CI would pass without being made."""
    words = [part for word in command for part in word.split("=", 1)]
    for option, file in pairwise(words):
        if option == "--baseline" and _is_baseline(file):
            raise ExplorerError(f"Put --baseline {file} before the script. What follows the script is passed to it.")


def _is_baseline(file: str) -> bool:
    with contextlib.suppress(ExplorerError):
        return as_path(file).is_file() and bool(Baseline.read(file, DEFAULT_THRESHOLD))
    return False


def _chosen_card(named: str | None, trace: Trace | None, baseline: Baseline | None) -> str | None:
    """The one that is named, or else the trace's, or else the baseline's. None is the script's own, or the default."""
    known = [card.name for card in CARDS]
    usual = own if (own := _own_card()) in known else DEFAULT_CARD
    gpu = None
    if named:
        gpu = str(file.absolute()) if (file := as_path(named)).is_file() else named
    elif trace and trace.card:
        gpu = None if trace.card.name == usual else trace.card.name
    elif baseline and baseline.costs.gpu in known:
        gpu = None if baseline.costs.gpu == usual else baseline.costs.gpu
    calibration = calibration_for(gpu or usual)
    label = label_of(calibration.card.name, calibration.is_measured)
    if baseline and baseline.costs.label != label:
        raise ExplorerError(
            f"The baseline {baseline.file} was {baseline.costs.label}, and this step would be {label}. "
            "Give --gpu the card or the calibration file that the baseline had, or write the baseline again."
        )
    return gpu


def _own_card() -> str | None:
    """The name of this machine's GPU. A calibration of a card that we do not know has the driver's name for it."""
    if not torch.cuda.is_available():
        return None
    name = torch.cuda.get_device_name()
    with contextlib.suppress(ExplorerError):
        name = card_named(name).name
    return name


def _is_here(gpu: str | None) -> bool:
    """Whether this machine has the card that is named, or any if none is."""
    return _own_card() == calibration_for(gpu).card.name if gpu else torch.cuda.is_available()
