"""The views and lone copies between partitions, which run in fewer or wider calls than eager's."""

import random

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same, backpropagate, compiled, sharing
from torch.utils._python_dispatch import TorchDispatchMode

import explorer
from explorer.graph import copies

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


def calls_of(fused, *args):
    fused(*args)
    with Calls() as calls:
        fused(*args)
    return calls.seen


def random_view(chance, x):
    a, b = chance.randrange(x.ndim), chance.randrange(x.ndim)
    views = [
        lambda: x.transpose(a, b),
        lambda: x.unsqueeze(a).expand(*x.shape[:a], 3, *x.shape[a:]),
        lambda: x.narrow(a, x.shape[a] // 2, (x.shape[a] + 1) // 2),
        lambda: x.select(a, -1) if x.ndim > 1 else x[::2],
        lambda: x.reshape(-1, x.shape[-1]),
        lambda: x.squeeze(a) if x.ndim > 1 else x,
        lambda: x.chunk(2, a)[-1],
    ]
    return chance.choice(views)()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_random_views_give_eagers_values_layout_and_sharing(seed, backward):
    def fn(x):
        chance, found = random.Random(seed), [x, x.cumsum(0)]
        for _ in range(24):
            found.append(random_view(chance, chance.choice(found[-3:])))
        return x.sin().cos(), found[8].cumsum(0), found[16], found[-1]

    whole = torch.randn(3, 4, 6, 8, requires_grad=backward)
    fused = compiled(fn, whole[0], backward=backward)
    for x in (whole[0], whole[2]):
        results = []
        for run in (fused, fn):
            whole.grad, result = None, run(x)
            if backward:
                torch.autograd.backward(result, [torch.ones_like(each) for each in result], retain_graph=True)
            # Tracing gives a dimension of size 1 another stride than eager does.
            results.append(([each.squeeze() for each in result], whole.grad, sharing([x, *result])))
        assert_same(*results)


def test_only_a_run_of_views_that_leaves_the_graph_is_dispatched_and_that_once():
    def fn(x, w):
        return (x.t().t() @ w.view(4, 2, 6).transpose(0, 1)[1]).cumsum(0), x.sin().cos(), w.t()[1:]

    args = torch.randn(3, 4), torch.randn(8, 6)
    views = [op for op, _ in calls_of(compiled(fn, *args), *args) if op.is_view]
    assert views == [torch.ops.aten.as_strided.default]


def test_a_returned_view_that_cancels_is_still_its_own_tensor():
    x = torch.randn(3, 4)
    view, _ = compiled(lambda x: (x.t().t(), x.sin().cos()), x)(x)
    view.unsqueeze_(0)
    assert x.shape == (3, 4)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("last", [F.linear, lambda x, w: x.mT.reshape(-1)])
def test_a_result_that_is_new_to_autograd_can_be_written_to(last, backward):
    def fn(x, w):
        return last(x.sin().cos(), w)

    x, w = torch.randn(2, 3, 4, requires_grad=backward), torch.randn(5, 4, requires_grad=backward)
    scale = torch.tensor(0.7, requires_grad=True)
    runs, leaves = (compiled(fn, x, w, backward=backward), fn), [scale, x] if backward else [scale]
    assert_same(*(torch.autograd.grad(run(x, w).div_(scale).sum(), leaves) for run in runs))


def test_a_weight_changed_before_backward_is_noticed_through_its_views():
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    result = compiled(lambda x, w: F.linear(x, w).sin().cos(), x, w, backward=True)(x, w)
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backpropagate(result)


@torch.library.custom_op("view_chains::by_columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


by_columns.register_fake(lambda x: x.new_empty(x.shape))


def test_views_of_a_result_whose_strides_were_traced_wrongly():
    def fn(x):
        return by_columns(x).t()[1:].cumsum(0), x.sin().cos()

    x = torch.randn(3, 4)
    torch.testing.assert_close(compiled(fn, x)(x), fn(x))


COPIES = {
    "heads": (lambda x: x.transpose(1, 2).contiguous(), True),
    "repeated heads": (lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2), True),
    "half of each row": (lambda x: x[..., 16:].contiguous(), True),
    "rows that start within a vector": (lambda x: x[..., 1:17].contiguous(), False),
    "odd rows": (lambda x: x[..., :15].contiguous(), False),
    "columns": (lambda x: x.mT.contiguous(), False),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
@pytest.mark.parametrize("name", COPIES)
def test_a_lone_copy_of_whole_rows_moves_vectors_and_keeps_every_bit(name, dtype, device, monkeypatch):
    monkeypatch.setattr(copies, "FEWEST_BYTES", 0)
    monkeypatch.setattr(copies, "_is_on_cuda", lambda spec: True)
    copy, is_wide = COPIES[name]
    bits = torch.randint(256, (2, 4, 6, 32 * dtype.itemsize), dtype=torch.uint8, device=device)
    bits[0, 0] = 255  # NaN, as any float
    args = bits.view(dtype), torch.ones(3, device=device)
    fused = compiled(lambda x, y: (copy(x), y.sin().cos()), *args)
    got, expected = fused(*args)[0], copy(args[0])
    assert got.stride() == expected.stride()
    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))
    written = [given[0].dtype for op, given in calls_of(fused, *args) if op is torch.ops.aten.copy_.default]
    assert (copies.WIDE in written) == is_wide


def test_a_wide_copy_is_predicted_to_beat_eagers():
    def times(copy):
        x, y = torch.empty(8, 16, 1024, 128, dtype=torch.bfloat16, device="meta"), torch.ones(3, device="meta")
        predicted = explorer.capture(lambda x, y: (copy(x), y.sin().cos()), x, y, gpu="H100").partition().predict()
        return predicted.eager / predicted.fused

    assert times(COPIES["heads"][0]) > 1.3 > times(COPIES["columns"][0])
