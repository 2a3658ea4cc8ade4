"""The bytes of the parts add up to those of the plan."""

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


def test_a_padded_products_copies_are_in_its_group():
    x, weight = (torch.empty(size, device="meta", dtype=torch.bfloat16) for size in ((8192, 768), (768, 50257)))
    program = explorer.capture(lambda x, weight: (x @ weight).softmax(-1), x, weight, gpu="H100")
    padded, plain = (program.partition(explorer.Rules(pad=pad)) for pad in (True, False))
    assert sum(group.bytes for group in padded.groups()) == padded.traffic().fused > plain.traffic().fused
