"""The values that Inductor's own code would get wrong: signed zeros, arithmetic on an arange, and halves on a CPU."""

import contextlib
import importlib.util

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same, compiled
from corners import differences

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
ZEROS = ["-x", "0 - x", "x + 0", "x + torch.zeros_like(x)", "x - torch.full_like(x, -0.0)", "x * 0", "x.copysign(-0.0)"]
ZEROS += ["x.copysign(-x)", "torch.where(x > 0, x, -0.0)", "torch.full_like(x, -0.0)", "-torch.zeros_like(x)"]
ZEROS += ["F.pad(x, (1, 2), value=-0.0)", "F.pad(x * 2, (2, 1), value=-0.0)", "x.masked_fill(x > 0, -1e-50)"]
ZEROS += ["x[:, None].expand(-1, 2).sum(1)"]
STEPS = "torch.arange(24, device=x.device)"
ARANGES = [f"{STEPS} * {STEPS} * 90_000_000 // 7", f"({STEPS} * 2**28).double()", f"{STEPS} * 2**30 % 1000"]
ARANGES += [f"({STEPS} * 20).to(torch.uint8) // 3", f"{STEPS}.bool().long()", f"({STEPS}.int() * 2**28) // 5"]
ARANGES += [f"({STEPS} + 2**24).float().long()", f"({STEPS} * 10**5) ** 2", f"({STEPS} - 12) // 5 % -3"]
ARANGES += [f"torch.arange({walk}, device=x.device)" for walk in ("2**40, 2**40 + 24", "0, 24 * 10**9, 10**9")]


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("interpreted", marks=needs_triton),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, tmp_path):
    with contextlib.ExitStack() as stack:
        if request.param == "interpreted":
            from interpreted_triton import interpreted_triton

            stack.enter_context(interpreted_triton(tmp_path))
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_zero_keeps_its_sign(dtype, device):
    x = torch.tensor([0.0, -0.0, 1.5, -2, float("inf")], dtype=dtype, device=device)
    assert differences(ZEROS, {"x": x}, "inductor") == []


def test_an_arange_is_computed_in_its_own_dtype(device):
    texts = [f"({text}) + x" for text in ARANGES]
    assert differences(texts, {"x": torch.arange(24, device=device)}, "inductor") == []


@pytest.mark.slow
def test_a_small_operand_is_not_lost_beside_one():
    def fn(x):
        return (x * 2).expm1(), (x * 2).atanh()

    x = torch.logspace(-12, -1, 64)
    torch.testing.assert_close(compiled(fn, x, executor="inductor", strict=True)(x), fn(x), rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lookups_of_halves_compile_on_a_cpu(dtype):
    def fn(table, index):
        rows = F.embedding(index, table) * 2
        return rows, table.gather(0, index[:16, None].expand(16, 64)) + table, table.flip(0) * table

    table, index = torch.randn(16, 64).to(dtype), torch.randint(16, (300,))
    assert_same(compiled(fn, table, index, executor="inductor", strict=True)(table, index), fn(table, index))


@pytest.mark.slow
def test_a_half_constant_is_rounded():
    x = torch.tensor([0.1, 0.9], dtype=torch.bfloat16)
    assert (
        differences(["(torch.full_like(x, 0.1) - x) >= 0", "torch.full_like(x, 0.9) == x"], {"x": x}, "inductor") == []
    )
