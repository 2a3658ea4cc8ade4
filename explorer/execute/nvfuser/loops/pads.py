"""Has the kernel that pads a batch norm's result also scale its input, which saves writing that result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from explorer.execute.nvfuser.fusion import Fusion, part_of
from explorer.execute.nvfuser.loops.nests import SMALL_SHARE
from explorer.execute.recipes.builder import Builder, rewritten
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.primitives.table import FLOATS, PRIMITIVES

_Widths = tuple[tuple[int, int], ...]  # before and after, for each dimension


def padded_from_statistics(recipe: Recipe, stored: set[int], reduced: set[int], end: int) -> Fusion | None:
    """Computes output `end` from what is `stored` and the small values among `reduced`.

    It gives None unless that is one pad of one large input, and pointwise steps. nvFuser would cut anything else.
    """
    most = recipe.specs[end].numel // SMALL_SHARE
    statistics = {ref for ref in reduced if recipe.specs[ref].numel <= most}
    fusion = part_of(recipe, stored | statistics, [end])
    moved = rewritten(fusion.recipe, _pad_at_inputs)
    others = [step for step in moved.steps if not PRIMITIVES[step.primitive].is_pointwise]
    pads = [step for step in others if step.primitive not in ("broadcast_in_dim", "full", "iota")]
    if len(pads) != 1 or pads[0].primitive != "pad" or pads[0].args[0] >= len(moved.inputs):
        return None
    return replace(fusion, recipe=moved)


def _pad_at_inputs(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
    """`pad(f(x))` becomes `where(is_inside, f(pad(x)), value)`."""
    if step.primitive != "pad" or min(step.args[1], default=0) < 0:
        return None
    source, flat, value = step.args
    listed = tuple(zip(flat[::2], flat[1::2], strict=True))[::-1]
    widths = ((0, 0),) * (len(step.spec.shape) - len(listed)) + listed
    result, outside = _computed_padded(builder, source, widths), builder.emit("full", value, like=step.spec)
    for dim, (before, after) in enumerate(widths):
        size = step.spec.shape[dim]
        line = step.spec.changed(shape=(size,), dtype=torch.int32)
        for comparison, bound, width in (("ge", before, before), ("lt", size - after, after)):
            if width:
                holds = builder.emit(
                    comparison, builder.emit("iota", 0, 1, like=line), bound, like=line, dtype=torch.bool
                )
                is_inside = builder.emit("broadcast_in_dim", holds, (dim,), like=step.spec, dtype=torch.bool)
                result = builder.emit("where", is_inside, result, outside, like=step.spec)
    return result


def _computed_padded(builder: Builder, result: Ref, all_widths: _Widths) -> Ref:
    """Computes `result` from padded operands. What then lies in its padding means nothing."""

    @functools.cache
    def moved(ref: Ref, widths: _Widths) -> Ref:
        spec, step = builder.spec(ref), builder.step(ref)
        if not (spec.shape and any(map(any, widths))):
            return ref
        shape = tuple(size + sum(pair) for size, pair in zip(spec.shape, widths, strict=True))
        args: Sequence[object]
        if step and step.primitive == "broadcast_in_dim":
            source, dims = step.args
            sizes = zip(dims, builder.spec(source).shape, strict=True)
            args = moved(source, tuple(widths[dim] if size > 1 else (0, 0) for dim, size in sizes)), dims
        elif step and PRIMITIVES[step.primitive].is_pointwise and spec.dtype in (*FLOATS, torch.bool):
            # Not integers, where the padding could be a divisor.
            args = [moved(arg, widths) if type(arg) is Ref else arg for arg in step.args]
        else:
            flat = tuple(width for pair in reversed(widths) for width in pair)
            return builder.emit("pad", ref, flat, 0, like=spec, shape=shape)
        return builder.emit(step.primitive, *args, like=spec, shape=shape)

    return moved(result, all_widths)
