"""The one table of primitives. A row holds its op set, its check, its meaning in torch and its nvFuser lowering."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from explorer.graph.recipe import LOOKUPS, Recipe, RecipeStep
from explorer.graph.spec import TensorSpec, dtype_name
from explorer.primitives import float8, lookups
from explorer.primitives.definition import HALVES, NARROW_INTEGERS, Code, cast, data_type, operand, operand_as, ops
from explorer.primitives.division import DIVISIONS, without_zeros
from explorer.primitives.numbers import held_as

NVPRIMS, NVFUSER = "nvprims", "nvfuser"
MAX_RANK = 8
MAX_CAT_OPERANDS = 32

FLOATS = HALVES | {torch.float32, torch.float64}
NUMBERS = FLOATS | NARROW_INTEGERS | {torch.int32, torch.int64}
REALS = NUMBERS | {torch.bool}
COMPLEX = frozenset({torch.complex64, torch.complex128})
ANY = REALS | COMPLEX

Check = Callable[..., str | None]


@dataclass(frozen=True)
class Primitive:
    """The three callables take the result's spec and then the step's arguments."""

    name: str
    op_set: str
    in_torch: Callable[..., Any]
    in_nvfuser: Callable[..., Code]
    dtypes: frozenset[torch.dtype] = REALS
    check: Check = lambda *_: None  # gets specs for tensors, and returns what is wrong
    is_view: bool = False
    is_random: bool = False
    is_reduction: bool = False
    is_pointwise: bool = False


def _pointwise(
    name: str,
    op_set: str = NVPRIMS,
    dtypes: frozenset[torch.dtype] = REALS,
    in_torch: Callable[..., Any] | None = None,
    in_nvfuser: Callable[..., Any] | None = None,
) -> Primitive:
    function = in_torch or getattr(torch, name)
    takes_numbers = name in ("add", "sub", "mul", "div", "pow", *COMPARISONS)

    def run(out: TensorSpec, *args: Any) -> Any:
        if name in DIVISIONS:
            args = args[0], without_zeros(args[1])
        if not takes_numbers:
            args = tuple(
                a if torch.is_tensor(a) else torch.full((), a, dtype=out.dtype, device=out.device) for a in args
            )
        return function(*args)

    def lower(out: TensorSpec, *args: Any) -> Any:
        operands = map(operand, args)
        return in_nvfuser(out, *operands) if in_nvfuser else getattr(ops, name)(*operands)

    return Primitive(name, op_set, run, lower, dtypes, is_pointwise=True)


def _rounding(name: str) -> Primitive:
    def lower(out: TensorSpec, x: Code) -> Code:
        return getattr(ops, name if out.dtype.is_floating_point else "set")(x)  # type: ignore[no-any-return]

    return _pointwise(name, dtypes=NUMBERS, in_nvfuser=lower)


def _reduction(name: str, op_set: str, nvfuser_name: str, dtypes: frozenset[torch.dtype]) -> Primitive:
    def run(out: TensorSpec, x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
        if x.dtype in NARROW_INTEGERS:  # Inductor on a CPU would reduce a vector's unused lanes too
            x = x.int()
        if name != "prod" and dims:
            return getattr(torch, name)(x, dims).to(out.dtype)  # type: ignore[no-any-return]
        for dim in sorted(dims, reverse=True):
            x = x.prod(dim, dtype=out.dtype)
        return x.to(out.dtype, copy=True)

    def lower(out: TensorSpec, x: Any, dims: tuple[int, ...]) -> Any:
        return getattr(ops, nvfuser_name)(x, list(dims)) if dims else ops.set(x)

    return Primitive(name, op_set, run, lower, dtypes, is_reduction=True)


def _variance(name: str) -> Primitive:
    def check(out: TensorSpec, x: TensorSpec, dims: tuple[int, ...], correction: float) -> str | None:
        if correction != int(correction) or correction < 0:
            return f"nvFuser's variance takes a whole, non-negative correction, not {correction}; rescale it instead"
        if math.prod(x.shape[dim] for dim in dims) <= max(correction, 1):
            return "nvFuser cannot take a variance over so few elements; check the dimensions that it reduces"
        return None

    return Primitive(
        name,
        NVPRIMS,
        lambda out, x, dims, correction: getattr(torch, name)(x, dims, correction=correction),
        lambda out, x, dims, correction: getattr(ops, name)(x, list(dims), int(correction)),
        FLOATS - HALVES,
        check,
        is_reduction=True,
    )


def _view(name: str, op_set: str, in_torch: Callable[..., Any], in_nvfuser: Callable[..., Any]) -> Primitive:
    return Primitive(name, op_set, in_torch, in_nvfuser, ANY, is_view=True)


def _random(name: str, op_set: str, draw: Callable[..., torch.Tensor], nvfuser_name: str) -> Primitive:
    def lower(out: TensorSpec) -> Any:
        # 0 and 1 are the bounds of a uniform draw, and the mean and deviation of a normal one.
        draw_in_kernel = getattr(ops, nvfuser_name)
        return draw_in_kernel(operand(0.0), operand(1.0), list(out.shape), dtype=data_type(out.dtype))

    return Primitive(
        name, op_set, lambda out: draw(out.shape, dtype=out.dtype, device=out.device), lower, FLOATS, is_random=True
    )


def _check_cast(out: TensorSpec, x: TensorSpec, why: object) -> str | None:
    for dtype in (x.dtype, out.dtype):
        if dtype in (torch.int8, torch.int16):
            return f"nvFuser has no cast to or from the dtype {dtype_name(dtype)}; int32 and uint8 fuse"
    if x.dtype.is_complex and not out.dtype.is_complex:
        return "nvFuser's cast from a complex dtype to a real one is not torch's"
    return None


def _check_cat(out: TensorSpec, dim: int, *parts: TensorSpec) -> str | None:
    if len(parts) <= MAX_CAT_OPERANDS:
        return None
    return f"it joins {len(parts)} tensors, and one kernel joins at most {MAX_CAT_OPERANDS}; join fewer at a time"


def _divide(a: Any, b: Any) -> Any:
    exact = (a if torch.is_tensor(a) else b).dtype in FLOATS | COMPLEX
    if exact or not torch.is_tensor(a):
        return torch.div(a, b, rounding_mode=None if exact else "trunc")
    # Inductor takes the range of a truncated quotient to be of floats, and then fails on an index made from it.
    return torch.div(a - a.fmod(b), b, rounding_mode="floor")


def _remainder(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not a.is_floating_point():
        return a.remainder(b)
    # Spelled out because Inductor's own rounds the quotient, which loses the result when that is large.
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _compare(name: str, *operands: Any) -> Any:
    # Inductor fails on a comparison of two booleans when it can work out one of them.
    as_numbers = (x.int() if torch.is_tensor(x) and x.dtype == torch.bool else x for x in operands)
    return getattr(operator, name)(*as_numbers)


def _signbit(x: torch.Tensor) -> torch.Tensor:
    # Spelled out because Inductor's own signbit on CUDA misses negative zero.
    return (torch.ones_like(x).copysign(x) if x.is_floating_point() else x) < 0


def _uniform(shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    draw = torch.rand(shape, dtype=dtype, device=device)
    # Inductor draws in float32, and rounding that can give 1.
    return draw.clamp(max=1 - torch.finfo(dtype).eps / 2) if dtype in HALVES else draw


def _full(out: TensorSpec, value: Any) -> torch.Tensor:
    # Inductor would keep a half-precision constant at float32's precision.
    held = held_as(value, out.dtype) if out.dtype in HALVES else value
    return torch.full(out.shape, held, dtype=out.dtype, device=out.device)


def _iota(out: TensorSpec, start: int, step: int) -> torch.Tensor:
    # Inductor would work out a start and a step in the kernel's index, which may be int32.
    positions = torch.arange(out.numel, dtype=out.dtype, device=out.device)
    return positions if (start, step) == (0, 1) else positions * step + start


def _broadcast(out: TensorSpec, x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.view([sizes.get(dim, 1) for dim in range(len(out.shape))]).expand(out.shape)


def _nv_abs(out: TensorSpec, x: Any) -> Any:
    # nvFuser's abs negates a zero. Adding one takes the sign off again.
    return ops.add(ops.abs(x), operand(0.0)) if out.dtype.is_floating_point else ops.abs(x)


def _nv_convert(out: TensorSpec, x: Any, why: object) -> Any:
    if out.dtype == torch.bool:  # nvFuser would drop the casts before this one, though they can round to zero
        return ops.ne(x, operand(0))
    # torch takes a float to uint8 through int64, so that it wraps round.
    return cast(ops.cast(x, data_type(torch.int64)) if out.dtype == torch.uint8 else x, out.dtype)


def _nv_sign(out: TensorSpec, x: Any) -> Any:
    # Spelled out because torch gives 0 for NaN.
    zero, dtype = operand(0), data_type(out.dtype)
    return ops.sub(ops.cast(ops.gt(x, zero), dtype), ops.cast(ops.lt(x, zero), dtype))


def _nv_slice(out: TensorSpec, x: Any, dim: int, start: int) -> Any:
    starts = [start if axis == dim else 0 for axis in range(len(out.shape))]
    ends = [first + size for first, size in zip(starts, out.shape, strict=True)]
    return ops.slice(x, starts, ends, [1] * len(starts), manual_normalization=True)


def slice_window(start: int, step: int, count: int, length: int) -> tuple[int, int]:
    """Where `count` runs of `step` elements begin, and the place in each run of the one that a slice takes.

    The runs pass the end only if the dimension is too short to hold them.
    """
    first = max(min(start, length - count * step), 0)
    return first, start - first


def _strided_slice(out: TensorSpec, x: torch.Tensor, dim: int, start: int, step: int, length: int) -> Any:
    return torch.ops.aten.slice(x, dim, start, start + (out.shape[dim] - 1) * step + 1, step)


def _nv_strided_slice(out: TensorSpec, x: Any, dim: int, start: int, step: int, length: int) -> Any:
    """nvFuser's slice takes no step. So the dimension is folded into runs, and one element is taken from each."""
    outer, count, inner = out.shape[:dim], out.shape[dim], out.shape[dim + 1 :]
    first, place = slice_window(start, step, count, length)
    if count * step > length:
        x = ops.pad(x, [0, 0] * len(inner) + [0, count * step - length], operand_as(0, out.dtype))
    elif count * step < length:
        x = _nv_slice(out.changed(shape=(*outer, count * step, *inner)), x, dim, first)
    runs = ops.reshape(x, [*outer, count, step, *inner])
    return ops.squeeze(_nv_slice(out.changed(shape=(*outer, count, 1, *inner)), runs, dim + 1, place), [dim + 1])


def _check_strided_slice(out: TensorSpec, *_: Any) -> str | None:
    if len(out.shape) < MAX_RANK:
        return None
    return f"its step needs one more dimension, and nvFuser stops at rank {MAX_RANK}; merge dimensions"


def _lookup(name: str) -> Primitive:
    run, lower = partial(lookups.in_torch, name), partial(lookups.in_nvfuser, name)
    return Primitive(name, NVFUSER, run, lower, check=lookups.check)


def _float8_cast(name: str, in_torch: Callable[..., Any], in_nvfuser: Callable[..., Any]) -> Primitive:
    dtypes = float8.FLOAT8 | {torch.float32}
    return Primitive(name, NVFUSER, in_torch, in_nvfuser, dtypes, float8.check, is_pointwise=True)


def _nv_where(out: TensorSpec, condition: Any, a: Any, b: Any) -> Any:
    return ops.where(condition, operand_as(a, out.dtype), operand_as(b, out.dtype))


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NVPRIMS_MATH = "acos asin atan atan2 atanh cos cosh erf erfc exp expm1 lgamma log log10 log1p log2 reciprocal rsqrt"
_NVPRIMS_MATH += " sin sinh sqrt tan tanh"
_ROWS = [
    *(_pointwise(name, dtypes=FLOATS) for name in _NVPRIMS_MATH.split()),
    *(_pointwise(name, NVFUSER, FLOATS) for name in ("acosh", "asinh", "exp2", "erfinv")),
    *(_pointwise(name, dtypes=ANY) for name in ("add", "mul", "neg", "sub")),
    _pointwise("abs", dtypes=ANY, in_nvfuser=_nv_abs),
    *(_pointwise(name, dtypes=NUMBERS) for name in ("fmod", "pow")),
    _pointwise("remainder", dtypes=NUMBERS, in_torch=_remainder),
    *(_rounding(name) for name in ("ceil", "floor", "round", "trunc")),
    *(_pointwise(name) for name in ("bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "isfinite")),
    *(_pointwise(name, in_torch=partial(_compare, name)) for name in COMPARISONS),
    *(_pointwise(name, NVFUSER, NUMBERS) for name in ("maximum", "minimum")),
    _pointwise("signbit", NVFUSER, NUMBERS, in_torch=_signbit),
    _pointwise("div", dtypes=NUMBERS | COMPLEX, in_torch=_divide),
    _pointwise("sign", dtypes=NUMBERS, in_nvfuser=_nv_sign),
    _reduction("sum", NVPRIMS, "sum", NUMBERS),
    _reduction("amax", NVPRIMS, "max", NUMBERS),
    _reduction("amin", NVPRIMS, "min", NUMBERS),
    _reduction("prod", NVFUSER, "prod", NUMBERS),
    _variance("var"),
    _variance("var_mean"),
    _random("rand_like", NVPRIMS, _uniform, "uniform"),
    _random("normal", NVFUSER, torch.randn, "normal"),
    _view("view", NVPRIMS, lambda out, x: x.reshape(out.shape), lambda out, x: ops.reshape(x, list(out.shape))),
    _view("view_of", NVPRIMS, lambda out, x: x.view(out.shape), lambda out, x: x),
    _view("real", NVPRIMS, lambda out, x: x.real, lambda out, x: ops.real(x)),
    _view("imag", NVPRIMS, lambda out, x: x.imag, lambda out, x: ops.imag(x)),
    _view("slice", NVFUSER, lambda out, x, dim, start: x.narrow(dim, start, out.shape[dim]), _nv_slice),
    _view(
        "transpose",
        NVPRIMS,
        lambda out, x, order: x.permute(order),
        lambda out, x, order: ops.permute(x, list(order)) if order else x,
    ),
    _view(
        "squeeze",
        NVPRIMS,
        lambda out, x, dims: x.squeeze(dims),
        lambda out, x, dims: ops.squeeze(x, list(dims), squeeze_expanded=True) if dims else x,
    ),
    _view(
        "broadcast_in_dim",
        NVPRIMS,
        _broadcast,
        lambda out, x, dims: ops.broadcast_in_dim(x, list(out.shape), list(dims)) if out.shape else x,
    ),
    Primitive("strided_slice", NVFUSER, _strided_slice, _nv_strided_slice, REALS, _check_strided_slice, is_view=True),
    *map(_lookup, LOOKUPS),
    _float8_cast("to_float8", float8.narrow_in_torch, float8.narrow_in_nvfuser),
    _float8_cast("from_float8", lambda out, x: x.float(), float8.widen_in_nvfuser),
    Primitive("getitem", NVPRIMS, lambda out, pair, at: pair[at], lambda out, pair, at: Code(f"{pair}[{at}]")),
    Primitive("clone", NVPRIMS, lambda out, x: x.clone(), lambda out, x: ops.set(x), ANY, is_pointwise=True),
    Primitive("where", NVPRIMS, lambda out, *args: torch.where(*args).to(out.dtype), _nv_where, is_pointwise=True),
    Primitive(
        "convert_element_type",
        NVPRIMS,
        lambda out, x, why: x.to(out.dtype),
        _nv_convert,
        ANY,
        _check_cast,
        is_pointwise=True,
    ),
    Primitive(
        "full",
        NVPRIMS,
        _full,
        lambda out, value: ops.full(list(out.shape), operand_as(value, out.dtype), data_type(out.dtype)),
    ),
    Primitive(
        "iota",
        NVFUSER,
        _iota,
        lambda out, *walk: ops.iota(*map(operand, (out.numel, *walk)), dtype=data_type(out.dtype)),
        frozenset({torch.int32, torch.int64}),
    ),
    Primitive(
        "cat",
        NVFUSER,
        lambda out, dim, *parts: torch.cat(parts, dim),
        lambda out, dim, *parts: ops.cat(list(parts), dim),
        check=_check_cat,
    ),
    Primitive(
        "pad",
        NVFUSER,
        lambda out, x, widths, value: F.pad(x, widths, value=value),
        lambda out, x, widths, value: ops.pad(x, list(widths), operand_as(value, out.dtype)),
    ),
]
PRIMITIVES = {row.name: row for row in _ROWS}
_KEEP_DTYPE = {"convert_element_type", "getitem", "var_mean", "clone", "cat", "pad", "full", "iota", *COMPARISONS}


def objection(step: RecipeStep, specs: Sequence[TensorSpec]) -> str | None:
    """Why nvFuser cannot run `step`, as a clause, or None if it can."""
    row = PRIMITIVES[step.primitive]
    operands = [specs[ref] for ref in step.refs]
    for spec in (*operands, step.spec):
        if len(spec.shape) > MAX_RANK:
            return f"it has a tensor of rank {len(spec.shape)}, and nvFuser stops at rank {MAX_RANK}; merge dimensions"
        # Batch norm in eval mode saves two empty tensors on a CPU, where nvFuser never runs.
        if spec.numel == 0 and not (row.name == "full" and spec.device.type == "cpu"):
            return "it has a tensor with no elements, which nvFuser does not handle safely; leave that tensor out"
        is_test_result = spec is step.spec and spec.dtype == torch.bool and operands
        if spec.dtype not in row.dtypes and not is_test_result:
            name = dtype_name(spec.dtype)
            return f"the primitive {row.name} is not lowered for the dtype {name}; {_nearest(row, spec.dtype)} fuses"
    return row.check(step.spec, *step.bind(specs))


def _nearest(row: Primitive, dtype: torch.dtype) -> str:
    is_whole = torch.int32 in row.dtypes and not dtype.is_floating_point
    return "int32" if is_whole or torch.float32 not in row.dtypes else "float32"


def in_nvfuser(step: RecipeStep, args: Sequence[Any]) -> Code:
    """`step` as an expression. nvFuser widens halves and integers by rules of its own, which a cast undoes."""
    row, dtype = PRIMITIVES[step.primitive], step.spec.dtype
    value = row.in_nvfuser(step.spec, *args)
    keeps_dtype = row.is_view or row.name in _KEEP_DTYPE or (dtype.is_floating_point and dtype not in HALVES)
    return value if keeps_dtype else cast(value, dtype)


def run_in_torch(recipe: Recipe, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """One primitive at a time, freeing each value after its last use."""
    last_use = {ref: number for number, step in recipe.numbered() for ref in step.refs if ref not in recipe.outputs}
    values: list[Any] = list(inputs)
    for number, step in recipe.numbered():
        values.append(PRIMITIVES[step.primitive].in_torch(step.spec, *step.bind(values)))
        for ref in step.refs:
            if last_use.get(ref) == number:
                values[ref] = None
    return [values[ref] for ref in recipe.outputs]
