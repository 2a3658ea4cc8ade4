"""Each exercise's check takes the reader's answer and returns a sentence, or raises `Hint`.

The right answers are not written down here: a check captures and partitions, as the reader would.
"""

import math
import numbers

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
        raise Hint('Every op is still fused. Name one to keep out: Rules(eager=["its name"]).')
    if count != 2:
        raise Hint(f"That gives {count} partition{'s' * (count != 1)}. Pick an op with several ops on each side of it.")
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
    inputs = torch.randn(2, 64, 64).unbind()
    _same_results(fn, original, *inputs)
    return _wholly_fused(explorer.capture(fn, *inputs).partition(Rules(ops="nvprims")))


@_exercise
def one_partition(fn, original):
    x = torch.randn(64, 64)
    _same_results(fn, original, x)
    plan = explorer.capture(fn, x).partition(Rules(ops="nvprims"))
    count, eager = len(_forward(plan)["partitions"]), _eager_ops(plan)
    if count != 1 or len(eager) > 1:
        raise Hint(
            f"That gives {count} partition{'s' * (count != 1)}, with {', '.join(eager)} in eager. "
            "A pointwise op gives the same values whether the rows are flipped before it or after it."
        )
    return f"It is one partition, with {plan.traffic()}."


@_exercise
def only_the_add(rules, program):
    eager = _eager_ops(program.partition(_rules(rules)))
    if "add" in eager:
        raise Hint(f"{program.partition(rules).why('add')}")
    if "sin" not in eager:
        raise Hint("sin is fused too. Use a rule that tells the two apart: only one of them has a view beside it.")
    return "The add is fused with its transpose, and sin keeps eager's cheaper launch."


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
    x = torch.rand(64, 64)
    for sample in x, -x:
        _same_results(fn, original, sample)
    try:
        plan = explorer.capture(fn, x).partition()
    except explorer.ExplorerError:
        raise Hint("Python still reads a tensor's value. Compute both sides, and choose with torch.where.") from None
    return f"It is one graph, of {len(_forward(plan)['ops'])} ops."


@_exercise
def real_rotary(fn, original):
    x, angles = torch.randn(2, 4, 8, 16), torch.randn(8, 8)
    inputs = x, angles.cos(), angles.sin()
    _same_results(fn, original, *inputs)
    return _wholly_fused(explorer.capture(fn, *inputs).partition())


def _rules(answer):
    if not isinstance(answer, Rules):
        raise Hint(f"The answer is a Rules(...), not {type(answer).__name__}.")
    return answer


def _number(answer):
    if not isinstance(answer, numbers.Real):
        raise Hint(f"The answer is a number, not {type(answer).__name__}.")
    return answer


def _same_results(fn, original, *inputs):
    if not callable(fn):
        raise Hint(f"The answer is a function, not {type(fn).__name__}.")
    try:
        result = fn(*(tensor.clone() for tensor in inputs))
    except NotImplementedError:
        raise
    except Exception as error:
        raise Hint(f"Your function raised {type(error).__name__}: {error}") from None
    if not isinstance(result, torch.Tensor):
        raise Hint(f"Your function returns {type(result).__name__}, and should return a tensor.")
    try:
        torch.testing.assert_close(result, original(*inputs), rtol=1e-4, atol=1e-5)
    except AssertionError as error:
        raise Hint(f"Its results differ from those of {original.__name__}. {' '.join(str(error).split())}") from None


def _wholly_fused(plan):
    eager = [op for op in _forward(plan)["ops"] if not op["partitions"]]
    if eager:  # the least supported op is the likely cause of the others
        raise Hint(min(eager, key=lambda op: ("none", "nvfuser", "nvprims").index(op["support"]))["reason"])
    return f"Every op is fused, with {plan.traffic()}."


def _forward(plan):
    return plan.to_dict()["graphs"]["forward"]


def _eager_ops(plan):
    return [op["name"] for op in _forward(plan)["ops"] if not op["partitions"]]
