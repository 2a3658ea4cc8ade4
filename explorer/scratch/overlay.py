"""The files as a program would have left them, with every change kept in a scratch folder.

A folder of the user's that is changed gets a layer there, with its new and rewritten files. The layer's marks name
what was deleted, or moved in from elsewhere. All of this is on disk, so several processes can share it.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from explorer.errors import ExplorerError
from explorer.wording import format_bytes

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_MARKS = ".explorer-marks"
_MAX_LINKS = 40
# Devices and the kernel's own files. In /dev/shm, which can hold a user's data, only the libraries' shared memory.
_SYSTEM = re.compile(r"/(proc|sys)/|/dev/(?!shm/)|/dev/shm/(torch_\d+_\d+|nccl-|cuda\.shm|pym-\d)|\\\\\.\\")
_STANDARD_STREAM = re.compile(r"/proc/.*/fd/[012]")
_HUBS_OWN = re.compile(r"(models|datasets|spaces|kernels)--|(blobs|\.locks|CACHEDIR\.TAG)([/\\]|$)")
_UNFINISHED = (".incomplete", ".lock", ".tmp")


class CannotHold(ExplorerError):
    """A write that can be neither sent to the scratch folder nor skipped."""


class Entry(NamedTuple):
    """A name in a folder. Both paths say where the thing really is."""

    folder: str
    name: str
    path: str | None  # None if there is no such file
    is_redirected: bool  # the system would not find it by the path that was given


class Overlay:
    """Each method takes the place of a call of the system's, or gives the path to make that call with.

    `downloads` is Hugging Face's cache. A new download goes there and stays, since the real run needs it too.
    """

    def __init__(self, root: str, downloads: str | None = None) -> None:
        self.root, self.downloads = root, downloads
        self.temporary = os.path.join(root, "tmp")
        self._layers, self._notes = os.path.join(root, "layers", ""), os.path.join(root, "notes", "")
        for folder in (self.temporary, self._layers, self._notes):
            os.makedirs(folder, exist_ok=True)
        self._real_temporary = self._noted("temporary", self.temporary)
        self._short_root = _link_to(root) or root

    def stand_in_for(self, temporary: str) -> None:
        """Let what the system's `temporary` folder already holds be found in ours."""
        self._real_temporary = temporary
        self._note("temporary", self.temporary, temporary)

    def find(self, path: str, start: str, *, follow: bool = True, process: int | None = None) -> Entry:
        """What `path` names for a process whose working folder is really at `start`."""
        follow = follow or path.endswith(os.sep)
        anchor, pending = _split(path)
        trail, links, is_redirected = [anchor or start], 0, False
        while pending:
            folder, name = trail[-1], pending.pop()
            if name == os.pardir:
                is_redirected = is_redirected or folder.startswith(self._layers)
                trail = trail[:-1] or [self._parent(folder)]
                continue
            if folder == "/proc" and name in ("self", "thread-self") and process:
                name = str(process)
            if folder == self.temporary and self._is_in_real_temporary(name):
                folder, is_redirected = self._real_temporary or folder, True
            found, mode = self._child(folder, name)
            is_redirected = is_redirected or found not in (None, _joined(folder, name))
            if found and stat.S_ISLNK(mode) and (pending or follow) and (target := _target_of(found)):
                if (links := links + 1) > _MAX_LINKS:
                    raise _error(errno.ELOOP)
                anchor, names = _split(target)
                trail, pending = [anchor] if anchor else [*trail[:-1], folder], pending + names
            elif not pending:
                return Entry(folder, name, found, is_redirected)
            elif found and stat.S_ISDIR(mode):
                trail.append(found)
            else:
                raise _error(errno.ENOTDIR if found else errno.ENOENT)
        return Entry(self._parent(trail[-1]), os.path.basename(trail[-1]), trail[-1], is_redirected)

    def shown(self, path: str) -> str:
        """The name by which the program knows what is really at `path`."""
        if not path.startswith(self._layers):
            return path
        layer, *rest = path.removeprefix(self._layers).split(os.sep)
        return os.path.join(self._noted("layer", self._layers + layer) or "", *rest)

    def shortened(self, path: str) -> str:
        """A name for `path` that leaves room for a socket's, which is limited to about 100 bytes."""
        return self._short_root + path.removeprefix(self.root) if self._is_scratch(path) else path

    def is_writable(self, path: str) -> bool:
        """Whether what is really at `path` may be changed there."""
        if self._is_scratch(path) or _SYSTEM.match(path):
            return True
        return self._is_download(path) and (not os.path.lexists(path) or self._noted("download", path) is not None)

    def reading(self, entry: Entry) -> str:
        if entry.path is None:
            raise _error(errno.ENOENT)
        return entry.path

    def opening(self, entry: Entry, flags: int) -> str:
        if entry.path is None and flags & os.O_CREAT:
            return self.creating(entry)
        path = self.reading(entry)
        if not flags & WRITING or self.is_writable(path):
            return path
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise _error(errno.EEXIST)
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode) and flags & getattr(os, "O_DIRECTORY", 0):  # O_TMPFILE, a file with no name
            return self.temporary
        if stat.S_ISDIR(mode):
            raise _error(errno.EISDIR)
        return self._copy(entry, path, is_emptied=bool(flags & os.O_TRUNC)) if stat.S_ISREG(mode) else path

    def creating(self, entry: Entry) -> str:
        if entry.path is not None:
            raise _error(errno.EEXIST)
        return self._place_for(entry)

    def making_folder(self, entry: Entry) -> str:
        return self.creating(entry)

    def changing(self, path: str) -> str | None:
        """For a change of mode, owner or times. None means that it is to be skipped."""
        if self.is_writable(path):
            return path
        self._note("skipped", path, path)
        return None

    def linking(self, source: Entry, new: Entry) -> tuple[str, str] | None:
        """For a hard link. None means that it has been made."""
        path, place = self.reading(source), self.creating(new)
        if self.is_writable(path):
            return path, place
        self._mark(new, path)
        return None

    def remove(self, entry: Entry, *, is_folder: bool) -> None:
        path = self.reading(entry)
        self._check_removal(path, is_folder)
        _check_access(entry.folder)
        if self.is_writable(path):
            _delete(path)
        self._forget(entry)

    def rename(self, old: Entry, new: Entry) -> None:
        path = self.reading(old)
        if path == new.path:
            return
        if _joined(new.folder, "").startswith(_joined(path, "")):
            raise _error(errno.EINVAL)
        if new.path:
            self._check_removal(new.path, _is_folder(path))
        _check_access(old.folder)
        place = self._place_for(new)
        if os.path.lexists(place) and (_is_folder(place) or not self.is_writable(path)):
            _delete(place)
        if self.is_writable(path):
            os.replace(path, place)
        else:
            self._mark(new, path)
        self._forget(old)

    def is_changed(self, folder: str) -> bool:
        """Whether the system's own listing of the folder would be wrong."""
        return os.path.isdir(_joined(folder, _MARKS) if self._is_scratch(folder) else self._layer(folder))

    def listing(self, folder: str) -> dict[str, str]:
        """Where each thing in the folder really is, by its name."""
        found = {name: _joined(folder, name) for name in os.listdir(folder) if name != _MARKS}
        found |= {name: self._child(folder, name)[0] or "" for name in self._changed_names(folder)}
        return {name: path for name, path in found.items() if path}

    def held_back(self) -> list[str]:
        """The paths that would have been made, changed or deleted."""
        paths = set(self._all_noted("skipped"))
        for folder in self._all_noted("layer"):
            for name in self._changed_names(folder):
                path = _joined(self._layer(folder), name)
                paths.update(map(self.shown, _files_in(path)))
        return sorted(paths)

    def finish_downloads(self) -> list[str]:
        """Delete the downloads that were cut short, and give the files that stay."""
        for path in sorted(self._all_noted("download"), reverse=True):
            with contextlib.suppress(OSError):  # it is gone, or is a folder with something in it
                if _is_folder(path):
                    os.rmdir(path)
                elif path.endswith(_UNFINISHED) or not os.path.exists(path):
                    os.unlink(path)
        return sorted(filter(os.path.isfile, self._all_noted("download")))

    def _child(self, folder: str, name: str) -> tuple[str | None, int]:
        """Where the name really is, and its mode."""
        path, layer = _joined(folder, name), self._layer(folder)
        if os.access(layer, os.F_OK):
            if mode := _mode_of(_joined(layer, name)):
                return _joined(layer, name), mode
            with contextlib.suppress(FileNotFoundError):
                path = _read(os.path.join(layer, _MARKS, name))
        mode = _mode_of(path)
        return path if mode else None, mode

    def _changed_names(self, folder: str) -> set[str]:
        layer = self._layer(folder)
        names = (name for each in (layer, _joined(layer, _MARKS)) if os.path.isdir(each) for name in os.listdir(each))
        return set(names) - {_MARKS}

    def _parent(self, folder: str) -> str:
        parent = os.path.dirname(folder)
        return self.shown(parent) if _joined(os.path.dirname(parent), "") == self._layers else parent

    def _layer(self, folder: str) -> str:
        return folder if self._is_scratch(folder) else self._layers + _digest(folder)

    def _made_layer(self, folder: str) -> str:
        layer = self._layer(folder)
        if not os.path.isdir(layer):
            self._note("layer", layer, folder)
            os.makedirs(layer, exist_ok=True)
        return layer

    def _place_for(self, entry: Entry) -> str:
        """Where a new file of this name goes."""
        _check_access(entry.folder)
        path = _joined(entry.folder, entry.name)
        if not self.is_writable(path):
            return _joined(self._made_layer(entry.folder), entry.name)
        if self._is_download(path):
            self._note("download", path, path)
        return path

    def _copy(self, entry: Entry, path: str, *, is_emptied: bool) -> str:
        _check_access(path)
        size, room = os.path.getsize(path), shutil.disk_usage(self.root).free
        if not is_emptied and size > room / 2:
            raise CannotHold(
                f"It opens {path} for writing, and {os.path.dirname(self.root)} has no room for a copy of "
                f"{format_bytes(size)}. Open it read-only, or set TMPDIR to a larger disk."
            )
        place, partial = _joined(self._made_layer(entry.folder), entry.name), self._notes + uuid.uuid4().hex
        if is_emptied:
            _write(partial, "")
            shutil.copymode(path, partial)
        else:
            shutil.copy2(path, partial)
        with contextlib.suppress(FileExistsError):  # another process was first
            os.link(partial, place)
        os.unlink(partial)
        return place

    def _check_removal(self, path: str, is_folder: bool) -> None:
        if is_folder != _is_folder(path):
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.listing(path):
            raise _error(errno.ENOTEMPTY)

    def _forget(self, entry: Entry) -> None:
        """Hide whatever else goes by the name."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self._layer(entry.folder), _MARKS, entry.name))
        if os.path.lexists(_joined(entry.folder, entry.name)):
            self._mark(entry, "")

    def _mark(self, entry: Entry, path: str) -> None:
        marks = _joined(self._made_layer(entry.folder), _MARKS)
        os.makedirs(marks, exist_ok=True)
        _write(_joined(marks, entry.name), path)

    def _is_scratch(self, path: str) -> bool:
        return path.startswith(self.root) and path[len(self.root) :][:1] in ("", os.sep)

    def _is_download(self, path: str) -> bool:
        cache = self.downloads
        return bool(cache and path.startswith(cache + os.sep) and _HUBS_OWN.match(path, len(cache) + 1))

    def _is_in_real_temporary(self, name: str) -> bool:
        folder = self._real_temporary
        return bool(folder and not os.path.lexists(_joined(self.temporary, name)) and self._child(folder, name)[0])

    def _note(self, kind: str, key: str, text: str) -> None:
        partial = self._notes + uuid.uuid4().hex
        _write(partial, text)
        os.replace(partial, f"{self._notes}{kind}-{_digest(key)}")

    def _noted(self, kind: str, key: str) -> str | None:
        try:
            return _read(f"{self._notes}{kind}-{_digest(key)}")
        except FileNotFoundError:
            return None

    def _all_noted(self, kind: str) -> list[str]:
        return [_read(self._notes + name) for name in os.listdir(self._notes) if name.startswith(f"{kind}-")]


def make_scratch() -> str:
    """Make a scratch folder among the temporary files, and a link to it in /tmp, whose name is short."""
    root = os.path.realpath(tempfile.mkdtemp(prefix="explorer-"))
    with contextlib.suppress(OSError):  # it is in /tmp itself, or there is no such folder
        os.symlink(root, _in_tmp(root))
    return root


def delete_scratch(root: str) -> None:
    """Delete a scratch folder, with any folder in it that the program made read-only."""
    if link := _link_to(root):
        os.unlink(link)
    for parent, folders, _ in os.walk(root):
        for path in filter(_is_folder, (_joined(parent, name) for name in folders)):
            os.chmod(path, 0o700)
    shutil.rmtree(root, ignore_errors=True)


def _in_tmp(root: str) -> str:
    return f"/tmp/{os.path.basename(root)}"


def _link_to(root: str) -> str | None:
    link = _in_tmp(root)
    return link if os.path.islink(link) and os.readlink(link) == root else None


def _split(path: str) -> tuple[str, list[str]]:
    """The root, if the path is absolute, and its names, last first."""
    drive, rest = os.path.splitdrive(path.replace(os.altsep or os.sep, os.sep))
    names = [name for name in reversed(rest.split(os.sep)) if name not in ("", os.curdir)]
    return drive + os.sep if drive or rest.startswith(os.sep) else "", names


def _joined(folder: str, name: str) -> str:
    """Faster than os.path.join, which would take most of the time of `find`."""
    return folder + name if folder.endswith(os.sep) else folder + os.sep + name


def _target_of(link: str) -> str | None:
    """None for those links in /proc that only the kernel can follow, and for the command's own output."""
    target = os.readlink(link)
    is_kernels = re.match(r"/proc/\d", link) and (_STANDARD_STREAM.fullmatch(link) or not os.path.lexists(target))
    return None if is_kernels else target


def _mode_of(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except FileNotFoundError:
        return 0


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(_mode_of(path))


def _files_in(path: str) -> Iterator[str]:
    """An empty folder counts as one."""
    names = os.listdir(path) if _is_folder(path) else []
    if not names:
        yield path.replace(_MARKS + os.sep, "").removesuffix(os.sep + _MARKS)
    for name in names:
        yield from _files_in(_joined(path, name))


def _delete(path: str) -> None:
    if _is_folder(path):
        shutil.rmtree(_joined(path, _MARKS), ignore_errors=True)
        os.rmdir(path)
    else:
        os.unlink(path)


def _check_access(path: str) -> None:
    """What the real run could not write, this one cannot either."""
    if not os.access(path, os.W_OK):
        raise _error(errno.EACCES)


def _digest(path: str) -> str:
    return hashlib.blake2b(os.fsencode(os.path.normcase(path)), digest_size=8).hexdigest()


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def _write(path: str, text: str) -> None:
    with open(path, "wb") as file:
        file.write(os.fsencode(text))


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
