"""Decides which fusions a partition becomes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from explorer.execute.layout import dimension_order
from explorer.execute.nvfuser.fusion import Fusion, with_outputs_copied, with_views_as_strides
from explorer.execute.nvfuser.loops.fusions import in_loops
from explorer.execute.nvfuser.rewrites.cat import written_in_parts
from explorer.execute.nvfuser.rewrites.memory_order import in_memory_order
from explorer.execute.nvfuser.rewrites.passes import in_passes, rows_then_columns
from explorer.execute.nvfuser.rewrites.picks import with_picks_as_lookups
from explorer.execute.nvfuser.rewrites.pieces import in_pieces
from explorer.execute.nvfuser.rewrites.reductions import (
    ON_CHIP_ELEMENTS,
    in_two_steps,
    long_sides,
    row_length_beside_columns,
    with_safe_reductions,
)
from explorer.execute.nvfuser.rewrites.rolls import slices_of_rolls
from explorer.execute.nvfuser.rewrites.views import with_views_at_inputs, without_last_reshapes, without_reshapes
from explorer.execute.nvfuser.rewrites.written import with_aliases_written, with_repeats_written
from explorer.execute.nvfuser.source import Arrangement
from explorer.graph.recipe import Recipe
from explorer.primitives.table import PRIMITIVES

LARGE_BYTES = 8 << 20  # below this, an extra launch or view costs more than better kernels gain
SHORT_ROW = 512
LONG_ROW = 2048  # elements that keep a block of threads busy


def is_large(recipe: Recipe) -> bool:
    return recipe.moved_bytes >= LARGE_BYTES


def arrangements(recipe: Recipe) -> Iterator[Arrangement]:
    """Distinct ways to run a simplified recipe. The first is the default; the rest are for tuning, or if it fails."""
    seen = set()
    for arrangement in _candidates(with_safe_reductions(recipe)):
        if (source := arrangement.source()) not in seen:
            seen.add(source)
            yield arrangement


def last_resorts(recipe: Recipe) -> Iterator[Arrangement]:
    """Slower ways to run a simplified recipe, for when none of its `arrangements` compiles and is safe."""
    recipe = with_safe_reductions(recipe)
    # Copying the outputs makes nvFuser cut elsewhere, which can spare it an expanded value between two kernels.
    yield Arrangement(recipe, [with_outputs_copied(Fusion.whole(recipe), recipe.outputs)], "outputs copied")
    for at_views, label in ((False, "small pieces"), (True, "small pieces, cut at every view")):
        yield Arrangement(recipe, list(map(_plain, in_pieces(recipe, at_views=at_views))), label)


def _candidates(recipe: Recipe) -> Iterator[Arrangement]:
    large = is_large(recipe)
    looped = _as_loops(recipe) if recipe.moved_bytes * 8 >= LARGE_BYTES and _suits_loops(recipe) else None
    if looped and not _is_bias_gradient(recipe):
        yield looped
    if large and (sides := long_sides(recipe)):
        has_short_rows = sides[1] < LONG_ROW
        for outer_first in (has_short_rows, not has_short_rows):
            label = f"passes, {'outer' if outer_first else 'inner'} dimensions first"
            yield _in_passes(in_two_steps(recipe, outer_first=outer_first), label)
    row = row_length_beside_columns(recipe) if large else None
    if row and row > ON_CHIP_ELEMENTS // 2:  # one kernel for both would spill its registers
        yield _in_passes(recipe, "a pass for each reduction")
    if row and row < SHORT_ROW and (apart := rows_then_columns(recipe)):
        yield Arrangement(recipe, list(map(_plain, apart)), "rows, and then columns")
    recipe = with_repeats_written(recipe)
    whole = Fusion.whole(recipe)
    if large and (parts := written_in_parts(with_views_as_strides(whole))):
        yield Arrangement(recipe, [parts], "the parts of a cat written in place")
    plain = _plain(whole)
    yield Arrangement(recipe, [replace(plain, recipe=with_aliases_written(plain.recipe))], "one fusion")
    yield from [looped] if looped else []
    yield Arrangement(recipe, [whole], "one fusion, with its views inside")
    # nvFuser cannot join slices of an expanded dimension.
    sliced = replace(whole, recipe=with_views_at_inputs(recipe, "slice"))
    yield Arrangement(recipe, [_plain(sliced)], "one fusion, sliced first")
    # nvFuser's normalization schedulers have gaps, such as long rows of odd length, that plain reductions do not.
    yield _in_passes(recipe, "a pass for each reduction")


def _suits_loops(recipe: Recipe) -> bool:
    """If it reduces, or repeats its inputs, which nvFuser would leave for torch to copy."""
    repeats = any(step.primitive == "broadcast_in_dim" for step in recipe.steps) and max(
        spec.numel for spec in recipe.output_specs
    ) > max((spec.numel for spec in recipe.inputs), default=0)
    return repeats or any(PRIMITIVES[step.primitive].is_reduction for step in recipe.steps)


def _is_bias_gradient(recipe: Recipe) -> bool:
    """Of a smooth activation, in rows. That is bound by arithmetic, and nvFuser's schedule keeps more threads busy."""
    sums = [step for step in recipe.steps if PRIMITIVES[step.primitive].is_reduction]
    is_leading = len(sums) == 1 and len(sums[0].spec.shape) == 1 and sums[0].args[1][-1:] == (len(sums[0].args[1]) - 1,)
    is_plain = all(dimension_order(spec) == list(range(len(spec.shape))) for spec in recipe.boundary_specs)
    return is_leading and is_plain and any(step.primitive in ("erf", "tanh", "exp") for step in recipe.steps)


def _as_loops(recipe: Recipe) -> Arrangement | None:
    recipe = with_picks_as_lookups(recipe)
    recipe = with_views_at_inputs(recipe, "slice", but=slices_of_rolls(recipe))
    fusions = in_loops(recipe)
    return Arrangement(recipe, [f if f.loops else _plain(f) for f in fusions], "loop nests") if fusions else None


def _in_passes(recipe: Recipe, label: str) -> Arrangement:
    *fusions, last = map(_plain, in_passes(recipe))
    # With many operands nvFuser's cost model overflows, and it loads each factor for every element.
    # As strides, two broadcasts of one tensor are one operand.
    pushed = replace(last, recipe=with_views_at_inputs(last.recipe, "broadcast_in_dim"))
    expanded = with_views_as_strides(pushed, broadcasts=True)
    has_fewer = len(expanded.reads) < len(last.reads) and not any(
        PRIMITIVES[step.primitive].is_reduction for step in last.recipe.steps
    )
    return Arrangement(recipe, [*fusions, expanded if has_fewer else last], label)


def _plain(fusion: Fusion) -> Fusion:
    fusion = with_views_as_strides(fusion)
    recipe = without_last_reshapes(without_reshapes(fusion.recipe))
    if all(PRIMITIVES[step.primitive].is_pointwise or step.primitive == "transpose" for step in recipe.steps):
        recipe = with_views_at_inputs(recipe, "transpose")
    elif is_large(recipe) and not fusion.allocates:
        recipe = in_memory_order(recipe)
    return with_views_as_strides(replace(fusion, recipe=recipe))
