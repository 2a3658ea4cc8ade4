"""Cuts a partition after each reduction that is too long to hold on chip, as in batch norm.

nvFuser would cut there too, but only a fusion that is one kernel can be given another schedule.
"""

from __future__ import annotations

import math

from explorer.capture.graph import TensorSpec
from explorer.execute.builder import Builder, rewritten
from explorer.execute.nvfuser.pushing import Pusher
from explorer.execute.nvfuser.stage import Stage, Window
from explorer.primitives.recipe import Recipe, Ref, Step
from explorer.primitives.table import PRIMITIVES

LONG_REDUCTION = 65_536  # elements
SAMPLED_SHARE = 64


def has_long_reduction(recipe: Recipe) -> bool:
    reductions = (step for step in recipe.steps if PRIMITIVES[step.primitive].is_reduction)
    return any(recipe.specs[step.args[0]].numel > LONG_REDUCTION * step.spec.numel for step in reductions)


def in_passes(recipe: Recipe) -> list[Stage]:
    """Each pass reads the inputs again, rather than store a large intermediate."""
    if any(PRIMITIVES[step.primitive].is_random for step in recipe.steps):
        return [Stage.whole(recipe)]
    level = [0] * len(recipe.inputs)
    reduced: set[int] = set()  # results of reductions, and what is made from those alone
    handed_on: set[int] = set(recipe.outputs)
    for ref, step in recipe.numbered():
        is_epilogue = bool(step.refs) and all(
            source in reduced and recipe.specs[source].numel == step.spec.numel for source in step.refs
        )
        level.append(max((level[source] + (source in reduced and not is_epilogue) for source in step.refs), default=0))
        handed_on.update(source for source in step.refs if source in reduced and level[source] < level[ref])
        if is_epilogue or PRIMITIVES[step.primitive].is_reduction:
            reduced.add(ref)

    stages = []
    available = set(range(len(recipe.inputs)))
    for number in sorted({level[ref] for ref in handed_on}):
        targets = sorted(ref for ref in handed_on if level[ref] == number)
        stages.append(_stage(recipe, available, targets))
        available.update(targets)
    return stages


def _stage(recipe: Recipe, available: set[int], targets: list[int]) -> Stage:
    needed = set(targets)
    for ref, step in reversed(list(recipe.numbered())):
        if ref in needed and ref not in available:
            needed.update(step.refs)
    given = sorted(needed & available)

    def stored(ref: int) -> TensorSpec:
        spec = recipe.specs[ref]
        return spec if ref < len(recipe.inputs) or ref in recipe.outputs else spec.changed(shape=spec.shape)

    builder = Builder([stored(ref) for ref in given])
    new = {ref: Ref(number) for number, ref in enumerate(given)}
    for ref, step in recipe.numbered():
        if ref in needed and ref not in available:
            new[ref] = builder.add(step.renumbered(new.__getitem__))
    part = builder.finish([new[ref] for ref in targets], [stored(ref) for ref in targets])
    return Stage(part, tuple(map(Window, given)), tuple(map(Window, targets)))


def with_variance_from_sums(recipe: Recipe) -> Recipe:
    """Two plain sums in place of Welford's update, which divides at every element.

    Sums of squares cancel when the mean is large. So the mean of a sample is subtracted first: with one element in
    64 sampled, it lies within 8 standard deviations of the true mean, and at most 6 bits are lost.
    """
    pairs: dict[Ref, tuple[Ref, Ref]] = {}

    def rule(builder: Builder, old: Ref, step: Step) -> Ref | None:
        if step.primitive == "getitem" and step.args[0] in pairs:
            return pairs[step.args[0]][step.args[1]]
        if step.primitive != "var_mean":
            return None
        x, dims, correction = step.args
        full, small = builder.spec(x), step.spec
        count = math.prod(full.shape[dim] for dim in dims)
        along = next((dim for dim in dims if full.shape[dim] >= SAMPLED_SHARE // 4), None)
        if along is None or count <= LONG_REDUCTION:
            return None

        def mean(value: Ref) -> Ref:
            share = small.numel / builder.spec(value).numel
            return builder.emit("mul", builder.emit("sum", value, dims, like=small), share, like=small)

        shift = mean(Pusher(builder).part(x, along, 0, math.ceil(full.shape[along] / SAMPLED_SHARE)))
        kept = tuple(dim for dim in range(len(full.shape)) if dim not in dims)
        centred = builder.emit("sub", x, builder.emit("broadcast_in_dim", shift, kept, like=full), like=full)
        first, second = mean(centred), mean(builder.emit("mul", centred, centred, like=full))
        spread = builder.emit("sub", second, builder.emit("mul", first, first, like=small), like=small)
        variance = builder.emit(
            "mul", builder.emit("maximum", spread, 0.0, like=small), count / (count - correction), like=small
        )
        pair = builder.add(step)
        pairs[pair] = variance, builder.emit("add", shift, first, like=small)
        return pair

    return rewritten(recipe, rule)
