"""Run a PyTorch script for a few steps, record one, and say where its time goes and what to change."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from explorer.cost.calibration import DEFAULT_CARD, calibration_for
from explorer.errors import ExplorerError
from explorer.files import as_path
from explorer.script.session import Session


def _checked_page(text: str) -> Path:
    """Absolute, since the script may change the working folder."""
    page = as_path(text).absolute()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise ExplorerError(f"-o takes the name of a page to write, such as out.html, not {text}.")
    try:
        tempfile.TemporaryFile(dir=page.parent).close()
    except OSError as error:
        raise ExplorerError(f"Cannot write {page}: {error.strerror}. The script was not run.") from None
    return page


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m explorer", description=__doc__, allow_abbrev=False)
    parser.add_argument("-o", "--out", metavar="PAGE", help="write the interactive page here, as in out.html")
    parser.add_argument("--gpu", help=f"a card or a calibration file. Default: the script's GPU, or an {DEFAULT_CARD}")
    parser.add_argument("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, and then its own arguments")
    given = parser.parse_args(arguments)
    command = given.script[given.script[0] == "--" :]
    try:
        page = None if given.out is None else _checked_page(given.out)
        if not Path(command[0]).is_file():
            raise ExplorerError(f"There is no file {command[0]}. Give the script's path, as in: train.py --epochs 3")
        gpu = given.gpu and (str(file.absolute()) if (file := as_path(given.gpu)).is_file() else given.gpu)
        card = None if gpu is None and torch.cuda.is_available() else calibration_for(gpu or DEFAULT_CARD).card
    except ExplorerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return Session(command, page, gpu or None, card, given.json).run()


if __name__ == "__main__":
    sys.exit(main())
