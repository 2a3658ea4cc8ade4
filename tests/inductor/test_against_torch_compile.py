"""On the CPU, the plan is compared with torch.compile directly."""

import pytest
import torch
import torch.nn.functional as F
from inductor.kernel_cases import PROGRAMS
from inductor.record_kernels import autocast, compiled_graphs
from torch.utils.checkpoint import checkpoint

import explorer

QUICK = ("embed_and_flip",)
SLOW = (
    "tiny",
    "mlp_autocast",
    "conv_bn_relu",
    "adam",
    "route",
    "attention_by_hand",
    "scatter",
    "write_cache",
    "cumsum",
)


def assert_same_kernels(fn, args, backward):
    groups = explorer.capture(fn, *args, backward=backward).inductor().groups()
    with torch.set_grad_enabled(backward):
        real = compiled_graphs(fn, args, {})
    assert {group.graph for group in groups} == set(real)
    for name, graph in real.items():
        kinds = [group.kind for group in groups if group.graph == name]
        calls = sum(kernel["kind"] == "library" for kernel in graph["kernels"])
        assert (kinds.count("fused"), len(kinds)) == (graph["loops"], graph["loops"] + calls)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_the_kernels_are_torch_compiles(name):
    build, dtype, backward = PROGRAMS[name]
    fn, args, _ = build("cpu")
    with autocast("cpu", dtype):
        assert_same_kernels(fn, args, backward)


@pytest.mark.slow
def test_checkpointed_ops_are_recomputed():
    def fn(x, w):
        return checkpoint(lambda x, w: (F.gelu(x @ w) @ w).cos(), x, w, use_reentrant=False).sum()

    assert_same_kernels(fn, [torch.randn(16, 16, requires_grad=True) for _ in "xw"], True)


@pytest.mark.gpu
def test_a_real_card_agrees_with_the_pretended_one_and_still_compiles():
    def fn(x, w):
        return F.silu(F.layer_norm(x, (256,)) @ w).softmax(-1).sum(0)

    def launches(plan):
        return [(group.graph, group.kind, group.ops, group.bytes) for group in plan.groups()]

    inputs = [torch.randn(256, 256, requires_grad=True) for _ in "xw"]
    pretended = explorer.capture(fn, *inputs, backward=True, gpu=torch.cuda.get_device_name()).inductor()
    inputs = [tensor.detach().cuda().requires_grad_() for tensor in inputs]
    real = explorer.capture(fn, *inputs, backward=True).inductor()
    named = explorer.capture(fn, *inputs, backward=True, gpu=torch.cuda.get_device_name()).inductor()
    assert launches(real) == launches(pretended) == launches(named)
    with torch.no_grad():
        torch.testing.assert_close(real.compile()(*inputs), fn(*inputs), rtol=1e-3, atol=1e-3)
