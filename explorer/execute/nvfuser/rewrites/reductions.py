"""Other ways to write a reduction, where nvFuser's kernel for the plain one is slow or wrong."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from explorer.execute.layout import dimension_order
from explorer.execute.nvfuser.guards import possibly_expanded
from explorer.execute.nvfuser.rewrites.views import ViewMover
from explorer.execute.recipes.builder import Builder, rewritten
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.graph.spec import TensorSpec
from explorer.primitives.table import PRIMITIVES

ON_CHIP_ELEMENTS = 32_768  # up to here, nvFuser holds a reduction's operands on chip and reads them once
ONE_THREADS_RUN = 16  # the most that nvFuser gives one thread along x
MIN_FIRST_STEP = 16  # elements reduced by the first step: with fewer, its result is large
_Sides = tuple[tuple[int, ...], tuple[int, ...]]


def long_sides(recipe: Recipe) -> tuple[int, int] | None:
    """For a long reduction around its kept dimensions, as in batch norm: how many elements lie outside and inside."""
    for step in recipe.steps:
        if step.primitive in ("sum", "var_mean") and (sides := _around(step, operand := recipe.specs[step.args[0]])):
            outer, inner = (math.prod(operand.shape[dim] for dim in side) for side in sides)
            if outer * inner > ON_CHIP_ELEMENTS:
                return outer, inner
    return None


def row_length_beside_columns(recipe: Recipe) -> int | None:
    """If it sums both rows and columns, as a norm's backward does for its input and for its weight."""
    sums = [step for step in recipe.steps if step.primitive == "sum" and step.args[1]]
    rows = [step for step in sums if step.args[1] == (len(step.spec.shape),) and step.spec.shape]
    has_columns = any(step.spec.shape and step not in rows for step in sums)
    return max(recipe.specs[step.args[0]].shape[-1] for step in rows) if rows and has_columns else None


def _laid_out(recipe: Recipe, ref: int) -> TensorSpec:
    """A value inside a kernel has no strides of its own. It runs as the largest input of its shape does."""
    spec = recipe.specs[ref]
    alike = (recipe.inputs[n] for n in sorted(recipe.needed_by([ref])) if n < len(recipe.inputs))
    return max((given for given in alike if given.shape == spec.shape), key=lambda given: given.nbytes, default=spec)


def _order_in_memory(spec: TensorSpec) -> list[int]:
    return [dim for dim in dimension_order(spec) if spec.shape[dim] > 1]


def in_two_steps(recipe: Recipe, *, outer_first: bool) -> Recipe:
    """Reduce on one side of the kept dimensions, and then the small result on the other."""

    def rule(builder: Builder, step: RecipeStep) -> tuple[Ref, ...] | None:
        x = step.args[0]
        sides = _around(step, builder.spec(x))
        if not sides or math.prod(builder.spec(x).shape[dim] for dim in sides[not outer_first]) < MIN_FIRST_STEP:
            return None
        first = sides[not outer_first]
        left = [dim for dim in range(len(builder.spec(x).shape)) if dim not in first]
        second = tuple(left.index(dim) for dim in step.args[1] if dim not in first)
        if step.primitive == "sum":
            return (_reduced(builder, "sum", _reduced(builder, "sum", x, first), second),)
        # The variance of the whole is the mean of the groups' variances plus the variance of their means.
        variances, means = _by_sums(builder, x, first)
        between, mean = _pair(builder, _reduced(builder, "var_mean", means, second, 0))
        variance = builder.emit("add", _mean(builder, variances, second), between, like=step.spec)
        count = builder.spec(x).numel // step.spec.numel
        return builder.emit("mul", variance, count / (count - step.args[2]), like=step.spec), mean

    return _replacing(recipe, ("sum", "var_mean"), rule)


def with_safe_reductions(recipe: Recipe) -> Recipe:
    """Written round the cases in which nvFuser gives wrong values."""
    return _with_safe_blocks(_with_safe_variances(recipe))


def _with_safe_blocks(recipe: Recipe) -> Recipe:
    """A block that reduces along x and z, and has one thread along x, takes a neighbour's sum for its own.

    nvFuser makes such blocks where reduced dimensions lie apart and the innermost is short.
    """

    def apart(operand: TensorSpec, dims: Sequence[int]) -> tuple[int, ...]:
        """The short inner run, if other reduced dimensions lie beyond a kept one."""
        order = [dim for dim, size in enumerate(operand.shape) if size > 1]
        for each in (_order_in_memory(operand), order):
            run = tuple(sorted(itertools.takewhile(dims.__contains__, reversed(each))))
            is_split = 0 < len(run) < len(set(dims).intersection(each)) < len(each)
            if is_split and math.prod(operand.shape[dim] for dim in run) <= ONE_THREADS_RUN:
                return run
        return ()

    def is_unsafe(step: RecipeStep) -> bool:
        return PRIMITIVES[step.primitive].is_reduction and bool(apart(_laid_out(recipe, step.args[0]), step.args[1]))

    def rule(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
        original = recipe.steps[old - len(recipe.inputs)]
        if not is_unsafe(original):
            return None
        run = apart(_laid_out(recipe, original.args[0]), step.args[1])
        rest = [dim - sum(inner < dim for inner in run) for dim in step.args[1] if dim not in run]
        return _reduced(builder, step.primitive, _reduced(builder, step.primitive, step.args[0], run), rest)

    if any(is_unsafe(step) for step in recipe.steps if step.primitive in ("var", "var_mean")):
        recipe = with_variances_as_sums(recipe)
    return rewritten(recipe, rule) if any(map(is_unsafe, recipe.steps)) else recipe


def _with_safe_variances(recipe: Recipe) -> Recipe:
    """nvFuser's one-pass variance counts an expanded dimension as one element. Its sums count right."""
    expanded = possibly_expanded(recipe)
    if not any(step.primitive in ("var", "var_mean") and step.args[0] in expanded for step in recipe.steps):
        return recipe
    return with_variances_as_sums(recipe)


def with_variances_as_sums(recipe: Recipe) -> Recipe:
    def rule(builder: Builder, step: RecipeStep) -> tuple[Ref, ...]:
        x, dims, correction = step.args
        full, mean = builder.spec(x), _mean(builder, x, dims)
        kept = tuple(dim for dim in range(len(full.shape)) if dim not in dims)
        centred = builder.emit("sub", x, builder.emit("broadcast_in_dim", mean, kept, like=full), like=full)
        return _mean(builder, builder.emit("mul", centred, centred, like=full), dims, correction), mean

    return _replacing(recipe, ("var", "var_mean"), rule)


def _by_sums(builder: Builder, x: Ref, dims: Sequence[int]) -> tuple[Ref, ...]:
    """Variance and mean from two plain sums, since Welford's update divides at every element.

    Squares cancel when the mean is large, so each group's first element is subtracted from it. That leaves a mean
    of about one standard deviation, and never more than the square root of the group's size.
    """
    full, first, mover = builder.spec(x), x, ViewMover(builder)
    for dim in dims:
        first = mover.part(first, dim, 0, 1)
    kept = tuple(dim for dim in range(len(full.shape)) if dim not in dims)
    shape = tuple(full.shape[dim] for dim in kept)
    flat = mover.reshaped(first, shape)
    first = builder.emit("squeeze", first, tuple(dims), like=full, shape=shape) if flat is None else flat
    small = builder.spec(first)
    centred = builder.emit("sub", x, builder.emit("broadcast_in_dim", first, kept, like=full), like=full)
    mean, square = _mean(builder, centred, dims), _mean(builder, builder.emit("mul", centred, centred, like=full), dims)
    variance = builder.emit("sub", square, builder.emit("mul", mean, mean, like=small), like=small)
    return builder.emit("maximum", variance, 0.0, like=small), builder.emit("add", first, mean, like=small)


def _around(step: RecipeStep, operand: TensorSpec) -> _Sides | None:
    """The reduced dimensions that lie outside the kept ones in memory, and those inside, if there are both."""
    order = _order_in_memory(operand)
    kept = [at for at, dim in enumerate(order) if dim not in step.args[1]]
    if not kept or kept[0] == 0 or kept[-1] == len(order) - 1:
        return None
    return tuple(sorted(order[: kept[0]])), tuple(sorted(order[kept[-1] + 1 :]))


def _reduced(builder: Builder, primitive: str, x: Ref, dims: Sequence[int], *more: int) -> Ref:
    spec = builder.spec(x)
    shape = tuple(size for dim, size in enumerate(spec.shape) if dim not in dims)
    return builder.emit(primitive, x, tuple(dims), *more, like=spec, shape=shape)


def _mean(builder: Builder, x: Ref, dims: Sequence[int], correction: float = 0) -> Ref:
    total = _reduced(builder, "sum", x, dims)
    count = builder.spec(x).numel // builder.spec(total).numel
    return builder.emit("mul", total, 1 / (count - correction), like=builder.spec(total))


def _pair(builder: Builder, both: Ref) -> tuple[Ref, ...]:
    return tuple(builder.emit("getitem", both, at, like=builder.spec(both)) for at in (0, 1))


def _replacing(
    recipe: Recipe, primitives: Sequence[str], rule: Callable[[Builder, RecipeStep], tuple[Ref, ...] | None]
) -> Recipe:
    """`rule` gives a reduction's results, which for var_mean stand in for its getitems."""
    pairs: dict[int, tuple[Ref, ...]] = {}

    def replaced(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
        if step.primitive == "getitem":
            pair = pairs.get(recipe.steps[old - len(recipe.inputs)].args[0])
            return pair[step.args[1]] if pair else None
        if step.primitive not in primitives or not (results := rule(builder, step)):
            return None
        pairs[old] = results
        return results[0]

    return rewritten(recipe, replaced)
