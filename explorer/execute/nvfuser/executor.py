"""Builds a partition's default kernels, and searches for faster ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.execute.algebra import simplified
from explorer.execute.kernel import Kernel, Trial
from explorer.execute.nvfuser.arranging import arrangements, is_large
from explorer.execute.nvfuser.fusion import Fusion, Scheduled
from explorer.execute.nvfuser.schedules import variations
from explorer.execute.nvfuser.source import Arrangement
from explorer.execute.nvfuser.stage import Stage
from explorer.execute.nvfuser.tiles import can_be_tiled, tiled
from explorer.execute.options import Options
from explorer.primitives.recipe import Recipe

TILED_BYTES = 128 << 20  # from here on, a kernel outlasts the slower launch of a fixed schedule

_Fusions = Sequence[Fusion | Scheduled]


def build(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options) -> Kernel:
    return first_that_compiles(recipe, options, lambda kernel, fusions: kernel.run(inputs))


def first_that_compiles(recipe: Recipe, options: Options, attempt: Callable[[Kernel, _Fusions], object]) -> Kernel:
    """The first arrangement that `attempt` can run. If there is none, the default's error is raised."""
    errors = []
    for arrangement in arrangements(simplified(recipe)):
        try:
            fusions = [_default(stage, options) for stage in arrangement.stages]
            kernel = assembled(arrangement, fusions, "the default")
            attempt(kernel, fusions)
            return kernel
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            errors.append(error)
    raise errors[0]


def search(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options, trial: Trial) -> None:
    """Every arrangement under nvFuser's own schedules. Then, in the fastest, other schedules one stage at a time."""
    if not is_large(recipe):
        return  # the launch sets the pace, and no schedule shortens it
    tried = []
    for arrangement in arrangements(simplified(recipe)):
        usual = [functools.cache(functools.partial(Fusion, stage, options.fast_math)) for stage in arrangement.stages]
        own = functools.partial(_lazily_assembled, arrangement, usual, f"nvFuser's schedule for {arrangement.label}")
        tried.append((trial(own), arrangement, usual))
    best_time, arrangement, usual = min(tried, key=lambda entry: entry[0])
    best: list[Any] = list(usual)
    labels: dict[int, str] = {}
    for at, stage in enumerate(arrangement.stages):
        for label, make in variations(stage) if is_large(stage.recipe) else ():
            makers = [*best[:at], functools.cache(make), *best[at + 1 :]]
            described = " and ".join((labels | {at: label}).values())
            if (seconds := trial(functools.partial(_lazily_assembled, arrangement, makers, described))) < best_time:
                best_time, best, labels[at] = seconds, makers, label


def assembled(arrangement: Arrangement, fusions: _Fusions, label: str) -> Kernel:
    namespace: dict[str, Any] = {"torch": torch}
    exec(arrangement.source(), namespace)
    run = namespace["run"]

    def cuda_source(inputs: Sequence[torch.Tensor]) -> str:
        sources = []

        def noting(fusion: Fusion | Scheduled, given: Sequence[torch.Tensor]) -> Any:
            outputs = fusion.run(given)
            sources.append(fusion.cuda_source(given))
            return outputs

        run([functools.partial(noting, fusion) for fusion in fusions], inputs)
        return "\n".join(sources)

    return Kernel(functools.partial(run, [fusion.run for fusion in fusions]), label, cuda_source)


def _lazily_assembled(arrangement: Arrangement, makers: Sequence[Any], label: str) -> Kernel:
    return assembled(arrangement, [make() for make in makers], label)


def _default(stage: Stage, options: Options) -> Fusion | Scheduled:
    moved = sum(spec.nbytes for spec in (*stage.recipe.inputs, *stage.recipe.output_specs))
    return (moved >= TILED_BYTES and can_be_tiled(stage) and tiled(stage)) or Fusion(stage, options.fast_math)
