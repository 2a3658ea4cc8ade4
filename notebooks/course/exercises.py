"""Each exercise's check takes the reader's answer and returns a sentence, or raises `Hint`.

The right answers are not written down here: a check captures and partitions, as the reader would.
"""

import math
import numbers
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import explorer
from explorer import Rules

_CHECKS = {}


class Hint(Exception):
    """The answer is wrong, and this says where to look."""


def check(name, answer, *given):
    """Prints "Right", a hint, or that there is no answer yet. `given` is what the exercise is about."""
    try:
        if answer is ...:
            raise NotImplementedError
        print("✓ Right.", _CHECKS[name](answer, *given))
    except NotImplementedError:
        print("Not answered yet. Fill in your answer, and run this cell again.")
    except (Hint, explorer.ExplorerError) as hint:
        print("✗ Not yet.", hint)


def is_right(name: str, answer: object, *given: object) -> bool:
    """Whether `check` would say "Right". It prints nothing."""
    try:
        return answer is not ... and bool(_CHECKS[name](answer, *given))
    except (NotImplementedError, Hint, explorer.ExplorerError):
        return False


def _exercise(function):
    _CHECKS[function.__name__] = function
    return function


@_exercise
def two_partitions(rules, program):
    plan = program.partition(_rules(rules))
    count, eager = len(_forward(plan)["partitions"]), _eager_ops(plan)
    if not eager:
        raise Hint('Every op is still fused. Name one to keep out: explorer.Rules(eager=["its name"]).')
    if count != 2:
        raise Hint(f"That gives {_partitions(count)}. Pick an op with several ops on each side of it.")
    if len(eager) > 1:
        raise Hint(f"That leaves {', '.join(eager)} in eager. One op is enough, if it is further from the ends.")
    if eager == ["tanh"]:
        raise Hint("That is the op that you tried above. Find one whose cut moves more bytes than that of tanh.")
    if plan.traffic().fused <= program.partition(Rules(eager=["tanh"])).traffic().fused:
        raise Hint(
            "That gives two partitions, but no more traffic than keeping tanh eager. "
            "Each partition that uses x has to read it, and so does an eager op."
        )
    return f"The cut makes x be read three times. One op in eager costs this much: {program.partition().diff(plan)}."


@_exercise
def speedup(answer, fn, x, *small):
    traffic = explorer.capture(fn, x, *small).partition().traffic()
    eager, fused = round(traffic.eager / x.nbytes), round(traffic.fused / x.nbytes)
    if math.isclose(_number(answer), eager / fused, abs_tol=0.1):
        return f"Eager makes {eager} passes, and the fused kernel makes {fused}."
    if answer == eager:
        raise Hint("That is the number of passes in eager. Divide it by the passes of the fused kernel.")
    if answer > eager / fused:
        raise Hint("Too high. A mean writes almost nothing, and `centred * centred` reads its operand once.")
    raise Hint("Too low. Count the write of every full-size result as well as each read, to the end of the last line.")


@_exercise
def only_nvprims(fn, original):
    x, y = _random(2, 24, 40)
    for inputs in (x, y), (x, x), (8 * x, 8 * y), (x[0, :7], y[0, :7]):
        _same_results(fn, original, *inputs, diagnose=_wrong_operand)
    plan = explorer.capture(fn, x.clone(), y.clone()).partition(Rules(ops="nvprims"))
    return _wholly_fused(plan, " This exercise has only nvprims, which can do arithmetic, compare and select.")


def _wrong_operand(result: Tensor, expected: Tensor, original: Callable, x: Tensor, y: Tensor) -> str:
    if torch.equal(x, y):
        return "They differ where x equals y. Does your formula count a tie once?"
    if _agree(result, F.silu(torch.minimum(x, y))).all():
        return "Yours takes the smaller of x and y."
    if _agree(result, torch.maximum(x, y)).all():
        return "Yours finds the larger of x and y, but leaves out the SiLU."
    if _agree(result, torch.maximum(F.silu(x), F.silu(y))).all():
        return "SiLU dips below zero, so the larger SiLU is not always that of the larger input. Choose first."
    at = _first_difference(result, expected)
    return f"With x = {x[at]:.4g} and y = {y[at]:.4g}, it should be the SiLU of the larger one."


@_exercise
def one_partition(fn, original):
    x = _random(24, 40)
    for sample in x, 8 * _random(5, 3):
        _same_results(fn, original, sample, diagnose=_wrong_flip)
    plan = explorer.capture(fn, x).partition(Rules(ops="nvprims"))
    count, eager = len(_forward(plan)["partitions"]), _eager_ops(plan)
    if count != 1 or len(eager) > 1:
        raise Hint(
            f"That gives {_partitions(count)}, with {', '.join(eager) or 'nothing'} in eager. "
            "A pointwise op gives the same values whether the rows are flipped before it or after it."
        )
    return f"It is one partition, with {plan.traffic()}."


def _wrong_flip(result: Tensor, expected: Tensor, original: Callable, x: Tensor) -> str:
    if _agree(result.flip(0), expected).all():
        return "The values are right, but the rows are in the order of x. They still have to be flipped, once."
    if _same_values(result, expected):
        return "The values are right, but in the wrong places. Only the rows are flipped: dimension 0."
    return "Move only the flip, and keep the four other ops in their order."


@_exercise
def only_the_add(rules, program):
    ops = {op["name"]: op for op in _forward(program.partition(_rules(rules)))["ops"]}
    if not ops["add"]["partitions"]:
        raise Hint(ops["add"]["reason"])  # `why` would add the rules that fuse it
    if ops["sin"]["partitions"]:
        raise Hint("sin is fused too. Use a rule that tells the two apart: only one of them has a view beside it.")
    is_together = ops["t"]["partitions"] == ops["add"]["partitions"]
    how = "with its transpose" if is_together else "alone, and reads the view that eager makes"
    return f"The add is compiled {how}, and sin keeps eager's cheaper launch."


@_exercise
def kept_tensors(answer, fn, x):
    saved = explorer.capture(fn, x, backward=True, recompute=False).partition().saved()
    kept = [tensor.name for tensor in saved if not tensor.is_input]
    if _number(answer) == len(kept):
        return f"It keeps {' and '.join(kept)}."
    if answer > len(kept):
        raise Hint("Too many. Views of x cost nothing, and a result is kept only if a gradient formula reads it.")
    raise Hint("Too few. The gradient of a product needs both factors, and that of tanh needs its result.")


@_exercise
def one_graph(fn, original):
    x = _random(24, 40)
    outlier, two_large = torch.tensor([[-50.0, 0.9, 0.9, 0.9]]), torch.tensor([[-3.0, 0.1, -3.0], [0.1, 0.1, 0.1]])
    # The sum's sign is not that of each element, of each row, of x's own sum, or of most elements.
    for sample in x + 0.1, x.abs(), outlier, two_large, torch.zeros(2, 3):
        _same_results(fn, original, sample, diagnose=_wrong_side)
        _same_results(fn, original, -sample, diagnose=_wrong_side)
    try:
        plan = explorer.capture(fn, x).partition()
    except explorer.ExplorerError:
        raise Hint("Python still reads a tensor's value. Compute both sides, and choose with torch.where.") from None
    return f"It is one graph, of {len(_forward(plan)['ops'])} ops."


def _wrong_side(result: Tensor, expected: Tensor, original: Callable, x: Tensor) -> str:
    y = x.tanh() * 2
    first, second = _agree(result, y.exp() + 1), _agree(result, y.sin() - 1)
    if not (first | second).all():
        return "Yours is neither side of the `if` there. Compute y and both sides just as branchy does."
    if first.any() and second.any():
        return (
            "Yours takes one side for some elements, and the other for the rest. "
            "branchy chooses once for the whole tensor, so the condition has to be a single value."
        )
    taken = "y.exp() + 1" if first.all() else "y.sin() - 1"
    return f"Here y.sum() is {y.sum():.4g}, and yours takes the side {taken}. Is your condition that of branchy?"


@_exercise
def real_rotary(fn, original):
    for shape, dtype in ((2, 8, 4, 16), torch.float32), ((1, 6, 3, 64), torch.bfloat16):
        x, angles = _random(*shape).to(dtype).transpose(1, 2), _random(shape[1], shape[3] // 2)
        inputs = x, angles.cos(), angles.sin()
        _same_results(fn, original, *inputs, diagnose=_wrong_rotation)
    return _wholly_fused(explorer.capture(fn, *inputs).partition())


def _wrong_rotation(result: Tensor, expected: Tensor, original: Callable, x: Tensor, cos: Tensor, sin: Tensor) -> str:
    if _agree(result, original(x, cos, -sin)).all():
        return "Yours turns each pair the other way. Check the sign of both terms with sin."
    if _same_values(result, expected):
        return "The values are right, but in the wrong places. The two results of a pair go back side by side."
    for right, wrong, start in ("first", "second", 0), ("second", "first", 1):
        if _agree(result, expected)[..., start::2].all():
            return f"The {right} of each pair is right, so check the formula of the {wrong}."
    return "A pair is two neighbours, such as x[..., 0] and x[..., 1], and not one element from each half."


@_exercise
def one_kernel_for_both(fn, original):
    for sample in _random(24, 40), 4 * _random(6, 6):
        _same_results(fn, original, sample, diagnose=_wrong_total)
    program = explorer.capture(fn, torch.empty(8192, 1024, device="meta"), gpu="H100")
    for fuser, make_plan in ("nvFuser", program.partition), ("Inductor", program.inductor):
        groups = make_plan().groups()
        if [group.kind for group in groups] != ["fused"]:
            steps = " | ".join(", ".join(group.ops) for group in groups)
            raise Hint(f"{fuser} runs it as {steps}. How many of the running totals does it use?")
    return f"nvFuser gets one partition, and Inductor makes one kernel, with {program.inductor().traffic()}."


def _wrong_total(result: Tensor, expected: Tensor, original: Callable, x: Tensor) -> str:
    totals = result.sum(-1)
    if _agree(totals, torch.ones_like(totals)).all():
        return "Your rows add up to 1, as they should, but they are not shares of x.sigmoid()."
    worst = totals[(totals - 1).abs().argmax()]
    return f"Each row should add up to 1, and one of yours adds up to {worst:.4g}. What is each row divided by?"


@_exercise
def no_break(fn, original):
    for rows, kept in (24, 7), (24, 24), (5, 1), (5, 0):
        inputs = _random(rows, 10).requires_grad_(), torch.arange(rows) % 10, torch.arange(rows).flip(0) < kept
        _same_results(fn, original, *inputs, case=f"With {kept} of {rows} rows kept, its", diagnose=_wrong_mean)
    with warnings.catch_warnings(action="ignore", category=explorer.ExplorerWarning):
        breaks = explorer.record(fn, *inputs).breaks
    if breaks:
        raise Hint(f"There is still a graph break, at {breaks[0].source}. {breaks[0].reason}")
    return "It has the same values and gradients, and no graph break."


def _wrong_mean(
    result: Tensor, expected: Tensor, original: Callable, logits: Tensor, labels: Tensor, keep: Tensor
) -> str:
    if not keep.any():
        return "There is nothing to average then, and the loss is 0. Make sure that you never divide by 0."
    if _agree(result, expected * keep.sum() / len(keep)):
        return "Yours divides by the number of all rows, and not of those that are kept."
    if _agree(result, expected * keep.sum()):
        return "Yours is the sum over the kept rows, and not their mean."
    return "It should be the sum of the kept rows' losses, over exactly the number of those rows."


def _rules(answer):
    if not isinstance(answer, Rules):
        raise Hint(f"The answer is an explorer.Rules(...), not {type(answer).__name__}.")
    return answer


def _number(answer):
    if isinstance(answer, bool) or not isinstance(answer, numbers.Real):
        raise Hint(f"The answer is a number, not {type(answer).__name__}.")
    if not math.isfinite(answer):
        raise Hint(f"The answer is a finite number, not {answer}.")
    return answer


def _random(*shape):
    """The same on every try, so that a verdict never depends on luck."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _same_results(fn, original, *inputs, diagnose, case="Its"):
    """Raises a hint unless `fn` does what `original` does.

    For wrong values, `diagnose(result, expected, original, *inputs)` names the likely mistake.
    """
    if not callable(fn):
        raise Hint(f"The answer is a function, not {type(fn).__name__}.")
    given = [tensor.clone() for tensor in inputs]
    try:
        result = fn(*given)
    except NotImplementedError:
        raise
    except Exception as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
        raise Hint(f"Given tensors of shape {shapes}, your function raised {type(error).__name__}: {error}") from None
    if not isinstance(result, torch.Tensor):
        raise Hint(f"Your function returns {type(result).__name__}, and should return a tensor.")
    if not all(map(torch.equal, given, inputs)):
        raise Hint(f"Your function changes its input, and {original.__name__} does not.")
    expected = original(*inputs)
    differ = f"{case} results differ from those of {original.__name__}"
    if result.shape != expected.shape:
        raise Hint(f"{differ}: the shape is {list(result.shape)}, and should be {list(expected.shape)}.")
    if result.dtype != expected.dtype:
        raise Hint(f"{differ}: the dtype is {result.dtype}, and should be {expected.dtype}. Cast it with .to(...).")
    if result.device != expected.device:
        raise Hint(f"{differ}: it is on {result.device}, and should be on {expected.device}, as its inputs are.")
    if not _agree(result, expected).all():
        with torch.no_grad():
            raise Hint(f"{differ}: {_example(result, expected)}. {diagnose(result, expected, original, *inputs)}")
    if expected.requires_grad:
        if not result.requires_grad:
            raise Hint(f"{case} result has no gradient, so nothing could be trained on it.")
        [found], [wanted] = (torch.autograd.grad(each, inputs[0]) for each in (result, expected))
        if not _agree(found, wanted).all():
            is_nan = found.isnan().any()
            cause = "Backward goes through both sides of a torch.where." if is_nan else "Is a part of it detached?"
            raise Hint(f"{case} result is right, but its gradient is not: {_example(found, wanted)}. {cause}")


def _agree(result: Tensor, expected: Tensor) -> Tensor:
    """For each element, whether the two are equal but for rounding."""
    rtol, atol = (2e-2, 2e-2) if expected.dtype == torch.bfloat16 else (1e-4, 1e-5)
    return torch.isclose(result, expected, rtol=rtol, atol=atol)


def _same_values(result: Tensor, expected: Tensor) -> bool:
    """Whether they agree in some order."""
    return bool(_agree(result.flatten().sort().values, expected.flatten().sort().values).all())


def _first_difference(result: Tensor, expected: Tensor) -> tuple[int, ...]:
    return tuple((~_agree(result, expected)).nonzero()[0].tolist())


def _example(result: Tensor, expected: Tensor) -> str:
    at = _first_difference(result, expected)
    place = f"at {list(at)} " if at else ""
    return f"{place}it gives {result[at].item():.5g} in place of {expected[at].item():.5g}"


def _partitions(count):
    return f"{count} partition{'s' * (count != 1)}"


def _wholly_fused(plan, advice=""):
    eager = [op for op in _forward(plan)["ops"] if not op["partitions"]]
    if eager:  # the least supported op is the likely cause of the others
        raise Hint(min(eager, key=lambda op: ("none", "nvfuser", "nvprims").index(op["support"]))["reason"] + advice)
    return f"Every op is fused, with {plan.traffic()}."


def _forward(plan):
    return plan.to_dict()["graphs"]["forward"]


def _eager_ops(plan):
    return [op["name"] for op in _forward(plan)["ops"] if not op["partitions"]]
