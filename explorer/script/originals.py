"""The files that a script overwrites or deletes. A run that we cut short must not leave its versions in their place."""

from __future__ import annotations

import filecmp
import functools
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


class Originals:
    """Copies each file just before it is lost, for the rest of this process. Caches are left alone."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="explorer-"))
        self._copies: dict[Path, Path] = {}
        self._start, self._process = time.time(), os.getpid()
        self._lock = threading.RLock()
        self._is_on = True
        sys.addaudithook(self._on_event)
        save = torch.save

        @functools.wraps(save)
        def saving(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:  # it opens its file in C++
            self._keep(f)
            save(obj, f, *args, **kwargs)

        torch.save = saving

    def put_back(self) -> Sequence[Path]:
        self._is_on = False
        lost = [file for file, copy in self._copies.items() if not (file.is_file() and filecmp.cmp(file, copy))]
        for file in lost:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)  # the script may still have it open
            shutil.move(self._copies[file], file)
        self.forget()
        return lost

    def forget(self) -> None:
        self._is_on = False
        shutil.rmtree(self._folder, ignore_errors=True)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.remove" or (event == "open" and args[2] & os.O_TRUNC):
            self._keep(args[0])
        elif event == "os.rename":
            self._keep(args[0])
            self._keep(args[1])
        elif event == "shutil.rmtree" and self._is_on:
            for file in Path(os.fsdecode(args[0])).rglob("*"):
                self._keep(file)

    @torch.compiler.disable
    def _keep(self, path: Any) -> None:
        if not (self._is_on and isinstance(path, (str, bytes, os.PathLike)) and os.getpid() == self._process):
            return
        file = Path(os.path.realpath(os.fsdecode(path)))
        is_cache = file.suffix == ".pyc" or {"__pycache__", ".cache"} & set(file.parts)
        with self._lock:
            if file in self._copies or is_cache or not os.path.isfile(file):
                return
            if (status := file.stat()).st_size and status.st_mtime < self._start:
                self._copies[file] = Path(shutil.copy2(file, self._folder / str(len(self._copies))))
