"""Cheaper instructions inside half-precision ops, where the difference is far below one rounding of the result."""

from __future__ import annotations

import math

import torch

from explorer.execute.builder import Builder, rewritten
from explorer.execute.casts import CONVERT
from explorer.primitives.recipe import Cast, Recipe, Ref, Step

_LOG2_E = math.log2(math.e)


def with_half_precision_shortcuts(recipe: Recipe) -> Recipe:
    precise = {number for number, spec in enumerate(recipe.inputs) if spec.dtype in (torch.float32, torch.float64)}
    for ref, step in recipe.numbered():
        is_asked_for = step.primitive == CONVERT and step.args[1] is not Cast.PROMOTION
        if step.spec.dtype == torch.float32 and (is_asked_for or precise.intersection(step.refs)):
            precise.add(ref)
    jumps = [ref for ref, step in recipe.numbered() if step.primitive == CONVERT and step.args[1] is Cast.EXACT]
    precise |= recipe.needed_by([*jumps, *(ref for ref in recipe.outputs if recipe.specs[ref].dtype.itemsize != 2)])

    # Near zero, the short tanh is precise only next to 1, which is how GELU and its gradient use it.
    precise.update(
        ref
        for step in recipe.steps
        for ref in step.refs
        if ref >= len(recipe.inputs) and recipe.steps[ref - len(recipe.inputs)].primitive == "tanh"
        if not (_adds_one(step) or (step.primitive == "mul" and step.refs == [ref, ref]))
    )

    def rule(builder: Builder, old: Ref, step: Step) -> Ref | None:
        if old in precise or step.spec.dtype != torch.float32:
            return None

        def emit(primitive: str, *args: object) -> Ref:
            return builder.emit(primitive, *args, like=step.spec)

        def inverse(positive: Ref) -> Ref:
            root = emit("rsqrt", positive)
            return emit("mul", root, root)

        x = step.args[-1] if step.args else None
        if step.primitive == "exp":
            return emit("exp2", emit("mul", x, _LOG2_E))
        if step.primitive == "tanh":
            return emit("sub", emit("mul", inverse(emit("add", emit("exp2", emit("mul", x, -2 * _LOG2_E)), 1)), 2), 1)
        total = builder.made_by(x, "add")
        if (
            step.primitive in ("div", "reciprocal")
            and total
            and _adds_one(total)
            and builder.made_by(total.refs[0], "exp2")
        ):
            return emit("mul", step.args[0], inverse(x)) if step.primitive == "div" else inverse(x)  # a sigmoid
        return None

    return rewritten(recipe, rule)


def _adds_one(step: Step) -> bool:
    return step.primitive == "add" and any(type(arg) is not Ref and arg == 1 for arg in step.args)
