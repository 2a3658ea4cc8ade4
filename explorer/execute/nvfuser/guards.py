"""Keeps nvFuser's own simplifications from changing a value. Each guard is written only where it could matter."""

from __future__ import annotations

import torch

from explorer.execute.recipes.casts import CONVERT
from explorer.graph.recipe import LOOKUPS, Recipe, RecipeStep, Ref
from explorer.primitives import lookups
from explorer.primitives.definition import HALVES, Code, data_type, operand, ops
from explorer.primitives.lookups import Positions
from explorer.primitives.table import PRIMITIVES

_FINER_THAN_FLOAT32 = (torch.float64, torch.int32, torch.int64)


def could_lose_nan(recipe: Recipe, extreme: Ref) -> bool:
    """Whether this step is an amax or amin that must be given a copy of its operand.

    nvFuser lets one skip NaN if it later meets another reduction of the same operand, as in softmax, trusting that
    to bring the NaN back. It does not after a step that can turn NaN into a number.
    """
    step = recipe.steps[extreme - len(recipe.inputs)]
    if step.primitive not in ("amax", "amin") or not step.spec.dtype.is_floating_point:
        return False
    from_operand, from_extreme, without_nan = set(step.refs), {extreme}, set[Ref]()
    for ref, later in recipe.numbered():
        if later.primitive == "where" or from_operand.isdisjoint(later.refs):  # nvFuser trusts nothing past a where
            continue
        from_operand.add(ref)
        if not from_extreme.isdisjoint(later.refs):
            from_extreme.add(ref)
        if later.primitive in ("pow", "sign") or not later.spec.dtype.is_floating_point or without_nan & {*later.refs}:
            without_nan.add(ref)
    return bool(from_extreme & without_nan)


def needs_own_table(recipe: Recipe, step: RecipeStep) -> bool:
    """Whether this is a lookup that must be cut from its table.

    A table must be an input of its kernel. If the kernel also walks along the dimension that is looked up, as in
    `x + x.flip(0)`, nvFuser takes the two for one.
    """
    if step.primitive not in LOOKUPS:
        return False
    ways = {(lookup.primitive, lookup.args[2]) for lookup in recipe.only_lookups_in(step.args[0])}
    return step.args[0] >= len(recipe.inputs) or len(ways) != 1


def takes_one_entry(recipe: Recipe, step: RecipeStep) -> bool:
    """Whether this is a slice that leaves one of several entries, and so must be written `as_lookup`.

    nvFuser takes the result's dimension for a broadcast. In some compilations it then reads entry 0, wherever the
    slice starts.
    """
    if step.primitive not in ("slice", "strided_slice"):
        return False
    source, dim = step.args[:2]
    return bool(step.spec.shape[dim] == 1 < recipe.specs[source].shape[dim])


def as_lookup(step: RecipeStep, table: Code, size: int) -> Code:
    """Writes a slice of one entry, out of `size`, as an `index_select`."""
    dim, start = step.args[1:3]
    index = ops.full([1], operand(start), data_type(torch.int64))
    return lookups.in_nvfuser("index_select", step.spec, ops.segment_set(table), index, dim, size, Positions.OWN)  # type: ignore[no-any-return]


def could_misplace_writes(recipe: Recipe, step: RecipeStep) -> bool:
    """Whether this is a broadcast that must be cut from its operand, lest a kernel that reduces store a related value.

    After a transpose, the wrong blocks store such a value. If it lacks some of the dimensions that are kept, every
    block stores it at the block's own number, far past its end.
    """
    if step.primitive != "broadcast_in_dim" or step.spec.numel == recipe.specs[step.args[0]].numel:
        return False
    if _is_undone(recipe, step):
        return False
    needed = recipe.needed_by(step.refs)
    reductions = {
        ref: made
        for ref, made in recipe.numbered()
        # nvFuser cuts after a smaller reduction, and fuses what follows it with the large one.
        if PRIMITIVES[made.primitive].is_reduction
        and not (ref in needed and recipe.specs[made.args[0]].numel < step.spec.numel)
    }
    if not reductions or not needed.isdisjoint(reductions):
        return False
    is_transposed = any(other.primitive == "transpose" for other in recipe.steps)
    if not is_transposed and all(_spans_all_or_none(recipe, step, each) for each in reductions.values()):
        return False
    behind = {ref for ref in needed if ref >= len(recipe.inputs)}
    elsewhere = [  # nvFuser may store these for another kernel
        ref for number, other in recipe.numbered() if number not in behind and other is not step for ref in other.refs
    ]
    smaller = (recipe.needed_by([ref]) for ref in recipe.outputs if recipe.specs[ref].numel < step.spec.numel)
    shares_input = any(sources.isdisjoint(reductions) and not needed.isdisjoint(sources) for sources in smaller)
    return shares_input or not behind.isdisjoint([*recipe.outputs, *elsewhere])


def _is_undone(recipe: Recipe, broadcast: RecipeStep) -> bool:
    """Whether its repeats are squeezed away again at once, as `with_loads_cached` has it."""
    made = next(ref for ref, step in recipe.numbered() if step is broadcast)
    users = [step for step in recipe.steps if made in step.refs]
    return bool(users) and all(user.spec.numel < broadcast.spec.numel and user.primitive == "squeeze" for user in users)


def _spans_all_or_none(recipe: Recipe, broadcast: RecipeStep, reduction: RecipeStep) -> bool:
    """Of the dimensions that the reduction keeps."""
    shape, operand = broadcast.spec.shape, recipe.specs[broadcast.args[0]]
    varying = {dim for dim, size in zip(broadcast.args[1], operand.shape, strict=True) if size > 1}
    kept = {dim for dim, size in enumerate(shape) if size > 1 and dim not in reduction.args[1]}
    is_alike = recipe.specs[reduction.args[0]].shape == shape
    return not varying or (is_alike and (kept <= varying or kept.isdisjoint(varying)))


def possibly_expanded(recipe: Recipe) -> set[int]:
    """The values that nvFuser may know to repeat along some dimension."""
    expanded = {number for number, spec in enumerate(recipe.inputs) if spec.nbytes < spec.numel * spec.dtype.itemsize}
    for ref, step in recipe.numbered():
        tensors = [source for source in step.refs if recipe.specs[source].shape] or step.refs
        if step.primitive in ("broadcast_in_dim", "full") or (tensors and expanded.issuperset(tensors)):
            expanded.add(ref)
        if step.primitive in LOOKUPS and not expanded.isdisjoint(step.refs):
            expanded.add(ref)
    return expanded


def reshapes_of_repeats(recipe: Recipe) -> set[int]:
    """The reshapes that must be followed by a copy.

    If one merges an expanded dimension, nvFuser moves that repeat past the pointwise steps that follow. It puts the
    repeat back as `repeat` would have it, even if it was as `repeat_interleave` has it.
    """
    expanded = possibly_expanded(recipe)
    return {ref for ref, step in recipe.numbered() if step.primitive == "view" and step.args[0] in expanded}


def rounds_twice(recipe: Recipe, step: RecipeStep) -> bool:
    """Whether this is a cast that torch makes through float32, and that nvFuser would make in one step."""
    if step.primitive != CONVERT or step.spec.dtype not in HALVES:
        return False
    source = step.args[0]
    while recipe.specs[source].dtype not in _FINER_THAN_FLOAT32:
        maker = recipe.steps[source - len(recipe.inputs)] if source >= len(recipe.inputs) else None
        if not (maker and (maker.primitive in (CONVERT, "clone") or PRIMITIVES[maker.primitive].is_view)):
            return False
        source = maker.args[0]
    return True


def through_float32(value: Code) -> Code:
    """The product keeps two casts from being folded into one."""
    return ops.mul(ops.cast(value, data_type(torch.float32)), operand(1.0))
