"""What each partition saves adds up to what the plan saves."""

import pytest
import torch
import torch.nn.functional as F

import explorer
from explorer.cost.traffic import fallback_bytes


def loss(x, weight):
    with torch.autocast("cuda", torch.bfloat16):
        return F.cross_entropy(x @ weight, x[:, 0].long())


def gated(x, weight):
    left, right = (x @ weight).chunk(2, -1)
    return (F.silu(left) * right.tanh()).softmax(-1)


def normed(x, weight):
    return F.batch_norm(x @ weight, None, None, training=True).relu() @ weight


def plan_of(fn):
    x, weight = (torch.empty(rows, 512, device="meta", requires_grad=True) for rows in (4096, 512))
    return explorer.capture(fn, x, weight, backward=True, gpu="H100").partition()


@pytest.mark.parametrize("fn", [loss, gated, normed])
def test_recomputed_and_decomposed_ops_save_nothing_that_eager_did_not_move(fn):
    traffic = plan_of(fn).traffic()
    saved = sum(eager - fused for eager, fused in traffic.partitions.values())
    assert saved == pytest.approx(traffic.eager - traffic.fused, rel=1e-3)


def test_a_partition_that_falls_back_still_recomputes():
    plan = plan_of(gated)
    in_eager = sum(eager for (graph, _), (eager, _) in plan.traffic().partitions.items() if graph == "backward")
    assert sum(fallback_bytes(plan.grouping.graphs["backward"])) > in_eager
