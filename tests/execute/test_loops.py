"""Partitions as loop nests: the same values, in the kernels that their kind needs."""

import random

import pytest
import torch
import torch.nn.functional as F
from comparing import backpropagate, compiled, relative_error, tensors_in
from execute.test_arrangements import InTorch

import explorer
from explorer.capture.tracing import recompute
from explorer.execute.nvfuser import tiling
from explorer.execute.nvfuser.executor import assembled
from explorer.execute.nvfuser.executor import build as build_on_nvfuser
from explorer.execute.nvfuser.rewrites import arrangements as arranging
from explorer.execute.recipes.algebra import simplified

LAST = torch.channels_last


def last(*shape):
    return lambda **settings: torch.randn(shape, **settings).contiguous(memory_format=LAST)


def plain(*shape):
    return lambda **settings: torch.randn(shape, **settings)


def classes(rows, count):
    return lambda device, dtype: torch.randint(-1, count, (rows,), device=device)


def batch_norm(x, w):
    return F.batch_norm(x + 100, None, None, w, w, training=True).tanh()


def group_norm(x, w):
    return F.silu(F.group_norm(x, 4, w, w))


def windows(x, w):
    normed = F.layer_norm(x, x.shape[-1:], w, w)
    return normed.view(-1, 2, 7, 2, 7, len(w)).transpose(2, 3).reshape(-1, 49, len(w))


def stream(x, y, w):
    """As after a convolution over time: the sum keeps the transposed layout, and so does its gradient."""
    total = x.tanh().mT + y
    return total, F.layer_norm(total, w.shape, w, w)


def pooled_tokens(x, w):
    return F.layer_norm(x, w.shape, w, w).mT.mean(-1)


def entropy(x, target):
    return F.cross_entropy(x.float(), target, ignore_index=-1)


def padded(activation, widths, value=0.0):
    return lambda x, w: F.pad(activation(F.batch_norm(x, None, None, w, w, training=True)), widths, value=value)


def densely_connected(x, y, w):
    return F.batch_norm(torch.cat([x, y], 1), None, None, w, w, training=True).tanh()


def rolled(shifts, dims):
    return lambda x, w: F.layer_norm(x, w.shape, w, w).roll(shifts, dims)


def distillation(student, teacher):
    return F.kl_div((student / 2).log_softmax(-1), (teacher.detach() / 2).softmax(-1), reduction="batchmean")


# With the most kernels that forward and backward may take.
KINDS = {
    "channels_last batch norm": (batch_norm, (last(24, 48, 9, 7), plain(48)), (3, 3)),
    "group norm": (group_norm, (plain(6, 40, 8, 12), plain(40)), (3, 3)),
    "channels_last group norm": (group_norm, (last(6, 40, 16, 24), plain(40)), (4, 5)),
    "short rows": (lambda x, w: F.rms_norm(x, (64,), w), (plain(9, 197, 64), plain(64)), (1, 2)),
    "windows": (windows, (plain(10, 196, 96), plain(96)), (1, 2)),
    "rows across memory": (lambda x, y: (x + y.mT).softmax(-1), (plain(3, 72, 40), plain(3, 40, 72)), (2, 3)),
    "few rows across memory": (lambda x, y: (x + y.mT).softmax(-1), (plain(2, 72, 40), plain(2, 40, 72)), (1, 1)),
    "a transposed stream": (stream, (plain(6, 96, 100), plain(6, 100, 96), plain(96)), (2, 4)),
    "pooled tokens": (pooled_tokens, (plain(16, 49, 96), plain(96)), (3, 5)),
    "bias": (lambda x, b: (x + b).square(), (plain(1000, 520), plain(520)), (0, 2)),
    "vocabulary": (lambda x: (x / 30).tanh().log_softmax(-1), (plain(5, 9000),), (1, 1)),
    "cross entropy": (entropy, (plain(70, 9000), classes(70, 9000)), (3, 1)),
    "long vocabulary": (entropy, (plain(64, 66_000), classes(64, 66_000)), (3, 1)),
    "odd vocabulary": (entropy, (plain(70, 5027), classes(70, 5027)), (3, 1)),
    "batch norm and a pad": (padded(F.relu6, (0, 1, 0, 1)), (last(24, 48, 9, 7), plain(48)), (4, 3)),
    "batch norm and a pad of ones": (padded(F.silu, (2, 1, 3, 0), 1.0), (last(24, 48, 9, 7), plain(48)), (4, 3)),
    "batch norm and more channels": (padded(F.hardswish, (0, 0, 0, 0, 8, 8)), (last(24, 48, 9, 7), plain(48)), (4, 3)),
    "batch norm of a cat": (densely_connected, (last(24, 32, 9, 7), last(24, 16, 9, 7), plain(48)), (4, 4)),
    "a roll along rows": (rolled(3, -1), (plain(10, 196, 96), plain(96)), (2, 3)),
    "a roll of windows": (rolled((-3, -3), (1, 2)), (plain(10, 14, 14, 96), plain(96)), (2, 3)),
    "two softmaxes in one loss": (distillation, (plain(70, 9000), plain(70, 9000)), (2, 1)),
    "pooling": (lambda x: x.relu().mean((2, 3)), (last(40, 64, 7, 7),), (2, 0)),
}


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(arranging, "LARGE_BYTES", 0)
    monkeypatch.setattr(tiling, "FEW_ELEMENTS", 2**13)
    monkeypatch.setattr(recompute, "MANY_ELEMENTS", 0)


def as_nests(counts):
    """On a CPU torch stands in for each fusion. `counts` gets each partition's kernels, or 0 if it is no loop nest."""

    def build(recipe, inputs, options):
        arrangement = next(arranging.arrangements(simplified(recipe)))
        counts.append(len(arrangement.fusions) * (arrangement.label == "loop nests"))
        if recipe.device.type == "cpu":
            return assembled(arrangement, [InTorch(fusion, False) for fusion in arrangement.fusions], "")
        return build_on_nvfuser(recipe, inputs, options)

    return explorer.Executor("loop nests", build)


def check(fn, args, tolerance):
    counts, results = [], []
    args = [arg.requires_grad_(arg.is_floating_point()) for arg in args]
    exact = [arg.detach().double().requires_grad_() if arg.requires_grad else arg for arg in args]
    twins = [arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args]
    fused = compiled(fn, *args, executor=as_nests(counts), backward=True, strict=True)
    for run, given in ((fused, args), (fn, twins), (fn, exact)):
        backpropagate(result := run(*given))
        results.append(tensors_in((result, [arg.grad for arg in given])))
    for ours, eagers, right in zip(*results, strict=True):  # some gradients cancel, in eager too
        assert relative_error(ours, right) < max(tolerance, 4 * relative_error(eagers, right))
    return counts


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("long" in name)) for name in KINDS])
def test_kinds(name, dtype, tolerance, device):
    fn, makers, most = KINDS[name]
    if dtype == torch.bfloat16 and fn is batch_norm:  # its large mean would round the input away
        fn = lambda x, w: F.batch_norm(x, None, None, w, None, training=True).tanh()  # noqa: E731
    counts = check(fn, [make(device=device, dtype=dtype) for make in makers], tolerance)
    assert [0 < count <= limit for count, limit in zip(counts, most, strict=True)] == [limit > 0 for limit in most]


@pytest.mark.parametrize("name", ["batch norm and a pad", "two softmaxes in one loss"])
def test_on_a_gpu_forward_writes_nothing_large_but_its_result(name):
    fn, makers, _ = KINDS[name]
    args = [make(device="meta", dtype=torch.bfloat16).requires_grad_() for make in makers]
    recipe = explorer.capture(fn, *args, backward=True, gpu="H100").partition().inspect(0).recipe
    fusions = next(arranging.arrangements(simplified(recipe))).fusions
    written = [spec.shape for fusion in fusions for spec in fusion.recipe.output_specs if spec.numel >= args[0].numel()]
    assert written == ([(24, 48, 10, 8)] if "pad" in name else [])


def nest_program(seed, device):
    """Reductions over any dimensions of tensors in any order, between reshapes and transposes."""
    chance = random.Random(seed)
    shape = chance.choice([(12, 20, 48), (6, 8, 10, 16), (130, 72), (3, 33, 7, 24), (4, 64, 64)])

    def operand():
        sizes = [size if chance.random() < 0.8 else 1 for size in shape]
        order = chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.3 else range(len(shape))
        return torch.empty_permuted(sizes, tuple(order), device=device).normal_()

    last_dim, outer = (len(shape) - 1,), tuple(range(len(shape) - 1))
    dims = [chance.choice([last_dim, last_dim, outer, outer[-1:], outer[:1], (0, *last_dim)]) for _ in "abc"]
    kinds = [chance.choice([torch.mean, torch.amax, torch.var, torch.sum]) for _ in "abc"]
    order, ending = chance.sample(range(len(shape)), len(shape)), chance.randrange(4)

    def fn(x, y, z):
        first = x.view(shape) * y.tanh() + z
        second = first * kinds[0](first, dims[0], keepdim=True).tanh()
        third = (second + kinds[1](second * x.view(shape), dims[1], keepdim=True).tanh()).sin()
        endings = third, third.permute(order).contiguous(), third.flatten(0, 1) * 2, third.roll(1, 0)
        return endings[ending], kinds[2](second, dims[2])

    return fn, [torch.randn(shape, device=device).flatten(-2), operand(), operand()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 12)) for seed in range(80)])
def test_random_programs(seed, device):
    check(*nest_program(seed, device), 1e-3)


EXTREMA = {
    "amax": lambda y: y.amax(1),
    "amin of a view": lambda y: y.view(8, 8, -1).amin((0, 2), keepdim=True),
    "max": torch.max,
    "median": torch.median,
    "infinity norm": lambda y: torch.linalg.vector_norm(y, torch.inf, 1),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", EXTREMA)
def test_an_extremum_is_looked_for_among_the_values_it_came_from(name, dtype, device):
    def fn(x, y):
        return EXTREMA[name](x * y + x).tanh()

    args = [torch.randn(64, 96, device=device, dtype=dtype).div_(4).requires_grad_() for _ in "xy"]
    graphs = explorer.capture(fn, *args, backward=True).explored.step.graphs
    assert {"add", "view"} & {value.name for value in graphs["forward"].saved}
    backpropagate(compiled(fn, *args, executor=as_nests([]), backward=True, strict=True)(*args))
    assert all(arg.grad.isfinite().all() for arg in args) and args[0].grad.any()


@pytest.mark.gpu
def test_dropout_in_a_nest_keeps_its_mask():
    x = torch.ones(4096, 768, device="cuda", requires_grad=True)
    fused = compiled(lambda x: ((y := F.dropout(x, 0.25)), y.softmax(-1)), x, executor="nvfuser", backward=True)
    dropped, soft = fused(x)
    dropped.sum().backward()
    torch.testing.assert_close((x.grad, soft), (dropped, dropped.softmax(-1)))
    for kept in ((dropped > 0).float().mean(0), (dropped > 0).float().mean(1)):
        assert 0.65 < kept.min() < kept.max() < 0.85


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("returns_dropped", [False, True])
def test_dropout_before_a_transposed_norm_is_drawn_once(returns_dropped, device):
    def fn(x, y):
        dropped = F.dropout(y, 0.5)
        total = x.mT + dropped
        return total, total.softmax(-1), dropped if returns_dropped else (dropped * total).sum(-1)

    x, y = torch.randn(6, 96, 100, device=device), torch.ones(6, 100, 96, device=device)
    total, soft, last = compiled(fn, x, y, executor=as_nests([]), strict=True)(x, y)
    dropped = (total - x.mT).round()
    torch.testing.assert_close(soft, total.softmax(-1))
    torch.testing.assert_close(last, dropped if returns_dropped else (dropped * total).sum(-1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inner", [2, 8])
def test_a_short_inner_run_is_reduced_apart(inner, device, monkeypatch):
    monkeypatch.setattr(arranging, "LARGE_BYTES", 2**40)
    x = torch.randn(2, 5000, inner, device=device, dtype=torch.bfloat16)
    check(lambda x: (x.float().sum((0, 2)), x.float().var((0, 2))), [x], 2e-2)
    assert "[0, 2]" not in explorer.capture(lambda x: x.sin().sum((0, 2)), x).partition().inspect(0).definition


@pytest.mark.parametrize("device", DEVICES)
def test_a_convolutions_bias_and_layout_join_its_neighbours(device, monkeypatch):
    monkeypatch.setattr(recompute, "_is_on_cuda", lambda node: True)

    def fn(x, w, b):
        first = F.conv2d(x, w, b, padding=1)
        return F.conv2d(group_norm(first.contiguous(), b), w, b, padding=1).tanh() + F.conv2d(x, w, padding=1)

    args = [make(device=device, dtype=torch.float32) for make in (last(4, 16, 12, 12), last(16, 16, 3, 3), plain(16))]
    args[1] /= 12
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(fn, args, 1e-4)
    for graph in explorer.capture(fn, *args, backward=True).explored.step.graphs.values():
        for op in (op for op in graph.ops if "convolution" in op.name):
            assert all(x.meta["val"].is_contiguous(memory_format=LAST) for x in op.all_input_nodes)
            assert not (op.args[-1][2] if graph.is_backward else op.args[2])


def test_a_repeated_output_is_written_by_its_kernel():
    def fn(k):
        return (k * 2)[:, :, None].expand(3, 4, 4, 40, 16).reshape(3, 16, 40, 16)

    assert check(fn, [torch.randn(3, 4, 40, 16)], 1e-6) == [1, 1]


JOINS = {
    "cat": lambda x, y: torch.cat([x.relu(), y], 1),
    "pad": lambda x, y: F.pad(x * y, (1, 2, 0, 3), value=2.0),
    "slices": lambda x, y: torch.cat([(x + y)[:, :, 2:], y[:, :, :2].sin()], 2) + 1,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", JOINS)
def test_joins_in_channels_last(name, device):
    check(JOINS[name], [last(3, 16, 9, 7)(device=device) for _ in "xy"], 1e-5)
