"""A compiled callable gives eager's gradients, whichever outputs are used, or says that it has none to give."""

import copy

import pytest
import torch
import torch.nn.functional as F
from comparing import BACKENDS, backpropagate, compiled, relative_error
from torch import nn

import explorer
from explorer.execute.recipes.algebra import simplified
from explorer.primitives.table import run_in_torch

refused = pytest.raises(explorer.ExplorerError, match="captured without backward=True")


def block(device="cpu"):
    return nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)).to(device)


@pytest.mark.parametrize(
    ("device", "options"),
    [("cpu", {}), pytest.param("cuda", {"executor": "nvfuser", "cuda_graph": True}, marks=pytest.mark.gpu)],
)
def test_a_block_with_no_backward_says_so(device, options):
    model, x, other = block(device), torch.randn(2, 4, device=device), torch.ones(4, device=device).requires_grad_()
    fused = compiled(model, x, **options)
    for _ in range(4):
        torch.testing.assert_close(fused(x), model(x))
        with refused:
            (other + fused(x)).sum().backward()
    with refused:
        torch.autograd.grad((model(x) + fused(x)).sum(), model[2].bias)
    with torch.no_grad():
        assert not fused(x).requires_grad


def test_what_needs_no_gradient_in_eager_needs_none():
    teacher, x = block(), torch.randn(2, 4, requires_grad=True)

    def fn(x):
        with torch.no_grad():
            target = teacher(x)
        return target, x.detach().sin() * 2, torch.ones_like(x) * 2, x.sin() > 0, x.sin() * 2

    assert [each.requires_grad for each in compiled(fn, x)(x)] == [each.requires_grad for each in fn(x)]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def test_with_no_backward_a_view_of_an_input_has_eagers_gradient():
    def fn(x):
        y = x.sin() * 2
        return x, x.t()[1:], y, y, y[0], Reversed.apply(x)

    x = torch.randn(3, 3, requires_grad=True)
    same, view, *computed = compiled(fn, x)(x)
    assert same is x and computed[0] is computed[1]
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (view, fn(x)[1])))
    for each in computed:
        with refused:
            each.sum().backward()


@pytest.mark.parametrize(
    "target", [lambda w: w * 1, lambda w: (w * 1)[1:], lambda w: torch.zeros(4), lambda w: torch.zeros(5)[1:]]
)
def test_with_no_backward_a_write_is_not_taken_for_a_constant(target):
    weight, count = torch.ones(4, requires_grad=True), torch.zeros(())

    def fn(x):
        x.add_(weight.sum().sin() * 2)
        count.add_(1)

    written = target(weight)
    compiled(fn, written)(written)
    assert not count.requires_grad
    with refused:
        (written.sum() + weight.sum()).backward()


def test_a_program_that_runs_only_with_gradients_off():
    weight = torch.ones(4, requires_grad=True)
    result = compiled(lambda w: w.mul_(2).sin() * 2, weight)(weight)
    assert weight.is_leaf and weight.tolist() == [2] * 4
    with refused:
        result.sum().backward()


class Pair(torch.autograd.Function):
    """Eager gives it zeros for a result that is not used."""

    forward = staticmethod(lambda ctx, x: (x * 2, x * 3))
    backward = staticmethod(lambda ctx, a, b: a * (b + 1).exp() + b)


def distance(w, head, start):
    return (w * 2).sin().sum(), (w - start).square().sum().sqrt()


def two_heads(w, head, start):
    hidden = (w @ start).tanh()
    return hidden.square().mean(), ((hidden * 0) @ head).log(), F.cross_entropy(hidden @ head, start[0].argsort())


def views(w, head, start):
    hidden = (w - start).sin()
    return hidden[0], hidden[1:], hidden.abs().sqrt().t(), (head * hidden).rsqrt()


def pieces(w, head, start):
    left, right = (w - start).chunk(2)
    return left.sin() * 2, right.sqrt() * head[:2]


def writes(w, head, start):
    return (w * 2).sin(), start.sub_(w).sqrt_() * head


def custom(w, head, start):
    first, second = Pair.apply(w - start)
    return first.cos(), second.sqrt() * head


def several_results(w, head, start):
    return *torch.std_mean(w - start, 1)[::-1], *torch.linalg.eigh((w - start) * head)


UNUSED = [distance, two_heads, views, pieces, writes, custom, several_results]


def gradients(fn, used, device):
    torch.manual_seed(1)
    w, head = (torch.rand(4, 4, device=device).requires_grad_() for _ in range(2))
    outputs = fn(w, head, w.detach().clone())
    sum(outputs[at].sum() for at in used).backward()
    return w.grad, head.grad


def example(device):
    return *(torch.rand(4, 4, device=device).requires_grad_() for _ in range(2)), torch.rand(4, 4, device=device)


@pytest.mark.parametrize(("executor", "device"), [*BACKENDS[:2], BACKENDS[-1]])
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("fn", UNUSED)
def test_an_unused_output_plays_no_part(fn, recompute, executor, device):
    program = explorer.capture(fn, *example(device), backward=True, recompute=recompute)
    fused = program.partition().compile(executor, strict=True)
    assert gradients(fn, [0], device)[0].isfinite().all()
    for used in ([0], [0, 1], [0, -2], [0]):
        torch.testing.assert_close(gradients(fused, used, device), gradients(fn, used, device), equal_nan=True)


@pytest.mark.gpu
def test_an_unused_output_in_a_cuda_graph():
    fused = compiled(two_heads, *example("cuda"), executor="nvfuser", backward=True, cuda_graph=True, strict=True)
    for used in [[0]] * 4 + [[0, 2]] * 4 + [[0]]:
        torch.testing.assert_close(gradients(fused, used, "cuda"), gradients(two_heads, used, "cuda"))


def test_a_recorded_step_leaves_an_unused_head_alone():
    def step(model, x):
        hidden = model["body"](x)
        logged = (model["head"](hidden) * 0).square().sum().sqrt()
        torch._dynamo.graph_break()
        loss, logged = hidden.sin().sum(), logged.sqrt() * 2
        loss.backward()
        return logged

    model, x = nn.ModuleDict({"body": block(), "head": nn.Linear(4, 2)}), torch.randn(2, 4)
    fused, twin = explorer.record(step, model, x).partition().compile("aten"), copy.deepcopy(model)
    for run, each in ((fused, model), (step, twin)):
        each.zero_grad()
        run(each, x)
    assert model["head"].weight.grad is None
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, twin)))


def test_logits_beside_a_loss_need_no_other_kernels():
    def fn(x, w):
        logits = (x @ w).tanh()
        return logits.square().mean(), logits

    x, w = torch.randn(2, 3, 4), torch.randn(4, 4, requires_grad=True)
    fused = compiled(fn, x, w, backward=True)
    planned = fused.partitions
    torch.testing.assert_close(*(torch.autograd.grad(run(x, w)[0], w) for run in (fused, fn)))
    assert fused.partitions == planned
    assert {partition.status for partition in planned} == {"fused"}


LOGSUMEXPS = {
    "of a product": lambda x: (x * 37).logsumexp(-1),
    "beside its operand": lambda x: (scaled := x.softmax(-1) * 320) + scaled.logsumexp(-1, keepdim=True),
    "of a transpose": lambda x: (x * 29 + 1).mT.logsumexp(0),
}


@pytest.mark.parametrize("name", LOGSUMEXPS)
def test_a_half_logsumexp_has_as_near_a_gradient_as_eagers(name):
    def as_fused(recipe, inputs, options):
        return explorer.Kernel(lambda tensors: run_in_torch(simplified(recipe), *tensors))

    def gradient(call, dtype):
        leaf = x.detach().to(dtype).requires_grad_()
        backpropagate(call(leaf))
        return leaf.grad

    fn, x = LOGSUMEXPS[name], (torch.randn(64, 320) * 3).bfloat16().requires_grad_()
    fused = compiled(fn, x, executor=explorer.Executor("as fused", as_fused), backward=True, strict=True)
    exact = gradient(fn, torch.float64)
    assert relative_error(gradient(fused, x.dtype), exact) < 1.2 * relative_error(gradient(fn, x.dtype), exact)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_gate_from_a_mean_over_space_launches_no_copies(layout):
    def gated(x, w):
        return x * F.conv2d(F.adaptive_avg_pool2d(x, 1), w).sigmoid()

    args = [torch.randn(shape).to(memory_format=layout).requires_grad_() for shape in ((4, 6, 5, 5), (6, 6, 1, 1))]
    plan = explorer.capture(gated, *args, backward=True).partition()
    plan.groups().expect(0, kind="eager")
    ours, eagers = (torch.autograd.grad(run(*args).square().sum(), args) for run in (plan.compile("aten"), gated))
    torch.testing.assert_close(ours, eagers, check_stride=True)
