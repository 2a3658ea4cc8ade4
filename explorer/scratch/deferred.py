"""An overlay whose changes can be made for real afterwards."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator

from explorer.scratch.overlay import Entry, Overlay

# What is appended to one is written at once, so that it can be watched, and survives a crash.
LOGS = (".log", ".out", ".txt", ".csv", ".tsv", ".jsonl")
_BYTECODE = re.compile(r"\.cpython-[\w.-]+\.pyc(\.\d+)?$")  # PYTHONPYCACHEPREFIX puts it outside __pycache__


class Deferred(Overlay):
    """A new folder destroys nothing, so it is made at once, for other programs and native code to write in."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.temporary = os.path.realpath(tempfile.gettempdir())  # what is made there may be wanted afterwards too
        self._new_folders: list[str] = []

    def is_writable(self, path: str) -> bool:
        return super().is_writable(path) or "__pycache__" in path.split(os.sep) or bool(_BYTECODE.search(path))

    def making_folder(self, entry: Entry) -> str:
        if entry.path is not None or not self._is_untouched(entry):
            return self.creating(entry)
        self._new_folders.append(self._name_of(entry))
        return self._name_of(entry)

    def opening(self, entry: Entry, flags: int) -> str:
        if flags & os.O_APPEND and entry.name.endswith(LOGS) and self._is_untouched(entry):
            return self._name_of(entry)
        return super().opening(entry, flags)

    def changing(self, path: str) -> str | None:
        """A mode, a time or a write to a file that was open already is let through."""
        return path

    def _is_untouched(self, entry: Entry) -> bool:
        """Whether the name means the same with the overlay and without it."""
        return not entry.is_redirected and (entry.path is not None) == os.path.lexists(self._name_of(entry))

    def _name_of(self, entry: Entry) -> str:
        return os.path.join(entry.folder, entry.name)

    def written(self) -> Iterator[str]:
        """Where each new or rewritten file really is."""
        return (
            source for *_, source in self._all_changes() if source and self._is_scratch(source) and _is_file(source)
        )

    def replaced(self) -> list[str]:
        """The real paths that would be rewritten, moved or deleted."""
        paths = (os.path.join(folder, name) for folder, name, _ in self._all_changes() if not self._is_scratch(folder))
        return list(filter(os.path.lexists, paths))

    def add_only(self, wanted: Iterable[str]) -> dict[str, str]:
        """Of all the changes, make only those of the `wanted` files that are new. Gives what `apply` does."""
        paths = {source: self.shown(source) for source in wanted}
        new = {source: path for source, path in paths.items() if not os.path.lexists(path)}
        for source, path in new.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy2(source, path)
        for folder in reversed(self._new_folders):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(folder)
        return new

    def apply(self) -> dict[str, str]:
        """Make every change. Gives the path that each file of the scratch folder now has."""
        changes = self._all_changes()
        sources = {source for *_, source in changes if source and not self._is_scratch(source)}
        moved = {source for source in sources if self._child(*os.path.split(source))[0] != source}
        places, copied = _Places(), {}
        for old in moved:  # it is set aside, since another file may be about to take its name
            places.move(old, f"{places.now(old)}.{uuid.uuid4().hex}")
        for folder, name, source in changes:
            path = os.path.join(places.now(folder), name)
            is_rewritten = source and self._is_scratch(source) and _is_file(source) and _is_file(path)
            if os.path.lexists(path) and not is_rewritten:
                places.set_aside(path)
            if source is None:
                continue
            if source in moved:
                moved.remove(source)
                places.move(source, path)
            elif _is_folder(source):
                os.mkdir(path)
                places.note(source, path)
            else:
                original = source if self._is_scratch(source) else places.now(source)  # for a hard link
                copied[source] = shutil.copy2(original, path, follow_symlinks=False)
        places.delete_set_aside()
        return copied

    def _all_changes(self) -> list[tuple[str, str, str | None]]:
        return [change for folder in self._all_noted("layer") for change in self._changes(folder)]

    def _changes(self, folder: str) -> Iterator[tuple[str, str, str | None]]:
        """Each changed name, and where what it names really is. A new folder comes before what it holds."""
        for name in self._changed_names(folder):
            source, _ = self._child(folder, name)
            yield folder, name, source
            if source and self._is_scratch(source) and _is_folder(source):
                yield from self._changes(source)


class _Places:
    """Where each path is now, while files and folders are being moved."""

    def __init__(self) -> None:
        self._moves: list[tuple[str, str]] = []
        self._unwanted: list[str] = []

    def now(self, path: str) -> str:
        for old, new in self._moves:
            if (path + os.sep).startswith(old + os.sep):
                path = new + path.removeprefix(old)
        return path

    def note(self, old: str, new: str) -> None:
        self._moves.append((old, new))

    def move(self, source: str, path: str) -> None:
        shutil.move(old := self.now(source), path)
        self.note(old, path)

    def set_aside(self, path: str) -> None:
        os.rename(path, aside := f"{path}.{uuid.uuid4().hex}")
        self.note(path, aside)
        self._unwanted.append(aside)

    def delete_set_aside(self) -> None:
        for path in filter(os.path.lexists, map(self.now, self._unwanted)):
            (shutil.rmtree if _is_folder(path) else os.unlink)(path)


def _is_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
