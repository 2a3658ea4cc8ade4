"""Lists a join's dimensions as memory has them. nvFuser vectorises a cat or a pad only along the last one."""

from __future__ import annotations

from typing import Any

from explorer.execute.layout import dimension_order
from explorer.execute.recipes.builder import Builder
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.primitives.table import PRIMITIVES

_JOINS = ("cat", "pad")


def in_memory_order(recipe: Recipe) -> Recipe:
    """Transposes the inputs and the outputs of a recipe that only joins and slices, as in channels_last."""
    order = tuple(dimension_order(recipe.output_specs[0]))
    is_plain = all(
        step.primitive in (*_JOINS, "slice") or PRIMITIVES[step.primitive].is_pointwise for step in recipe.steps
    )
    is_alike = all(tuple(dimension_order(spec)) == order and all(spec.stride) for spec in recipe.boundary_specs)
    is_join = any(step.primitive in _JOINS for step in recipe.steps)
    if not (is_plain and is_alike and is_join) or order[-1] == len(order) - 1:
        return recipe
    builder = Builder(recipe.inputs)

    def emit(primitive: str, *args: Any, old: int) -> Ref:
        spec = recipe.specs[old]
        return builder.emit(primitive, *args, like=spec, shape=tuple(spec.shape[dim] for dim in order))

    new = [emit("transpose", Ref(number), order, old=number) for number in range(len(recipe.inputs))]
    for ref, step in recipe.numbered():
        new.append(emit(step.primitive, *_reordered(step.renumbered(new.__getitem__), order), old=ref))
    back = tuple(map(order.index, range(len(order))))
    outputs = [builder.emit("transpose", new[ref], back, like=recipe.specs[ref]) for ref in recipe.outputs]
    return builder.finish(outputs, recipe.output_specs)


def _reordered(step: RecipeStep, order: tuple[int, ...]) -> tuple[Any, ...]:
    """Gives the step's arguments for operands whose dimensions are in this order."""
    match step.primitive, step.args:
        case "cat", (dim, *parts):
            return order.index(dim), *parts
        case "slice", (source, dim, start):
            return source, order.index(dim), start
        case "pad", (source, widths, value):
            widths = (*widths, *[0] * (2 * len(order) - len(widths)))  # they start from the last dimension
            starts = (2 * (len(order) - 1 - dim) for dim in reversed(order))
            return source, tuple(width for at in starts for width in widths[at : at + 2]), value
    return step.args
