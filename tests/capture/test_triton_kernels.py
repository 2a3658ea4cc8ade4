import pytest
import torch

import explorer
from explorer.cost.pricing import Pricing, priced, priced_eager
from explorer.cost.unpriced import unpriced_in
from explorer.torch_internals.triton_kernels import triton_launches_as_ops

pytestmark = pytest.mark.filterwarnings("error::explorer.ExplorerWarning")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def double(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at) * 2)


tuned = triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])(double)
guessed = triton.heuristics({"BLOCK": lambda args: 64})(double)


def launching(kernel, **settings):
    def launch(x):
        y = torch.empty_like(x)
        kernel[lambda meta: (x.numel() // meta["BLOCK"],)](x, y, **settings)
        return y

    return launch


@torch.library.triton_op("kernels::wrapped", mutates_args=())
def wrapped(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    torch.library.wrap_triton(double)[(x.numel() // 64,)](x, y, BLOCK=64)
    return y


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return LAUNCHES["plain"](x)

    @staticmethod
    def backward(ctx, gradient):
        return LAUNCHES["plain"](gradient)


LAUNCHES = {
    "plain": launching(double, BLOCK=64),
    "tuned": launching(tuned),
    "guessed": launching(guessed),
    "op": wrapped,
}
X = torch.empty(64, 64, device="meta")


def launches_listed(plan):
    pricing, graphs = Pricing.of(plan.grouping), plan.grouping.graphs.values()
    sides = [unpriced_in([each for p in graphs for each in side(p, pricing)]) for side in (priced, priced_eager)]
    assert {each.op for side in sides for each in side} == {"triton.double"}
    assert all(each.source.startswith("test_triton_kernels.py:") for side in sides for each in side)
    return [sum(each.calls for each in side) for side in sides]


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_launch_is_captured_and_named_as_the_cause(name):
    launch = LAUNCHES[name]
    program = explorer.capture(lambda x: launch(x.sin()).cos(), X, gpu="H100")
    for plan in (program.partition(), program.inductor()):
        assert launches_listed(plan) == [1, 1]
        assert "the Triton kernel double" in plan.why("sin", "cos").text


def test_a_backward_may_launch_too():
    x = X.clone().requires_grad_()
    program = explorer.capture(lambda x: Doubling.apply(x.sin()).cos(), x, backward=True, gpu="H100")
    assert launches_listed(program.partition()) == launches_listed(program.inductor()) == [2, 2]


@pytest.mark.parametrize("name", ["plain", "tuned", "guessed"])
@pytest.mark.parametrize("wrap", [lambda fn: fn, torch.compiler.disable], ids=["compiled", "skipped"])
def test_a_launch_is_recorded(name, wrap):
    launch, run = wrap(LAUNCHES[name]), triton.JITFunction.run
    with triton_launches_as_ops():
        program = explorer.record(lambda x: launch(x.sin()).cos(), X)
    assert launches_listed(program.partition()) == [1, 1]
    assert bool(program.breaks) == (wrap is torch.compiler.disable)
    assert triton.JITFunction.run is run
