"""Each pattern on a program that has the fault, and on the same program without it."""

import json

import pytest
import torch
import torch.nn.functional as F

import explorer

HALF = torch.bfloat16


def meta(*shape, dtype=HALF, **settings):
    return torch.empty(shape, dtype=dtype, device="meta", **settings).requires_grad_()


def plan_of(fn, *inputs, gpu="H100", **rules):
    return explorer.capture(fn, *inputs, backward=True, gpu=gpu).partition(explorer.Rules(**rules))


def found(plan, pattern, running="plan"):
    return [advice for advice in plan.advice(running=running) if advice.pattern == pattern]


def by_hand(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) * 0.125
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return F.dropout(scores.masked_fill(hidden, -1e4).softmax(-1), 0.1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1)


def turned(dtype):
    def attend(q, k, v):
        table = torch.ones(q.shape[-1], dtype=dtype, device=q.device)
        return F.scaled_dot_product_attention(q * table, k * table, v.to(dtype))

    return attend


def widened(dtype):
    def mix(x):
        return (x * torch.ones(x.shape[-1], dtype=dtype, device=x.device)).cumsum(-1).to(x.dtype)

    return mix


def by_complex(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(turns.detach())).flatten(-2).to(x.dtype)


def by_parts(x, turns):
    (a, b), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), turns.detach().unbind(-1)
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)


def convolved(layout):
    return lambda x, w: F.conv2d(x, w, padding=1).relu(), *(
        meta(*shape, memory_format=layout) for shape in ((128, 128, 56, 56), (128, 128, 3, 3))
    )


def autocast(x, w):
    with torch.autocast("cpu", HALF):
        return x @ w


QKV = [meta(8, 16, 2048, 64) for _ in "qkv"]
ROTARY = meta(8, 2048, 32, 128), meta(2048, 1, 64, 2, dtype=torch.float32)
FLOATS = [meta(4096, 4096, dtype=torch.float32) for _ in "xw"]
PAIRS = {
    "attention": ((by_hand, *QKV), (fused, *QKV)),
    "float32 attention": ((turned(torch.float32), *QKV), (turned(HALF), *QKV)),
    "channels_last": (convolved(torch.contiguous_format), convolved(torch.channels_last)),
    "alignment": tuple((F.linear, meta(8192, 1024), meta(size, 1024)) for size in (30522, 30528)),
    "autocast": ((lambda x, w: x @ w, *FLOATS), (autocast, *FLOATS)),
    "upcast": tuple((widened(dtype), meta(16384, 4096)) for dtype in (torch.float32, HALF)),
}


@pytest.mark.parametrize("pattern", PAIRS)
def test_eager_is_told_what_eager_gains(pattern):
    before, after = (plan_of(*each) for each in PAIRS[pattern])
    (advice,) = found(before, pattern, None)
    assert advice.seconds == pytest.approx(before.predict().eager - after.predict().eager, rel=0.35)
    assert not found(after, pattern, None) and " in eager, predicted" in before.advice().headline


@pytest.mark.parametrize("pattern", PAIRS)
def test_the_gain_is_about_what_the_cured_program_is_predicted_to_save(pattern):
    before, after = (plan_of(*each) for each in PAIRS[pattern])
    (advice,) = found(before, pattern)
    assert advice.seconds == pytest.approx(before.predict().fused - after.predict().fused, rel=0.35)
    assert advice.source.startswith("test_advice.py:") or pattern == "alignment"
    assert advice.numbers and not after.advice(running="plan")
    assert str(after.advice(running="plan")).startswith("There is little to gain")


def test_real_rotary_is_advised_only_under_a_fuser_that_gains_by_it():
    """Under nvFuser on an H100, the real form took 1.2 times as long as the complex one."""
    before, after = (plan_of(fn, *ROTARY) for fn in (by_complex, by_parts))
    assert after.predict().fused / before.predict().fused == pytest.approx(1.2, rel=0.1)
    assert not found(before, "equivalent") and not found(before, "equivalent", None)
    before, after = before.program.inductor(), after.program.inductor()
    (advice,) = found(before, "equivalent")
    assert advice.seconds == pytest.approx(before.predict().fused - after.predict().fused, rel=0.35)
    assert advice.source.startswith("test_advice.py:")
    assert advice.numbers and not after.advice(running="plan")
    assert str(after.advice(running="plan")).startswith("There is little to gain")


@pytest.mark.parametrize("dim", [0, 1])
def test_taking_entries_of_a_computed_value_is_priced_above_taking_them_of_an_input(dim):
    """The first needs the whole value in memory."""
    x = meta(*((2, 8192, 4096), (8192, 2, 4096))[dim])
    late, early = (
        explorer.capture(fn, x, gpu="H100").partition().predict().fused
        for fn in (lambda x: torch.mul(*x.sin().unbind(dim)), lambda x: torch.mul(*map(torch.sin, x.unbind(dim))))
    )
    assert late > 1.5 * early


def test_tf32_is_advised_only_while_it_is_off_and_the_card_has_it(request):
    plan = plan_of(torch.mm, *FLOATS)
    (advice,), before = found(plan, "tf32"), plan.predict().fused
    assert "changes the numbers" in advice.numbers
    assert [each.pattern for each in plan.advice("T4")] == ["autocast"] and "float16" in plan.advice("T4")[0].text
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert not found(plan, "tf32") and before - plan.predict().fused == pytest.approx(advice.seconds)


def test_attention_that_torch_cannot_fuse_is_not_called_written_by_hand():
    five_dimensional = [meta(2, 4, 8, 2048, 64) for _ in "qkv"]  # newer versions of torch fuse three
    (advice,) = found(plan_of(F.scaled_dot_product_attention, *five_dimensional), "attention")
    assert "found no fused kernel" in advice.text
    with pytest.warns(explorer.ExplorerWarning, match="meta device"):
        assert not found(plan_of(F.scaled_dot_product_attention, *QKV, gpu=None), "attention")


def test_scores_that_the_fused_kernel_cannot_make_get_no_advice():
    assert not found(plan_of(lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v, *QKV), "attention")
    assert not found(plan_of(lambda q, k, v: (q @ k.mT).softmax(-2) @ v, *QKV), "attention")
    assert not found(plan_of(lambda q, k, v: ((p := (q @ k.mT).softmax(-1)) @ v, p), *QKV), "attention")


def test_an_upcast_inside_one_kernel_costs_nothing():
    plan = plan_of(lambda x: (x.float().square() + 1).tanh().to(x.dtype), meta(16384, 4096))
    assert not found(plan, "upcast") and found(plan, "upcast", "eager")


def test_a_rule_that_mends_a_cut():
    def reshaped(x):
        return ((x + 1).tanh().view(len(x), 64, -1) * 2).exp()

    plan, mended = (plan_of(reshaped, meta(16384, 4096), views=views) for views in ("eager", "free"))
    (advice,) = plan.advice(running="plan")
    assert 'set views="free"' in advice.text and not mended.advice(running="plan")
    assert plan.advice()[-1].needs_plan and "under this plan" in str(plan.advice()[-1])
    assert advice.seconds == pytest.approx(plan.predict().fused - mended.predict().fused)


def test_many_small_kernels_want_a_cuda_graph():
    def chain(x):
        for _ in range(20):
            x = x @ x
        return x

    assert [advice.clock for advice in found(plan_of(chain, meta(64, 64)), "launches")] == ["wall"]
    assert not found(plan_of(chain, meta(4096, 4096)), "launches")


def test_breaks_and_reads_are_named_by_line_and_a_steps_own_are_not():
    def step(x, weight, log):
        hidden = (x @ weight).tanh() * 2
        if log:
            print(end="")
        loss = (hidden + 1).square().mean()
        loss.backward()
        return loss.item() if log else loss

    inputs, first = (torch.randn(64, 64), torch.randn(64, 64, requires_grad=True)), step.__code__.co_firstlineno
    noisy, quiet = (explorer.record(step, *inputs, log).partition() for log in (True, False))
    for pattern, line in (("graph break", first + 3), ("host read", first + 6)):
        (advice,) = found(noisy, pattern)
        assert advice.source == f"test_advice.py:{line}" and advice.seconds > 0 and not found(quiet, pattern)


def test_layers_share_one_item_and_the_largest_comes_first():
    def layers(x, w):
        for _ in range(3):
            x = by_hand(x, x, x)
        return x @ w

    ranked = plan_of(layers, QKV[0], meta(64, 1001)).advice(running="plan")
    assert sorted(advice.pattern for advice in ranked) == ["alignment", "attention"]
    assert ranked[0].seconds > ranked[1].seconds
    assert json.loads(json.dumps(ranked.to_dict()))["items"][0]["source"] == ranked[0].source
    assert "predicted for the H100" in str(ranked) and "1. test_advice.py:" in str(ranked)


@pytest.mark.slow
def test_what_inductor_mends_itself_is_not_advised():
    program = explorer.capture(*PAIRS["channels_last"][0], backward=True, gpu="H100")
    assert found(program.partition(), "channels_last") and not found(program.inductor(), "channels_last")


def test_nobody_is_told_to_remove_a_grad_scaler():
    model, scaler = torch.nn.Linear(8, 8), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    program = explorer.record(step, torch.ones(4, 8))
    reasons = [found.reason for found in program.breaks]
    assert reasons[0].startswith("It calls backward()")
    assert reasons[-1] == "Torch runs a GradScaler outside any graph."
    assert not [item for item in program.partition().advice() if item.pattern == "graph break"]
