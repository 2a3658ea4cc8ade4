"""Seeded programs of comparisons, casts and extremes, on the values at which dtypes differ."""

import itertools
import random
import warnings
from math import inf, nan

import torch
import torch.nn.functional as F

import explorer

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
# The last of these rounds one way at once, and the other way through float32.
FLOATS = [0.0, -0.0, 0.3, -0.3, 0.5, -1.5, 2.5, 1e-10, 1e-50, 257.0, 2049.0, 65520.0, -1e9, 3e9, 1e300, inf, -inf, nan]
FLOATS += [1 + 2**-11 + 2**-30]
INTEGERS = [0, 1, -1, 7, 44, 127, -128, 255, 300, 2049, 70000, 2**24 + 1, 2**31, 2**32 + 7, 2**63 - 1, -(2**63)]
NUMBERS = [*FLOATS, *INTEGERS, True, False]
ROWS, COLUMNS = 5, 37  # a row fills some vectors, and part of another

# x and y have the dtype under test. {t} is a tensor of any dtype, {s} a 0-dim one, {n} a number and {d} a dtype.
COMPARISONS = [f"x {op} {other}" for op in ("==", "!=", "<", "<=", ">", ">=") for other in ("y", "{t}", "{s}", "{n}")]
COMPARISONS += ["{s} < x", "x.logical_and({t})", "x.logical_or({s})", "x.logical_xor({t})", "x.logical_not()"]
COMPARISONS += [f"x.{test}()" for test in ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "signbit", "sign")]
COMPARISONS += [
    "F.threshold(x, {n}, 7)",
    "F.hardshrink(x, 0.3)",
    "x.heaviside(y)",
]
COMPARISONS += ["x % 0.3", "x.fmod(2049)"]
CASTS = ["x.to({d})", "x.to({d}).to({d})", "x.to({d}).bool()", "x.to({d}).to({d}).to({d})", "x.to({d}) == {n}"]
CASTS += [
    "torch.full_like(x, {n})",
    "x.masked_fill(mask, {n})",
    "x.masked_fill(mask, {s})",
]
CASTS += [f"torch.where(mask, x, {other})" for other in ("{t}", "{s}", "{n}")]
CASTS += ["x.abs()", "-x", "x.copysign({t})", "x.copysign({n})", "x.nan_to_num()"]
CASTS += [f"x.{rounding}()" for rounding in ("floor", "ceil", "round", "trunc")]
EXTREMES = [f"x.{op}({other})" for op in ("maximum", "minimum") for other in ("y", "{t}", "{s}")]
EXTREMES += [f"x.clamp({side}={other})" for side in ("min", "max") for other in ("{t}", "{s}", "{n}")]
EXTREMES += ["x.clamp({n}, {n})", "x.clamp_min({n})", "x.clamp_max({s})", "F.hardtanh(x, -0.3, {n})", "x.relu()"]
# Apart from the pointwise families, so that each of those is one kernel and compiles quickly.
RESHAPING = ["x.amax(1)", "x.amin(1)", "x.amax(0)", "x.amin(0)", "x.max()", "x.min()", "x.aminmax(dim=1).min"]
RESHAPING += ["(x | 1).amin(1)", "(x | -128).amax(1)", "x.amax(1).double() * ((x != 0).sum(1) > 0)"]
RESHAPING += ["x.any(1)", "x.all(1)", "x.count_nonzero(1)", "F.pad(x, (1, 2), value={n})", "torch.cat([x, {t}])"]
FAMILIES = {"comparisons": COMPARISONS, "casts": CASTS, "extremes": EXTREMES, "reshaping": RESHAPING}


def corner_values(dtype):
    floats, integers = torch.tensor(FLOATS, dtype=torch.float64), torch.tensor(INTEGERS)
    return torch.cat([floats.to(dtype), integers.to(dtype)]) if dtype.is_floating_point else integers.to(dtype)


def operands(dtype, rng, device):
    """Every corner is in every tensor. The first row has no NaN, so that its extremes are numbers."""

    def filled(name):
        values = corner_values(getattr(torch, name))
        numbers = (values == values).nonzero().flatten().tolist()
        picks = rng.choices(numbers, k=COLUMNS) + rng.sample(range(len(values)), len(values))
        picks += rng.choices(range(len(values)), k=ROWS * COLUMNS - len(picks))
        return values[picks].view(ROWS, COLUMNS)

    def beside_x(name):
        """In part x's own values, from before they were rounded or wrapped round."""
        wide = corner_values(torch.float64 if "float" in name else torch.int64)
        same = tensors["x"].unsqueeze(-1) == wide.to(tensors["x"].dtype)
        near = wide[(same * torch.arange(len(wide))).argmax(-1)].to(getattr(torch, name))
        return torch.where(tensors["mask"], filled(name), near)

    tensors = {"x": filled(dtype), "y": filled(dtype), "mask": filled("int64") > 44}
    for name in DTYPES:
        tensors[f"t_{name}"] = beside_x(name)
        tensors |= {f"s{number}_{name}": rng.choice(filled(name).flatten()).clone() for number in range(3)}
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def expressions(templates, rng, draws):
    choices = {
        "{t}": [f"t_{name}" for name in DTYPES],
        "{s}": [f"s{number}_{name}" for name in DTYPES for number in range(3)],
        "{n}": list(map(repr, NUMBERS)),
        "{d}": [f"torch.{name}" for name in DTYPES],
    }
    for text, _ in itertools.product(templates, range(draws)):
        for hole, options in choices.items():
            while hole in text:
                text = text.replace(hole, rng.choice(options), 1)
        yield text


def evaluated(text, tensors):
    return eval(text, {"torch": torch, "F": F, "inf": inf, "nan": nan}, tensors)


class _Undefined(torch.overrides.TorchFunctionMode):
    """Notes the elements at which a float is cast to an integer that cannot hold it, which C++ leaves open."""

    where = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_cast = func is torch.Tensor.to and args[0].is_floating_point()
        if is_cast and not result.is_floating_point() and result.dtype != torch.bool:
            self.where = self.where | (args[0].double().trunc() != result.double())
        return result


def differences(texts, tensors, executor, *, zeros_have_signs=True):
    """A line for each expression whose fused value is not eager's. Those that eager refuses are left out."""
    expected = {}
    with warnings.catch_warnings(action="ignore"):
        for text in dict.fromkeys(texts):
            try:
                with _Undefined() as undefined:
                    expected[text] = evaluated(text, tensors), undefined.where
            except (RuntimeError, TypeError, ValueError, OverflowError):
                continue
        used = {name for text in expected for name in compile(text, "", "eval").co_names}
        tensors = {name: tensor for name, tensor in tensors.items() if name in used}

        def program(given):
            given = given | {"x": given["x"].clone()}  # which joins the expressions into one partition
            return [evaluated(text, given) for text in expected]

        plan = explorer.capture(program, tensors).partition(explorer.Rules(single_op=True))
    fused = plan.compile(executor, strict=True)
    lines = []
    for (text, (theirs, undefined)), ours in zip(expected.items(), fused(tensors), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), text
        same = ours == theirs
        if ours.is_floating_point():
            same = (same & ((ours.signbit() == theirs.signbit()) | (not zeros_have_signs))) | (
                ours.isnan() & theirs.isnan()
            )
        if not (same := same | undefined).all():
            at = tuple((~same).nonzero()[0].tolist())
            of_x = f" at x={tensors['x'][at].item()}" if ours.shape == tensors["x"].shape else ""
            lines.append(f"{text}{of_x}: {ours[at].item()}, and eager has {theirs[at].item()}")
    assert any(site.status == "fused" for site in fused.partitions)
    return lines


def seeded_differences(family, dtype, executor, device, *, seed, draws=1, most=None):
    rng = random.Random(f"{family} {dtype} {seed}")
    texts = list(dict.fromkeys(expressions(FAMILIES[family], rng, draws)))
    texts = rng.sample(texts, min(most or len(texts), len(texts)))
    # Which of two equal zeros is the larger depends, in eager, on the device and on the place in a vector.
    return differences(
        texts, operands(dtype, rng, device), executor, zeros_have_signs=family in ("comparisons", "casts")
    )
