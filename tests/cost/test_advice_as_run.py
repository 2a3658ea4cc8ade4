"""Advice for the program as it is run: each cause is named, and nothing is advised that is already done."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import explorer

HALF = torch.bfloat16
attend = F.scaled_dot_product_attention


def meta(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan_of(fn, *inputs, gpu="H100", **settings):
    return explorer.capture(fn, *inputs, gpu=gpu, **settings).partition()


def found(plan, pattern, **settings):
    return [advice for advice in plan.advice(**settings) if advice.pattern == pattern]


def line_of(advice):
    return advice.origin.text()


def dry_step(build):
    with explorer.dry_run("H100"):
        step = build()
        step()
        return explorer.record(step).partition()


def turned_off(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(q, k, v)


Q = meta(2, 8, 2048, 64)
CAUSES = {
    "dimensions": (attend, *[meta(2, 2, 4, 2048, 64)] * 3),
    "of v is not contiguous": (lambda q, k, v: attend(q, k, v.mT), Q, Q, meta(2, 8, 64, 2048)),
    "of the mask": (lambda q, rows: attend(q, q, q, rows.expand(-1, 2048)), Q, meta(2048, 1, dtype=torch.bool)),
    "broadcast": (attend, Q, meta(1, 8, 2048, 64), meta(1, 8, 2048, 64)),
    "float64": (attend, *[meta(2, 8, 2048, 64, dtype=torch.float64)] * 3),
    "size of 50": (attend, *[meta(2, 8, 2048, 50, dtype=torch.float32)] * 3),
    "turned off": (turned_off, Q, Q, Q),
}
if torch.__version__ < "2.14":  # later ones take it
    CAUSES["enable_gqa"] = (
        lambda q, k, v: attend(q, k, v, enable_gqa=True),
        *(meta(1, n, 2048, 512) for n in (8, 2, 2)),
    )


@pytest.mark.parametrize("cause", CAUSES)
def test_an_attention_fallback_gets_its_own_cause_and_no_other(cause):
    (advice,) = found(plan_of(*CAUSES[cause]), "attention")
    assert [each for each in CAUSES if each in advice.text] == [cause]


def test_two_causes_are_both_named():
    operands = [meta(2, 2, 4, 2048, 64)] * 3
    (advice,) = found(plan_of(attend, *operands, gpu="T4"), "attention")
    assert "5 dimensions" in advice.text and "none for bfloat16" in advice.text


def test_torchs_layer_is_told_to_return_no_weights():
    with torch.device("meta"):
        layer = nn.MultiheadAttention(512, 8, batch_first=True).to(HALF)
    plans = (plan_of(lambda x, n=n: layer(x, x, x, need_weights=n)[0], meta(8, 2048, 512)) for n in (True, False))
    (advice,), cured = (found(plan, "attention") for plan in plans)
    assert "need_weights=False" in advice.text and not cured


def test_a_mask_is_advised_against_but_a_bias_is_not():
    masked, causal = (
        plan_of(attend, Q, Q, Q, meta(2048, 2048, dtype=torch.bool)),
        plan_of(attend, Q, Q, Q, is_causal=True),
    )
    (advice,) = found(masked, "mask")
    assert "is_causal=True" in advice.text and not found(causal, "mask")
    assert advice.seconds == pytest.approx(masked.predict().kinds["attention"] - causal.predict().fused, rel=0.02)
    assert not found(plan_of(lambda q, bias: attend(q, q, q, bias * 2), Q, meta(1, 8, 2048, 2048)), "mask")
    (padding,) = found(plan_of(attend, Q, Q, Q, meta(2, 1, 1, 2048, dtype=torch.bool)), "mask")
    assert "is_causal" not in padding.text


@pytest.mark.parametrize(
    ("allowed", "said"),
    [
        (lambda i, j: i >= j, "only causal, so"),
        (lambda i, j: i + j >= 0, "hides nothing"),
        (lambda i, j: (i >= j) & (i - j < 512), None),
        (lambda i, j: i <= j, None),
    ],
)
def test_a_mask_of_constants_is_worked_out(allowed, said):
    def masked(q):
        places = torch.arange(q.shape[-2], device=q.device)
        return attend(q, q, q, allowed(places[:, None], places))

    with explorer.dry_run("H100"):
        plan = explorer.capture(masked, torch.empty_like(Q, device="cuda")).partition()
        assert [said in advice.text for advice in found(plan, "mask")] == [True] * bool(said)


HIDDEN, HEAD = meta(4, 2048, 1024), meta(32000, 1024)
READS = {
    "the last position": (lambda logits: logits[:, -1].argmax(-1), True),
    "after a cap and a softmax": (lambda logits: ((logits / 30).tanh().float() * 30).softmax(-1)[:, -8:], True),
    "by index": (lambda logits: logits[torch.arange(4), torch.arange(4) + 9], True),
    "one piece of eight": (lambda logits: logits.chunk(8, 1)[0].relu(), True),
    "every piece": (lambda logits: sum(logits.chunk(8, 1)), False),
    "all but one": (lambda logits: logits[:, :-1].sum(), False),
    "one class of a softmax": (lambda logits: logits.softmax(-1)[..., 0], False),
    "also returned": (lambda logits: (logits[:, -1], logits), False),
    "also summed": (lambda logits: logits[:, -1] + logits.sum(1), False),
}


@pytest.mark.parametrize("how", READS)
def test_logits_that_nobody_reads(how):
    read, is_wasted = READS[how]
    plan = plan_of(lambda hidden, head: read(F.linear(hidden, head)), HIDDEN, HEAD)
    gains = [advice.seconds for advice in found(plan, "unused")]
    assert len(gains) == is_wasted and all(gain > 0.8 * plan.predict().eager for gain in gains)


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


X, THIN, PATCHES = meta(8192, 4096), meta(16, 4096, 64), (meta(8192, 3, 2, 14, 14), meta(1280, 3, 2, 14, 14))
SWAPS = {
    "topk(50)": (lambda x: x.sort(descending=True)[0][:, :50] * 2, lambda x: x.topk(50)[0] * 2, meta(256, 128256)),
    "F.embedding": (
        lambda ids, x: F.one_hot(ids, len(x)).to(HALF) @ x,
        F.embedding,
        *(meta(8192, dtype=torch.long), X),
    ),
    "diagonal matrix": (lambda x, s: x @ torch.diag(s), torch.mul, X, meta(4096)),
    "`a @ (b @ c)` in place": (lambda q, k: (q @ k.mT) @ k, lambda q, k: q @ (k.mT @ k), THIN, THIN),
    "F.linear": (F.conv3d, lambda x, w: F.linear(x.flatten(1), w.flatten(1)), *PATCHES),
    "F.rms_norm": (rms_norm, lambda x, w: F.rms_norm(x, w.shape, w), X, meta(4096)),
    "F.gelu": (gelu, lambda x: F.gelu(x, approximate="tanh"), X),
}


@pytest.mark.parametrize("cure", SWAPS)
def test_a_cheaper_equivalent(cure):
    slow, fast, *inputs = SWAPS[cure]
    before, after = plan_of(slow, *inputs), plan_of(fast, *inputs)
    (advice,) = found(before, "equivalent")
    assert cure in advice.text and not found(after, "equivalent")
    assert advice.seconds == pytest.approx(before.predict().eager - after.predict().eager, rel=0.25)


def test_what_only_looks_like_one_is_left_alone():
    assert not found(plan_of(lambda x: x.sort()[0][:, 1000:1050], meta(256, 128256)), "equivalent")
    assert not found(plan_of(lambda x: x.sort()[0][:8], meta(256, 128256)), "equivalent")
    assert not found(plan_of(lambda q, k: (q @ k.mT).relu() @ k, THIN, THIN), "equivalent")
    norm = plan_of(rms_norm, X, meta(4096))
    assert not found(norm, "equivalent", running="plan") and not found(norm, "upcast")


def test_dtypes_that_the_card_lacks():
    plan = plan_of(torch.mm, X, meta(4096, 4096), gpu="T4")
    halves = plan_of(torch.mm, *(meta(*shape, dtype=torch.float16) for shape in (X.shape, (4096, 4096))), gpu="T4")
    (advice,) = found(plan, "dtype")
    assert advice.seconds == pytest.approx(plan.predict().eager - halves.predict().eager)
    assert not found(plan, "dtype", gpu="A100") and not found(halves, "dtype")
    assert "float64" in found(plan_of(torch.tanh, meta(8192, 4096, dtype=torch.float64)), "dtype")[0].text


def test_compiling_is_advised_until_it_is_done():
    plan = plan_of(gelu, X)
    (advice,), cost = found(plan, "compile"), plan.predict()
    assert advice.seconds == pytest.approx(cost.eager_wall - cost.wall) and "estimate" in advice.text
    assert not found(plan, "compile", running="plan") and not found(plan_of(torch.compile(gelu), X), "compile")
    assert not found(plan_of(torch.mm, X, meta(4096, 4096)), "compile")
    with pytest.raises(explorer.ExplorerError, match="eager"):
        plan.advice(running="compiled")


UPLOADS = {
    "a literal": (lambda x: x * torch.tensor(2.0, device=x.device), True),
    "a list": (lambda x: x[:, :2].sum() * torch.tensor([1.0, 2.0]).to(x.device).sum() * x, True),
    "an index": (lambda x: x + x[[0]], True),
    "a number left on the host": (lambda x: x * torch.tensor(2.0), False),
    "a number made on the card": (lambda x: x * torch.full((), 2.0, device=x.device), False),
}


@pytest.mark.parametrize("is_dry", [False, True])
@pytest.mark.parametrize("what", UPLOADS)
def test_an_upload_that_makes_the_host_wait(what, is_dry):
    change, waits = UPLOADS[what]

    def layers(x, weight):
        for _ in range(4):
            x = change(x @ weight)
        return x

    if is_dry:
        with explorer.dry_run("H100"):
            inputs = (torch.empty(rows, 2048, dtype=HALF, device="cuda") for rows in (4096, 2048))
            plan = explorer.capture(layers, *inputs).partition()
    else:
        plan = plan_of(layers, meta(4096, 2048), meta(2048, 2048))
    assert [what in line_of(advice) for advice in found(plan, "upload")] == [True] * waits


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, bool])
def test_only_a_read_from_the_card_is_a_wait(device, read):
    def step(x, number):
        y = (x @ x).tanh()
        if read(number.sum()):
            y = y + 1
        return y @ y

    with explorer.dry_run("H100"):
        plan = explorer.record(step, torch.empty(4096, 4096, device="cuda"), torch.ones(2, device=device)).partition()
    for running in ("eager", "plan"):
        assert len(found(plan, "host read", running=running)) == (device == "cuda")


def training(model, loss, optimizer=torch.optim.AdamW, **settings):
    optimizer = optimizer(model.parameters(), **settings)

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def test_a_fused_optimizer():
    def build(fused):
        model, x = nn.Linear(8192, 8192, device="cuda"), torch.empty(16, 8192, device="cuda")
        return training(model, lambda: model(x).sum(), fused=fused)

    before, after = (dry_step(lambda fused=fused: build(fused)) for fused in (None, True))
    (advice,) = found(before, "optimizer")
    assert line_of(advice) == "optimizer.step()" and not found(after, "optimizer")
    assert advice.seconds == pytest.approx(before.predict().eager - after.predict().eager, rel=0.1)


class Stack(nn.Module):
    def __init__(self, keeps_all):
        super().__init__()
        self.keeps_all = keeps_all
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(6)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if self.keeps_all else checkpoint(layer, x, use_reentrant=False)
        return x.sum()


def test_a_step_that_does_not_fit_hears_of_memory_first():
    def plan(keeps_all, rows=2**20):
        with torch.device("meta"):
            return plan_of(Stack(keeps_all).to(HALF), meta(rows, 1024), backward=True)

    before, after = plan(True), plan(False)
    fit, trade, *_ = before.advice()
    assert (fit.pattern, trade.pattern) == ("fit", "checkpoint") and "does not fit" in before.advice().headline
    assert "into 2 of 524,288" in fit.text and not found(plan(True, 2**19), "fit")
    assert trade.bytes == pytest.approx(before.predict().eager_peak_bytes - after.predict().eager_peak_bytes, rel=0.15)
    assert -trade.seconds == pytest.approx(after.predict().eager - before.predict().eager, rel=0.7)
    assert not found(plan(False, 2**21), "checkpoint") and not found(plan(True, 2**12), "checkpoint")


def test_weights_that_do_not_fit_are_not_blamed_on_the_batch():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2**16, 2**16) for _ in range(4)))
    (advice,) = found(plan_of(model, meta(8, 2**16, dtype=torch.float32), backward=True), "fit")
    assert "at least 2 cards" in advice.text


def test_a_chunked_loss():
    def whole(hidden, head, labels):
        return F.cross_entropy((hidden @ head.T).float(), labels, reduction="sum")

    def chunked(hidden, head, labels):
        parts = zip(hidden.chunk(8), labels.chunk(8), strict=True)
        return sum(checkpoint(whole, part, head, own, use_reentrant=False) for part, own in parts)

    inputs = meta(16384, 1024).requires_grad_(), meta(128256, 1024).requires_grad_(), meta(16384, dtype=torch.long)
    before, after = (plan_of(fn, *inputs, backward=True) for fn in (whole, chunked))
    (advice,) = found(before, "chunked loss")
    assert advice.bytes == pytest.approx(before.predict().eager_peak_bytes - after.predict().eager_peak_bytes, rel=0.1)
    assert advice.seconds < 0 and not found(after, "chunked loss")


def test_a_fusion_that_raises_the_peak():
    plan = plan_of(
        lambda x, w: sum((part @ w).float().logsumexp(-1) for part in x.chunk(4)), meta(16384, 64), meta(64, 32768)
    )
    (advice,), cost = found(plan, "peak", running="plan"), plan.predict()
    assert advice.bytes == cost.peak_bytes - cost.eager_peak_bytes > 0 and "alive together" in advice.text


def test_a_line_in_a_library_gets_the_setting_that_reaches_it():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, use_cache=False, attn_implementation="eager")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config).to(HALF).eval()
    text = str(plan_of(lambda ids: model(ids).logits[:, -1], meta(16, 1024, dtype=torch.long)).advice())
    for setting in ("attn_implementation", "logits_to_keep", "resize_token_embeddings", "gelu_pytorch_tanh"):
        assert setting in text
