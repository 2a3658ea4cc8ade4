"""Values and gradients at a bound, a kink, a pole or a signed zero."""

import pytest
import torch
from edges import FAMILIES, differences

import explorer
from explorer.execute.algebra import simplified
from explorer.primitives.table import run_in_torch


def _build_simplified(recipe, inputs, options):
    recipe = simplified(recipe)
    return explorer.Kernel(lambda tensors: run_in_torch(recipe, *tensors))


# What nvFuser and Inductor are given, with no compiler to wait for.
SIMPLIFIED = explorer.Executor("simplified", _build_simplified)
# For a GPU, whose kernels round other bounds than a CPU's.
ON_A_GPU = ["F.threshold(x, 0.1, 5)", "F.hardtanh(x, -0.9, 0.9)", "F.hardshrink(x, 0.1)", "F.softshrink(x, 0.1)"]
ON_A_GPU += ["F.relu6(x)", "x.relu()", "x.clamp(-0.9, 0.9)", "x.ceil().frac()", "-x", "x + 0", "x.view(-1, 1).sum(1)"]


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
@pytest.mark.parametrize("family", FAMILIES)
def test_inductor_follows_eager(family):
    assert differences(family, torch.bfloat16, "inductor", "cpu") == []


@pytest.mark.gpu
@pytest.mark.parametrize("executor", ["aten", "inductor", "nvfuser"])
@pytest.mark.parametrize("nudge", [0, -1])
def test_a_gpu_follows_its_own_eager(executor, nudge):
    assert differences("bounds", torch.bfloat16, executor, "cuda", texts=ON_A_GPU, nudge=nudge) == []
