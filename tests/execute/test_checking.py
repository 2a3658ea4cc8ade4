"""Cases in which nvFuser gave wrong values, and the check that would catch the next."""

import pytest
import torch
import torch.nn.functional as F
from comparing import compiled

import explorer
from explorer.execute.checking import check_values
from explorer.primitives.table import run_in_torch


def recipe_of(fn, *inputs):
    return explorer.capture(fn, *inputs).partition().inspect(0).recipe


def test_misplaced_values_are_caught_even_where_the_inputs_are_all_alike():
    x = torch.ones(16, 16)
    recipe = recipe_of(lambda x: (x * 2).softmax(-1), x)
    check_values(recipe, [x], lambda inputs: run_in_torch(recipe, *inputs))
    with pytest.raises(RuntimeError, match="other values than torch"):
        check_values(recipe, [x], lambda inputs: [run_in_torch(recipe, *inputs)[0].roll(1, 0)])


def test_a_result_that_is_only_rounding_error_may_differ():
    x = torch.ones(64, 96)
    recipe, calls = recipe_of(lambda x: F.layer_norm(x, (96,)).mean(-1), x), []
    state = torch.get_rng_state()
    check_values(recipe, [x], lambda inputs: calls.append(1) or [-run_in_torch(recipe, *inputs)[0]])
    assert calls
    assert torch.equal(state, torch.get_rng_state())


def shared_angles(k, angles):
    table = angles.mT.cos()
    normed = k * k.square().mean(-1, keepdim=True).rsqrt()
    return table, normed.transpose(1, 2) * table[:, None]


def pooled_gradient(g, x):
    spread = F.layer_norm(g, (768,))[:, :, None, None].expand(2, 768, 7, 7) / 49
    last = spread.permute(0, 2, 3, 1)
    return spread, last * x[0, 0, 0], (last * x).sum((0, 1, 2)), (g * g).sum(0)


CASES = {
    "a broadcast value that is stored too": (shared_angles, (2, 8, 2, 8), (1, 8, 8)),
    "a repeated value that is transposed": (pooled_gradient, (2, 768), (2, 7, 7, 768)),
}


@pytest.mark.parametrize(("name", "guard"), list(zip(CASES, ("segment_set", "fd.ops.full"), strict=True)))
def test_the_definition_is_written_round_the_fault(name, guard):
    fn, *shapes = CASES[name]
    assert guard in explorer.capture(fn, *map(torch.randn, shapes)).partition().inspect(0).definition


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_values_on_nvfuser(name):
    fn, *shapes = CASES[name]
    inputs = [torch.randn(shape, device="cuda") for shape in shapes]
    fused = compiled(fn, *inputs, executor="nvfuser", strict=True)
    torch.testing.assert_close(fused(*inputs), fn(*inputs), rtol=1e-4, atol=1e-4)
