"""The nvFuser executor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.execute.algebra import simplified
from explorer.execute.kernel import Kernel, Trial
from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.source import Arrangement
from explorer.execute.nvfuser.stage import Stage, with_views_as_strides
from explorer.execute.nvfuser.joining import written_in_parts
from explorer.execute.nvfuser.pushing import without_reshapes
from explorer.execute.nvfuser.passes import in_passes
from explorer.execute.options import Options
from explorer.primitives.recipe import Recipe


def default_arrangement(recipe: Recipe) -> Arrangement:
    return Arrangement(recipe, [plain(Stage.whole(recipe))])


def plain(stage: Stage) -> Stage:
    stage = with_views_as_strides(stage)
    if is_large(stage) and (parts := written_in_parts(stage)):
        return parts
    return with_views_as_strides(replace(stage, recipe=without_reshapes(stage.recipe)))


def is_large(stage: Stage) -> bool:
    return sum(spec.nbytes for spec in stage.recipe.output_specs) > 4 << 20


def build(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options) -> Kernel:
    arrangement = default_arrangement(simplified(recipe))
    try:
        return _compiled(arrangement, inputs, options)
    except RuntimeError:
        # Its schedulers for normalization have gaps, such as long rows of odd length, that plain reductions do not.
        passes = in_passes(arrangement.recipe)
        if len(passes) == 1:
            raise
        return _compiled(Arrangement(arrangement.recipe, list(map(plain, passes))), inputs, options)


def _compiled(arrangement: Arrangement, inputs: Sequence[torch.Tensor], options: Options) -> Kernel:
    fusions = [Fusion(stage, options.fast_math) for stage in arrangement.stages]
    kernel = assembled(arrangement, fusions, "nvFuser's own schedule")
    kernel.run(inputs)
    return kernel


def search(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options, trial: Trial) -> None:
    pass


def assembled(arrangement: Arrangement, fusions: Sequence[Fusion], label: str) -> Kernel:
    namespace: dict[str, Any] = {"torch": torch}
    exec(arrangement.source(), namespace)
    run = namespace["run"]

    def cuda_source(inputs: Sequence[torch.Tensor]) -> str:
        sources = []

        def noting(fusion: Fusion, given: Sequence[torch.Tensor]) -> Any:
            outputs = fusion.run(given)
            sources.append(fusion.cuda_source(given))
            return outputs

        run([functools.partial(noting, fusion) for fusion in fusions], inputs)
        return "\n".join(sources)

    return Kernel(functools.partial(run, [fusion.run for fusion in fusions]), label, cuda_source)
