"""Cases in which nvFuser gave wrong values, and the check that would catch the next."""

import pytest
import torch
import torch.nn.functional as F
from comparing import compiled
from execute.faults import INTERLEAVED, assert_neighbours_are_spared

import explorer
from explorer.execute.tuning.checking import check_values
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


def test_a_difference_counts_if_there_is_no_room_to_ask_whether_it_is_rounding(monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("explorer.execute.tuning.checking._noise", run_out)
    x = torch.ones(16, 16)
    recipe = recipe_of(lambda x: (x * 2).softmax(-1), x)
    with pytest.raises(RuntimeError, match="other values than torch"):
        check_values(recipe, [x], lambda inputs: [run_in_torch(recipe, *inputs)[0].roll(1, 0)])


def test_repeats_in_another_order_are_caught_with_no_reduction():
    x = torch.ones(4, 16)
    recipe = recipe_of(INTERLEAVED["then a sine"], x)
    with pytest.raises(RuntimeError, match="other values than torch"):
        check_values(recipe, [x], lambda inputs: [inputs[0].repeat(1, 2).sin()])


@pytest.mark.parametrize("name", ["then a pad", "then a softmax", "twice", "beside a repeat", "beside a cat"])
def test_a_repeat_is_kept_where_it_is(name):
    definition = explorer.capture(INTERLEAVED[name], torch.randn(4, 7, 37)).partition().inspect(0).definition
    assert "fd.ops.set(fd.ops.reshape(" in definition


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


def positions_and_norm(x, table):
    positions = torch.arange(x.shape[1], device=x.device) + 1
    return positions, F.layer_norm(x + F.embedding(positions[None], table), x.shape[-1:])


def stored_and_summed(x, table):
    wave = table[1:, 0].sin()
    return wave, (x + wave[:, None]).sum(-1)


def stored_beside_a_sum(x, table):
    column = table[1:, 0]
    return column.sin(), (x + column[:, None]).sum(-1)


LACKING_THE_BATCH = [positions_and_norm, stored_and_summed, stored_beside_a_sum]


def batch_and_table(device):
    return torch.randn(4, 128, 64, device=device), torch.randn(129, 64, device=device)


@pytest.mark.parametrize("fn", LACKING_THE_BATCH)
def test_a_stored_value_that_lacks_a_kept_dimension_is_cut_from_the_reduction(fn):
    plan = explorer.capture(fn, *batch_and_table("cpu")).partition()
    assert "segment_set" in plan.inspect(0).definition


def scaled_rows_and_norm(x, scale):
    return scale.exp(), F.layer_norm(x * scale.exp()[..., None], x.shape[-1:])


def made_weight_and_norm(x, weight):
    return weight + 1, F.layer_norm(x, x.shape[-1:], weight + 1)


def unstored_positions(x, table):
    return F.layer_norm(x + table.sin(), x.shape[-1:])


@pytest.mark.parametrize(
    ("fn", "shape"), [(scaled_rows_and_norm, (16, 128)), (made_weight_and_norm, (64,)), (unstored_positions, (128, 64))]
)
def test_other_broadcasts_stay_in_the_kernel_that_reduces(fn, shape):
    plan = explorer.capture(fn, torch.randn(16, 128, 64), torch.randn(shape)).partition()
    assert "segment_set" not in plan.inspect(0).definition


@pytest.mark.gpu
@pytest.mark.parametrize("fn", LACKING_THE_BATCH)
def test_nothing_is_stored_past_an_output(fn):
    assert_neighbours_are_spared(fn, batch_and_table("cuda"))


@pytest.mark.parametrize("fn", [torch.log_softmax, torch.softmax, torch.logsumexp, torch.sum])
def test_a_sum_of_a_tensor_with_no_dimensions_squeezes_nothing(fn):
    plan = explorer.capture(lambda x: fn(x.sin(), 0), torch.tensor(1.0)).partition()
    assert "squeeze" not in plan.inspect(0).definition
