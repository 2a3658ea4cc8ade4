"""Builds a partition's default kernels, and searches for faster ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from explorer.execute.algebra import simplified
from explorer.execute.kernel import Kernel, Trial
from explorer.execute.nvfuser.arranging import arrangements, is_large
from explorer.execute.nvfuser.fusion import Fusion, Scheduled
from explorer.execute.nvfuser.schedules import Variation, variations
from explorer.execute.nvfuser.source import Arrangement
from explorer.execute.nvfuser.stage import Stage
from explorer.execute.nvfuser.tiles import can_be_tiled, tiled
from explorer.execute.options import Options
from explorer.primitives.recipe import Recipe

TILED_BYTES = 128 << 20  # from here on, a kernel outlasts a fixed schedule's launch even without the bridge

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
        label = f"nvFuser's schedule for {arrangement.label}"
        usual = [Variation("", stage, cache(partial(Fusion, stage, options.fast_math))) for stage in arrangement.stages]
        tried.append((trial(partial(_varied, arrangement, usual, label)), arrangement, usual))
    best_time, arrangement, best = min(tried, key=lambda entry: entry[0])
    for at, stage in enumerate(arrangement.stages):
        for variation in variations(stage, options.fast_math) if is_large(stage.recipe) else ():
            chosen = [*best[:at], replace(variation, make=cache(variation.make)), *best[at + 1 :]]
            label = " and ".join(each.label for each in chosen if each.label)
            if (seconds := trial(partial(_varied, arrangement, chosen, label))) < best_time:
                best_time, best = seconds, chosen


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

        run([partial(noting, fusion) for fusion in fusions], inputs)
        return "\n".join(sources)

    return Kernel(partial(run, [fusion.run for fusion in fusions]), label, cuda_source)


def _varied(arrangement: Arrangement, chosen: Sequence[Variation], label: str) -> Kernel:
    fusions: list[Any] = [variation.make() for variation in chosen]
    return assembled(replace(arrangement, stages=[variation.stage for variation in chosen]), fusions, label)


def _default(stage: Stage, options: Options) -> Fusion | Scheduled:
    moved = sum(spec.nbytes for spec in (*stage.recipe.inputs, *stage.recipe.output_specs))
    tiles = moved >= TILED_BYTES and can_be_tiled(stage) and tiled(stage, options.fast_math)
    return tiles or Fusion(stage, options.fast_math)
