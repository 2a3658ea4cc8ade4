"""Cheaper instructions inside half-precision ops, where the difference is far below one rounding of the result."""

from __future__ import annotations

import math

import torch

from explorer.execute.builder import Builder, rewritten
from explorer.execute.casts import CONVERT
from explorer.primitives.recipe import Cast, Recipe, Ref, Step


def with_half_precision_shortcuts(recipe: Recipe) -> Recipe:
    precise = {number for number, spec in enumerate(recipe.inputs) if spec.dtype in (torch.float32, torch.float64)}
    for ref, step in recipe.numbered():
        is_asked_for = step.primitive == CONVERT and step.args[1] is not Cast.PROMOTION
        if step.spec.dtype == torch.float32 and (is_asked_for or precise.intersection(step.refs)):
            precise.add(ref)
    jumps = [ref for ref, step in recipe.numbered() if step.primitive == CONVERT and step.args[1] is Cast.EXACT]
    precise |= recipe.needed_by([*jumps, *(ref for ref in recipe.outputs if recipe.specs[ref].dtype.itemsize != 2)])

    def rule(builder: Builder, old: Ref, step: Step) -> Ref | None:
        if old in precise or step.spec.dtype != torch.float32:
            return None
        like = step.spec
        match (step.primitive, *step.args):
            case ("exp", x):
                return builder.emit("exp2", builder.emit("mul", x, math.log2(math.e), like=like), like=like)
            case ("div", 1, x) | ("reciprocal", x) if type(step.args[0]) is not Ref or step.primitive == "reciprocal":
                if _is_one_plus_exp(builder, x):
                    root = builder.emit("rsqrt", x, like=like)
                    return builder.emit("mul", root, root, like=like)
        return None

    return rewritten(recipe, rule)


def _is_one_plus_exp(builder: Builder, value: object) -> bool:
    """A sigmoid's denominator. It is positive, so the hardware's reciprocal square root can invert it."""
    total = builder.made_by(value, "add")
    if not total or len(total.refs) != 1:
        return False
    return bool(builder.made_by(total.refs[0], "exp2")) and all(type(arg) is Ref or arg == 1 for arg in total.args)
