"""A recipe's values as functions of axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.loops.axes import (
    Axis,
    Strides,
    Unfit,
    current,
    new_dimension,
    refreshed,
    size_of,
    strides_along,
    unify,
)
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.primitives.table import PRIMITIVES

LOAD = "load"
RESHAPES = ("view", "view_of", "squeeze")
REGROUPINGS = (*RESHAPES, "transpose", "broadcast_in_dim")
SLICES = ("slice", "strided_slice")
_CROSSED_ROW = 1024

_Dimensions = list[tuple[Axis, ...]]


@dataclass(eq=False)
class Value:
    """A load's `args` are the partition's value that it reads, and an offset."""

    primitive: str
    args: tuple[Any, ...]
    dtype: torch.dtype
    steps: Strides = field(default_factory=dict)  # for a load, an iota or a random draw
    reduces: Iterable[Axis] = ()
    is_row: bool = False  # a reduction that threads do side by side, and can then use. Otherwise it runs down columns

    def __post_init__(self) -> None:
        self._axes = {axis for each in self.operands for axis in each.axes}.union(self.strides) - self.over

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(current(self._axes))

    @property
    def over(self) -> frozenset[Axis]:
        return frozenset(current(self.reduces))

    @property
    def strides(self) -> dict[Axis, int]:
        return refreshed(self.steps)

    @property
    def operands(self) -> list[Value]:
        return [arg for arg in self.args if isinstance(arg, Value)]

    @property
    def is_random(self) -> bool:
        return self.primitive != LOAD and PRIMITIVES[self.primitive].is_random

    @property
    def nbytes(self) -> int:
        return size_of(self.axes) * self.dtype.itemsize

    @property
    def order(self) -> list[Axis]:
        """A load's axes, outermost first."""
        strides = self.strides
        return sorted(strides, key=lambda axis: -strides[axis])


@dataclass(frozen=True)
class Store:
    value: Value
    target: int  # a value of the partition, or a number past those for one that only later kernels read
    steps: Strides

    @property
    def strides(self) -> dict[Axis, int]:
        return refreshed(self.steps)


def upstream(values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """With each value after its operands."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in found:
            for operand in () if stop(value) else value.operands:
                visit(operand)
            found[value] = None

    for value in values:
        visit(value)
    return list(found)


def walks_of(values: Iterable[Value], stores: Iterable[Store]) -> list[Strides]:
    return [*(value.strides for value in values), *(store.strides for store in stores)]


def largest_loads(values: Iterable[Value]) -> list[Value]:
    loads = [value for value in upstream(values, lambda value: bool(value.over)) if value.primitive == LOAD]
    most = max((size_of(load.axes) for load in loads), default=0)
    return sorted((load for load in loads if size_of(load.axes) == most > 1), key=lambda load: -load.nbytes)


def _is_along_rows(operand: Value, over: frozenset[Axis], *, is_last: bool) -> bool:
    """A short last dimension is kept together, as a norm needs, even where it lies across memory."""
    loads = [load for load in largest_loads([operand]) if load.axes == operand.axes]
    loads = loads or [each for each in upstream([operand]) if each.primitive == LOAD and each.axes >= operand.axes]
    orders = [[axis for axis in load.order if axis in operand.axes] for load in loads]
    if not orders or not over <= operand.axes:
        raise Unfit
    along = [order for order in orders if order[-1] in over]
    if len(along) < len(orders) and not (is_last and size_of(over) <= _CROSSED_ROW):
        return False
    if along and not over.issuperset(along[0][-len(over) :]):
        raise Unfit
    return True


def outputs_of(fusion: Fusion) -> list[tuple[Value, Strides]]:
    """Each output, and where its elements go."""
    recipe = fusion.recipe
    loads = _loads(recipe)
    dimensions = _dimensions(recipe, loads)
    values: dict[int, Any] = {}
    for ref, spec in enumerate(recipe.specs):
        axes = [current(dimension) for dimension in dimensions[ref]]
        if len({axis for dimension in axes for axis in dimension}) < sum(map(len, axes)):
            raise Unfit  # as in x + x.T
        if ref in loads:
            source, view = loads[ref]
            strides = strides_along(zip(axes, view.stride(), strict=True))
            values[ref] = Value(LOAD, (fusion.reads[source].source, view.storage_offset()), spec.dtype, strides)
        else:
            values[ref] = _computed(recipe.steps[ref - len(recipe.inputs)], values, dimensions, axes)
    outputs: list[tuple[Value, Strides]] = []
    for ref, spec in zip(recipe.outputs, recipe.output_specs, strict=True):
        strides = strides_along(zip(dimensions[ref], spec.packed().stride, strict=True))
        outputs.append((repeated(values[ref], strides), strides))
    return outputs


def repeated(value: Value, along: Strides) -> Value:
    """Varying along these axes too, since nvFuser would not write the repeats of a broadcast."""
    if value.axes.issuperset(along):
        return value
    return Value("where", (Value("full", (True,), torch.bool, along), value, value), value.dtype)


def _loads(recipe: Recipe) -> dict[int, tuple[int, torch.Tensor]]:
    """The inputs and their slices, each with the input that it lies in."""
    views = {at: (at, replace(spec, device=torch.device("meta")).empty()) for at, spec in enumerate(recipe.inputs)}
    loads = dict(views)
    for ref, step in recipe.numbered():
        if step.primitive in (*REGROUPINGS, *SLICES) and step.args[0] in views:
            source, base = views[step.args[0]]
            view = PRIMITIVES[step.primitive].in_torch(step.spec, base, *step.args[1:])
            if view.untyped_storage() is base.untyped_storage():
                views[ref] = source, view
        if step.primitive in SLICES:
            if ref not in views:
                raise Unfit
            loads[ref] = views[ref]
    return loads


def _dimensions(recipe: Recipe, loads: Iterable[int]) -> list[_Dimensions]:
    found: list[_Dimensions] = [list(map(new_dimension, spec.shape)) for spec in recipe.specs]
    alike: dict[Any, _Dimensions] = {}

    def flat(dimensions: _Dimensions) -> list[Axis]:
        return current(axis for dimension in dimensions for axis in dimension)

    for ref, step in recipe.numbered():
        row, own = PRIMITIVES[step.primitive], found[ref]
        for source in () if ref in loads else step.refs:
            given = found[source]
            if step.primitive == "transpose":
                given = [given[dim] for dim in step.args[1]]
            elif step.primitive == "broadcast_in_dim":
                own = [own[dim] for dim, dimension in zip(step.args[1], given, strict=True) if dimension]
            elif row.is_reduction:
                # Unrelated sums of one shape, such as the biases of q, k and v, then share a kernel.
                twin = alike.setdefault((recipe.specs[source].shape, step.args[1]), given)
                if set(flat(twin)).isdisjoint(flat(given)):
                    unify(flat(twin), flat(given))
                given = [dimension for dim, dimension in enumerate(given) if dim not in step.args[1]]
            if size_of(flat(given)) not in (1, size_of(flat(own))):
                raise Unfit
            unify(flat(given), flat(own))
    return found


def _computed(step: RecipeStep, values: dict[int, Any], dimensions: list[_Dimensions], axes: list[list[Axis]]) -> Any:
    row, dtype = PRIMITIVES[step.primitive], step.spec.dtype
    args = tuple(values[arg] if type(arg) is Ref else arg for arg in step.args)
    if step.primitive in (*REGROUPINGS, "clone"):
        return args[0]
    if step.primitive == "getitem":
        return args[0][args[1]]
    if not row.is_reduction:
        packed = zip(axes, step.spec.changed(shape=step.spec.shape).stride, strict=True)
        return Value(step.primitive, args, dtype, strides_along(packed) if row.is_random or row.name == "iota" else {})
    over = frozenset(current(axis for dim in step.args[1] for axis in dimensions[step.args[0]][dim]))
    if not over or not dtype.is_floating_point:
        raise Unfit
    repeats = over - args[0].axes if step.primitive == "sum" and args[0].dtype == dtype else frozenset()
    if repeats == over:
        return Value("mul", (args[0], float(size_of(repeats))), dtype)
    if step.primitive == "sum" and not repeats and (row_axes := _shared_row(args[0], over)):
        by_row = Value("sum", args[:1], dtype, reduces=row_axes, is_row=True)
        return Value("sum", (by_row,), dtype, reduces=over - row_axes, is_row=over == args[0].axes)
    is_row = _is_along_rows(args[0], over - repeats, is_last=step.args[1] == (len(step.spec.shape),))
    if step.primitive in ("var", "var_mean"):
        pair = _variance_and_mean(args[0], over, args[2], is_row=is_row)
        return pair[0] if step.primitive == "var" else pair
    total = Value(step.primitive, args[:1], dtype, reduces=over - repeats, is_row=is_row)
    return Value("mul", (total, float(size_of(repeats))), dtype) if repeats else total


def _shared_row(operand: Value, over: frozenset[Axis]) -> frozenset[Axis] | None:
    """The row of an earlier reduction, if a sum over more than that can start in its kernel, as a loss's can."""
    rows = (each.over for each in upstream([operand]) if each.is_row and each.operands[0].axes == operand.axes)
    return next((row for row in rows if row < over), None)


def _variance_and_mean(x: Value, over: frozenset[Axis], correction: float, *, is_row: bool) -> tuple[Value, Value]:
    """A row is at hand for a second sum. A column is read once, less its first element, or squares would cancel."""
    count = size_of(over)

    def op(primitive: str, *args: Any) -> Value:
        return Value(primitive, args, x.dtype)

    def mean_of(value: Value, divisor: float = count) -> Value:
        return op("mul", Value("sum", (value,), x.dtype, reduces=over, is_row=is_row), 1 / divisor)

    @functools.lru_cache(None, typed=True)
    def first(value: Any) -> Any:
        if not isinstance(value, Value) or over.isdisjoint(value.axes):
            return value
        if value.primitive != LOAD and not PRIMITIVES[value.primitive].is_pointwise:
            raise Unfit
        strides = {axis: stride for axis, stride in value.strides.items() if axis not in over}
        return Value(value.primitive, tuple(map(first, value.args)), value.dtype, strides)

    if is_row:
        centred = op("sub", x, mean := mean_of(x))
        return mean_of(op("mul", centred, centred), count - correction), mean
    mean = mean_of(centred := op("sub", x, first(x)))
    variance = op("maximum", op("sub", mean_of(op("mul", centred, centred)), op("mul", mean, mean)), 0.0)
    return op("mul", variance, count / (count - correction)) if correction else variance, op("add", first(x), mean)
