"""Lookups, losses, rearrangements, float8 and foreach ops against eager, between the ops that models put round them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from comparing import BACKENDS, assert_same, backpropagate, relative_error, tensors_in

import explorer
from explorer.execute.nvfuser.compiled_fusion import definition
from explorer.execute.nvfuser.rewrites.arrangements import arrangements
from explorer.execute.recipes.algebra import simplified

# Eager's primitives on a GPU add nothing to those on a CPU.
EXECUTORS = [backend for backend in BACKENDS if backend.id != "aten-cuda"]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def floats(*shape, dtype=torch.float32, layout=torch.contiguous_format):
    return lambda device: torch.randn(shape).to(device, dtype, memory_format=layout).requires_grad_()


def whole(low, high, *shape, dtype=torch.int64):
    return lambda device: torch.randint(low, high, shape, dtype=dtype).to(device)


def weights(count):
    return lambda device: (torch.rand(count) + 0.5).to(device)


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def merge_patches(x):
    return norm(torch.cat([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], -1))


def upsampled(**settings):
    return lambda x: F.interpolate(x.sin(), **settings).tanh()


def entropy(**settings):
    return lambda x, t, w=None: F.cross_entropy(x * 2, t, w, ignore_index=1, **settings)


TABLE, IMAGE, LOGITS, LABELS = floats(11, 16), floats(2, 4, 6, 5), floats(12, 8), whole(0, 8, 12)
# By name: the op that must fuse, the program, and its arguments.
CASES = {
    "embedding": ("embedding", lambda w, i: F.embedding(i, w, 2).sin() * 2, TABLE, whole(0, 11, 3, 5)),
    "embedding of one token": ("embedding", lambda w, i: norm(F.embedding(i, w)), TABLE, whole(0, 11, 1, 1)),
    "embeddings before a norm": (
        "embedding",
        lambda w, p, i: norm(F.embedding(i, w) + F.embedding(torch.arange(5, device=i.device), p)),
        *(TABLE, TABLE, whole(0, 11, 3, 5, dtype=torch.int32)),
    ),
    "index from either end": ("index", lambda w, i: w[i].sin() + 1, TABLE, whole(-11, 11, 4, 3)),
    "index of a computed table": ("index", lambda w, i: w.sin()[:, i] * 2, TABLE, whole(-16, 16, 7)),
    "index beside its table": ("index", lambda w, i: (w[i] + w).sin(), TABLE, whole(0, 11, 11)),
    "two indices": ("index", lambda x, i, j: x[:, i, j].sin(), IMAGE, whole(-4, 4, 3, 1), whole(-6, 6, 2)),
    "index_select": ("index_select", lambda x, i: x.index_select(-2, i).sin(), IMAGE, whole(0, 6, 9)),
    "index_select of one": ("index_select", lambda w, i: w.index_select(0, i).sin(), TABLE, whole(0, 11)),
    "gather": ("gather", lambda w, i: w.gather(0, i).sin(), TABLE, whole(0, 11, 6, 16)),
    "gather of a part": ("gather", lambda w, i: w.sin().gather(-1, i) * 2, TABLE, whole(0, 16, 4, 20)),
    "gather of rows": ("gather", lambda w, i: norm(w.gather(0, i.expand(-1, 16))), TABLE, whole(0, 11, 6, 1)),
    "gather of a softmax": ("gather", lambda w, i: -w.log_softmax(1).gather(1, i), TABLE, whole(0, 16, 11, 1)),
    **{f"entropy, {r}": ("nll_loss_forward", entropy(reduction=r), LOGITS, LABELS) for r in ("mean", "sum", "none")},
    "entropy with weights": ("nll_loss_forward", entropy(), LOGITS, LABELS, weights(8)),
    "entropy, smoothed": ("nll_loss_forward", entropy(label_smoothing=0.1), LOGITS, LABELS),
    "entropy of one row": ("nll_loss_forward", entropy(), floats(8), whole(2, 8)),
    "entropy of pixels": ("nll_loss2d_forward", entropy(), IMAGE, whole(0, 4, 2, 6, 5), weights(4)),
    "nll_loss alone": ("nll_loss_forward", lambda x, t: F.nll_loss(x, t, ignore_index=3), LOGITS, LABELS),
    "roll": ("roll", lambda x: x.sin().roll(-2, -1) * 2, IMAGE),
    "roll of two dimensions": ("roll", lambda x: norm(norm(x).roll((1, -9), (1, 2)) + x), IMAGE),
    "roll, flattened": ("roll", lambda x: x.roll(7).sin(), IMAGE),
    "flip": ("flip", lambda x: x.flip(-1).sin(), TABLE),
    "flip beside its operand": ("flip", lambda x: norm((h := x.sin()) + h.flip(0)), TABLE),
    "flips of one tensor": ("flip", lambda x: x.flip(0) * x.flip(1), floats(8, 8)),
    "flip of two dimensions": ("flip", lambda x: x.flip(1, 3).sin(), IMAGE),
    "flip of integers": ("flip", lambda i: i.flip(0) * 2, whole(-9, 9, 5, 4)),
    "steps of an input": ("slice", lambda x: (x[:, ::2] * x[:, 1::2]).sin(), TABLE),
    "steps of a computed value": ("slice", lambda x: (h := x.sin())[:, ::2] * h[:, 1::2], TABLE),
    "steps that pass the end": ("slice", lambda x: x.sin()[1::3, 2:13:4] * 2, TABLE),
    "steps before a norm": ("slice", lambda x: merge_patches(x * 2), floats(2, 4, 6, 8)),
    "upsampling": ("upsample_nearest2d", upsampled(scale_factor=2), IMAGE),
    "upsampling, channels last": (
        "upsample_nearest2d",
        lambda x: F.interpolate(x.sin(), scale_factor=(3, 2)),
        floats(2, 4, 6, 5, layout=torch.channels_last),
    ),
    "upsampling, uneven": ("upsample_nearest2d", upsampled(size=(9, 7)), IMAGE),
    "upsampling in 1d": (
        "_upsample_nearest_exact1d",
        upsampled(scale_factor=1.7, mode="nearest-exact"),
        floats(2, 3, 9),
    ),
    "upsampling in 3d": (
        "_upsample_nearest_exact3d",
        upsampled(scale_factor=(1, 2, 3), mode="nearest-exact"),
        floats(1, 2, 3, 2, 4),
    ),
}
HALF = torch.bfloat16
LARGE = {
    "embedding": (
        "embedding",
        lambda w, i: norm(F.embedding(i, w)),
        floats(5000, 768, dtype=HALF),
        whole(0, 5000, 8, 999),
    ),
    "index": ("index", lambda w, i: w[i].sin(), floats(5000, 768, dtype=HALF), whole(-5000, 5000, 8192)),
    "gather": ("gather", lambda w, i: w.gather(0, i).sin(), floats(512, 1024), whole(0, 512, 2048, 1024)),
    "entropy": ("nll_loss_forward", entropy(), floats(512, 32000, dtype=HALF), whole(0, 32000, 512)),
    "entropy, odd": ("nll_loss_forward", entropy(), floats(128, 50257), whole(0, 50257, 128)),
    "roll": ("roll", lambda x: norm(x).roll((-3, -3), (1, 2)) + x, floats(16, 56, 56, 96, dtype=HALF)),
    "roll by half": ("roll", lambda x: x.roll(512, 1).sin(), floats(2048, 1024)),
    "flip": ("flip", lambda x: x + x.flip(1), floats(2048, 1024)),
    "steps": ("slice", lambda x: merge_patches(x * 2), floats(16, 56, 56, 96, dtype=HALF)),
    "upsampling": ("upsample_nearest2d", upsampled(scale_factor=2), floats(8, 128, 48, 48, dtype=HALF)),
}


def planned(case, device="cpu"):
    _, fn, *makers = case
    args = [make(device) for make in makers]
    return explorer.capture(fn, *args, backward=any(arg.requires_grad for arg in args)).partition(), args


def ops_of(plan, kind, graph="forward"):
    return [op for op in plan.to_dict()["graphs"][graph]["ops"] if op["target"].split(".")[1] == kind]


def with_gradients(fn, args):
    args = [arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args]
    result = fn(*args)
    if result.requires_grad:
        backpropagate(result)
    return result, [arg.grad for arg in args if arg.requires_grad]


def assert_fused(fused):
    assert "fused" in {partition.status for partition in fused.partitions} <= {"fused", "eager"}


def ours_and_eager(case, executor, device):
    plan, args = planned(case, device)
    assert {(op["support"], bool(op["partitions"])) for op in ops_of(plan, case[0])} == {("nvfuser", True)}
    fused = plan.compile(executor, strict=True)
    got = with_gradients(fused, args)
    assert_fused(fused)
    return got, with_gradients(case[1], args)


@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_values_strides_and_gradients_are_eagers(name, executor, device):
    assert_same(*ours_and_eager(CASES[name], executor, device))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_at_sizes_that_are_arranged_differently(name):
    got, expected = ours_and_eager(LARGE[name], "nvfuser", "cuda")
    assert_same(got, expected, values=False)
    for ours, theirs in zip(tensors_in(got), tensors_in(expected), strict=True):
        assert relative_error(ours, theirs) < (2e-2 if ours.dtype == HALF else 1e-5)


@pytest.mark.nvfuser
@pytest.mark.parametrize("case", [*CASES.values(), *LARGE.values()], ids=[*CASES, *(f"large {name}" for name in LARGE)])
def test_every_arrangement_is_a_valid_definition(case):
    partitions = planned(case)[0].compile("aten").partitions
    recipes = [simplified(partition.piece.recipe) for partition in partitions if partition.piece.outputs]
    fusions = [fusion for recipe in recipes for arrangement in arrangements(recipe) for fusion in arrangement.fusions]
    assert fusions
    for fusion in fusions:
        assert len(definition(fusion).fusion.outputs()) == len(fusion.writes)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("entropy with weights", "nll_loss_backward"),
        ("entropy of pixels", "nll_loss2d_backward"),
        ("roll", "roll"),
        ("flip", "flip"),
        ("steps that pass the end", "slice_backward"),
        ("upsampling", "upsample_nearest2d_backward"),
    ],
)
def test_the_gradient_fuses(name, kind):
    ops = ops_of(planned(CASES[name])[0], kind, "backward")
    assert {(op["support"], bool(op["partitions"])) for op in ops} == {("nvfuser", True)}


@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize(
    ("fn", "valid"),
    [
        pytest.param(lambda w, i: F.embedding(i, w).sum(1), [0, 0, 1, 1, 0, 0], id="embedding"),
        pytest.param(lambda w, i: w[i].sum(1), [0, 1, 1, 1, 0, 0], id="index"),
        pytest.param(lambda w, i: w[i * 0, i] * 2, [0, 1, 1, 1, 0, 0], id="two indices"),
        pytest.param(lambda w, i: w.gather(1, i[:, None])[:, 0] * 2, [0, 0, 1, 1, 0, 0], id="gather"),
        pytest.param(lambda w, i: F.cross_entropy(w, i, reduction="none"), [1, 0, 1, 1, 0, 0], id="entropy"),
    ],
)
def test_a_kernel_stays_inside_its_table(fn, valid, executor, device):
    """Without the check beside it, as on scratch memory."""
    table, index = torch.randn(6, 6, device=device), torch.tensor([-100, -1, 0, 5, 6, 2**40], device=device)
    valid = torch.tensor(valid, dtype=torch.bool, device=device)
    safe = torch.where(valid, index, 0)
    [partition] = explorer.capture(fn, table, safe).partition().compile(executor, strict=True).partitions
    got = partition(*[(table, index)[number] for number in partition.piece.inputs])[-1]
    assert_same(got, torch.where(valid, fn(table, safe), torch.nan))


def test_a_stepped_slice_that_leaves_a_partition_is_still_a_view():
    def fn(x):
        return (y := x.sin().cos()), y[::3], x[1::2]

    x = torch.randn(7, 4)
    got = explorer.capture(fn, x).partition().compile("aten", strict=True)(x)
    assert_same(got, fn(x))
    assert (got[1].data_ptr(), got[2].data_ptr()) == (got[0].data_ptr(), x[1].data_ptr())


@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        pytest.param(lambda x: (x * 2).to(E4M3), torch.float32, id="to e4m3"),
        pytest.param(lambda x: (x * 3 + 1).to(E4M3).to(HALF), HALF, id="there and back"),
        pytest.param(lambda x: x.float() * 2, E4M3, id="from e4m3"),
        pytest.param(lambda x: x.half() * 2, E5M2, id="from e5m2"),
    ],
)
def test_float8_casts_are_exact(fn, dtype, executor, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("float8 needs sm_89")
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).to(device).to(dtype)  # every float16
    plan = explorer.capture(fn, x).partition()
    assert {(op["support"], bool(op["partitions"])) for op in ops_of(plan, "_to_copy")} == {("nvfuser", True)}
    got, expected = plan.compile(executor, strict=True)(x), fn(x)
    assert got.dtype == expected.dtype
    assert_same(got.float(), expected.float(), exact=True)


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.1, foreach=True),
    "Adam": lambda parameters: torch.optim.Adam(parameters, 0.1, weight_decay=0.1, amsgrad=True, foreach=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1, nesterov=True, foreach=True),
}


@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_has_one_partition_for_each_parameter(name, executor, device):
    ours = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in [(4, 8), (8,), (4, 8)]]
    theirs = copy.deepcopy(ours)
    for parameter, twin in zip(ours, theirs, strict=True):
        parameter.grad = torch.randn_like(parameter)
        twin.grad = parameter.grad.clone()
    optimizer, reference = OPTIMIZERS[name](ours), OPTIMIZERS[name](theirs)
    optimizer.step()
    fused = explorer.record(lambda: optimizer.step()).partition().compile(executor, strict=True)
    fused()
    fused()
    for _ in range(4):
        reference.step()
    assert [partition.status for partition in fused.partitions] == ["fused"] * len(ours)
    assert_same(ours, theirs)


def test_a_foreach_op_over_more_tensors_than_a_partition_takes():
    def fn(xs, ys):
        scaled = torch._foreach_mul(xs, [float(number) for number in range(len(xs))])
        return torch._foreach_maximum(torch._foreach_addcmul(scaled, xs, ys, value=0.5), 0.25)

    xs, ys = ([torch.randn(3) for _ in range(60)] for _ in range(2))
    plan = explorer.capture(fn, xs, ys).partition()
    assert {op["support"] for op in plan.to_dict()["graphs"]["forward"]["ops"]} == {"nvfuser"}
    fused = plan.compile("aten", strict=True)
    assert_same(fused(xs, ys), fn(xs, ys))
    assert [len(partition.ops) for partition in fused.partitions] == [3] * 60


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (lambda i: i[i], torch.arange(4), "no NaN to mark an index out of range"),
        (lambda i: torch.ones(4, 4, 4)[i, :, i], torch.arange(4), "one integer index fuses"),
        (lambda x: x.to(E5M2), torch.ones(4), "a cast to float8_e4m3fn fuses"),
        (lambda x: x.roll((1,) * 4, (0, 1, 2, 3)), torch.ones(2, 2, 2, 2), "a roll of up to three fuses"),
        (lambda x: F.interpolate(x, scale_factor=2.1), torch.ones(1, 1, 9), "by whole factors fuses"),
        (lambda x: torch._foreach_norm([x, x]), torch.ones(4), "one kernel for many tensors"),
    ],
)
def test_what_stays_eager_says_why(fn, x, words):
    op = explorer.capture(fn, x).partition().to_dict()["graphs"]["forward"]["ops"][-1]
    assert op["support"] == "none"
    assert words in op["reason"]


@pytest.mark.parametrize(
    ("fn", "fused"),
    [
        pytest.param(lambda w, i: F.embedding(i, w).sin(), 16 + 800 + 800, id="its rows"),
        pytest.param(lambda w, i: F.embedding(i, w.sin()), 16 + 2 * 4000 + 800 + 800, id="a computed table is stored"),
    ],
)
def test_predicted_traffic_of_a_lookup(fn, fused):
    assert explorer.capture(fn, torch.ones(10, 100), torch.tensor([3, 4])).partition().traffic().fused == fused
