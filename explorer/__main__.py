"""Run a PyTorch script for a few steps, record one, and say where its time goes and what to change."""

from __future__ import annotations

import argparse
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from explorer.cost.calibration import DEFAULT_CARD
from explorer.errors import ExplorerError
from explorer.files import as_path, check_writable
from explorer.script.launch import launch
from explorer.script.session import card_for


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
        command[0] = _checked_script(command[0])
        gpu = given.gpu and (str(file.absolute()) if (file := as_path(given.gpu)).is_file() else given.gpu)
        card_for(gpu or None)
        return launch(command, page, gpu or None, given.json)
    except ExplorerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
