"""Rewrites that keep a recipe's values and make its kernels simpler."""

from __future__ import annotations

from collections.abc import Callable

import torch

from explorer.execute.recipes.builder import Builder, rewritten
from explorer.execute.recipes.casts import CONVERT, without_round_trips
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import is_negative_zero


def simplified(recipe: Recipe) -> Recipe:
    """Drops needless casts and applies the rules below. The result is what nvFuser and Inductor compile."""
    return rewritten(without_round_trips(recipe), _first_rule_that_fits)


def _first_rule_that_fits(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
    for rule in _RULES.get(step.primitive, ()):
        if (replacement := rule(builder, step)) is not None:
            return replacement
    return None


def _no_op(builder: Builder, step: RecipeStep) -> Ref | None:
    """Drops a copy, or a view to the same shape. Inside a kernel a value has no memory of its own."""
    source = step.args[0]
    return source if builder.spec(source).shape == step.spec.shape else None  # type: ignore[no-any-return]


def _view_of_view(builder: Builder, step: RecipeStep) -> Ref | None:
    if not (inner := builder.made_by(step.args[0], "view")):
        return None
    direct = RecipeStep("view", inner.args, step.spec)
    same = _no_op(builder, direct)
    return builder.add(direct) if same is None else same


def _broadcast_of_broadcast(builder: Builder, step: RecipeStep) -> Ref | None:
    if not (inner := builder.made_by(step.args[0], "broadcast_in_dim")):
        return None
    return builder.emit(
        "broadcast_in_dim", inner.args[0], tuple(step.args[1][dim] for dim in inner.args[1]), like=step.spec
    )


def _division_by_number(builder: Builder, step: RecipeStep) -> Ref | None:
    """Multiplies by the reciprocal instead, as eager does on CUDA."""
    x, divisor = step.args
    if type(divisor) not in (int, float) or not divisor or step.spec.dtype != torch.float32:
        return None
    if step.spec.device.type != "cuda":
        return None
    return builder.emit(
        "mul", x, torch.tensor(divisor, dtype=torch.float32, device="cpu").reciprocal().item(), like=step.spec
    )


def _sum_through_view(builder: Builder, step: RecipeStep) -> Ref | None:
    """Sums a view's source instead of the view.

    A bias gradient sums over a flattened batch. Unflattened, it can share a kernel with its peers.
    """
    x, dims = step.args
    cast = builder.made_by(x, CONVERT)
    view = builder.made_by(cast.args[0] if cast else x, "view")
    if not view or not dims or sorted(dims) != list(range(len(dims))):
        return None
    source = view.args[0]
    shape = builder.spec(source).shape
    leading = len(shape) - len(step.spec.shape)
    if leading < 1 or shape[leading:] != step.spec.shape:
        return None
    if leading < len(dims) and builder.step(source) is None:  # this view unflattens an input, as its peers' do
        return None
    if cast:
        source = builder.emit(CONVERT, source, cast.args[1], like=builder.spec(source), dtype=cast.spec.dtype)
    return builder.emit("sum", source, tuple(range(leading)), like=step.spec)


def _sum_of_adjacent_pads(builder: Builder, step: RecipeStep) -> Ref | None:
    """Concatenates two neighbours that would be padded with zeros and added, as the gradients of slices are."""
    first, second = (_zero_padded(builder, arg) for arg in step.args)
    if not (first and second) or first[0] != second[0]:
        return None
    (dim, start, middle, low), (_, resumes, end, high) = sorted((first, second))
    if middle != resumes:
        return None
    shape = step.spec.shape
    low, high = _plus_zero(builder, low), _plus_zero(builder, high)
    joined = builder.emit("cat", dim, low, high, like=step.spec, shape=(*shape[:dim], end - start, *shape[dim + 1 :]))
    if end - start == shape[dim]:
        return joined
    widths = (0, 0) * (len(shape) - 1 - dim) + (start, shape[dim] - end)
    return builder.emit("pad", joined, widths, 0, like=step.spec)


def _plus_zero(builder: Builder, value: Ref) -> Ref:
    """Turns -0.0 into 0.0, as any sum with a zero does."""
    spec = builder.spec(value)
    return builder.emit("add", value, 0.0, like=spec) if spec.dtype.is_floating_point else value


def _sum_of_one(builder: Builder, step: RecipeStep) -> Ref | None:
    """Writes a sum of one element as an addition to 0.0, as in eager. nvFuser would only drop the dimensions."""
    x, dims = step.args
    if builder.spec(x).numel != step.spec.numel or builder.spec(x).dtype != step.spec.dtype:
        return None
    if builder.spec(x).shape != step.spec.shape:  # torch lets a tensor with no dimensions be summed over dimension 0
        x = builder.emit("squeeze", x, dims, like=step.spec)
    return _plus_zero(builder, x)


def with_sums_from_zero(recipe: Recipe) -> Recipe:
    """Adds 0.0 to each sum. Inductor starts a short one from its first term, and so could give -0.0."""

    def rule(builder: Builder, old: Ref, step: RecipeStep) -> Ref | None:
        return _plus_zero(builder, builder.add(step)) if step.primitive == "sum" else None

    return rewritten(recipe, rule)


def _zero_padded(builder: Builder, value: object) -> tuple[int, int, int, Ref] | None:
    """If `value` is a pad with zeros, or a cast of one, gives its `padded_span` and its operand."""
    cast = builder.made_by(value, CONVERT)
    pad = builder.made_by(cast.args[0] if cast else value, "pad")
    if not pad or pad.args[2] != 0 or is_negative_zero(pad.args[2]):
        return None
    if not (span := padded_span(pad, builder.spec(pad.args[0]))):
        return None
    source = pad.args[0]
    if cast:
        source = builder.emit(CONVERT, source, cast.args[1], like=builder.spec(source), dtype=cast.spec.dtype)
    return *span, source


def padded_span(pad: RecipeStep, operand: TensorSpec) -> tuple[int, int, int] | None:
    """Gives the dimension that is padded, and where the operand starts and ends in it. None unless there is one."""
    widths = pad.args[1]
    padded = {position // 2 for position, width in enumerate(widths) if width}
    if len(padded) != 1:
        return None
    (back,) = padded
    dim = len(operand.shape) - 1 - back
    return dim, widths[2 * back], widths[2 * back] + operand.shape[dim]


_RULES: dict[str, tuple[Callable[[Builder, RecipeStep], Ref | None], ...]] = {
    "clone": (_no_op,),
    "view_of": (_no_op,),
    "view": (_no_op, _view_of_view),
    "broadcast_in_dim": (_no_op, _broadcast_of_broadcast),
    "div": (_division_by_number,),
    "sum": (_sum_of_one, _sum_through_view),
    "add": (_sum_of_adjacent_pads,),
}
