"""Values and gradients at a bound, a kink, a pole or a signed zero."""

import pytest
import torch
import torch.nn.functional as F
from edges import FAMILIES, differences

import explorer
from explorer.execute.nvfuser.repro import moved
from explorer.execute.recipes.algebra import simplified
from explorer.primitives.table import run_in_torch


def _build_simplified(recipe, inputs, options):
    recipe = simplified(recipe)
    return explorer.Kernel(lambda tensors: run_in_torch(recipe, *tensors))


# What nvFuser and Inductor are given, with no compiler to wait for.
SIMPLIFIED = explorer.Executor("simplified", _build_simplified)
# For the executors that take seconds for each expression.
FEW = ["F.threshold(x, 0.1, 5)", "F.hardtanh(x, -0.9, 0.9)", "F.hardshrink(x, 0.1)", "F.softshrink(x, 0.1)"]
FEW += ["F.relu6(x)", "x.relu()", "x.clamp(-0.9, 0.9)", "x.ceil().frac()", "-x", "x + 0", "x.view(-1, 1).sum(1)"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *(pytest.param(each, marks=pytest.mark.slow) for each in (torch.float16, torch.float32))]
)
def test_values_and_gradients_follow_eager(family, dtype):
    assert differences(family, dtype, SIMPLIFIED, "cpu") == []


@pytest.mark.parametrize("nudge", [1, pytest.param(-1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("activations", torch.float16), pytest.param("bounds", torch.bfloat16, marks=pytest.mark.slow)],
)
def test_a_computed_operand_is_rounded_before_it_meets_a_bound(family, dtype, nudge):
    assert differences(family, dtype, SIMPLIFIED, "cpu", nudge=nudge) == []


@pytest.mark.slow
def test_inductor_follows_eager():
    assert differences("bounds", torch.bfloat16, "inductor", "cpu", texts=FEW) == []


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (torch.relu, [0.0, 0.0, 0.0, 0.1, 7.0]),
        (F.relu6, [0.0, 0.0, 0.0, 0.1, 6.0]),
        (lambda x: x.clamp(-0.5, -0.0), [-0.5, -0.0, -0.0, -0.0, -0.0]),
        (lambda x: F.threshold(x, 0.1, 5), [5.0, 5.0, 5.0, 5.0, 7.0]),
        (lambda x: torch.ops.aten.threshold_backward(x, x, 0.1), [0.0, 0.0, 0.0, 0.0, 7.0]),
    ],
)
def test_a_plan_for_a_card_has_the_cards_bounds_and_zeros(fn, expected):
    x = torch.tensor([-1, -0.0, 0.0, 0.1, 7], dtype=torch.bfloat16)
    recipe = explorer.capture(fn, x, gpu="H100").partition().inspect(0).recipe
    [got] = run_in_torch(moved(recipe, x.device), x)
    assert repr(got.tolist()) == repr(torch.tensor(expected, dtype=x.dtype).tolist())


@pytest.mark.gpu
@pytest.mark.parametrize("executor", ["aten", "inductor", "nvfuser"])
@pytest.mark.parametrize("nudge", [0, -1])
def test_a_gpu_follows_its_own_eager(executor, nudge):
    assert differences("bounds", torch.bfloat16, executor, "cuda", texts=FEW, nudge=nudge) == []
