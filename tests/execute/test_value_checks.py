"""A value that eager refuses, such as an index out of range, is an error in a compiled plan too."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from comparing import BACKENDS, assert_same, compiled

import explorer
from explorer.execute.launching.assertions import assert_between, assert_index

SIZE = 6
ON_A_CPU = BACKENDS[:2]


def shifted_labels(w, i):
    return F.cross_entropy(w * 2, F.pad(i, (0, 1), value=-100)[1:].contiguous())


def asserted(w, i):
    torch._assert_async((i < SIZE).all())
    return w.sin() * 2


# By name: the program, indices that it takes, and indices that it refuses.
LOOKUPS = {
    "embedding": (lambda w, i: F.embedding(i.view(2, 3), w).sin(), [0, 5], [-1, 6, 2**40]),
    "int32": (lambda w, i: F.embedding(i.int(), w).sin(), [5], [-1, 6]),
    "index": (lambda w, i: w[i].sin(), [-6, 5], [-7, 6]),
    "two indices": (lambda w, i: w[:2][i * 0 + 1, i] * 2, [-6, 5], [-7, 6]),
    "index_select": (lambda w, i: w.sin().index_select(1, i) * 2, [5], [-1, 6]),
    "gather": (lambda w, i: w.gather(0, i[:, None].expand(6, 6)).sin(), [5], [-1, 6]),
    "take": (lambda w, i: w.take(i).sin() * 2, [-36, 35], [-37, 36]),
    "computed inside": (lambda w, i: F.embedding(i * 3 // 2 - 1, w).sin(), [2], [0, 5]),
    "a slice of the indices": (lambda w, i: F.embedding(i[1:], w).sin(), [5], [6]),
    "a comparison hides the NaN": (lambda w, i: (F.embedding(i, w) > 0) * w, [5], [6]),
    "a table of integers": (lambda w, i: w * (w > 0).long()[i] + 1, [-6], [6]),
    "entropy": (lambda w, i: F.cross_entropy(w, i), [-100, 5], [-1, -99, -101, 6]),
    "ignored beyond the classes": (lambda w, i: F.cross_entropy(w, i, ignore_index=255), [255], [-100, 6, 254]),
    "ignored among the classes": (lambda w, i: F.nll_loss(w * 2, i, w[0].detach(), ignore_index=2), [2], [-100, 6]),
    "entropy of pixels": (lambda w, i: F.cross_entropy(w.view(1, 6, 2, 3), i.view(1, 2, 3)), [-100], [-1, 6]),
    "shifted labels": (shifted_labels, [-100, 5], [6]),
    "one_hot": (lambda w, i: F.one_hot(i, SIZE) * w, [5], [-1, 6]),
    "its own assertion": (asserted, [5], [6]),
    "probabilities": (lambda w, i: F.binary_cross_entropy(i / 8 + w[0] * 0, (w[1] > 0).float()), [7], [-1, 9]),
    "draws": (lambda w, i: torch.bernoulli(i / 8) * 0 + w, [0, 8], [-1, 9]),
    "deviations": (lambda w, i: torch.normal(w[0].detach(), i * 1.0) * 0 + w, [0], [-1]),
}
DIVISIONS = {
    "floor": (lambda w, i: (i + 9) // (i - 7) * w, [-1], [7]),
    "trunc": (lambda w, i: (i + 9).div(i, rounding_mode="trunc") * w, [-1], [0]),
    "remainder": (lambda w, i: 9 % (i * 2) * w, [-1], [0]),
    "fmod": (lambda w, i: (i + 9).fmod(i) * w, [-1], [0]),
}


def indices(last, device="cpu"):
    return torch.tensor([1, 2, 3, 4, 1, last], device=device)


@pytest.mark.parametrize(("executor", "device"), ON_A_CPU)
@pytest.mark.parametrize("name", LOOKUPS | DIVISIONS)
def test_what_eager_refuses_is_refused(name, executor, device):
    fn, taken, refused = (LOOKUPS | DIVISIONS)[name]
    table = torch.randn(SIZE, SIZE, requires_grad=True)
    fused = compiled(fn, table, indices(1), executor=executor, backward=True, strict=True)
    for last in refused:
        for run in (fn, fused):
            with pytest.raises((IndexError, RuntimeError)):
                run(table, indices(last))
    for last in taken:
        results = [run(table, indices(last)) for run in (fused, fn)]
        torch.testing.assert_close(*[(each, torch.autograd.grad(each.sum(), table)) for each in results])
    assert "fused" in {partition.status for partition in fused.partitions}


def test_the_error_names_the_line_and_comes_before_any_write():
    def fn(cache, table, index):
        cache[0] = table[0] * 2 + 1
        return F.embedding(index + 1, table).sin()

    cache, table = torch.zeros(2, SIZE), torch.randn(SIZE, SIZE)
    with pytest.raises(explorer.ExplorerError, match=r"index 6 is out of range for embedding \(test_value_checks.py:"):
        compiled(fn, cache, table, indices(1))(cache, table, indices(5))
    assert not cache.any()


def test_a_lookup_that_only_backward_makes_is_checked():
    class Reordered(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, index):
            ctx.save_for_backward(index)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient[ctx.saved_tensors[0]] * 2, None

    x = torch.randn(SIZE, requires_grad=True)
    result = compiled(lambda x, i: Reordered.apply(x, i), x, indices(1), backward=True)(x, indices(SIZE))
    with pytest.raises(IndexError):
        result.sum().backward()


def positions(table, x):
    return F.embedding(torch.arange(len(x), device=x.device), table) + x


def test_more_positions_than_the_table_has():
    table, x = torch.randn(SIZE, 4), torch.randn(SIZE + 1, 4)
    fused = compiled(positions, table, x[:SIZE])
    assert_same(fused(table, x[:SIZE]), positions(table, x[:SIZE]))
    with pytest.raises(IndexError, match="index 6"):
        fused(table, x)


def test_division_by_the_number_zero():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda i: ((i + 1) * 2) % 0, indices(1))(indices(1))


@pytest.mark.parametrize(
    ("fn", "launches"),
    [
        (lambda w, i: F.embedding(i, w).sin(), 2),
        (lambda w, i: F.embedding(i, w) + F.embedding(i, w).sin(), 2),
        (lambda w, i: F.cross_entropy(w, i), 4),
        (lambda w, i: positions(w, w), 1),
        (lambda w, i: F.embedding(i, w), 1),
    ],
)
def test_a_prediction_counts_the_checks(fn, launches):
    plan = explorer.capture(fn, torch.randn(SIZE, SIZE), indices(1), gpu="H100").partition()
    assert plan.predict().launches == launches


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_gpus_assertions_run_on_a_cpu_too(shape):
    def index(value, dtype=torch.int64):
        return torch.full(shape, value, dtype=dtype)

    assert_index(index(5).expand(4, *shape), 6)
    assert_index(index(-6, torch.int32), 6, wraps=True)
    assert_index(index(-100), 6, ignored=-100)
    assert_between(index(1).float(), 0, 1)
    for value, settings in [(6, {}), (-1, {}), (-7, {"wraps": True}), (6, {"wraps": True}), (-99, {"ignored": -100})]:
        with pytest.raises((IndexError, RuntimeError)):
            assert_index(index(value), 6, **settings)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        assert_between(index(0) / 0, 0, 1)


def every_lookup(w, i):
    return [fn(w, i) for fn, _, _ in LOOKUPS.values()]


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_on_a_gpu_the_host_does_not_wait(cuda_graph):
    table, index = torch.randn(SIZE, SIZE, device="cuda"), indices(2, "cuda")
    fused = compiled(every_lookup, table, index, executor="nvfuser", cuda_graph=cuda_graph, strict=True)
    for _ in range(3):
        fused(table, index)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = fused(table, index)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, every_lookup(table, index))


_FAILS_ON_A_GPU = """
import sys, torch
from test_value_checks import LOOKUPS, SIZE, compiled, indices
fn, _, refused = LOOKUPS[sys.argv[1]]
table, index = torch.randn(SIZE, SIZE, device="cuda"), indices(1, "cuda")
fused = compiled(fn, table, index, executor="nvfuser", cuda_graph=True, strict=True)
for _ in range(3):
    fused(table, index)
torch.cuda.synchronize()
print("all is well so far", flush=True)
index[-1] = refused[0]
fused(table, index)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["index", "entropy"])
def test_on_a_gpu_a_replay_asserts(name):
    """In a process of its own, which the assertion leaves with no GPU."""
    here = Path(__file__).parent
    script = f"import sys; sys.path[:0] = {[str(here), str(here.parent)]}{_FAILS_ON_A_GPU}"
    done = subprocess.run([sys.executable, "-c", script, name], capture_output=True, text=True, check=False)
    assert "all is well so far" in done.stdout, done.stderr
    assert "device-side assert" in done.stderr
