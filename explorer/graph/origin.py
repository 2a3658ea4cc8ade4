"""The line of the user's code that an op came from."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PurePath

import torch

from explorer.graph.source_file import SourceFile, source_file
from explorer.torch_internals.dynamo import is_scaffolding

_TORCH = f"{PurePath(torch.__file__).parent}{os.sep}"
_TRITON_LAUNCHER = os.sep.join(("", "triton", "runtime", ""))


def is_torchs(file: str) -> bool:
    """Whether it is one of torch's files, or of the launcher of the Triton that comes with it."""
    return file.startswith(_TORCH) or _TRITON_LAUNCHER in file


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an op was called. `title` is the file's base name, or the notebook cell.

    callers: the file and line of each call that led there, outermost first and without torch's.
    layer: the class of `module` if that is one of torch's own, such as "Linear".
    """

    file: str
    line: int
    title: str
    module: str
    source: SourceFile = field(compare=False, repr=False)
    callers: tuple[tuple[str, int], ...] = field(compare=False, repr=False)
    layer: str = field(compare=False, repr=False)

    @classmethod
    def at(
        cls, file: str, line: int, module: str = "", callers: Iterable[tuple[str, int]] = (), kind: type = object
    ) -> Origin:
        """The origin at a line of the file as it is now. `kind` is the module's class."""
        name = _base_name(file)
        layer = kind.__name__ if module and kind.__module__.startswith("torch.") else ""
        return cls(
            file,
            line,
            _cell_title(file) if name is None else name,
            module,
            source_file(file),
            _shared(tuple(callers)),
            layer,
        )

    @property
    def is_in_file(self) -> bool:
        """Whether its code came from a file, and not from a notebook's cell or a string."""
        return self.title == PurePath(self.file).name and not self.file.startswith("<")

    @property
    def path(self) -> str:
        """`/home/me/model.py:12`, which an editor can open. Code that is in no file goes by its title."""
        return f"{os.path.abspath(self.file)}:{self.line}" if self.is_in_file else str(self)

    @property
    def is_internal(self) -> bool:
        """Whether the line is torch's, or is where we call a module of torch's for the user."""
        return is_torchs(self.file) or is_scaffolding(self.file)

    def outside_torch(self) -> Origin:
        """Itself, or for a line of torch's, such as an optimizer's, the line that called torch, if any did."""
        if not (self.callers and self.is_internal):
            return self
        return replace(Origin.at(*self.callers[-1], self.module, self.callers[:-1]), layer=self.layer)

    def text(self) -> str:
        return self.source.text(self.line).strip()

    def quoted(self) -> str:
        """The place and, if it can be read, the line itself."""
        text = self.text()
        return f"{self} (`{text}`)" if text else str(self)

    def __str__(self) -> str:
        return f"{self.title}:{self.line}"


@lru_cache(maxsize=1024)
def _shared(callers: tuple[tuple[str, int], ...]) -> tuple[tuple[str, int], ...]:
    """One copy for all the ops that have these callers."""
    return callers


@lru_cache(maxsize=1024)
def _base_name(file: str) -> str | None:
    """None for a notebook's cell."""
    path = PurePath(file)
    return None if path.parent.name.startswith("ipykernel_") or file.startswith("<ipython-input") else path.name


def _cell_title(file: str) -> str:
    from IPython import get_ipython

    shell = get_ipython()
    label = hasattr(getattr(shell, "compile", None), "format_code_name") and shell.compile.format_code_name(file)
    return label[1] if label else "cell"
