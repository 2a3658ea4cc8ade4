"""How partitions are run."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from explorer.errors import choice, flag, unknown_setting
from explorer.execute.kernel import Executor

EXECUTORS = ("auto", "nvfuser", "inductor", "aten")


@dataclass(frozen=True)
class Options:
    executor: str | Executor = "auto"
    fast_math: bool = False
    tune: bool = False
    cuda_graph: bool = False
    strict: bool = False

    @classmethod
    def of(cls, **given: Any) -> Options:
        """Checked, from what a user typed."""
        for name in given.keys() - OPTION_NAMES:
            raise unknown_setting("compile()", name, OPTION_NAMES)
        executor = given.pop("executor", "auto")
        if not isinstance(executor, Executor):
            executor = choice("executor", executor, EXECUTORS)
        return cls(executor, **{name: flag(name, value) for name, value in given.items()})


OPTION_NAMES = tuple(field.name for field in fields(Options))
