"""Random programs of a model's steps and sizes, and programs that once corrupted memory, on nvFuser."""

import pytest
import torch
import torch.nn.functional as F
from comparing import compiled, relative_error
from execute.blocks import Block
from execute.faults import INTERLEAVED, ONE_ENTRY, STORED_PAST_THE_END, assert_neighbours_are_spared, joined_slices

from explorer import Rules
from explorer.execute.building import compiled_partition
from explorer.execute.nvfuser import executor, source
from explorer.execute.tuning import race as tuning

pytestmark = pytest.mark.gpu
ONCE_FAILED = [70, 79, 122, 139, 159, 167, 173, 246, 515]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        count = metafunc.config.getoption("--blocks")
        metafunc.parametrize("seed", range(count) if count else [*ONCE_FAILED, *range(1000, 1012)])


def test_results_are_nearly_as_close_to_float64_as_eagers(seed):
    block = Block(seed, "cuda")
    arenas = [arena.clone() for arena in block.arenas]
    exact, eager = block.results(block.fn, torch.float64), block.results(block.fn)
    fused = compiled(block.fn, *block.leaves(), block.ids, executor="nvfuser", backward=True, strict=True)
    for _ in range(3):  # later calls take another path to their kernels
        for ours, theirs, wanted in zip(block.results(fused), eager, exact, strict=True):
            assert ours.dtype == theirs.dtype
            allowed = 4 * relative_error(theirs, wanted) + (1e-4 if block.dtype == torch.float32 else 2e-2)
            if not wanted.any():  # terms that cancel leave float32's rounding, and zero has no relative error
                assert ours.abs().max() <= 4 * theirs.abs().max() + 1e-4, block.source
            elif relative_error(theirs, wanted) < 0.05:  # which it is not where eager overflows to NaN
                assert relative_error(ours, wanted) <= allowed, block.source
    assert all(map(torch.equal, block.arenas, arenas))


@pytest.mark.parametrize("is_guarded", [True, False], ids=["as shipped", "with only the proof"])
@pytest.mark.parametrize("name", STORED_PAST_THE_END)
def test_nothing_is_stored_past_an_output(name, is_guarded, monkeypatch):
    if not is_guarded:
        monkeypatch.setattr(source, "could_misplace_writes", lambda recipe, step: False)
    fn, make = STORED_PAST_THE_END[name]
    assert_neighbours_are_spared(fn, make("cuda"), fast_math=is_guarded)  # so that the two share no kernel


@pytest.mark.parametrize("offset", [0, 1])
def test_vectors_in_local_memory_are_aligned(offset):
    x = torch.randn(32 + offset, device="cuda")[offset:]
    torch.testing.assert_close(compiled(joined_slices, x, executor="nvfuser", strict=True)(x), joined_slices(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", INTERLEAVED)
def test_repeats_keep_their_order_with_no_check_of_values(name, dtype, monkeypatch):
    for module in (executor, compiled_partition):
        monkeypatch.setattr(module, "check_values", lambda *_: None)
    fn, x = INTERLEAVED[name], torch.randn(4, 7, 37, device="cuda").to(dtype)
    assert relative_error(compiled(fn, x, executor="nvfuser", strict=True)(x), fn(x)) < 1e-2


def normed_heads(x):
    x = F.rms_norm(x.unflatten(-1, (2, -1)).transpose(1, 2), (32,)).transpose(1, 2).flatten(2)
    return F.instance_norm((x.softmax(1) * 49).mT).mT.mean(1)


def normed_channels(x):
    return F.group_norm(F.layer_norm(x.transpose(0, 1), (64,)).permute(1, 2, 0), 2).flatten(1).cumsum(1)


@pytest.mark.parametrize("fn", [normed_heads, normed_channels])
def test_later_views_work_when_eager_wins_a_race(fn, monkeypatch):
    monkeypatch.setattr(tuning.Contest, "winner", lambda self, eager: (None, "Left eager."))
    x = torch.randn(8, 49, 64, device="cuda", requires_grad=True)
    fused = compiled(fn, x, executor="nvfuser", backward=True, tune=True, strict=True)
    got, expected = fused(x), fn(x)
    weights = torch.randn_like(expected)
    gradients = (torch.autograd.grad(result, x, weights) for result in (got, expected))
    assert {partition.status for partition in fused.partitions} <= {"eager", "waiting"}
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ONE_ENTRY)
def test_a_slice_of_one_entry_starts_where_it_should_with_no_check_of_values(name, monkeypatch):
    monkeypatch.setattr(executor, "check_values", lambda *_: None)
    monkeypatch.setattr(compiled_partition, "check_values", lambda *_: None)
    for width in range(7, 13):  # the fault comes and goes from one compilation to the next
        fn, x = ONE_ENTRY[name], torch.randn(13, 11, width, device="cuda")
        fused = compiled(fn, x, executor="nvfuser", rules=Rules(single_op=True), strict=True)
        torch.testing.assert_close(fused(x), fn(x))
