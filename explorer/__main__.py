"""Run a PyTorch script for a few steps, record one, and say where its time goes and what to change."""

from __future__ import annotations

import argparse
import contextlib
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch

from explorer.cost.calibration import DEFAULT_CARD, calibration_for
from explorer.errors import ExplorerError
from explorer.files import as_path, check_writable
from explorer.graph.cards import card_named
from explorer.script.launch import launch


def _checked_page(text: str) -> Path:
    page = as_path(text).absolute()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise ExplorerError(f"-o takes the name of a page to write, such as out.html, not {text}.")
    try:
        check_writable(page)
    except ExplorerError as error:
        raise ExplorerError(f"{error} The script was not run.") from None
    return page


def _checked_script(text: str) -> str:
    """A file, or a command that was installed with this Python, such as torchrun."""
    for script in (text, str(Path(sysconfig.get_path("scripts"), text))):
        if Path(script).is_file():
            return script
    raise ExplorerError(f"There is no file {text}. Give the script's path, as in: train.py --epochs 3")


def _is_here(gpu: str | None) -> bool:
    """Whether this machine has the card that is named, or any if none is."""
    named = gpu and calibration_for(gpu).card.name
    if not (named and torch.cuda.is_available()):
        return torch.cuda.is_available()
    own = torch.cuda.get_device_name()
    with contextlib.suppress(ExplorerError):  # a calibration of a card that we do not know has the driver's name
        own = card_named(own).name
    return own == named


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m explorer", description=__doc__, allow_abbrev=False)
    parser.add_argument("-o", "--out", metavar="PAGE", help="write the interactive page here, as in out.html")
    parser.add_argument("--gpu", help=f"a card or a calibration file. Default: the script's GPU, or an {DEFAULT_CARD}")
    parser.add_argument("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    parser.add_argument("-m", nargs=argparse.REMAINDER, dest="module", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, and then its own arguments")
    given = parser.parse_args(arguments)
    script = given.script[given.script[:1] == ["--"] :]
    if not (given.module or script):
        parser.error("give a script, as in train.py, or a module, as in -m pkg.train")
    try:
        page = None if given.out is None else _checked_page(given.out)
        command = ["-m", *given.module, *given.script] if given.module else [_checked_script(script[0]), *script[1:]]
        gpu = given.gpu and (str(file.absolute()) if (file := as_path(given.gpu)).is_file() else given.gpu)
        return launch(command, page, gpu or None, not _is_here(gpu or None), given.json)
    except ExplorerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
