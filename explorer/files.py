"""Paths as people give them, and writes that change nothing about a file but what it holds."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from explorer.errors import ExplorerError

PathLike = str | os.PathLike[str]

_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")
_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


def as_path(path: PathLike) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise ExplorerError(f"The path must be a str or a Path, not {type(path).__name__}.")
    return Path(os.path.expanduser(os.fspath(path).strip()))


def shortest_path(path: str, folder: str | None = None) -> str:
    """An absolute path as it is shown: relative to `folder`, by default the working one, if it lies inside it."""
    return path.removeprefix(os.path.join(folder or os.getcwd(), ""))


def write_text(path: PathLike, text: str) -> Path:
    return write_bytes(path, text.replace("\n", os.linesep).encode())


def write_bytes(path: PathLike, data: bytes) -> Path:
    """Write through any link, keeping the mode and the owner. An interrupted write leaves the earlier file whole."""
    target = as_path(path)
    check_writable(target)
    with _explained(target):
        real = Path(os.path.realpath(target))
        if (descriptor := _descriptor_of(target)) is not None:  # opening it again would empty the file behind it
            sys.stdout.flush()
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        elif target.exists() and not target.is_file():  # a pipe or a device
            target.write_bytes(data)
        elif not _replace(real, data):
            _rewrite(real, data)
    return target


def check_writable(target: Path) -> None:
    if target.is_dir():
        raise ExplorerError(f"Cannot write {target}: it is a folder. Give a file name.")
    with _explained(target):
        try:
            mode = target.stat().st_mode
        except FileNotFoundError:
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(target))).close()
            return
        # Root could write a file that is marked read-only, but the mark says that nobody should.
        if _descriptor_of(target) is None and not (os.access(target, os.W_OK) and mode & 0o222):
            raise OSError(errno.EACCES, "it is read-only")


def _descriptor_of(target: Path) -> int | None:
    found = _DESCRIPTOR.fullmatch(_STREAMS.get(str(target), str(target)))
    return int(found[1]) if found else None


def _replace(file: Path, data: bytes) -> bool:
    """Put a new file in its place in one step. False where a new file could not be all that the old one is."""
    old = file.stat() if file.exists() else None
    if old and old.st_nlink > 1:
        return False
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)) as new:
            new.write(data)
        if old:
            if (made := partial.stat()).st_uid != old.st_uid or made.st_gid != old.st_gid:
                os.chown(partial, old.st_uid, old.st_gid)
            shutil.copystat(file, partial)  # with its access control list
            os.utime(partial)
        partial.replace(file)
    except OSError as error:
        # Its folder or its owner is another's, or it is mounted in a container.
        if old and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EINVAL):
            return False
        raise
    finally:
        if partial.exists():
            partial.unlink()
    return True


def _rewrite(file: Path, data: bytes) -> None:
    with file.open("r+b") as opened:
        old = opened.read()
    try:
        _overwrite(file, data)
    except BaseException:
        _overwrite(file, old)
        raise


def _overwrite(file: Path, data: bytes) -> None:
    """It is not emptied first, so that a full disk still has room for what it held."""
    with file.open("r+b") as opened:
        opened.write(data)
        opened.truncate()


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExplorerError(f"Cannot write {target}: {error.strerror}.") from None
