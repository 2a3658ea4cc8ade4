import pytest
import torch
import torch.nn.functional as F
from comparing import compiled
from torch.utils._python_dispatch import TorchDispatchMode

import explorer
from explorer.execute.launching.stream_capture import capturing, replay

pytestmark = pytest.mark.gpu


def test_cuda_graph_keeps_earlier_results_and_sees_new_inputs():
    weight = torch.randn(256, device="cuda")
    inputs = [torch.randn(256, device="cuda") for _ in range(8)]
    fused = compiled(lambda x: (x * weight).tanh(), inputs[0], executor="nvfuser", cuda_graph=True)
    kept = [fused(x) for x in inputs]
    torch.testing.assert_close(kept, [(x * weight).tanh() for x in inputs])
    del kept
    for x in inputs:
        weight.add_(0.1)
        torch.testing.assert_close(fused(x), (x * weight).tanh())


def test_cuda_graph_draws_new_random_numbers():
    x = torch.ones(4096, device="cuda")
    fused = compiled(lambda x: F.dropout(x * 2), x, executor="nvfuser", cuda_graph=True)
    assert len({tuple(fused(x).tolist()) for _ in range(6)}) == 6


def test_a_dropped_graph_is_not_freed_during_a_capture():
    x, cycle, graph = torch.zeros(4, device="cuda"), [torch.cuda.CUDAGraph()], torch.cuda.CUDAGraph()
    cycle.append(cycle)
    with torch.cuda.stream(torch.cuda.Stream()):
        with capturing(cycle[0], "thread_local"):
            x.add_(1)
        with capturing(graph, "thread_local"):
            del cycle
            assert len([[] for _ in range(10**6)])  # enough to set off the collector
            x.add_(2)
    replay(graph)
    assert x.tolist() == [2] * 4


def normed(x):
    return F.layer_norm(x * 2, (256,)).softmax(-1)


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.copy_.default
        return func(*args, **(kwargs or {}))


def test_backward_reads_what_forward_saved_in_place():
    x, grad = torch.randn(8, 256, device="cuda", requires_grad=True), torch.randn(8, 256, device="cuda")
    fused = compiled(normed, x, executor="nvfuser", backward=True, cuda_graph=True)
    for _ in range(3):
        torch.autograd.grad(fused(x), x, grad)
    with Copies() as copies:
        got = torch.autograd.grad(fused(x), x, grad)
    assert copies.count == 0
    torch.testing.assert_close(got, torch.autograd.grad(normed(x), x, grad))


@pytest.mark.parametrize("in_place", [False, True])
def test_each_backward_sees_its_own_forward(in_place):
    x = torch.randn(8, 256, device="cuda", requires_grad=True)
    fused = compiled(lambda x: normed(x.sin()), x, executor="nvfuser", backward=True, cuda_graph=True)
    for pending in (1, 1, 1, 2, 5, 1, 3, 5, 1):  # five are more than there are recordings
        inputs = [x if in_place else torch.randn_like(x).requires_grad_() for _ in range(pending)]
        x.data.normal_()
        outputs = list(map(fused, inputs))
        for given, output in zip(inputs, outputs, strict=True):
            grad = torch.randn_like(x)
            expected = torch.autograd.grad(normed(given.sin()), given, grad)
            torch.testing.assert_close(torch.autograd.grad(output, given, grad), expected)
        del outputs, output


@pytest.mark.gpu
@pytest.mark.parametrize("views", ["free", "eager"])
def test_constants_on_the_cpu_are_recorded(views):
    def fn(x):
        picked = x[[2, 0, 1]] * torch.tensor(0.5) + torch.tensor([1.0, 2.0, 3.0, 4.0]).to(x.device)
        return torch.where(picked > 2, picked.sin(), torch.tensor(3.0).sqrt()) @ x.t()

    x = torch.randn(3, 4, device="cuda", requires_grad=True)
    fused = explorer.capture(fn, x, backward=True).partition({"views": views}).compile(cuda_graph=True, strict=True)
    for _ in range(4):
        x = torch.randn_like(x, requires_grad=True)
        torch.testing.assert_close(*[(out, *torch.autograd.grad(out.sum(), x)) for out in (fused(x), fn(x))])
