"""Writes to inputs, shared memory, and what autograd makes of both."""

import random

import pytest
import torch
from comparing import BACKENDS, assert_same, compiled, sharing
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import explorer
from explorer.capture.tracing.aot import AotTrace

ROWS = 64


def rows_at(cache, at, fresh):
    cache[at] = fresh * 2 + 1


def through_a_view(cache, at, fresh):
    cache.view(-1, 4, 2).transpose(1, 2)[at] = fresh.view(-1, 2, 4).sin()


def copied_and_read(cache, at, fresh):
    return cache.index_copy_(0, at, fresh.cos() * 2).sum(0) * 3


def scattered(cache, at, fresh):
    cache.scatter_add_(0, at[:, None].expand(2, 8), fresh + 1)


def sliced(cache, at, fresh):
    cache[3:5] = fresh * 2 + 1
    return cache[:5]


def nested(cache, at, fresh):
    cache[4:40][1:9][at, :] = fresh
    cache[7, 2:4].mul_(3).add_(1)
    cache.diagonal().zero_()


def shifted(cache, at, fresh):
    cache[1:3] = cache[:2].clone()


def old_and_new(cache, at, fresh):
    old = cache[:6] * 2
    cache[at] = fresh
    return (old + cache[:6]).sin()


def columns(cache, at, fresh):
    cache[::32, 1:] = fresh[:, 1:] * 0.5 + 1
    cache[:, 0] += 1
    cache[:, 3] = cache[:, 2]
    cache[::32].t().copy_(fresh.t().double()).relu_()
    return cache[:, 3]


WRITES = [rows_at, through_a_view, copied_and_read, scattered, sliced, nested, shifted, old_and_new, columns]


class NewTensors(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not any(value.alias_info for value in func._schema.returns):
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.itemsize)
        return result


def cache_inputs(device):
    return torch.randn(ROWS, 8, device=device), torch.tensor([5, 1], device=device), torch.randn(2, 8, device=device)


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("fn", WRITES)
def test_writing_a_few_rows_copies_no_others(fn, executor, device):
    cache, *rest = cache_inputs(device)
    theirs = cache.clone()
    fused = compiled(fn, cache, *rest, executor=executor, strict=True)
    for _ in range(2):
        assert_same((fused(cache, *rest), cache), (fn(theirs, *rest), theirs))
    version = cache._version
    with NewTensors() as made:
        fused(cache, *rest)
    assert cache._version > version
    assert made.largest < cache.numel() / 2 or fn is old_and_new  # its one kernel needs the cache in two states


@pytest.mark.parametrize("single_op", [False, True])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("step", [1, 32])
def test_a_write_to_a_slice_makes_no_tensor_with_its_gaps(step, backward, single_op):
    def fn(part, fresh, weight):
        part.copy_(fresh)
        return part, (part + weight).sin()

    cache, _, fresh = cache_inputs("cpu")
    theirs, weight = cache.clone(), torch.randn(8, requires_grad=backward)
    part, rules = cache[::step][:2], explorer.Rules(single_op=single_op)
    fused = compiled(fn, part, fresh, weight, backward=backward, rules=rules, strict=True)
    with NewTensors() as made:
        got = fused(part, fresh, weight)
    assert got[0] is part
    assert_same((got, cache), (fn(theirs[::step][:2], fresh, weight), theirs))
    assert made.largest == fresh.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("fn", WRITES)
def test_a_cuda_graph_writes_to_the_cache_of_each_call(fn, moves):
    inputs = [cache_inputs("cuda") for _ in range(5)] if moves else [cache_inputs("cuda")] * 5
    fused = compiled(fn, *inputs[0], executor="nvfuser", cuda_graph=True)
    for cache, *rest in inputs:
        theirs = cache.clone()
        assert_same((fused(cache, *rest), cache), (fn(theirs, *rest), theirs))


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
def test_many_written_parameters_are_stored_in_one_call(executor, device):
    @torch.no_grad()
    def step(weights, gradients):
        torch._foreach_add_(weights, gradients, alpha=-0.5)
        return gradients[0].sin() * 2

    weights = [nn.Parameter(torch.randn(size, device=device)) for size in range(2, 22)]
    gradients = [torch.randn_like(weight) for weight in weights]
    expected = [weight.detach() - gradient / 2 for weight, gradient in zip(weights, gradients, strict=True)]
    fused = compiled(step, weights, gradients, executor=executor)
    calls = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    with Calls():
        fused(weights, gradients)
    torch.testing.assert_close(weights, expected)
    assert [call for call in calls if "_foreach_copy_" in str(call)] == [torch.ops.aten._foreach_copy_.default]
    assert calls.count(torch.ops.aten.copy_.default) < len(weights)
    versions = [weight._version for weight in weights]
    fused(weights, gradients)  # under a dispatch mode, torch itself counts no write
    assert all(weight._version > old for weight, old in zip(weights, versions, strict=True))


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
def test_a_returned_view_keeps_its_gradient(executor, device):
    x, mask = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    fused = compiled(lambda x, mask: (x[:2], (mask * 2 + 1).sin()), x, mask, executor=executor, backward=True)
    assert torch.autograd.grad(fused(x, mask)[0].sum(), x)[0].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("inside", [False, True])
def test_a_buffer_may_change_before_backward(inside, executor, device):
    scale, x = torch.full((8,), 2.0, device=device), torch.randn(4, 8, device=device, requires_grad=True)

    def fn(x):
        y = (x / (scale + 1).sqrt()).tanh()
        if inside:
            scale.data.mul_(5)
        return y

    expected = torch.autograd.grad((x / 3**0.5).tanh().sum(), x)
    y = compiled(fn, x, executor=executor, backward=True)(x)
    scale.data.add_(7)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


@pytest.mark.parametrize("reduce", [torch.var, torch.std])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_spread_of_a_scalar(reduce):
    def fn(x):
        return reduce(x, 0) + 1, reduce(x, -1, correction=0) + 1

    assert_same(compiled(fn, torch.tensor(2.0))(torch.tensor(2.0)), fn(torch.tensor(2.0)))


def test_shared_memory_of_two_types_is_refused():
    x = torch.ones(4)
    with pytest.raises(explorer.ExplorerError, match="`a` and `b` share memory that the program writes to"):
        explorer.capture(lambda a, b: a.add_(1) + b, x, x.view(torch.int32))


@pytest.mark.parametrize("ends_on", [False, True])
def test_a_program_that_starts_with_grad_off(ends_on):
    def fn(x):
        scale = x.cos()
        torch.set_grad_enabled(True)
        y = x.sin() * scale
        torch.set_grad_enabled(ends_on)
        return [y]

    x = torch.randn(4, requires_grad=True)
    aot = AotTrace([x], ["x"], {id(x)}, [], recompute=True)
    aot.run(fn, backward=True, grad_enabled=False)
    runtime = aot.runtime(1)
    runners = {name: lambda inputs, graph=graph: graph.module(*inputs) for name, graph in runtime.graphs.items()}
    with torch.no_grad():
        [y] = runtime.run([x], runners)
        assert torch.is_grad_enabled() == ends_on
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos() ** 2)


# A cut takes a 6 x 6 tensor to a 4 x 4 one.
CUTS = [lambda t: t[:4, :4], lambda t: t[2:, 1:5], lambda t: t[1:5, 2:].t(), lambda t: t.view(-1)[3:19].view(4, 4)]
VIEWS = [lambda t: t, lambda t: t.t(), lambda t: t[1:3], lambda t: t[:, 2], lambda t: t[1, ::2], lambda t: t.diagonal()]
VALUES = [lambda a, b: a * 0.5 + b, lambda a, b: (a + b).tanh(), lambda a, b: a.clone().sin() - b.sum(0)]
CHANGES = [
    lambda t, value: t.add_(value),
    lambda t, value: t.copy_(value),
    lambda t, value: t.index_copy_(0, torch.ones(1, dtype=torch.long, device=t.device), value[:1]),
    lambda t, value: t.index_put_((torch.zeros(1, dtype=torch.long, device=t.device),), value[1]),
    lambda t, value: t[:1].copy_(value[1:2]),
]


def random_program(seed):
    choose = random.Random(seed).choice
    steps = [
        (choose([None, *CHANGES]), choose(VIEWS), choose(VALUES), *(choose(range(12)) for _ in range(3)))
        for _ in range(choose([1, 2, 3, 5]))
    ]
    returned = [(choose(range(12)), choose(VIEWS)) for _ in range(choose([1, 2, 3]))]

    def fn(*inputs):
        pool = list(inputs)
        for change, view, value, target, a, b in steps:
            pool.append(value(pool[a % len(pool)], pool[b % len(pool)]))
            if change:
                change(view(pool[target % len(inputs)]), view(pool[-1]))
        return [view(pool[at % len(pool)]) for at, view in returned]

    return fn


def random_inputs(seed, device):
    """The leaves, the memory that the inputs lie in, and the inputs."""
    choose = random.Random(-seed).choice
    torch.manual_seed(seed)
    leaves = [torch.randn(6, 6, device=device, requires_grad=choose([False, True])) for _ in range(3)]
    memory = [leaf * 1 for leaf in leaves]
    sources = choose([(0, 1, 2), (0, 1, 2), (0, 0, 1), (0, 0, 0)])
    is_dense = sources == (0, 1, 2) and choose([False, True])
    inputs = [choose(CUTS)(memory[at]) for at in sources]
    return leaves, memory, [tensor.clone() for tensor in inputs] if is_dense else inputs


def outcome(fn, seed, device):
    leaves, memory, inputs = random_inputs(seed, device)
    outputs = fn(*inputs)
    used = [t for t in (outputs[0], *(memory if seed % 2 else ())) if t.requires_grad]
    loss = sum((t * torch.arange(t.numel(), device=device).view(t.shape).cos()).sum() for t in used)
    for retain in (True, False) if used else ():
        loss.backward(retain_graph=retain)
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    shared = [memory for _, memory in sharing([*inputs, *outputs])]
    return [t.detach() for t in (*outputs, *memory, *inputs, *gradients)], shared


def check_random_program(seed, executor="aten", device="cpu"):
    fn = random_program(seed)
    expected, expected_sharing = outcome(fn, seed, device)
    fused = compiled(fn, *random_inputs(seed, device)[2], executor=executor, backward=True)
    got, got_sharing = outcome(fused, seed, device)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert got_sharing == expected_sharing


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("seed", [*range(6, 14), *(pytest.param(n, marks=pytest.mark.slow) for n in range(21, 34))])
def test_random_writes_and_views_match_eager(seed, executor, device):
    check_random_program(seed, executor, device)
