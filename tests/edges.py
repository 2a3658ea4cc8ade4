"""Every pointwise op and its gradient, at the values where it has a bound, a kink, a pole or a signed zero."""

import itertools
import warnings
from math import inf, nan

import torch
import torch.nn.functional as F

import explorer

BOUNDS = [0.1, 0.3, 0.7, 0.9, 1, 3, 6, 20]  # in half precision some round up, and some down
VALUES = [sign * value for value in (0.0, 0.5, 1.5, 2, 2.5, 100, inf, *BOUNDS) for sign in (1, -1)] + [nan]
SECOND = [0.0, -0.0, 0.3, -0.3, 1, -1, 2, inf, -inf, nan]

_UNARY = "abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad erf erfc erfinv exp exp2 expm1 floor frac lgamma"
_UNARY += " log log10 log1p log2 logit nan_to_num neg reciprocal relu round rsqrt sgn sigmoid sign sin sinc sinh sqrt"
_UNARY += " square tanh trunc"
_ACTIVATIONS = "celu elu gelu hardsigmoid hardswish leaky_relu logsigmoid mish relu6 selu silu softplus softsign"
_BINARY = "add atan2 copysign div fmod logaddexp logaddexp2 mul pow remainder sub xlogy"
FAMILIES = {
    "unary": [f"x.{name}()" for name in _UNARY.split()]
    + [f"x ** {power}" for power in (0, 0.5, -0.5, 1, -1, 2, -2, 3, 1.5)]
    + [
        "2 ** x",
        "0 ** x",
        "x + 0",
        "x - 0",
        "0 - x",
        "x * 0",
        "x * -1",
        "x / -3",
        "x.detach() // 2",
        "x % -2",
        "x.fmod(2)",
    ]
    + ["x.round(decimals=1)", "torch.special.entr(x)", "x.lerp(x * 2, 0.3)", "x.copysign(-0.0)"]
    + ["x.div(0.3, rounding_mode='trunc')", "x.div(0.3, rounding_mode='floor')", "x % 0.3", "x.fmod(0.3)", "x.angle()"],
    "activations": [f"F.{name}(x)" for name in _ACTIVATIONS.split()]
    + ["F.gelu(x, approximate='tanh')", "F.tanhshrink(x)", "F.prelu(x, x.new_full([1], 0.25))", "F.rrelu(x)"]
    + ["F.leaky_relu(x * 1, 0.1, True)", "F.elu(x.nan_to_num(), 0.3, True)", "F.celu(x, 0.3)", "F.softplus(x, 3, 0.9)"]
    + ["x.relu()", "x.clamp(min=0)", "x.clamp(max=0)", "x.clamp(-0.0, 1)", "x.clamp(-1, -0.0)", "F.threshold(x, 0, 0)"]
    + ["(x * 1000).nan_to_num()", "F.leaky_relu(x * 1e-4 * 1e-4) * 100"],
    "bounds": [
        text.format(bound)
        for bound in (0.1, 0.9, 0.7)
        for text in (
            "F.threshold(x, {}, 5)",
            "F.hardtanh(x, -{0}, {0})",
            "F.hardshrink(x, {})",
            "F.softshrink(x, {})",
            "F.softplus(x, 1, {})",
            "x.clamp(-{0}, {0})",
            "x.clamp_min({})",
            "x.clamp_max({})",
            "x.logit({} / 3)",
            "F.huber_loss(x, x.detach().new_zeros(x.shape), 'none', {})",
            "F.smooth_l1_loss(x, x.detach().new_zeros(x.shape), reduction='none', beta={})",
            "F.hinge_embedding_loss(x, -x.new_ones(x.shape), {}, reduction='none')",
        )
    ],
    "zeros": [
        "x.view(-1, 1).sum(1)",
        "x.view(-1, 1).mean(1)",
        "x.view(-1, 1).repeat(1, 2).sum(1)",
        "F.pad(x[:40], (0, 53)) + F.pad(x[40:], (40, 0))",
        "x + torch.zeros_like(x)",
        "-x + 0.0",
        "-(-x)",
        "x - x",
        "(x * 0.0).copysign(x * -0.0) + -0.0",
        "torch.where(x > 0, 0.0, -0.0) + x * 0",
        "x.ceil().frac()",
        "x.copysign(0.0) - x.copysign(-0.0)",
        "x.round().neg()",
        "x.abs().neg()",
        "(x * 1e-4).relu()",
    ],
    "binary": [f"x.{name}(y)" for name in _BINARY.split()]
    + ["x.div(y, rounding_mode='floor')", "x.div(y, rounding_mode='trunc')", "torch.special.xlog1py(x, y)"]
    + ["x.detach() // y.detach()"]
    + [
        "x.lerp(y, 0.3)",
        "x.lerp(y, 0.7)",
        "x.lerp(y, y)",
        "x.addcmul(x, y)",
        "x.addcdiv(x, y)",
        "x.detach().heaviside(y.detach())",
    ]
    + ["x.maximum(y)", "x.minimum(y)", "x.clamp(y)", "x.clamp(-y, y)"],
    "losses": [f"F.{name}_loss(x, y, reduction='none')" for name in ("mse", "l1", "huber", "smooth_l1")]
    + ["F.binary_cross_entropy_with_logits(x, y, reduction='none')", "F.kl_div(x, y, reduction='none')"]
    + ["F.binary_cross_entropy(x.nan_to_num().clamp(0.1, 0.9), y.nan_to_num().clamp(0, 1), reduction='none')"],
}
# Eager's zero is left by a rounding, or is the first or the second of two by its device and its place in a vector.
_EITHER_ZERO = ("logaddexp", "softshrink", "maximum", "minimum", "clamp(y", "clamp(-y")


def _operands(family, count, dtype, device, step):
    """Each expression has operands of its own, so that no gradients are added. A `step` of 2 leaves gaps in them."""
    second = SECOND if family in ("binary", "losses") else [0.0, 0.0, 0.0]
    pairs = torch.tensor(list(itertools.product(second, VALUES)), dtype=torch.float64).to(device, dtype)
    y, x = pairs.t()
    return [[side.repeat_interleave(step)[::step].requires_grad_() for side in (x, y)] for _ in range(count)]


def _outcomes(run, operands):
    """For each expression, its value and the gradients of its two operands."""
    results = run(operands)
    tracked = [result for result in results if result.requires_grad]
    leaves = [leaf for pair in operands for leaf in pair]
    gradients = torch.autograd.grad(tracked, leaves, [torch.full_like(r, 2) for r in tracked], allow_unused=True)
    return list(zip(results, gradients[::2], gradients[1::2], strict=True))


def _agrees(ours, theirs, signed):
    tolerance = max(8 * torch.finfo(ours.dtype).eps, 1e-5)
    close = ours.isclose(theirs, tolerance, tolerance, equal_nan=True)
    return close & ~(signed & (ours == 0) & (theirs == 0) & (ours.signbit() != theirs.signbit()))


def differences(family, dtype, executor, device, *, texts=None, nudge=0):
    """A line for each value or gradient that is not eager's.

    With a `nudge` of 1 or -1, x comes from a product in the same kernel, which eager rounds back to the bound.
    """
    texts = texts or FAMILIES[family]
    factor = 1 + nudge * torch.finfo(dtype).eps / 8

    def program(operands):
        return [
            eval(text, {"torch": torch, "F": F}, {"x": x * factor if nudge else x, "y": y})
            for text, (x, y) in zip(texts, operands, strict=True)
        ]

    operands, with_gaps = (_operands(family, len(texts), dtype, device, step) for step in (1, 2))
    with warnings.catch_warnings(action="ignore"):
        plan = explorer.capture(program, operands, backward=True).partition(explorer.Rules(single_op=True))
    got = _outcomes(plan.compile(executor, strict=True), operands)
    # On a CPU, eager's loops for vectors and for single elements differ at some of these values. Either is right.
    expected, also_right = _outcomes(program, operands), _outcomes(program, with_gaps)
    lines = []
    for text, (x, y), *outcomes in zip(texts, operands, got, expected, also_right, strict=True):
        for what, ours, theirs, other in zip(("", "d/dx ", "d/dy "), *outcomes, strict=True):
            if theirs is None:
                continue
            signed = not any(name in text for name in _EITHER_ZERO)
            wrong = ~(_agrees(ours, theirs, signed) | _agrees(ours, other, signed))
            if nudge:  # a product has no gaps, so eager's other loop did not run
                wrong &= ~x.isnan()
            places = dict.fromkeys(
                f"({x[at]:.3g}, {y[at]:.3g}): {ours[at]:.3g} for {theirs[at]:.3g}" for at in wrong.nonzero().flatten()
            )
            if places:
                lines.append(f"{what}{text} at {', '.join(list(places)[:4])}")
    return lines
