"""Code that only looks like a pattern, or already follows its advice, does not get it."""

import pytest
import torch
import torch.nn.functional as F
from test_script_steps import OPTIMIZER, STEP, advice_in, watched  # noqa: F401

import explorer


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def found(pattern, fn, *inputs, **settings):
    plan = explorer.capture(fn, *inputs, gpu="H100", **settings).partition()
    return [advice for advice in plan.advice() if advice.pattern == pattern]


N = 4096
IDS = meta(N, dtype=torch.long)
PICKS = {
    "diagonal": (lambda p, ids: p.diagonal(), False),
    "column": (lambda p, ids: p[:, 0], False),
    "labels": (lambda p, ids: p[torch.arange(N, device=p.device), ids], False),
    "row of the transpose": (lambda p, ids: p.T[0], False),
    "row": (lambda p, ids: p[0], True),
    "rows by index": (lambda p, ids: p[ids[:8]], True),
}


@pytest.mark.parametrize(("pick", "is_advised"), PICKS.values(), ids=PICKS)
def test_a_softmax_of_a_square_product_needs_its_whole_rows(pick, is_advised):
    advice = found("unused", lambda a, b, ids: pick((a @ b.T).log_softmax(-1), ids), meta(N, 512), meta(N, 512), IDS)
    assert bool(advice) == is_advised


@pytest.mark.parametrize(
    ("one_hot", "is_advised"),
    [
        (lambda ids, classes: F.one_hot(ids, N).T, False),
        (lambda ids, classes: classes[:, None] == ids, False),
        (lambda ids, classes: ids[:, None] == classes, True),
    ],
)
def test_a_sum_by_group_is_no_embedding(one_hot, is_advised):
    def product(ids, x):
        return one_hot(ids, torch.arange(N, device=x.device)).to(x.dtype) @ x

    assert bool(found("equivalent", product, IDS, meta(N, 1024))) == is_advised


@pytest.mark.parametrize(
    ("scaled", "is_advised"),
    [
        (lambda x, other, root: other * root, False),
        (lambda x, other, root: other[0] * x * root, True),
        (lambda x, other, root: other[0] * root * x, True),
    ],
)
def test_an_rms_norm_scales_the_tensor_that_it_squares(scaled, is_advised):
    def norm(x, other):
        return scaled(x, other, torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    assert bool(found("equivalent", norm, meta(N, N), meta(N, N))) == is_advised


def test_one_sample_is_not_called_too_large_where_no_batch_was_found():
    (advice,) = found("fit", lambda x: (x @ x.T).softmax(-1), meta(2**18, 64))
    assert "smaller batch" in advice.text and "one sample" not in advice.text


CAPTURE = "if {}:\n    with torch.cuda.graph(torch.cuda.CUDAGraph()):\n        step()\n"
LOOP = "for _ in range(5):\n    step()\n"


@pytest.mark.parametrize(
    ("parts", "warms_up"), [((LOOP, CAPTURE.format("len(x)")), True), ((CAPTURE.format("not len(x)"), LOOP), False)]
)
def test_a_warm_up_for_a_cuda_graph_is_not_told_to_capture_one(watched, parts, warms_up):  # noqa: F811
    step = watched(OPTIMIZER, STEP, *parts)
    assert bool(advice_in(step, "launches")) != warms_up
    assert any("CUDA graph at train.py:17" in note for note in step.notes) == warms_up
