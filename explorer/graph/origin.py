"""The line of the user's code that an op came from."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass
from pathlib import PurePath

import torch

_TORCH = f"{PurePath(torch.__file__).parent}{os.sep}"
_TRITON_LAUNCHER = os.sep.join(("", "triton", "runtime", ""))


def is_torchs(file: str) -> bool:
    """Whether it is one of torch's files, or of the launcher of the Triton that comes with it."""
    return file.startswith(_TORCH) or _TRITON_LAUNCHER in file


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an op was called. `title` is the file's base name, or the notebook cell."""

    file: str
    line: int
    title: str
    module: str = ""

    @classmethod
    def at(cls, file: str, line: int, module: str = "") -> Origin:
        path = PurePath(file)
        in_cell = path.parent.name.startswith("ipykernel_") or file.startswith("<ipython-input")
        return cls(file, line, _cell_title(file) if in_cell else path.name, module)

    @property
    def is_in_file(self) -> bool:
        """Whether its code came from a file, and not from a notebook's cell or a string."""
        return self.title == PurePath(self.file).name and not self.file.startswith("<")

    @property
    def path(self) -> str:
        """`/home/me/model.py:12`, which an editor can open. Code that is in no file goes by its title."""
        return f"{os.path.abspath(self.file)}:{self.line}" if self.is_in_file else str(self)

    def file_lines(self) -> list[str]:
        # All code from eval and exec has this one name, under which Python 3.13.0 keeps the command of `python -c`.
        return [] if self.file == "<string>" else linecache.getlines(self.file)

    def text(self) -> str:
        lines = self.file_lines()
        return lines[self.line - 1].strip() if 0 < self.line <= len(lines) else ""

    def quoted(self) -> str:
        """The place and, if it can be read, the line itself."""
        text = self.text()
        return f"{self} (`{text}`)" if text else str(self)

    def __str__(self) -> str:
        return f"{self.title}:{self.line}"


def _cell_title(file: str) -> str:
    from IPython import get_ipython

    shell = get_ipython()
    label = hasattr(getattr(shell, "compile", None), "format_code_name") and shell.compile.format_code_name(file)
    return label[1] if label else "cell"
