"""The interface between partitions and whatever compiles them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from explorer.execute.layout import Run
from explorer.graph.recipe import Recipe

if TYPE_CHECKING:
    from explorer.execute.options import Options


@dataclass(frozen=True)
class Kernel:
    """One way to run a recipe. `run` takes a list of tensors and returns one."""

    run: Run
    label: str = "the default"
    source: Callable[[Sequence[torch.Tensor]], str] | None = None  # the CUDA source, once it has run
    is_bridged: bool = False  # nvFuser was called through the bridge to make it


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
class ParallelExecutor(Executor):
    """`build_together(recipes, options, done)` builds from specs alone, and calls `done` with each as it finishes."""

    build_together: Callable[[Sequence[Recipe], Options, Callable[[Recipe, Built | None], None]], None]
