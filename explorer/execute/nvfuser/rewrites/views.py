"""Moves views up towards a recipe's inputs, where they cost nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

from explorer.execute.layout import same_layout
from explorer.execute.recipes.algebra import padded_span
from explorer.execute.recipes.builder import Builder, rewritten
from explorer.execute.recipes.casts import CONVERT
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.primitives.table import PRIMITIVES


def resized(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


class ViewMover:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._known: dict[tuple[object, ...], Any] = {}

    def part(self, ref: Ref, dim: int, start: int, size: int) -> Ref:
        """Compute only this slice of `ref`."""
        if size == self._builder.spec(ref).shape[dim]:
            return ref
        key = ref, dim, start, size
        if key not in self._known:
            self._known[key] = self._part(*key)
        return self._known[key]

    def transposed(self, ref: Ref, order: tuple[int, ...]) -> Ref:
        """Compute `ref` with its dimensions in this order."""
        if (ref, order) not in self._known:
            spec, step = self._builder.spec(ref), self._builder.step(ref)
            shape = tuple(spec.shape[dim] for dim in order)
            if step and PRIMITIVES[step.primitive].is_pointwise:
                result = self._through(step, shape, lambda arg: self.transposed(arg, order))
            else:
                result = self._builder.emit("transpose", ref, order, like=spec, shape=shape)
            self._known[ref, order] = result
        return self._known[ref, order]

    def broadcast(self, ref: Ref, dims: tuple[int, ...], shape: tuple[int, ...]) -> Ref:
        """Compute `ref` from broadcast operands."""
        if (ref, dims, shape) not in self._known:
            spec, step = self._builder.spec(ref), self._builder.step(ref)
            if step and spec.shape and PRIMITIVES[step.primitive].is_pointwise:
                result = self._through(step, shape, lambda arg: self.broadcast(arg, dims, shape))
            else:
                result = self._builder.emit("broadcast_in_dim", ref, dims, like=spec, shape=shape)
            self._known[ref, dims, shape] = result
        return self._known[ref, dims, shape]

    def reshaped(self, ref: Ref, shape: tuple[int, ...]) -> Ref | None:
        """Compute `ref` in this shape, if it follows pointwise from inputs."""
        if (ref, "shape", shape) not in self._known:
            self._known[ref, "shape", shape] = self._reshaped(ref, shape)
        return self._known[ref, "shape", shape]

    def _reshaped(self, ref: Ref, shape: tuple[int, ...]) -> Ref | None:
        spec, step = self._builder.spec(ref), self._builder.step(ref)
        if spec.shape in ((), shape):
            return ref
        if step and step.primitive == "view":
            return self.reshaped(step.args[0], shape)
        if step is None or self._is_view_of_input(ref):
            return self._builder.emit("view", ref, like=spec, shape=shape)
        if not PRIMITIVES[step.primitive].is_pointwise or any(self.reshaped(arg, shape) is None for arg in step.refs):
            return None
        return self._through(step, shape, lambda arg: self.reshaped(arg, shape))

    def _is_view_of_input(self, ref: Ref) -> bool:
        while step := self._builder.made_by(ref, "slice", "squeeze", "view"):
            ref = step.args[0]
        return self._builder.step(ref) is None

    def _part(self, ref: Ref, dim: int, start: int, size: int) -> Ref:
        builder = self._builder
        spec, step = builder.spec(ref), builder.step(ref)
        shape = resized(spec.shape, dim, size)
        if step and PRIMITIVES[step.primitive].is_pointwise:
            return self._through(step, shape, lambda arg: self.part(arg, dim, start, size))
        made: tuple[Any, ...] = (step.primitive, *step.args) if step else ()
        match made:
            case ("cat", along, *parts) if along == dim:
                first = start
                for part in parts:
                    length = builder.spec(part).shape[dim]
                    if 0 <= first <= length - size:
                        return self.part(part, dim, first, size)
                    first -= length
            case ("pad", source, _, value) if step and (span := padded_span(step, builder.spec(source))):
                along, first, end = span
                if along == dim and first <= start <= end - size:
                    return self.part(source, dim, start - first, size)
                if along == dim and (start >= end or start + size <= first):
                    return builder.emit("full", value, like=spec, shape=shape)
            case ("slice", source, along, first) if along == dim:
                return self.part(source, dim, first + start, size)
            case ("transpose", source, order):
                return builder.emit(
                    "transpose", self.part(source, order[dim], start, size), order, like=spec, shape=shape
                )
            case ("broadcast_in_dim", source, dims):
                if dim in dims and builder.spec(source).shape[dims.index(dim)] > 1:
                    source = self.part(source, dims.index(dim), start, size)
                return self.broadcast(source, dims, shape)
        return builder.emit("slice", ref, dim, start, like=spec, shape=shape)

    def _through(self, step: RecipeStep, shape: tuple[int, ...], moved: Callable[[Ref], Ref | None]) -> Ref:
        args = [moved(arg) if type(arg) is Ref and self._builder.spec(arg).shape else arg for arg in step.args]
        zeros = [(full := self._builder.made_by(arg, "full")) is not None and full.args[0] == 0 for arg in args]
        if step.primitive == CONVERT and zeros[0]:
            return self._builder.emit("full", 0, like=step.spec, shape=shape)
        if (
            step.primitive == "add"
            and any(zeros)
            and type(other := args[zeros[0]]) is Ref
            and self._builder.spec(other).shape
        ):
            return other
        return self._builder.emit(step.primitive, *args, like=step.spec, shape=shape)


def without_reshapes(recipe: Recipe) -> Recipe:
    """Reshapes moved to the inputs, or past the outputs, if none is then left inside.

    An output may come out in another shape, which the caller relabels. nvFuser often cuts at a reshape.
    """

    def upwards(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
        return ViewMover(builder).reshaped(step.args[0], step.spec.shape) if step.primitive == "view" else None

    inner = _inner_reshapes(recipe)
    if not inner or not _inner_reshapes(moved := rewritten(recipe, upwards)):
        return moved if inner else recipe
    builder, new = Builder.holding(recipe)
    mover, shape = ViewMover(builder), recipe.specs[inner[-1].args[0]].shape
    outputs, specs = [], []
    for ref, spec in zip(recipe.outputs, recipe.output_specs, strict=True):
        can_be_relabelled = spec.numel == math.prod(shape) and same_layout(spec, spec.changed(shape=spec.shape))
        flat = mover.reshaped(new[ref], shape) if can_be_relabelled else None
        outputs.append(new[ref] if flat is None else flat)
        specs.append(spec if flat is None else spec.changed(shape=shape))
    moved = builder.finish(outputs, specs)
    return recipe if _inner_reshapes(moved) else moved


def without_last_reshapes(recipe: Recipe) -> Recipe:
    """Outputs as they are before a closing reshape, such as keepdim's. The caller relabels them."""
    builder, new = Builder.holding(recipe)

    def unshaped(ref: Ref) -> Ref:
        step = builder.made_by(ref, CONVERT, "view", "squeeze", "broadcast_in_dim")
        if not step or builder.spec(step.args[0]).numel != step.spec.numel:
            return ref
        source = unshaped(step.args[0])
        if step.primitive != CONVERT:
            return source
        return builder.emit(CONVERT, source, step.args[1], like=step.spec, shape=builder.spec(source).shape)

    outputs, specs = [], []
    for ref, spec in zip(recipe.outputs, recipe.output_specs, strict=True):
        inner = unshaped(new[ref]) if same_layout(spec, spec.changed(shape=spec.shape)) else new[ref]
        shape = builder.spec(inner).shape
        outputs.append(inner)
        specs.append(spec if shape == spec.shape else spec.changed(shape=shape))
    return builder.finish(outputs, specs)


def _inner_reshapes(recipe: Recipe) -> list[RecipeStep]:
    return [step for step in recipe.steps if step.primitive == "view" and step.args[0] >= len(recipe.inputs)]


def with_views_at_inputs(recipe: Recipe, *primitives: str, but: Container[int] = ()) -> Recipe:
    """`primitives` are among transpose, slice and broadcast_in_dim. The steps in `but` stay where they are."""

    def rule(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
        if step.primitive not in primitives or old in but:
            return None
        mover, shape = ViewMover(builder), step.spec.shape
        if step.primitive == "slice":
            source, dim, start = step.args
            return mover.part(source, dim, start, shape[dim])
        source, dims = step.args
        return mover.transposed(source, dims) if step.primitive == "transpose" else mover.broadcast(source, dims, shape)

    return rewritten(recipe, rule)
