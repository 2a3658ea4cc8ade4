"""Paths as people give them, and writes that never leave half a file."""

from __future__ import annotations

import os
from pathlib import Path

from explorer.errors import ExplorerError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise ExplorerError(f"The path must be a str or a Path, not {type(path).__name__}.")
    return Path(os.path.expanduser(os.fspath(path).strip()))


def write_text(path: PathLike, text: str) -> Path:
    """An interrupted write leaves the earlier file whole."""
    target = as_path(path)
    if target.is_dir():
        raise ExplorerError(f"Cannot write {target}: it is a folder. Give a file name.")
    partial = target.parent / f".{target.name}.{os.getpid()}.partial"
    try:
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ExplorerError(f"Cannot write {target}: {error.strerror}.") from None
    return target
