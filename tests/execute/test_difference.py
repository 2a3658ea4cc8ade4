"""The one comparison of numbers, and the bar that each of its callers sets."""

from math import inf, nan

import pytest
import torch

from explorer.execute import difference
from explorer.execute.difference import count_far, gap
from explorer.execute.tuning.checking import _is_near
from explorer.execute.tuning.race import _agree

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64])
def test_nan_and_infinity_match_only_their_like(dtype):
    expected = torch.tensor([nan, inf, -inf, 3, 4], dtype=dtype)
    assert gap(expected.clone(), expected) == (0, 5)
    assert count_far(expected.clone(), expected) == 0
    moved = expected[[1, 2, 3, 0, 4]]
    assert gap(moved, expected).distance == inf
    assert count_far(moved, expected, atol=1e4, rtol=1) == 4


@pytest.mark.parametrize("pair", [(True, False), (2**60, 2**60 + 1)])
def test_integers_and_bools_get_no_tolerance(pair):
    actual, expected = torch.tensor([pair[0], pair[1]]), torch.tensor([pair[1], pair[1]])
    assert count_far(actual, expected, atol=9, rtol=9) == 1
    assert gap(actual, expected).relative == 0.5


def test_a_norm_does_not_overflow_half_precision():
    expected = torch.full((4,), 60_000, dtype=torch.float16)
    assert gap(-expected, expected) == (240_000, 120_000)


def test_every_chunk_counts_and_elements_pair_up_whatever_the_strides(monkeypatch):
    monkeypatch.setattr(difference, "_CHUNK", 4)
    expected = torch.arange(15.0).view(3, 5)
    actual = expected.T.contiguous().T
    actual[0, 1] += 3
    actual[-1, -1] += 4
    assert gap(actual, expected).distance == 5
    assert [count_far(actual, expected, atol=atol) for atol in (2, 3, 4)] == [2, 1, 0]
    assert count_far(actual, expected, rtol=0.5) == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("wrong", [1.12, nan, inf])
def test_a_new_kernel_is_wrong_once_one_element_in_twenty_is_a_tenth_off(dtype, wrong):
    expected, got = torch.ones(100, dtype=dtype), torch.full((100,), 1.09, dtype=dtype)
    got[:4] = wrong
    assert _is_near(got, expected)
    got[4] = wrong
    assert not _is_near(got, expected)


@pytest.mark.parametrize(
    ("dtype", "allowed"),
    [
        (torch.float8_e4m3fn, 0.5),
        (torch.float16, 2**-8),
        (torch.bfloat16, 2**-5),
        (torch.float32, 1e-5),
        (torch.float64, 2**-50),
    ],
)
def test_a_tuned_kernel_may_differ_by_the_last_bits_of_the_largest_value(dtype, allowed):
    def result(small):
        return torch.tensor([nan, 1, small], dtype=dtype)

    assert _agree(result(allowed), result(0))
    assert not _agree(result(allowed * 1.2), result(0))
    assert not _agree(result(nan), result(0))
