"""The script's first process. It runs the script as `python` would."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from pathlib import Path

from explorer.script.session import current_session

_OURS = str(Path(__file__).parents[1]) + os.sep


def main() -> int:
    session = current_session()
    try:
        _run(*session.request.command)
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            session.on_failure(f"the status {leaving.code}")
            raise
    except (Exception, KeyboardInterrupt) as error:
        _print_as_python_would(error)
        session.on_failure(type(error).__name__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    session.finish()
    return 0


def _run(script: str, *arguments: str) -> None:
    is_module = script == "-m"
    sys.argv = list(arguments) if is_module else [script, *arguments]
    sys.path[: not sys.flags.safe_path] = [os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))]
    if is_module:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(script), run_name="__main__")


def _print_as_python_would(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith((_OURS, "<frozen runpy>"))]
    print("".join(shown.format()), end="", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
