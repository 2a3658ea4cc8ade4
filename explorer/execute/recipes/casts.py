"""Removes the round trips that type promotion puts between half-precision ops.

Each such op computes in float32 and rounds its result, and the next one widens it again. Inside one
kernel the value can stay wide, which is both faster and closer to the exact answer.
"""

from __future__ import annotations

import torch

from explorer.execute.recipes.builder import Builder, rewritten
from explorer.graph.recipe import Cast, Recipe, RecipeStep, Ref
from explorer.primitives.definition import HALVES
from explorer.primitives.table import PRIMITIVES

CONVERT = "convert_element_type"
_MOVE_VALUES = {"clone", "cat", "pad", "where", *(name for name, row in PRIMITIVES.items() if row.is_view)}


def without_round_trips(recipe: Recipe) -> Recipe:
    """Keeps values in float32 between ops, except where an output or an exact cast depends on their rounding."""
    exact_casts = [ref for ref, step in recipe.numbered() if step.primitive == CONVERT and step.args[1] is Cast.EXACT]
    # An output is rounded anyway, and what follows it must agree with what others will read.
    rounded = recipe.needed_by(exact_casts).union(recipe.outputs)
    wide: dict[Ref, Ref] = {}  # for a half value, the same value before rounding

    def widened(builder: Builder, value: object) -> object:
        if type(value) is not Ref or builder.spec(value).dtype not in HALVES:
            return value
        if value in wide:
            return wide[value]
        return builder.emit(CONVERT, value, Cast.PROMOTION, like=builder.spec(value), dtype=torch.float32)

    def rule(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
        promotes = step.primitive == CONVERT and step.args[1] is Cast.PROMOTION
        if promotes and step.spec.dtype == torch.float32 and old not in rounded:
            return wide.get(step.args[0])
        if step.spec.dtype not in HALVES or old in rounded:
            return None
        ref = builder.add(step)
        if promotes and builder.spec(step.args[0]).dtype == torch.float32:
            wide[ref] = step.args[0]
        elif step.primitive in _MOVE_VALUES and any(source in wide for source in step.refs):
            args = [widened(builder, arg) for arg in step.args]
            wide[ref] = builder.emit(step.primitive, *args, like=step.spec, dtype=torch.float32)
        return ref

    return rewritten(recipe, rule)
