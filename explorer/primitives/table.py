"""The one table of primitives. A row holds its op set, its check, its meaning in torch and its nvFuser lowering."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from explorer.capture.graph import TensorSpec, dtype_name
from explorer.primitives.definition import HALVES, NARROW_INTEGERS, Code, cast, data_type, operand, operand_as, ops
from explorer.primitives.recipe import Recipe, Step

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
    takes_numbers = name in ("add", "sub", "mul", "div", "pow", *_COMPARISONS)

    def run(out: TensorSpec, *args: Any) -> Any:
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
        if name != "prod" and dims:
            return getattr(torch, name)(x, dims).to(out.dtype)  # type: ignore[no-any-return]
        for dim in sorted(dims, reverse=True):
            x = x.prod(dim, dtype=out.dtype)
        return x.clone()

    def lower(out: TensorSpec, x: Any, dims: tuple[int, ...]) -> Any:
        return getattr(ops, nvfuser_name)(x, list(dims)) if dims else ops.set(x)

    return Primitive(name, op_set, run, lower, dtypes, is_reduction=True)


def _variance(name: str) -> Primitive:
    def check(out: TensorSpec, x: TensorSpec, dims: tuple[int, ...], correction: float) -> str | None:
        if correction != int(correction) or correction < 0:
            return f"nvFuser's variance takes a whole, non-negative correction, not {correction}"
        if math.prod(x.shape[dim] for dim in dims) <= max(correction, 1):
            return "nvFuser cannot take a variance over so few elements"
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
            return f"nvFuser has no cast to or from the dtype {dtype_name(dtype)}"
    if x.dtype.is_complex and not out.dtype.is_complex:
        return "nvFuser's cast from a complex dtype to a real one is not torch's"
    return None


def _check_cat(out: TensorSpec, dim: int, *parts: TensorSpec) -> str | None:
    too_many = len(parts) > MAX_CAT_OPERANDS
    return f"it joins {len(parts)} tensors, and one kernel joins at most {MAX_CAT_OPERANDS}" if too_many else None


def _divide(a: Any, b: Any) -> Any:
    exact = (a if torch.is_tensor(a) else b).dtype in FLOATS | COMPLEX
    return torch.div(a, b, rounding_mode=None if exact else "trunc")


def _broadcast(out: TensorSpec, x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.view([sizes.get(dim, 1) for dim in range(len(out.shape))]).expand(out.shape)


def _nv_sign(out: TensorSpec, x: Any) -> Any:
    # Spelled out because torch gives 0 for NaN.
    zero, dtype = operand(0), data_type(out.dtype)
    return ops.sub(ops.cast(ops.gt(x, zero), dtype), ops.cast(ops.lt(x, zero), dtype))


def _nv_slice(out: TensorSpec, x: Any, dim: int, start: int) -> Any:
    starts = [start if axis == dim else 0 for axis in range(len(out.shape))]
    ends = [first + size for first, size in zip(starts, out.shape, strict=True)]
    return ops.slice(x, starts, ends, [1] * len(starts), manual_normalization=True)


def _nv_where(out: TensorSpec, condition: Any, a: Any, b: Any) -> Any:
    return ops.where(condition, operand_as(a, out.dtype), operand_as(b, out.dtype))


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NVPRIMS_MATH = "acos asin atan atan2 atanh cos cosh erf erfc exp expm1 lgamma log log10 log1p log2 reciprocal rsqrt"
_NVPRIMS_MATH += " sin sinh sqrt tan tanh"
_ROWS = [
    *(_pointwise(name, dtypes=FLOATS) for name in _NVPRIMS_MATH.split()),
    *(_pointwise(name, NVFUSER, FLOATS) for name in ("acosh", "asinh", "exp2", "erfinv")),
    *(_pointwise(name, dtypes=ANY) for name in ("abs", "add", "mul", "neg", "sub")),
    *(_pointwise(name, dtypes=NUMBERS) for name in ("fmod", "remainder", "pow")),
    *(_rounding(name) for name in ("ceil", "floor", "round", "trunc")),
    *(_pointwise(name) for name in ("bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "isfinite")),
    *(_pointwise(name, in_torch=getattr(operator, name)) for name in _COMPARISONS),
    *(_pointwise(name, NVFUSER, NUMBERS) for name in ("maximum", "minimum")),
    # Spelled out because Inductor's own signbit on CUDA misses negative zero.
    _pointwise("signbit", NVFUSER, NUMBERS, in_torch=lambda x: torch.ones_like(x).copysign(x) < 0),
    _pointwise("div", dtypes=NUMBERS | COMPLEX, in_torch=_divide),
    _pointwise("sign", dtypes=NUMBERS, in_nvfuser=_nv_sign),
    _reduction("sum", NVPRIMS, "sum", NUMBERS),
    _reduction("amax", NVPRIMS, "max", NUMBERS),
    _reduction("amin", NVPRIMS, "min", NUMBERS),
    _reduction("prod", NVFUSER, "prod", NUMBERS),
    _variance("var"),
    _variance("var_mean"),
    _random("rand_like", NVPRIMS, torch.rand, "uniform"),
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
    Primitive("getitem", NVPRIMS, lambda out, pair, at: pair[at], lambda out, pair, at: Code(f"{pair}[{at}]")),
    Primitive("clone", NVPRIMS, lambda out, x: x.clone(), lambda out, x: ops.set(x), ANY, is_pointwise=True),
    Primitive("where", NVPRIMS, lambda out, *args: torch.where(*args).to(out.dtype), _nv_where, is_pointwise=True),
    Primitive(
        "convert_element_type",
        NVPRIMS,
        lambda out, x, why: x.to(out.dtype),
        lambda out, x, why: cast(x, out.dtype),
        ANY,
        _check_cast,
        is_pointwise=True,
    ),
    Primitive(
        "full",
        NVPRIMS,
        lambda out, value: torch.full(out.shape, value, dtype=out.dtype, device=out.device),
        lambda out, value: ops.full(list(out.shape), operand_as(value, out.dtype), data_type(out.dtype)),
    ),
    Primitive(
        "iota",
        NVFUSER,
        lambda out, start, step: torch.arange(
            start, start + step * out.numel, step, dtype=out.dtype, device=out.device
        ),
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
_KEEP_DTYPE = {"convert_element_type", "getitem", "var_mean", "clone", "cat", "pad", "full", "iota", *_COMPARISONS}


def objection(step: Step, specs: Sequence[TensorSpec]) -> str | None:
    """Why nvFuser cannot run `step`, as a clause, or None if it can."""
    row = PRIMITIVES.get(step.primitive)
    if row is None:
        what = "" if "." in step.primitive else "the primitive "
        return f"it needs {what}{step.primitive}, which neither op set has"
    operands = [specs[ref] for ref in step.refs]
    for spec in (*operands, step.spec):
        if len(spec.shape) > MAX_RANK:
            return f"it has a tensor of rank {len(spec.shape)}, and nvFuser stops at rank {MAX_RANK}"
        if spec.numel == 0:
            return "it has a tensor with no elements, which nvFuser does not handle safely"
        is_test_result = spec is step.spec and spec.dtype == torch.bool and operands
        if spec.dtype not in row.dtypes and not is_test_result:
            return f"the primitive {row.name} is not lowered for the dtype {dtype_name(spec.dtype)}"
    return row.check(step.spec, *step.bind(specs))


def in_nvfuser(step: Step, args: Sequence[Any]) -> Code:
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
