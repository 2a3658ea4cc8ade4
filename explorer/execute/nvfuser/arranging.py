"""Decides which fusions a partition becomes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from explorer.execute.nvfuser.joining import written_in_parts
from explorer.execute.nvfuser.passes import in_passes
from explorer.execute.nvfuser.pushing import with_transposes_at_inputs, without_reshapes
from explorer.execute.nvfuser.reductions import in_two_steps, reduces_around_kept_dims, with_safe_variances
from explorer.execute.nvfuser.source import Arrangement
from explorer.execute.nvfuser.stage import Stage, with_views_as_strides
from explorer.primitives.recipe import Recipe
from explorer.primitives.table import PRIMITIVES

LARGE_BYTES = 8 << 20  # below this, an extra launch or view costs more than better kernels gain


def is_large(recipe: Recipe) -> bool:
    return sum(spec.nbytes for spec in (*recipe.inputs, *recipe.output_specs)) >= LARGE_BYTES


def arrangements(recipe: Recipe) -> Iterator[Arrangement]:
    """Distinct ways to run a simplified recipe. The first is the default; the rest serve if it fails, and for tuning."""
    seen = set()
    for arrangement in _candidates(with_safe_variances(recipe)):
        if (source := arrangement.source()) not in seen:
            seen.add(source)
            yield arrangement


def _candidates(recipe: Recipe) -> Iterator[Arrangement]:
    large = is_large(recipe)
    if large and reduces_around_kept_dims(recipe):
        yield _in_passes(in_two_steps(recipe, outer_first=True), "passes, outer dimensions first")
        yield _in_passes(in_two_steps(recipe, outer_first=False), "passes, inner dimensions first")
    whole = Stage.whole(recipe)
    if large and (parts := written_in_parts(with_views_as_strides(whole))):
        yield Arrangement(recipe, [parts], "the parts of a cat written in place")
    yield Arrangement(recipe, [_plain(whole)], "one fusion")
    yield Arrangement(recipe, [whole], "one fusion, with its views inside")
    # nvFuser's normalization schedulers have gaps, such as long rows of odd length, that plain reductions do not.
    yield _in_passes(recipe, "a pass for each reduction")


def _in_passes(recipe: Recipe, label: str) -> Arrangement:
    return Arrangement(recipe, list(map(_plain, in_passes(recipe))), label)


def _plain(stage: Stage) -> Stage:
    stage = with_views_as_strides(stage)
    recipe = without_reshapes(stage.recipe)
    if all(PRIMITIVES[step.primitive].is_pointwise or step.primitive == "transpose" for step in recipe.steps):
        recipe = with_transposes_at_inputs(recipe)
    return with_views_as_strides(replace(stage, recipe=recipe))
