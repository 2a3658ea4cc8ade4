"""Reads a trace's JSON one event at a time, so that a large file is never held whole."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from explorer.errors import ExplorerError
from explorer.wording import format_bytes, listed

MAX_BYTES = 2_000_000_000  # once unpacked
EVENTS = "traceEvents"
_CHUNK = 1 << 22
_LONGEST_VALUE = 1 << 26
_LONGEST_TOKEN = 32  # an error this near the end of the text may be a number or a word that was cut in two
_GZIP = b"\x1f\x8b"
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)  # the profiler does not escape control characters in names


def entries_of(path: Path) -> Iterator[tuple[str, Any]]:
    """Each of the file's top-level keys with its value. Under `EVENTS` the events come one at a time."""
    _check_is_file(path)
    try:
        with _opened(path) as file, io.TextIOWrapper(file, "utf-8-sig", "replace") as text:
            yield from _entries(_Scanner(text, path))
    except EOFError:
        raise ExplorerError(
            f"{path} is cut off: it ends before its JSON does. The profiler may still be writing it, "
            "or the job or the copy was stopped early."
        ) from None
    except (gzip.BadGzipFile, zlib.error, RecursionError) as error:
        raise ExplorerError(f"{path} is damaged: {error}.") from None
    except OSError as error:
        raise ExplorerError(f"Cannot read {path}: {error.strerror}.") from None


def not_a_trace(path: Path, cause: str) -> ExplorerError:
    return ExplorerError(
        f"{path} is not a trace from torch.profiler: {cause}. "
        "Write one with export_chrome_trace or tensorboard_trace_handler."
    )


def _check_is_file(path: Path) -> None:
    if path.is_dir():
        names = sorted(each.name for pattern in ("*.json", "*.json.gz") for each in path.glob(pattern))
        choice = f"Give one of its files: {listed(names)}." if names else "It holds no .json or .json.gz file."
        raise ExplorerError(f"{path} is a folder, not a trace. {choice}")


def _opened(path: Path) -> Any:
    """The file's bytes, unpacked. Their number is checked first, since unpacking is much faster than parsing."""
    size = path.stat().st_size
    if not path.is_file():
        raise not_a_trace(path, "it is a pipe or a device, and not a file")
    with path.open("rb") as file:
        is_packed = file.read(len(_GZIP)) == _GZIP
    if is_packed and size <= MAX_BYTES:
        size = 0  # what gzip's own trailer says wraps round at 4 GiB
        with gzip.open(path) as unpacked:
            while size <= MAX_BYTES and (chunk := unpacked.read(_CHUNK)):
                size += len(chunk)
    if size > MAX_BYTES:
        raise ExplorerError(
            f"{path} is larger than {format_bytes(MAX_BYTES)}{' once unpacked' if is_packed else ''}, which is the "
            "limit for a trace. Profile fewer steps, as with torch.profiler.schedule, or leave with_stack off."
        )
    return gzip.open(path) if is_packed else path.open("rb")


def _entries(scanner: _Scanner) -> Iterator[tuple[str, Any]]:
    first = scanner.peek()
    if first == "[":  # the format's short form, which has only events
        yield from ((EVENTS, scanner.value()) for _ in scanner.items("[", "]"))
    elif first == "{":
        for _ in scanner.items("{", "}"):
            key = scanner.value()
            scanner.take(":")
            if key == EVENTS and scanner.peek() == "[":
                yield from ((EVENTS, scanner.value()) for _ in scanner.items("[", "]"))
            else:
                yield key, scanner.value()
    else:
        raise not_a_trace(scanner.path, "it is not JSON" if first else "it is empty")


class _Scanner:
    """Walks JSON text. It raises EOFError where the text ends too soon."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self.path = file, path
        self._text, self._at, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def take(self, allowed: str) -> str:
        if not (found := self.peek()):
            raise EOFError
        if found not in allowed:
            raise self._damaged(f"Expecting {' or '.join(map(repr, allowed))}", self._at)
        self._at += 1
        return found

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each item of a list or an object, which the caller reads."""
        self.take(opening)
        while self.peek() != closing:
            yield
            if self.take("," + closing) == closing:
                return
        self.take(closing)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if error.pos + _LONGEST_TOKEN < len(self._text) and not error.msg.startswith("Unterminated"):
                    raise self._damaged(error.msg, error.pos) from None
                if not self._read_on():
                    raise EOFError from None
            except ValueError:
                raise self._damaged("A number is too long", self._at) from None
            else:
                if end + _LONGEST_TOKEN < len(self._text) or not self._read_on():
                    self._at = end
                    return value

    def _read_on(self) -> bool:
        if len(self._text) - self._at > _LONGEST_VALUE:
            raise not_a_trace(self.path, f"it has a value of more than {format_bytes(_LONGEST_VALUE)}")
        if more := self._file.read(_CHUNK):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _damaged(self, cause: str, at: int) -> ExplorerError:
        line = 1 + self._lines_before + self._text.count("\n", 0, at)
        return ExplorerError(f"{self.path} is damaged, or is not JSON. {cause}, at line {line:,}.")
