"""Cuts a partition into fusions so simple that nvFuser has nothing to get wrong, at the price of more kernels."""

from __future__ import annotations

from explorer.execute.nvfuser.fusion import Fusion, part_of
from explorer.graph.recipe import LOOKUPS, Recipe
from explorer.primitives.table import PRIMITIVES

_REARRANGING = (*LOOKUPS, "cat", "pad")


def in_pieces(recipe: Recipe, *, at_views: bool) -> list[Fusion]:
    """A fusion for each output, reduction, lookup, join and random draw, with the pointwise steps that lead to it.

    With `at_views`, what a view or a join reads is stored too, so that nearly every view is only strides.
    """
    stored = set(recipe.outputs)
    for ref, step in recipe.numbered():
        row = PRIMITIVES[step.primitive]
        is_result = step.primitive == "getitem" or (row.is_reduction and step.primitive != "var_mean")
        if is_result or row.is_random or step.primitive in _REARRANGING:
            stored.add(ref)
        if step.primitive in LOOKUPS:
            stored.add(step.args[0])
        if at_views and (row.is_view or step.primitive in _REARRANGING):
            stored.update(source for source in step.refs if not _is_view(recipe, source))
    available, fusions = set(range(len(recipe.inputs))), []
    for ref in sorted(stored - available):
        fusions.append(part_of(recipe, available, [ref]))
        available.add(ref)
    return fusions


def _is_view(recipe: Recipe, ref: int) -> bool:
    return ref >= len(recipe.inputs) and PRIMITIVES[recipe.steps[ref - len(recipe.inputs)].primitive].is_view
