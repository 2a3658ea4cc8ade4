"""A folder of values by key, which several processes can share and only its owner can write to."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import stat
import tempfile
import zlib
from pathlib import Path
from typing import Any

MAX_BYTES = 1 << 30
_TRIMS = 16  # the folder is listed once in this many parts of `MAX_BYTES` that are written
_SUFFIX = ".entry"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class DiskCache:
    """An entry that cannot be read, or that is damaged, another key's or another user's, counts as absent."""

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._room = 0  # bytes that may be written before the next trim

    def get(self, key: str) -> Any:
        """Gives the value, or None."""
        try:
            with self._path(key).open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.geteuid() or status.st_mode & _OTHERS_WRITE:
                    return None
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))  # the entries that were used longest ago go first
        return pickle.loads(zlib.decompress(data))

    def put(self, key: str, value: Any) -> None:
        """Keeps the value if the disk allows it. A reader sees all of an entry or none of it."""
        data = zlib.compress(pickle.dumps(value), 1)
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if self._folder.stat().st_uid != os.geteuid():
                return
            self._folder.chmod(0o700)
            descriptor, partial = tempfile.mkstemp(_SUFFIX, dir=self._folder)  # if it is left behind, a trim takes it
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(partial, self._path(key))
            self._room -= _CHECKSUM_BYTES + len(data)
            if self._room < 0:
                self._trim()

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}{_SUFFIX}"

    def _trim(self) -> None:
        self._room = self._max_bytes // _TRIMS
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # another process is trimming too
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = self._room
        for _, nbytes, path in sorted(entries, reverse=True):
            total += nbytes
            if total > self._max_bytes:
                path.unlink(missing_ok=True)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
