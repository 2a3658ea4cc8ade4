"""Each exercise's check takes the reader's answer and returns a sentence, or raises `Hint`.

The right answers are not written down here: a check captures and partitions, as the reader would.
"""

import math
import numbers
import warnings

import torch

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
    return f"One op in eager costs this much: {program.partition().diff(plan)}."


@_exercise
def speedup(answer, fn, x):
    traffic = explorer.capture(fn, x).partition().traffic()
    eager, fused = round(traffic.eager / x.nbytes), round(traffic.fused / x.nbytes)
    if math.isclose(_number(answer), eager / fused, abs_tol=0.1):
        return f"Eager makes {eager} passes, and the fused kernel makes {fused}."
    if answer == eager:
        raise Hint("That is the number of passes in eager. Divide it by the passes of the fused kernel.")
    if answer > eager / fused:
        raise Hint("Too high. A mean writes almost nothing, and `centred * centred` reads its operand once.")
    raise Hint("Too low. Count the write of every full-size result as well as each read.")


@_exercise
def only_nvprims(fn, original):
    x, y = _random(2, 24, 40)
    for inputs in (x, y), (x, x), (8 * x, 8 * y), (x[0, :7], y[0, :7]):
        _same_results(fn, original, *inputs)
    return _wholly_fused(explorer.capture(fn, x.clone(), y.clone()).partition(Rules(ops="nvprims")))


@_exercise
def one_partition(fn, original):
    x = _random(24, 40)
    for sample in x, 8 * _random(5, 3):
        _same_results(fn, original, sample)
    plan = explorer.capture(fn, x).partition(Rules(ops="nvprims"))
    count, eager = len(_forward(plan)["partitions"]), _eager_ops(plan)
    if count != 1 or len(eager) > 1:
        raise Hint(
            f"That gives {_partitions(count)}, with {', '.join(eager) or 'nothing'} in eager. "
            "A pointwise op gives the same values whether the rows are flipped before it or after it."
        )
    return f"It is one partition, with {plan.traffic()}."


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
        _same_results(fn, original, sample)
        _same_results(fn, original, -sample)
    try:
        plan = explorer.capture(fn, x).partition()
    except explorer.ExplorerError:
        raise Hint("Python still reads a tensor's value. Compute both sides, and choose with torch.where.") from None
    return f"It is one graph, of {len(_forward(plan)['ops'])} ops."


@_exercise
def real_rotary(fn, original):
    for shape, dtype in ((2, 8, 4, 16), torch.float32), ((1, 6, 3, 64), torch.bfloat16):
        x, angles = _random(*shape).to(dtype).transpose(1, 2), _random(shape[1], shape[3] // 2)
        inputs = x, angles.cos(), angles.sin()
        _same_results(fn, original, *inputs)
    return _wholly_fused(explorer.capture(fn, *inputs).partition())


@_exercise
def one_kernel_for_both(fn, original):
    for sample in _random(24, 40), 4 * _random(6, 6):
        _same_results(fn, original, sample)
    program = explorer.capture(fn, torch.empty(8192, 1024, device="meta"), gpu="H200")
    for fuser, make_plan in ("nvFuser", program.partition), ("Inductor", program.inductor):
        groups = make_plan().groups()
        if [group.kind for group in groups] != ["fused"]:
            steps = " | ".join(", ".join(group.ops) for group in groups)
            raise Hint(f"{fuser} runs it as {steps}. How many of the running totals does it use?")
    return f"nvFuser gets one partition, and Inductor makes one kernel, with {program.inductor().traffic()}."


@_exercise
def no_break(fn, original):
    for rows, kept in (24, 7), (24, 24), (5, 1), (5, 0):
        inputs = _random(rows, 10).requires_grad_(), torch.arange(rows) % 10, torch.arange(rows).flip(0) < kept
        _same_results(fn, original, *inputs, case=f"With {kept} of {rows} rows kept, its")
    with warnings.catch_warnings(action="ignore", category=explorer.ExplorerWarning):
        breaks = explorer.record(fn, *inputs).breaks
    if breaks:
        raise Hint(f"There is still a graph break, at {breaks[0].source}. {breaks[0].reason}")
    return "It has the same values and gradients, and no graph break."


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


def _same_results(fn, original, *inputs, case="Its"):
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
    _close(result, expected, f"{case} results differ from those of {original.__name__}.")
    if expected.requires_grad:
        if not result.requires_grad:
            raise Hint(f"{case} result has no gradient, so nothing could be trained on it.")
        [found], [wanted] = (torch.autograd.grad(each, inputs[0]) for each in (result, expected))
        cause = " Backward goes through both sides of a torch.where." * bool(found.isnan().any())
        _close(found, wanted, f"{case} result is right, but its gradient is not.{cause}")


def _close(result, expected, hint):
    is_half = expected.dtype == torch.bfloat16
    try:
        torch.testing.assert_close(result, expected, rtol=2e-2 if is_half else 1e-4, atol=2e-2 if is_half else 1e-5)
    except AssertionError as error:
        raise Hint(f"{hint} {' '.join(str(error).split())}") from None


def _partitions(count):
    return f"{count} partition{'s' * (count != 1)}"


def _wholly_fused(plan):
    eager = [op for op in _forward(plan)["ops"] if not op["partitions"]]
    if eager:  # the least supported op is the likely cause of the others
        raise Hint(min(eager, key=lambda op: ("none", "nvfuser", "nvprims").index(op["support"]))["reason"])
    return f"Every op is fused, with {plan.traffic()}."


def _forward(plan):
    return plan.to_dict()["graphs"]["forward"]


def _eager_ops(plan):
    return [op["name"] for op in _forward(plan)["ops"] if not op["partitions"]]
