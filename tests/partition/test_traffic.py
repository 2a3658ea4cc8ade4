import pytest
import torch
import torch.nn.functional as F
from partition.programs import plan_of

import explorer

X = torch.rand(10, 100)
N = 4000  # bytes of X


@pytest.mark.parametrize(
    ("fn", "rules", "eager", "fused", "floor"),
    [
        pytest.param(lambda x: x.sin().cos().exp(), {}, 6 * N, 2 * N, 2 * N, id="a chain"),
        pytest.param(lambda x: x * x, {}, 2 * N, 2 * N, 2 * N, id="an operand used twice"),
        pytest.param(lambda x: x.t().unsqueeze(0), {"single_op": True}, 0, 0, 0, id="views alone"),
        pytest.param(lambda x: x[:2].sin().cos(), {}, 4 * 800, 2 * 800, 2 * 800, id="a slice"),
        pytest.param(lambda x: x[:2].sin().cos(), {"ops": "nvprims"}, 4 * 800, 2 * 800, 2 * 800, id="an eager slice"),
        pytest.param(lambda x: (x[:5] * x[5:]).sin(), {}, 2.5 * N, 1.5 * N, 1.5 * N, id="two halves"),
        pytest.param(lambda x: (x[1:] - x[:-1]).sum(), {}, N + 7204, N + 4, N + 4, id="slices that overlap"),
        pytest.param(lambda x: x.expand(3, 10, 100).sin().cos(), {}, 10 * N, 4 * N, 4 * N, id="an expanded operand"),
        pytest.param(lambda x: x.sin().cos().expand(3, 10, 100), {}, 4 * N, 2 * N, 2 * N, id="an expanded result"),
        pytest.param(lambda x: (y := x.sin(), y.t(), y.cos()), {}, 4 * N, 3 * N, 3 * N, id="used and exported"),
        pytest.param(lambda x: torch.ones_like(x).sin(), {}, 3 * N, N, N, id="an operand that gives a shape"),
        pytest.param(lambda x: x.sin().cos().digamma().exp().tan(), {}, 10 * N, 6 * N, 2 * N, id="a cut"),
        pytest.param(lambda x: x.half().sin(), {}, 2.5 * N, 1.5 * N, 1.5 * N, id="casts"),
        pytest.param(lambda x: x.unfold(1, 50, 1).sum(), {}, N + 4, N + 4, N + 4, id="windows that overlap"),
    ],
)
def test_predicted_bytes(fn, rules, eager, fused, floor):
    traffic = plan_of(fn, X, **rules).traffic()
    assert (traffic.eager, traffic.fused, traffic.floor) == (eager, fused, floor)


def test_a_lookup_reads_only_its_rows():
    assert plan_of(F.embedding, torch.tensor([3]), X).traffic().eager == 8 + 400 + 400


def test_each_partition_against_its_ops_in_eager():
    traffic = plan_of(lambda x: x.sin().cos().digamma().exp().tan().neg(), X).traffic()
    assert traffic.partitions == {("forward", 0): (4 * N, 2 * N), ("forward", 1): (6 * N, 2 * N)}
    assert str(traffic) == "predicted traffic 48 kB → 24 kB (floor 8 kB)"


def put_rows(x, rows):
    x[rows] = x.new_ones(2, 100)


def scale_rows(x, _rows):
    x[:2].mul_(2)


@pytest.mark.parametrize(
    ("fn", "eager", "fused"),
    [
        pytest.param(put_rows, 800 + 16 + 1600, 800 + 16 + 1600, id="by index"),
        pytest.param(scale_rows, 1600, 3200, id="through a slice, where we make the rows and then copy them"),
    ],
)
def test_a_write_moves_only_its_rows(fn, eager, fused):
    traffic = plan_of(fn, X, torch.tensor([1, 4])).traffic()
    assert (traffic.eager, traffic.fused) == (eager, fused)


def repeats_and_recomputes(x, w):
    return F.batch_norm(x.sin().cos() @ w + x.sin(), None, None, training=True).relu().exp()


def checkpointed(x, w):
    return torch.utils.checkpoint.checkpoint(repeats_and_recomputes, x, w, use_reentrant=False)


def test_eager_is_not_charged_for_our_recomputation():
    inputs = X.clone().requires_grad_(), torch.rand(100, 100, requires_grad=True)
    ours, plain = (
        explorer.capture(repeats_and_recomputes, *inputs, backward=True, recompute=recompute).partition().traffic()
        for recompute in (True, False)
    )
    assert ours.eager == plain.eager and ours.fused < plain.fused
    assert explorer.record(checkpointed, *inputs).partition().traffic().eager > ours.eager
