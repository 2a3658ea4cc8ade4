"""Lets processes compile together, and gives each the GPU to itself while it is timed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from explorer.scratch.interception import held_in_thread


@dataclass(frozen=True)
class Turns:
    """File locks, which a crash releases. With no directory there is one process, and nothing to wait for."""

    directory: Path | None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            with self._lock("queue", alone=True):  # whoever is waiting to be timed goes first
                held.enter_context(self._lock("gpu", alone=False))
            yield

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._lock("queue", alone=False), self._lock("gpu", alone=True):
            yield

    @contextlib.contextmanager
    def _lock(self, name: str, *, alone: bool) -> Iterator[None]:
        if self.directory is None:
            yield
            return
        import fcntl  # Windows has none

        # A benchmark would give us a copy of the file, and would not let a file object close.
        with held_in_thread(None):
            descriptor = os.open(self.directory / name, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield
        finally:
            os.close(descriptor)
