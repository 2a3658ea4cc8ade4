"""Comparisons, casts, extremes and random draws, at the values where an executor could part from eager."""

import pytest
import torch
import torch.nn.functional as F
from comparing import BACKENDS, assert_same, compiled
from corners import DTYPES, FAMILIES, differences, seeded_differences

import explorer
from explorer.execute.nvfuser.guards import could_lose_nan, rounds_twice

INDUCTOR_TOO = [BACKENDS[0], pytest.param("inductor", "cpu", id="inductor-cpu"), *BACKENDS[2:]]
nan = float("nan")


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_seeded_corners_follow_eager(family, dtype, executor, device):
    most = 20 if executor == "inductor" else None  # its time to compile grows faster than the program
    assert seeded_differences(family, dtype, executor, device, seed=0, most=most) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_many_more_corners_decompose_as_eager_computes(family, dtype):
    assert seeded_differences(family, dtype, "aten", "cpu", seed=1, draws=12) == []


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_is_compared_with_the_number_as_it_would_hold_it(dtype, executor, device):
    x = torch.tensor([-1e9, 0.3, 0.9, 2049], device=device).to(dtype)
    texts = ["x == -1e9", "x > 0.3", "x != 2049", "x <= s", "x == t", "F.hardshrink(x, 0.3)", "F.threshold(x, 0.3, 5)"]
    tensors = {"x": x, "s": torch.tensor(0.3, device=device), "t": torch.tensor([0, 0, 1, 2049], device=device)}
    assert differences([*texts, "x * 3 > 0.9"], tensors, executor) == []


@pytest.mark.parametrize(("executor", "device"), INDUCTOR_TOO)
def test_narrow_reductions_see_only_their_own_elements(executor, device):
    def fn(*tensors):
        return [r for x in tensors for r in ((x + 1).amin(), (-x).amax(), (x + 1).sum(), (x | 1).prod(dtype=x.dtype))]

    tensors = [torch.arange(10, 29, device=device).to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16)]
    assert_same(compiled(fn, *tensors, executor=executor, strict=True)(*tensors), fn(*tensors))


@pytest.mark.parametrize(("executor", "device"), INDUCTOR_TOO)
def test_arithmetic_on_an_arange_compiles_and_is_exact(executor, device):
    def fn(offset):
        steps = torch.arange(24, device=device)
        signed, large = steps - 12, steps * steps * 90_000_000
        results = [steps // 7, large // 7, signed // 7, signed // -7, signed % 7, signed % -7, signed.fmod(7)]
        results += [signed.div(7, rounding_mode="trunc"), (steps >= 0) != (signed > 0), (steps < 0) < (signed > 0)]
        return [result + offset for result in results]

    offset = torch.arange(24, device=device)
    assert_same(compiled(fn, offset, executor=executor, strict=True)(offset), fn(offset))


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize(
    "text",
    [
        "1 / x.abs()",
        "x.amax(1) * (x != 0).sum(1)",
        "x.amin(1) + x.isnan().sum(1)",
        "(x == x.amax(1, keepdim=True)).sum(1)",
        "x.amax(1) + (x * 0).sign().sum(1)",
        "x.half().bool() & (x > 0)",
        "x.int().bool().float()",
        "(x.double() + 2**-11 + 2**-30).half()",
    ],
)
def test_nothing_is_simplified_into_another_value(text, executor, device):
    x = torch.tensor([[1, nan, 4], [0.0, 2**-40, 0.5], [-0.0, 2, 2]], device=device)
    assert differences([text], {"x": x.nan_to_num() if "int()" in text else x}, executor) == []


@pytest.mark.parametrize(
    ("fn", "is_guarded"),
    [
        (lambda x: x.softmax(1), False),
        (lambda x: x.log_softmax(1), False),
        (lambda x: x.masked_fill(x < 0, -1e9).softmax(1).bfloat16(), False),
        (lambda x: torch.ops.aten._safe_softmax(x, 1), False),
        (lambda x: x.amax(1) / (x != 0).sum(1), True),
        (lambda x: (x.double() * 2).half(), True),
    ],
)
def test_a_guard_is_written_only_where_it_could_matter(fn, is_guarded):
    recipe = explorer.capture(fn, torch.rand(4, 8)).partition().inspect(0).recipe
    assert (
        any(could_lose_nan(recipe, ref) or rounds_twice(recipe, step) for ref, step in recipe.numbered()) == is_guarded
    )


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_random_draws_stay_in_their_ranges(dtype, executor, device):
    """A float32 draw rounds to a bound once in 2**24 or 2**25, and a half far more often."""

    def fn(x):
        normal, waiting = torch.randn_like(x) + x, (x + 1).exponential_()
        return torch.rand_like(x) + x, normal, waiting, F.dropout(x + 1, 0.001)

    x = torch.zeros(1 << (27 if device == "cuda" else 18), dtype=dtype, device=device)
    fused = compiled(fn, x, executor=executor, strict=True)
    for _ in range(8 if device == "cuda" else 1):
        uniform, normal, waiting, dropped = fused(x)
        assert 0 <= uniform.min() < uniform.max() < 1
        assert normal.isfinite().all()
        assert 0 < waiting.min() < waiting.max() < 25
        means = [t.mean(dtype=torch.float32).item() for t in (uniform, normal, normal * normal, waiting)]
        assert means == pytest.approx([0.5, 0, 1, 1], abs=0.015)
        assert (dropped == 0).mean(dtype=torch.float32).item() == pytest.approx(0.001, rel=0.25)


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.GroupNorm(4, 16),
        lambda: torch.nn.BatchNorm2d(16).eval(),
        lambda: torch.nn.BatchNorm2d(16, affine=False).eval(),
        lambda: torch.nn.InstanceNorm2d(16, affine=True, track_running_stats=True).eval(),
    ],
    ids=["group", "batch", "plain batch", "instance"],
)
def test_norms_fuse_and_match_eager(make, backward, executor, device):
    model = torch.nn.Sequential(make(), torch.nn.SiLU()).to(device)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    x = torch.randn(2, 16, 4, 4, device=device, requires_grad=backward)
    plan = explorer.capture(model, x, backward=backward).partition()
    norms = [op for graph in plan.to_dict()["graphs"].values() for op in graph["ops"] if "norm" in op["target"]]
    assert [op["reason"] for op in norms if not op["partitions"]] == []
    assert len(norms) >= 1 + backward
    got, expected = plan.compile(executor, strict=True)(x), model(x)
    torch.testing.assert_close(got, expected)
    if backward:
        ours, theirs = (torch.autograd.grad(y.square().mean(), [x, *model.parameters()]) for y in (got, expected))
        torch.testing.assert_close(ours, theirs)
