"""Makes nvFuser write the values that it would return as views, by passing each through a `where` that does nothing.

Torch would have to copy such a view. A partition with a kernel of torch's cannot be launched directly, or cached.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from explorer.execute.layout import dimension_order, is_packed
from explorer.execute.recipes.builder import Builder, rewritten
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.primitives.table import FLOATS, PRIMITIVES

_CHOSEN_BY_WHERE = (*FLOATS, torch.bool, torch.int64)
_KEEP_ORDER = ("clone", "slice", "view", "squeeze", "broadcast_in_dim")


def with_repeats_written(recipe: Recipe) -> Recipe:
    """Outputs and transposes get values that nvFuser does not know to repeat.

    It would return an expanded output for torch to copy, and it misreads a transposed one in a later kernel.
    """
    repeats: list[set[int]] = [set() for _ in recipe.inputs]  # the dimensions along which each value does
    for step in recipe.steps:
        every = {dim for dim, size in enumerate(step.spec.shape) if size > 1}
        if step.primitive == "broadcast_in_dim":
            source, dims = step.args
            sizes = recipe.specs[source].shape
            every -= {dim for at, dim in enumerate(dims) if sizes[at] > 1 and at not in repeats[source]}
        elif PRIMITIVES[step.primitive].is_pointwise:
            every = every.intersection(*(repeats[ref] for ref in step.refs if recipe.specs[ref].shape))
        else:
            every = set()
        repeats.append(every)
    chosen = {*recipe.outputs, *(step.args[0] for step in recipe.steps if step.primitive == "transpose")}

    def rule(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
        if old not in chosen or not repeats[old] or step.spec.dtype not in _CHOSEN_BY_WHERE:
            return None
        value, always = builder.add(step), builder.emit("full", True, like=step.spec, dtype=torch.bool)
        return builder.emit("where", always, value, value, like=step.spec)

    return rewritten(recipe, rule) if any(repeats[ref] for ref in chosen) else recipe


def with_aliases_written(recipe: Recipe) -> Recipe:
    """Gives its own `where` to each output that repeats an input or another output, as each layer's mask does.

    A `Builder` would merge the equal ones again, so this comes after every other rewrite.
    """
    steps, outputs = list(recipe.steps), []
    for ref, spec in zip(recipe.outputs, recipe.output_specs, strict=True):
        if spec.dtype in _CHOSEN_BY_WHERE and is_packed(spec) and _is_alias(recipe, ref):
            always = Ref(len(recipe.inputs) + len(steps))
            steps.append(RecipeStep("full", (True,), spec.changed(dtype=torch.bool)))
            steps.append(RecipeStep("where", (always, ref, ref), spec))
            ref = Ref(always + 1)
        outputs.append(ref)
    return replace(recipe, steps=tuple(steps), outputs=tuple(outputs))


def _is_alias(recipe: Recipe, output: Ref) -> bool:
    """Whether an input or another output already holds these elements, in this order."""
    source = output
    while (step := recipe.steps[source - len(recipe.inputs)]).primitive in _KEEP_ORDER:
        source = step.args[0]
        if source < len(recipe.inputs) or source in recipe.outputs:
            return _order_of_long_dimensions(recipe, source) == _order_of_long_dimensions(recipe, output)
    return False


def _order_of_long_dimensions(recipe: Recipe, ref: Ref) -> list[int]:
    """Ranks them outermost first. It is empty for the usual order, so that a reshape does not change it."""
    spec = recipe.specs[ref]
    order = [dim for dim in dimension_order(spec) if spec.shape[dim] > 1]
    return [] if order == sorted(order) else list(map(sorted(order).index, order))
