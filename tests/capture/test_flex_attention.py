import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import explorer
from explorer.cost.flex_work import flex_notes
from explorer.cost.pricing import Pricing, priced

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def causal(b, h, i, j):
    return i >= j


def notes_of(plan):
    pricing = Pricing.of(plan.grouping)
    return " ".join(flex_notes(each.subject for p in plan.grouping.graphs.values() for each in priced(p, pricing)))


def test_it_costs_what_attention_does_over_the_blocks_that_are_kept():
    q = torch.empty(4, 16, 2048, 64, device="meta", dtype=torch.bfloat16, requires_grad=True)
    mask, compiled = create_block_mask(causal, None, None, 2048, 2048, device="meta"), torch.compile(flex_attention)
    known, dense, masked = (
        explorer.capture(fn, q, backward=True, gpu="A100").partition()
        for fn in (
            lambda q: F.scaled_dot_product_attention(q, q, q),
            lambda q: flex_attention(q, q, q),
            lambda q: compiled(q, q, q, block_mask=mask),
        )
    )
    known_time, dense_time, masked_time = (plan.predict().kinds["attention"] for plan in (known, dense, masked))
    assert dense_time == pytest.approx(known_time, rel=0.05)
    assert masked_time == pytest.approx(dense_time * 17 / 32, rel=0.1)
    assert "53% of blocks" in notes_of(masked)


def test_a_learned_bias_and_a_mask_made_in_the_call_under_both_fusers():
    q = torch.empty(2, 4, 256, 64, device="meta", dtype=torch.bfloat16, requires_grad=True)
    bias, documents = torch.empty(4, device="meta", requires_grad=True), torch.empty(256, device="meta")

    def attend(q):
        mask = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 256, 256, device=q.device)
        kv = q[:, :2].sin()
        return flex_attention(q, kv, kv, lambda s, b, h, i, j: s + bias[h], mask, enable_gqa=True).cos()

    program = explorer.capture(attend, q, backward=True, gpu="H100")
    for plan in (program.partition(), program.inductor()):
        plan.groups().expect(2, kind="attention")
        assert plan.predict().kinds["attention"] > 0
        assert "not known" in notes_of(plan)


@pytest.mark.parametrize("how", [explorer.capture, explorer.record])
def test_a_plan_gives_eagers_values(how):
    q, slopes = torch.randn(1, 2, 256, 16), torch.rand(2)
    mask = create_block_mask(causal, None, None, 256, 256, device="cpu")

    def attend(q):
        return flex_attention(q * 2, q, q, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask).relu()

    plan = how(attend, q).partition()
    plan.groups().expect(1, kind="attention")
    assert "75% of blocks" in notes_of(plan)
    compiled = plan.compile()
    slopes.mul_(2)
    torch.testing.assert_close(compiled(q), attend(q))
