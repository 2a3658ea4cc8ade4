"""What the command, the keeper and the script's processes tell one another, through files in the scratch folder."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any, Self

SCRATCH_VARIABLE = "EXPLORER_SCRATCH"
STARTUP = os.path.join(os.path.dirname(__file__), "startup")
TRACE_FILE = "trace.pickle"  # the trace as it was loaded, since the script may write over its file


@dataclass(frozen=True)
class _Message:
    def send(self, scratch: str) -> None:
        partial = f"{self._path(scratch)}.{os.getpid()}"
        with open(partial, "w") as file:
            json.dump(asdict(self), file)
        os.replace(partial, self._path(scratch))

    @classmethod
    def is_in(cls, scratch: str) -> bool:
        return os.path.exists(cls._path(scratch))

    @classmethod
    def read(cls, scratch: str) -> Self:
        with open(cls._path(scratch)) as file:
            return cls(**json.load(file))

    @classmethod
    def _path(cls, scratch: str) -> str:
        return os.path.join(scratch, f"{cls.__name__}.json")


@dataclass(frozen=True)
class Request(_Message):
    """What the user asked for."""

    command: list[str]  # the script, or -m and a module, and then its arguments
    python: list[str]  # the interpreter and its flags
    prefix: str  # of the environment that has this package
    gpu: str | None  # as typed
    is_dry: bool  # that card is not here
    wants_page: bool
    names_ops: bool
    folder: str  # the working one, which the script may leave
    downloads: str  # Hugging Face's cache
    asker: int  # the command's process

    @property
    def script(self) -> str:
        """The file or the module."""
        return self.command[self.command[0] == "-m"]


@dataclass(frozen=True)
class Untraced(_Message):
    """The keeper cannot redirect system calls here, so each Python process must redirect its own writes."""


@dataclass(frozen=True)
class Interrupt(_Message):
    """The user wants the run to end."""


@dataclass(frozen=True)
class Finding(_Message):
    """What a process of the script's recorded as it ended."""

    lead: str = ""  # the text that comes before all else
    recorded: str = ""
    notes: list[str] = field(default_factory=list)
    details: str = ""  # the text that comes after the notes
    figures: dict[str, Any] | None = None  # for --json
    page: str | None = None  # a file
    error: str | None = None


@dataclass(frozen=True)
class Stop(Finding):
    """A finding that ends the run."""

    before_write: bool = False


@dataclass(frozen=True)
class Ending(_Message):
    """The keeper's account, once nothing of the script's runs."""

    status: int | None  # None if the script was stopped
    held_back: list[str]
    new_files: list[str]
