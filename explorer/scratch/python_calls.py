"""What Python's functions on files become under an overlay. Each takes the original and then its arguments."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from explorer.scratch.overlay import Entry, Overlay

Original = Callable[..., Any]
REWRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UPDATING = os.O_RDWR | os.O_CREAT

# Libraries that open a file in native code: the path's position and keyword, and what is done to the file.
_NATIVE = {
    "torch:save": (1, "f", REWRITING),
    "torch:load": (0, "f", os.O_RDONLY),
    "torch.jit:save": (1, "f", REWRITING),
    "torch.jit:load": (0, "f", os.O_RDONLY),
    "torch.jit:RecursiveScriptModule.save": (1, "f", REWRITING),
    "torch.export:save": (1, "f", REWRITING),
    "torch.export:load": (0, "f", os.O_RDONLY),
    "torch.profiler:profile.export_chrome_trace": (1, "path", REWRITING),
    "safetensors:serialize_file": (1, "filename", REWRITING),
    "safetensors:safe_open": (0, "filename", os.O_RDONLY),
    "tokenizers:Tokenizer.save": (1, "path", REWRITING),
    "tokenizers:Tokenizer.from_file": (0, "path", os.O_RDONLY),
    "pyarrow:memory_map": (0, "path", os.O_RDONLY),
    "pyarrow.parquet:write_table": (1, "where", REWRITING),
    "cv2:imwrite": (0, "filename", REWRITING),
    "cv2:imread": (0, "filename", os.O_RDONLY),
}


class _Thread(threading.local):
    is_direct = False


class PythonCalls:
    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self._thread = _Thread()

    @property
    def is_direct(self) -> bool:
        """Whether this thread's calls go straight to the system, as the overlay's own must."""
        return self._thread.is_direct

    def run(self, is_direct: bool, function: Original, /, *args: Any, **kwargs: Any) -> Any:
        before, self._thread.is_direct = self._thread.is_direct, is_direct
        try:
            return function(*args, **kwargs)
        finally:
            self._thread.is_direct = before

    def entry(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        if not (text := os.fsdecode(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        start = "" if os.path.isabs(text) else os.getcwd() if dir_fd is None else path_of(dir_fd)
        return self.overlay.find(text, start, follow=follow)

    def open_file(self, original: Original, file: Any, *args: Any, **kwargs: Any) -> Any:
        """With an opener, the file keeps the name that it was given."""
        opener = kwargs.pop("opener", None)
        opener = partial(self.run, False, opener) if opener else partial(self.open, os.open, mode=0o666)
        return original(file, *args, **kwargs, opener=opener)

    def open(self, original: Original, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        entry = self.entry(path, dir_fd, follow=not flags & (getattr(os, "O_NOFOLLOW", 0) | os.O_EXCL))
        return original(self.overlay.opening(entry, flags), flags, mode)

    def read(self, original: Original, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        if isinstance(path, int):
            return original(path, *args, **kwargs)
        entry = self.entry(path, dir_fd, _follows(original, kwargs))
        found = self.overlay.reading(entry)
        return original(os.fsencode(found) if isinstance(path, bytes) else found, *args, **kwargs)

    def test(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.read(original, path, *args, **kwargs)
        except (OSError, ValueError):
            return False

    def create(self, original: Original, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return original(self.overlay.creating(self.entry(path, dir_fd, follow=False)), *args, **kwargs)

    def mkdir(self, original: Original, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return original(self.overlay.making_folder(self.entry(path, dir_fd, follow=False)), *args, **kwargs)

    def symlink(self, original: Original, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        return self.create(partial(original, src), dst, *args, **kwargs)

    def change(self, original: Original, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        if isinstance(path, int):
            return original(path, *args, **kwargs) if self.overlay.changing(path_of(path)) else None
        found = self.overlay.changing(self.overlay.reading(self.entry(path, dir_fd, _follows(original, kwargs))))
        return original(found, *args, **kwargs) if found else None

    def truncate(self, original: Original, path: Any, length: int) -> Any:
        if isinstance(path, int):
            return self.change(original, path, length)
        return original(self.overlay.opening(self.entry(path), os.O_WRONLY), length)

    def write(self, original: Original, descriptor: int, data: Any, *args: Any) -> Any:
        """The file may have been opened before the overlay was."""
        is_file = descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode) and sys.platform != "win32"
        if is_file and not self.overlay.changing(path_of(descriptor)):
            return memoryview(data).nbytes
        return original(descriptor, data, *args)

    def remove(self, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
        self.overlay.remove(self.entry(path, dir_fd, follow=False), is_folder=original.__name__ == "rmdir")

    def rename(self, _original: Original, src: Any, dst: Any, **folders: int | None) -> None:
        old, new = self.entry(src, folders.get("src_dir_fd"), False), self.entry(dst, folders.get("dst_dir_fd"), False)
        self.overlay.rename(old, new)

    def link(self, original: Original, src: Any, dst: Any, **options: Any) -> None:
        old, new = self.entry(src, options.get("src_dir_fd")), self.entry(dst, options.get("dst_dir_fd"), False)
        if paths := self.overlay.linking(old, new):
            original(*paths)

    def getcwd(self, original: Original) -> str:
        return self.overlay.shown(original())

    def listdir(self, _original: Original, path: Any = None) -> list[Any]:
        return list(self._listing(path))

    def scandir(self, original: Original, path: Any = None) -> Any:
        if isinstance(path, int):
            given: Any = ""
        else:
            entry = self.entry(given := os.curdir if path is None else os.fspath(path))
            if not (entry.is_redirected or self.overlay.is_changed(self.overlay.reading(entry))):
                return original(given)
        listing = self._listing(path).items()
        return _Scan(iter([_Found(given, name, os.lstat(real), self.overlay.shown(real)) for name, real in listing]))

    def copy(self, _original: Original, src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        copied = self.run(False, shutil.copy, src, dst, follow_symlinks=follow_symlinks)
        self.run(False, shutil.copystat, src, copied, follow_symlinks=follow_symlinks)
        return copied

    def temporary_folder(self, _original: Original) -> str:
        return self.overlay.shortened(self.overlay.temporary)

    def native(self, at: int, keyword: str, flags: int, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        path = args[at] if len(args) > at else kwargs.get(keyword)
        if isinstance(path, (str, bytes, os.PathLike)):
            found = self.overlay.opening(entry := self.entry(path), flags)
            if flags or entry.is_redirected:
                args = tuple(found if position == at else each for position, each in enumerate(args))
                kwargs = {name: found if name == keyword else each for name, each in kwargs.items()}
        return self.run(False, original, *args, **kwargs)

    def sqlite(self, original: Original, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        scheme = "file:" if name.startswith("file:") else ""
        path, mark, query = name.removeprefix(scheme).partition("?") if scheme else (name, "", "")
        if path not in ("", ":memory:") and "mode=memory" not in query:
            name = scheme + self.overlay.opening(self.entry(path), UPDATING) + mark + query
        return original(name, *args, **kwargs)

    def hdf5(self, original: Original, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        flags = {"r": os.O_RDONLY, "w": REWRITING}.get(mode, UPDATING)
        return self.native(1, "name", flags, original, file, name, mode, *args, **kwargs)

    def numpy_text(self, original: Original, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """NumPy keeps Python's own `open` in a table."""
        if "://" in os.fsdecode(path) or not (mode[0] in "wa" or self.test(os.stat, path)):
            return original(path, mode, *args, **kwargs)
        flags = {"r": os.O_RDONLY, "w": REWRITING}.get(mode[0], UPDATING)
        return self.native(0, "path", flags, original, path, mode, *args, **kwargs)

    def _listing(self, path: Any) -> dict[Any, str]:
        folder = path_of(path) if isinstance(path, int) else self.overlay.reading(self.entry(path or os.curdir))
        spelled = os.fsencode if isinstance(path, bytes) else str
        return {spelled(name): real for name, real in self.overlay.listing(folder).items()}


def _of_os(names: str, replacement: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {f"os:{name}": replacement for name in names.split() if hasattr(os, name)}


def _native(at: int, keyword: str, flags: int) -> Callable[..., Any]:
    return lambda calls, /, *args, **kwargs: calls.native(at, keyword, flags, *args, **kwargs)


# By module and name. Each takes a PythonCalls first.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "io:open": PythonCalls.open_file,
    **_of_os("open", PythonCalls.open),
    **_of_os("stat lstat readlink chdir statvfs getxattr listxattr", PythonCalls.read),
    **_of_os("access", PythonCalls.test),
    **_of_os("mkdir", PythonCalls.mkdir),
    **_of_os("mkfifo mknod", PythonCalls.create),
    **_of_os("symlink", PythonCalls.symlink),
    **_of_os("chmod lchmod fchmod chown lchown fchown chflags lchflags utime setxattr removexattr", PythonCalls.change),
    **_of_os("truncate ftruncate", PythonCalls.truncate),
    **_of_os("write pwrite", PythonCalls.write),
    **_of_os("remove unlink rmdir", PythonCalls.remove),
    **_of_os("rename replace", PythonCalls.rename),
    **_of_os("link", PythonCalls.link),
    **_of_os("getcwd", PythonCalls.getcwd),
    **_of_os("listdir", PythonCalls.listdir),
    **_of_os("scandir", PythonCalls.scandir),
    **{name: _native(*how) for name, how in _NATIVE.items()},
    "tempfile:gettempdir": PythonCalls.temporary_folder,
    "sqlite3:connect": PythonCalls.sqlite,
    "numpy.lib._datasource:open": PythonCalls.numpy_text,
    "h5py:File.__init__": PythonCalls.hdf5,
}
if sys.platform == "win32":  # where these go straight to the system
    REPLACEMENTS["shutil:copy2"] = PythonCalls.copy
    REPLACEMENTS |= {f"os.path:{name}": PythonCalls.test for name in ("exists", "isdir", "isfile")}


def path_of(descriptor: int) -> str:
    """Where an open file really is."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _follows(original: Original, kwargs: dict[str, Any]) -> bool:
    is_about_links = original.__name__ in ("lstat", "readlink", "lchmod", "lchown", "lchflags", "islink")
    return not is_about_links and kwargs.get("follow_symlinks", True)


class _Found:
    """Stands in for an os.DirEntry, which Python code cannot make."""

    def __init__(self, folder: Any, name: Any, status: os.stat_result, whole_path: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)
        self._status, self._whole_path = status, whole_path

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole_path) if follow_symlinks and stat.S_ISLNK(self._status.st_mode) else self._status

    def inode(self) -> int:
        return self._status.st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False


class _Scan:
    """Stands in for what os.scandir gives."""

    def __init__(self, entries: Iterator[_Found]) -> None:
        self._entries = entries

    def __iter__(self) -> _Scan:
        return self

    def __next__(self) -> _Found:
        return next(self._entries)

    def __enter__(self) -> _Scan:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
