"""A sum that picks one element of each row, as a loss does, becomes a lookup and saves a turn over the row."""

from __future__ import annotations

import functools
from typing import Any

import torch

from explorer.execute.nvfuser.rewrites.views import ViewMover
from explorer.execute.recipes.builder import Builder, rewritten
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.primitives.lookups import Positions
from explorer.primitives.table import PRIMITIVES


class _NoTable(Exception):
    """What is picked does not follow from inputs, element by element."""


def with_picks_as_lookups(recipe: Recipe) -> Recipe:
    def rule(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
        try:
            return _looked_up(builder, step) if step.primitive == "sum" else None
        except _NoTable:
            return None

    return rewritten(recipe, rule)


def _looked_up(builder: Builder, total: RecipeStep) -> Ref | None:
    masked, dims = total.args
    casts = []
    while cast := builder.made_by(masked, "convert_element_type"):
        casts.append(cast)
        masked = cast.args[0]
    where = builder.made_by(masked, "where")
    equal = where and builder.made_by(where.args[0], "eq")
    spread = equal and builder.made_by(equal.args[0], "broadcast_in_dim")
    iota = spread and builder.made_by(spread.args[0], "iota")
    if not (where and equal and spread and iota) or iota.args != (0, 1) or spread.args[1] != dims:
        return None
    if type(where.args[2]) is Ref or where.args[2] != 0 or not total.spec.shape:
        return None
    (dim,), full = dims, where.spec.shape
    shape, size = (*full[:dim], 1, *full[dim + 1 :]), full[dim]

    @functools.lru_cache(None, typed=True)
    def picked(value: Any, index: Ref | None) -> Any:
        if type(value) is not Ref or not builder.spec(value).shape:
            return value
        spec, step = builder.spec(value), builder.step(value)
        if step and step.primitive == "broadcast_in_dim":
            source, places = step.args
            if dim not in places or builder.spec(source).shape[places.index(dim)] == 1:
                return builder.emit("broadcast_in_dim", source, places, like=spec, shape=shape)
        if step and PRIMITIVES[step.primitive].is_pointwise:
            return builder.emit(step.primitive, *(picked(arg, index) for arg in step.args), like=spec, shape=shape)
        if step and step.primitive == "view":
            moved = ViewMover(builder).reshaped(step.args[0], spec.shape)
            if moved is not None and moved != value:
                return picked(moved, index)
        base = value
        while view := builder.made_by(base, "view"):
            base = view.args[0]
        if builder.step(base) or index is None:
            raise _NoTable
        return builder.emit("gather", value, index, dim, size, Positions.OWN, like=spec, shape=shape)

    index = picked(equal.args[1], None)
    if type(index) is not Ref or builder.spec(index).shape != shape:
        return None
    truth = builder.spec(index).changed(dtype=torch.bool)
    bounds = builder.emit("ge", index, 0, like=truth), builder.emit("lt", index, size, like=truth)
    chosen = builder.emit(
        "where",
        builder.emit("bitwise_and", *bounds, like=truth),
        picked(where.args[1], index),
        where.args[2],
        like=where.spec,
        shape=shape,
    )
    for cast in reversed(casts):
        chosen = builder.emit(cast.primitive, chosen, cast.args[1], like=cast.spec, shape=shape)
    return builder.emit("view", chosen, like=total.spec)
