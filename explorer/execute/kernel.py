"""The interface between partitions and whatever compiles them, with its options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch

from explorer.errors import choice, flag, unknown_setting
from explorer.execute.layout import Run
from explorer.graph.recipe import Recipe

EXECUTORS = ("auto", "nvfuser", "inductor", "aten")
COMPILE_ERRORS = (RuntimeError, IndexError, TypeError, ValueError)  # from a compiler's C++, or an output that misfits


@dataclass(frozen=True)
class Kernel:
    """One way to run a recipe. `run` takes a list of tensors and returns one."""

    run: Run
    label: str = "the default"
    source: Callable[[Sequence[torch.Tensor]], str] | None = None  # the CUDA source, once it has run
    is_bridged: bool = False  # nvFuser was called through the bridge to make it
    launch: str | None = None  # on nvFuser, "direct" or why not
    portable: Any = None  # if another process can run it, what that needs. It can be pickled


@dataclass(frozen=True)
class Built:
    kernel: Kernel
    seconds: float


Build = Callable[[Recipe, Sequence[torch.Tensor], "Options"], Kernel]
Trial = Callable[[Callable[[], Kernel]], float]  # builds a kernel and gives its time; infinite if it fails or is wrong
Search = Callable[[Recipe, Sequence[torch.Tensor], "Options", Trial], None]


@dataclass(frozen=True)
class Executor:
    """`build(recipe, inputs, options)` gives the kernel. With `tune=True`, `search` puts others on trial."""

    name: str
    build: Build
    search: Search | None = None
    reason: str = "it was asked for"


@dataclass(frozen=True, kw_only=True)
class NativeExecutor(Executor):
    """`build_together(recipes, options, done)` builds from specs alone, and calls `done` with each as it finishes.

    `quickened(kernel, inputs, device)` gives a kernel that has run, in a form that takes the host less time.
    `rescue` is a short `search`, for a default that turns out slow.
    `restored(portable, device, otherwise)` makes a kernel again, and leaves to `otherwise` the inputs that misfit.
    `toolchain(device)` names all beside a recipe that decides its kernel, or is None if none is to be kept.
    """

    build_together: Callable[[Sequence[Recipe], Options, Callable[[Recipe, Built | None], None]], None]
    quickened: Callable[[Kernel, Sequence[torch.Tensor], torch.device], Kernel]
    restored: Callable[[Any, torch.device, Run], Kernel]
    toolchain: Callable[[torch.device], str | None]
    rescue: Search | None = None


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
