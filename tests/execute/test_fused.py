import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from comparing import BACKENDS, assert_same, compiled, relative_error
from torch import nn
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import explorer
from explorer.execute.building import executors
from explorer.primitives.table import run_in_torch


def scaled(x, scale=2.0, *, shift=0):
    return (x * scale + shift).tanh()


def counting(builds):
    def build(recipe, inputs, options):
        builds.append(recipe)
        return explorer.Kernel(lambda tensors: run_in_torch(recipe, *tensors))

    return explorer.Executor("counting", build)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


def test_other_inputs_are_captured_again():
    x = torch.randn(4, 6)
    fused = compiled(scaled, x)
    calls = [
        ((x,), {}),
        ((x[:2],), {}),
        ((x.t(),), {}),
        ((x.double(),), {}),
        ((x.long(), 2), {}),
        ((x.long(), 2.5), {}),
    ]
    calls += [((x, 3.0), {}), ((x,), {"shift": 1}), ((), {"x": x}), ((x, torch.tensor(0.5)), {}), ((x,), {})]
    for args, kwargs in calls:
        assert_same(fused(*args, **kwargs), scaled(*args, **kwargs))


def test_a_compiled_callable_is_captured_as_its_original():
    x = torch.randn(4)
    assert explorer.capture(compiled(scaled, x), x).name == "scaled"


def test_wrong_arguments_are_refused():
    with pytest.raises(explorer.ExplorerError, match="missing a required argument: 'x'"):
        compiled(scaled, torch.randn(4))()


def test_changed_module_is_captured_again():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(0.1)), torch.randn(8, 4)
    fused = compiled(model, x)
    for change in (
        model.eval,
        lambda: setattr(model[2], "negative_slope", 0.5),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.eye(4))),
        lambda: model[0].bias.data.add_(1),
        lambda: model.append(nn.Tanh()),
        lambda: model[0].register_forward_hook(lambda module, inputs, output: -output),
    ):
        change()
        torch.testing.assert_close(fused(x), model(x))


def test_inputs_that_come_to_overlap_are_captured_again():
    def fn(a, b):
        a.mul_(3)
        return (a + b).tanh()

    fused, x = compiled(fn, torch.randn(4), torch.randn(4)), torch.randn(6)
    y = x.clone()
    torch.testing.assert_close(fused(x[:4], x[2:]), fn(y[:4], y[2:]))
    assert torch.equal(x, y)


def test_endless_capturing_warns(monkeypatch):
    monkeypatch.setattr("explorer.execute.versions.MAX_CAPTURES", 3)
    x = torch.randn(4)
    fused = compiled(scaled, x, 0.0)
    with pytest.warns(explorer.ExplorerWarning, match="captured 3 times"):
        for scale in (1.0, 2.0, 3.0):
            torch.testing.assert_close(fused(x, scale), scaled(x, scale))


def test_identical_partitions_compile_once_and_a_toggle_compiles_only_the_new():
    def fn(x, w):
        for _ in range(4):
            x = ((x @ w) * 2).tanh()
        return (x @ w).exp()

    builds, x, w = [], torch.randn(4, 4), torch.randn(4, 4)
    executor, program = counting(builds), explorer.capture(fn, x, w)
    program.partition().compile(executor)(x, w)
    assert len(builds) == 1
    program.partition(explorer.Rules(single_op=True)).compile(executor)(x, w)
    assert [[step.primitive for step in recipe.steps] for recipe in builds[1:]] == [["exp"]]


def test_ops_outside_partitions_run_as_themselves():
    x = torch.randn(4, 4)
    fused = compiled(lambda x: F.gelu(x @ x) @ (x.sin() + 1), x, rules=explorer.Rules(eager=["aten.gelu"]))
    fused(x)
    with Calls() as calls:
        fused(x)
    assert "aten.gelu.default" in calls.names
    assert "aten.erf.default" not in calls.names


def test_each_plan_runs_its_own_backward():
    x = torch.randn(4, requires_grad=True)
    program = explorer.capture(lambda x: x.sin() * x, x, backward=True)
    first, second = (program.partition().compile(counting([])) for _ in range(2))
    result = first(x)
    second(x)
    result.sum().backward()
    assert [fused.partitions[-1].status for fused in (first, second)] == ["fused", "waiting"]


def test_gradients_follow_the_capture_and_the_grad_mode():
    x = torch.randn(4, requires_grad=True)
    with pytest.raises(explorer.ExplorerError, match="backward=True"):
        compiled(scaled, x)(x).sum().backward()
    fused = compiled(scaled, x, backward=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not fused(x).requires_grad
    assert fused(x).requires_grad


def test_compiling_uses_no_random_numbers():
    x = torch.randn(64)
    fused = compiled(lambda x: x * torch.rand_like(x) + 1, x)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(fused(x))
    assert torch.equal(*results)


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("autocast", [False, True])
def test_training_follows_eager(executor, device, autocast):
    torch.manual_seed(0)
    layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()
    model = nn.Sequential(*layers, nn.Linear(32, 4)).to(device)
    twin, x, target = copy.deepcopy(model), torch.randn(64, 16, device=device), torch.randn(64, 4, device=device)
    losses = []
    for module, run in ((model, compiled(model, x, executor=executor, backward=True, strict=True)), (twin, twin)):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = F.mse_loss(run(x), target)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    ours, theirs = torch.stack(losses).chunk(2)
    assert ours[-1] < 0.9 * ours[0]
    torch.testing.assert_close(ours, theirs, rtol=1e-2 if autocast else 1e-5, atol=0)
    assert relative_error(model[1].running_var, twin[1].running_var) < (1e-2 if autocast else 1e-5)


def test_nvfuser_is_never_replaced_by_another_executor():
    plan = explorer.capture(scaled, torch.randn(4)).partition()
    with pytest.raises(explorer.ExplorerError, match=r"nvfuser executor cannot run here: .*(no CUDA GPU|on cpu)"):
        plan.compile(" nvFuser")
    fused = plan.compile()
    assert fused.executor != "nvfuser"
    assert "nvfuser cannot run" in fused.executor_reason


def test_nvfuser_beside_the_wrong_torch_names_the_pair(monkeypatch, tmp_path):
    (tmp_path / "nvfuser_direct.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvfuser_direct", raising=False)
    monkeypatch.setattr(executors, "nvfuser_problem", executors.nvfuser_problem.__wrapped__)
    with pytest.raises(explorer.ExplorerError, match=r"does not load beside torch.*undefined symbol.*torch==2\.10"):
        executors.choose("nvfuser", torch.device("cuda"))


def test_auto_takes_aten_without_a_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    fused = explorer.capture(scaled, torch.randn(4)).partition().compile()
    assert (fused.executor, "no C++ compiler" in fused.executor_reason) == ("aten", True)


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("meta", {}, "Meta tensors hold no data"),
        ("cpu", {"cuda_graph": True}, "needs tensors on a CUDA GPU"),
        ("cpu", {"executor": "nvfusr"}, "Did you mean 'nvfuser'"),
        ("cpu", {"fastmath": True}, "Did you mean 'fast_math'"),
        ("cpu", {"tune": "false"}, "must be True or False"),
    ],
)
def test_bad_options(device, options, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.capture(scaled, torch.randn(4, device=device)).partition().compile(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [512, 8192])
def test_a_transpose_takes_a_misaligned_input(rows):
    flat = torch.randn(rows * 4096 + 1, device="cuda", dtype=torch.bfloat16)
    aligned, shifted = flat[:-1].view(rows, 4096), flat[1:].view(rows, 4096)
    fused = compiled(lambda x: (x * 2).t().contiguous(), aligned, executor="nvfuser", strict=True)
    for x in (aligned, shifted):
        assert torch.equal(fused(x), (x * 2).t())


def tangent_of(run, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(run(forward_ad.make_dual(x, x), forward_ad.make_dual(w, w))).tangent


TRANSFORMS = {
    "forward AD": tangent_of,
    "jit.trace": lambda run, x, w: torch.jit.trace(lambda x, w: run(x, w), (x, w))(x * 2, w),
    "make_fx": lambda run, x, w: make_fx(lambda x, w: run(x, w))(x, w)(x * 2, w),
    "vmap": lambda run, x, w: torch.vmap(run, (0, None))(torch.stack([x, x * 2]), w),
    "grad": lambda run, x, w: torch.func.grad(lambda x: run(x, w).sum())(x),
    "capture": lambda run, x, w: compiled(lambda x, w: run(x, w) + 1, x, w)(x * 2, w),
    "torch.compile": lambda run, x, w: torch.compile(lambda x: run(x, w), backend="eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("take", [explorer.capture, explorer.record])
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.filterwarnings("ignore:Nothing is fused under")
def test_tracers_and_transforms_see_the_original(name, take):
    if name == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")

    def fn(x, w):
        return (x.t() @ w).sin() * 2

    x, w = torch.randn(3, 4), torch.randn(3, 3)
    fused = take(fn, x, w).partition().compile(executor="aten")
    fused(x, w)
    torch.testing.assert_close(TRANSFORMS[name](fused, x, w), TRANSFORMS[name](fn, x, w))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("hook", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.weight_norm])
def test_a_weight_that_a_hook_makes_anew_trains_for_many_steps(hook, autocast):
    def made():
        torch.manual_seed(0)
        return nn.Sequential(hook(nn.Linear(4, 4)), nn.GELU(), nn.Tanh())

    model, twin, x = made(), made(), torch.randn(2, 4)
    with torch.autocast("cpu", enabled=autocast):
        fused = compiled(model, x, backward=True)
    for run in (fused, twin) * 3:
        with torch.autocast("cpu", enabled=autocast):
            loss = run(x).sum()
        loss.backward()
    assert_same(*([weight.grad for weight in each.parameters()] for each in (model, twin)))


def test_an_input_that_only_backward_knows_of_gets_its_gradient():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, hard, soft: hard.sin().cos())
        backward = staticmethod(lambda ctx, gradient: (None, gradient * 2))

    hard, soft = torch.randn(4), torch.randn(4, requires_grad=True)
    compiled(lambda hard, soft: StraightThrough.apply(hard, soft), hard, soft, backward=True)(
        hard, soft
    ).sum().backward()
    assert soft.grad.tolist() == [2] * 4


@pytest.mark.parametrize("take", [explorer.capture, explorer.record])
def test_a_deep_copy_is_refused_before_it_reaches_a_fake_tensor(take):
    x = torch.randn(4)
    program = take(scaled, x)
    fused = program.partition().compile(executor="aten")
    fused(x)
    for each in (program, program.partition(), fused):
        copied = {}
        with pytest.raises(explorer.ExplorerError, match="Copy the model"):
            copy.deepcopy(each, copied)
        assert not any(isinstance(value, FakeTensor) for value in copied.values())
