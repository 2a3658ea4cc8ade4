"""Computes the parts of a `cat` side by side, and writes each straight into its place in the output.

nvFuser's own way visits every element of the result, and so reads and computes each part's operands once for
each part. The gradient of a gated activation and a rotary embedding are both of this kind.
"""

from __future__ import annotations

from dataclasses import replace

from explorer.execute.layout import dimension_order
from explorer.execute.nvfuser.fusion import Fusion, Window, with_views_as_strides
from explorer.execute.nvfuser.rewrites.views import ViewMover, resized, with_views_at_inputs
from explorer.execute.recipes.algebra import padded_span
from explorer.execute.recipes.builder import Builder
from explorer.graph.recipe import Recipe
from explorer.primitives.definition import NARROW_INTEGERS
from explorer.primitives.table import PRIMITIVES

MIN_RUN_BYTES = 32  # a memory sector: shorter runs waste the rest of each one
MAX_PARTS = 4

_Split = tuple[int, int]  # a dimension, and how many equal parts it has


def written_in_parts(fusion: Fusion) -> Fusion | None:
    """None unless nothing but pointwise steps is left."""
    recipe = with_views_at_inputs(fusion.recipe, "slice")
    splits = _splits(recipe)
    if not splits.keys() & recipe.outputs or any(spec.dtype in NARROW_INTEGERS for spec in recipe.output_specs):
        return None
    builder, new = Builder.holding(recipe)
    mover = ViewMover(builder)
    outputs, specs, writes, allocates = [], [], [], []
    for ref, whole, window in zip(recipe.outputs, recipe.output_specs, fusion.writes, strict=True):
        if ref not in splits:
            outputs.append(new[ref])
            specs.append(whole)
            writes.append(window)
            continue
        dim, count = splits[ref]
        size = whole.shape[dim] // count
        if size * whole.stride[dim] * whole.dtype.itemsize < MIN_RUN_BYTES:
            return None
        allocates.append((window.source, whole))
        # nvFuser honours the gaps in a destination only if its dimensions are out of order. Else it writes densely.
        order = tuple(reversed(dimension_order(whole)))
        for start in range(0, whole.shape[dim], size):
            part = mover.part(new[ref], dim, start, size)
            shape = resized(whole.shape, dim, size)
            specs.append(
                replace(whole, shape=tuple(shape[at] for at in order), stride=tuple(whole.stride[at] for at in order))
            )
            outputs.append(builder.emit("transpose", part, order, like=specs[-1]))
            writes.append(Window(window.source, specs[-1], start * whole.stride[dim]))
    fusion = Fusion(builder.finish(outputs, specs), fusion.reads, tuple(writes), tuple(allocates))
    # nvFuser gives a write in place a kernel of its own if it follows a broadcast.
    fusion = with_views_as_strides(fusion, broadcasts=True)
    rows = [PRIMITIVES[step.primitive] for step in fusion.recipe.steps]
    return fusion if all(row.is_pointwise or row.name == "transpose" for row in rows) else None


def _splits(recipe: Recipe) -> dict[int, _Split]:
    """The values that follow from a `cat` or `pad` of equal parts, element by element."""
    splits: dict[int, _Split] = {}
    for ref, step in recipe.numbered():
        inherited = [splits[source] for source in step.refs if source in splits]
        if step.primitive == "cat":
            dim, *parts = step.args
            if len(parts) <= MAX_PARTS and len({recipe.specs[part].shape for part in parts}) == 1:
                splits[ref] = dim, len(parts)
        elif step.primitive == "pad" and (span := padded_span(step, recipe.specs[step.args[0]])):
            dim, start, end = span
            count, left_over = divmod(step.spec.shape[dim], end - start)
            if count <= MAX_PARTS and not left_over and not start % (end - start):
                splits[ref] = dim, count
        elif inherited and step.primitive == "transpose":
            splits[ref] = step.args[1].index(inherited[0][0]), inherited[0][1]
        elif inherited and PRIMITIVES[step.primitive].is_pointwise:
            splits[ref] = inherited[0]
    return splits
