"""What each of Linux's calls on files becomes under an overlay. The numbers are those of x86-64."""

from __future__ import annotations

import errno
import os
import stat
import struct
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from explorer.scratch.overlay import WRITING, Entry, Overlay

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = -100, 0x100, 0x200, 0x400
_RENAME_NOREPLACE = 1
_PATH_MAX = 4096
_UNIX = struct.pack("H", 1)  # the family of a socket's address

# A call's result, if it is not to be made. Or else the arguments to replace, by position.
Verdict = int | dict[int, bytes | int]


@dataclass(frozen=True)
class Call:
    """A system call that a stopped thread is about to make."""

    thread: int
    arguments: Sequence[int]

    def integer(self, position: int) -> int:
        return (self.arguments[position] + 2**31) % 2**32 - 2**31

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.thread}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def text(self, position: int) -> str:
        address = self.arguments[position]
        return os.fsdecode(self.read(address, _PATH_MAX).partition(b"\0")[0]) if address else ""

    def path_of(self, descriptor: int) -> str:
        link = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
        try:
            return os.readlink(f"/proc/{self.thread}/{link}")
        except FileNotFoundError:
            raise OSError(errno.EBADF, "") from None


class _Path(NamedTuple):
    """The positions of a path among a call's arguments, of the folder that it starts from, and of its flags."""

    at: int
    folder: int | None = None
    flags: int | None = None
    follows: bool = True  # a link at its end, unless the flags say otherwise


_FIRST, _FIRST_ITSELF, _SECOND_ITSELF = _Path(0), _Path(0, follows=False), _Path(1, follows=False)
_AT, _AT_ITSELF = _Path(1, 0), _Path(1, 0, follows=False)


class SystemCalls:
    """`handlers` has a function for each call's number. One that raises an OSError makes the call fail with it."""

    # io_uring and openat2 would get round the overlay. Programs do without them, as on an older kernel.
    UNAVAILABLE = (425, 437)
    LAST_KNOWN = 462

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._listings: dict[tuple[int, int], deque[bytes] | None] = {}  # what is left, by thread and descriptor
        self._untouched: set[tuple[str, bool]] = set()  # paths that were read as given, with no change since
        self.handlers: dict[int, Callable[[Call], Verdict]] = {
            2: partial(self._open, _FIRST, 1),
            257: partial(self._open, _AT, 2),
            85: partial(self._open_with, _FIRST, os.O_WRONLY | os.O_CREAT | os.O_TRUNC),  # creat
            76: partial(self._open_with, _FIRST, os.O_WRONLY),  # truncate
            # stat, access, execve, chdir, statfs, getxattr, listxattr
            **dict.fromkeys((4, 21, 59, 80, 137, 191, 194), partial(self._read, _FIRST)),
            **dict.fromkeys((6, 89, 192, 195), partial(self._read, _FIRST_ITSELF)),  # lstat, readlink, l*xattr
            **dict.fromkeys((262, 439), partial(self._read, _Path(1, 0, 3))),  # fstatat, faccessat2
            254: partial(self._read, _Path(1)),  # inotify_add_watch
            267: partial(self._read, _AT_ITSELF),  # readlinkat
            269: partial(self._read, _AT),  # faccessat
            322: partial(self._read, _Path(1, 0, 4)),  # execveat
            332: partial(self._read, _Path(1, 0, 2)),  # statx
            **dict.fromkeys((83, 133), partial(self._create, _FIRST_ITSELF)),  # mkdir, mknod
            **dict.fromkeys((258, 259), partial(self._create, _AT_ITSELF)),
            88: partial(self._create, _SECOND_ITSELF),  # symlink
            266: partial(self._create, _Path(2, 1, follows=False)),
            # chmod, chown, utime, utimes, setxattr, removexattr
            **dict.fromkeys((90, 92, 132, 235, 188, 197), partial(self._change, _FIRST)),
            **dict.fromkeys((94, 189, 198), partial(self._change, _FIRST_ITSELF)),
            **dict.fromkeys((91, 93, 190, 199), self._change_open_file),
            **dict.fromkeys((261, 268), partial(self._change, _AT)),  # futimesat, fchmodat
            **dict.fromkeys((280, 452), partial(self._change, _Path(1, 0, 3))),  # utimensat, fchmodat2
            260: partial(self._change, _Path(1, 0, 4)),  # fchownat
            84: lambda call: self._remove(_FIRST_ITSELF, True, call),  # rmdir
            87: lambda call: self._remove(_FIRST_ITSELF, False, call),  # unlink
            263: lambda call: self._remove(_AT_ITSELF, bool(call.integer(2) & _AT_REMOVEDIR), call),
            82: partial(self._rename, _FIRST_ITSELF, _SECOND_ITSELF, 0),
            264: partial(self._rename, _AT_ITSELF, _Path(3, 2, follows=False), 0),
            316: lambda call: self._rename(_AT_ITSELF, _Path(3, 2, follows=False), call.integer(4), call),
            86: partial(self._link, _FIRST_ITSELF, _SECOND_ITSELF),
            265: self._link_at,
            42: partial(self._use_socket, overlay.reading),  # connect
            49: partial(self._use_socket, overlay.creating),  # bind
            79: self._working_folder,
            217: self._list,
            3: self._close,
        }

    def _entry(self, where: _Path, call: Call, path: str | None = None) -> Entry:
        """For a call that may change something."""
        self._untouched.clear()
        return self._find(where, call, call.text(where.at) if path is None else path)

    def _find(self, where: _Path, call: Call, path: str) -> Entry:
        if not path:
            raise OSError(errno.ENOENT, "")
        folder = _AT_FDCWD if where.folder is None else call.integer(where.folder)
        start = "/" if path.startswith("/") else call.path_of(folder)
        return self._overlay.find(path, start, follow=_follows(where, call), process=call.thread)

    def _read(self, where: _Path, call: Call) -> Verdict:
        """Imports ask about the same few folders many thousand times. With no path, it asks about an open file."""
        key = (path := call.text(where.at)), _follows(where, call)
        if not path or key in self._untouched:
            return {}
        entry = self._find(where, call, path)
        verdict = _redirect(where, entry, self._overlay.reading(entry))
        if not verdict and path.startswith("/") and not path.startswith(("/proc/", "/dev/")):
            self._untouched.add(key)
        return verdict

    def _open(self, where: _Path, flags_at: int, call: Call) -> Verdict:
        return self._open_with(where, call.integer(flags_at), call)

    def _open_with(self, where: _Path, flags: int, call: Call) -> Verdict:
        where = where._replace(follows=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        if not flags & WRITING:
            return self._read(where, call)
        entry = self._entry(where, call)
        return _redirect(where, entry, self._overlay.opening(entry, flags))

    def _create(self, where: _Path, call: Call) -> Verdict:
        entry = self._entry(where, call)
        return _redirect(where, entry, self._overlay.creating(entry))

    def _change(self, where: _Path, call: Call) -> Verdict:
        if where.folder is not None and not call.text(where.at):
            return self._change_open_file(call)
        entry = self._entry(where, call)
        path = self._overlay.changing(self._overlay.reading(entry))
        return _redirect(where, entry, path) if path else 0

    def _change_open_file(self, call: Call) -> Verdict:
        path = call.path_of(call.integer(0))
        return {} if not os.path.lexists(path) or self._overlay.changing(path) else 0

    def _remove(self, where: _Path, is_folder: bool, call: Call) -> Verdict:
        self._overlay.remove(self._entry(where, call), is_folder=is_folder)
        return 0

    def _rename(self, old: _Path, new: _Path, flags: int, call: Call) -> Verdict:
        source, target = self._entry(old, call), self._entry(new, call)
        if flags & ~_RENAME_NOREPLACE:  # as on a file system that cannot swap two files
            raise OSError(errno.EINVAL, "")
        if flags and target.path:
            raise OSError(errno.EEXIST, "")
        self._overlay.rename(source, target)
        return 0

    def _link(self, old: _Path, new: _Path, call: Call) -> Verdict:
        paths = self._overlay.linking(self._entry(old, call), self._entry(new, call))
        return {old.at: _encoded(paths[0]), new.at: _encoded(paths[1])} if paths else 0

    def _link_at(self, call: Call) -> Verdict:
        old = _Path(1, 0, follows=bool(call.integer(4) & _AT_SYMLINK_FOLLOW))
        return self._link(old, _Path(3, 2, follows=False), call)

    def _use_socket(self, place_of: Callable[[Entry], str], call: Call) -> Verdict:
        address = call.read(call.arguments[1], min(call.integer(2), _PATH_MAX))
        path = os.fsdecode(address[len(_UNIX) :].partition(b"\0")[0])
        if not (address.startswith(_UNIX) and path):
            return {}
        entry = self._entry(_FIRST, call, path)
        if not _redirect(_FIRST, entry, place := place_of(entry)):
            return {}
        address = _UNIX + _encoded(self._overlay.shortened(place))
        return {1: address, 2: len(address)}

    def _working_folder(self, call: Call) -> Verdict:
        folder = call.path_of(_AT_FDCWD)
        if (shown := self._overlay.shown(folder)) == folder:
            return {}
        if len(text := _encoded(shown)) > call.arguments[1]:
            raise OSError(errno.ERANGE, "")
        call.write(call.arguments[0], text)
        return len(text)

    def _list(self, call: Call) -> Verdict:
        key = call.thread, call.integer(0)
        if key not in self._listings:
            folder = call.path_of(call.integer(0))
            self._listings[key] = self._records(folder) if self._overlay.is_changed(folder) else None
        if (left := self._listings[key]) is None:
            return {}
        records = bytearray()
        while left and len(records) + len(left[0]) <= call.integer(2):
            records += left.popleft()
        call.write(call.arguments[1], bytes(records))
        return len(records)

    def _records(self, folder: str) -> deque[bytes]:
        """The folder's contents as getdents64 gives them."""
        records: deque[bytes] = deque()
        for name, path in {".": folder, "..": os.path.dirname(folder), **self._overlay.listing(folder)}.items():
            status, text = os.lstat(path), _encoded(name)
            size = (struct.calcsize("=QqHB") + len(text) + 7) // 8 * 8
            head = struct.pack("=QqHB", status.st_ino, len(records) + 1, size, stat.S_IFMT(status.st_mode) >> 12)
            records.append((head + text).ljust(size, b"\0"))
        return records

    def _close(self, call: Call) -> Verdict:
        self._listings.pop((call.thread, call.integer(0)), None)
        return {}


def _follows(where: _Path, call: Call) -> bool:
    return where.follows and not (where.flags and call.integer(where.flags) & _AT_SYMLINK_NOFOLLOW)


def _redirect(where: _Path, entry: Entry, path: str) -> Verdict:
    is_as_given = not entry.is_redirected and path == os.path.join(entry.folder, entry.name)
    return {} if is_as_given else {where.at: _encoded(path)}


def _encoded(path: str) -> bytes:
    return os.fsencode(path) + b"\0"
