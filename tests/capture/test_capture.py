import copy
import dataclasses
import inspect
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same, compiled, state_of, tensors_in
from reference import hazards
from torch import nn
from torch.utils.checkpoint import checkpoint

import explorer
from explorer.capture.tracing import tracer


def ops_of(program, graph="forward"):
    return program.partition().to_dict()["graphs"][graph]["ops"]


def graph_of(program, graph="forward"):
    return program.explored.step.graphs[graph]


@pytest.mark.parametrize("name", [name for name in hazards.CASES if name != "long_chain"])
def test_capture_changes_nothing(name):
    fn, args = hazards.CASES[name]("cpu")
    held = [*tensors_in(args), *state_of(fn)]
    before, seed = [tensor.detach().clone() for tensor in held], torch.get_rng_state()
    explorer.capture(fn, *args, backward=name in hazards.BACKWARD)
    assert list(map(id, held)) == list(map(id, [*tensors_in(args), *state_of(fn)]))
    torch.testing.assert_close(held, before, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(torch.get_rng_state(), seed)
    assert all(tensor.grad is None for tensor in held)


@pytest.mark.parametrize(
    ("name", "cause", "way_out"),
    [
        ("branch_on_value", "if y.sum() > 0", "nvprims_nvfuser"),
        ("item_as_scalar", ".item()", "nvprims_nvfuser"),
        ("nonzero_shape", "shape depends on data", "nvprims_nvfuser"),
        ("numpy_round_trip", "NumPy", "nvprims_nvfuser"),
        ("sparse_input", "`s` is a sparse_coo tensor", ".to_dense()"),
    ],
)
def test_refusals_name_the_line_and_the_way_out(name, cause, way_out):
    fn, args = hazards.REFUSALS[name]("cpu")
    with pytest.raises(explorer.ExplorerError) as raised:
        explorer.capture(fn, *args)
    assert cause in str(raised.value)
    assert way_out in str(raised.value)
    lines, first = inspect.getsourcelines(hazards.REFUSALS[name])
    assert any(f"hazards.py:{line}" in str(raised.value) for line in range(first, first + len(lines)))


def test_an_object_of_the_users_own_can_be_returned():
    fn, args = hazards.REFUSALS["opaque_output"]("cpu")
    got, expected = explorer.capture(fn, *args).partition().compile("aten")(*args), fn(*args)
    assert type(got) is type(expected)
    torch.testing.assert_close(vars(got), vars(expected))


def test_a_counter_is_shown_with_a_warning_and_stays():
    module, args = hazards.REFUSALS["python_side_effect"]("cpu")
    with pytest.warns(explorer.ExplorerWarning, match="changes calls.*cannot run") as caught:
        explorer.capture(module, *args)
    assert (module.calls, caught[0].filename) == (0, __file__)


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand])
def test_python_random_numbers_warn_and_are_not_used_up(draw):
    state = random.getstate(), numpy.random.get_state()[2]
    with pytest.warns(explorer.ExplorerWarning, match="random numbers of Python or NumPy"):
        explorer.capture(lambda x: x * draw(), torch.ones(2))
    assert (random.getstate(), numpy.random.get_state()[2]) == state


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x, **extra):
        return self.mlp(x) * extra["gain"]


def test_ops_know_their_line_and_module_in_both_graphs():
    program = explorer.capture(Block(), torch.randn(2, 4), kwargs={"gain": torch.randn(4)}, backward=True)
    line = f"test_capture.py:{Block.forward.__code__.co_firstlineno + 1}"
    forward, backward = graph_of(program), graph_of(program, "backward")
    assert {str(origin) for graph in (forward, backward) for origin in graph.origins.values()} == {line}
    assert (forward.origins["tanh"].module, backward.origins["tanh_backward"].module) == ("mlp.1", "mlp.1")
    assert backward.forward_ops["tanh_backward"] == "tanh"
    assert set(forward.input_labels.values()) == {"x", "gain", "mlp.0.weight", "mlp.0.bias"}


def test_recomputation_saves_less():
    def fn(x):
        return x.sin().sin().sin()

    x = torch.randn(64, requires_grad=True)
    plans = [explorer.capture(fn, x, backward=True, recompute=on).partition() for on in (True, False)]
    assert [len(plan.saved()) for plan in plans] == [1, 3]
    for plan in plans:
        torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (plan.compile("aten"), fn)))


def test_relu_saves_a_mask_and_nothing_after_batch_norm():
    x, w = torch.randn(8, 4, 6, requires_grad=True), torch.randn(6, 6)
    saved = explorer.capture(lambda x: (x @ w).relu(), x, backward=True).partition().saved()
    assert {tensor.spec for tensor in saved} == {"bool[8, 4, 6]", "f32[6, 6]"}
    model = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())
    saved = explorer.capture(model, x, backward=True).partition().saved()
    assert [tensor.name for tensor in saved if tensor.spec.endswith("[8, 4, 6]")] == ["input"]


def test_relu_passes_the_gradient_of_nan_as_eager_does():
    x = torch.tensor([float("nan"), -1.0, 0.0, 2.0], requires_grad=True)

    def fn(x):
        return x.cumsum(0).flip(0).relu()

    assert_same(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled(fn, x, backward=True), fn)))


def test_meta_tensors_give_the_same_graphs():
    def targets(device):
        x, labels = torch.randn(4, 5, device=device, requires_grad=True), torch.zeros(4, device=device).long()
        program = explorer.capture(lambda x, t: F.cross_entropy(x, t) + F.l1_loss(x, x * 2), x, labels, backward=True)
        return [[op["target"] for op in ops_of(program, graph)] for graph in ("forward", "backward")]

    assert targets("meta") == targets("cpu")


def test_meta_tensors_keep_the_gradient_through_a_broadcast():
    def backward_ops(device):
        x, y = torch.ones(4, device=device, requires_grad=True), torch.ones(3, 4, device=device)
        program = explorer.capture(lambda x, y: torch.broadcast_tensors(x, y)[0].sin(), x, y, backward=True)
        return [op["target"] for op in ops_of(program, "backward")]

    assert backward_ops("meta") == backward_ops("cpu") != []


def test_checkpointing_and_dataclass_inputs():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        gain: float

    layer = nn.Linear(4, 4)
    twin = copy.deepcopy(layer)

    def loss(layer, batch):
        return checkpoint(lambda x: layer(x).tanh() * batch.gain, batch.x, use_reentrant=False).sum()

    fused = compiled(loss, layer, Batch(torch.randn(2, 4), 2.0), backward=True)
    batch = Batch(torch.randn(2, 4), 3.0)
    (fused(layer, batch) + loss(twin, batch)).backward()
    torch.testing.assert_close(layer.weight.grad, twin.weight.grad)


def test_gradients_of_any_layout_unused_outputs_and_a_second_backward():
    def fn(x):
        return x.sin().t() * 2, x.argmax(), x.exp().sum(), x.detach() + 1

    x = torch.randn(3, 4, requires_grad=True)
    got, expected = compiled(fn, x, backward=True)(x), fn(x)
    assert [t.requires_grad for t in got] == [t.requires_grad for t in expected]
    for grad in (torch.randn(4, 3), torch.randn(3, 4).t(), torch.ones(()).expand(4, 3)):
        torch.testing.assert_close(*(torch.autograd.grad(r[0], x, grad, retain_graph=True) for r in (got, expected)))
    with pytest.raises(explorer.ExplorerError, match="cannot be differentiated again"):
        torch.autograd.grad(got[2], x, create_graph=True)


def test_torch_func_runs_eagerly_with_a_warning_and_is_refused_if_strict():
    x = torch.randn(4, requires_grad=True)
    plan = explorer.capture(lambda x: x.sin().cos(), x, backward=True).partition()
    lenient, strict = plan.compile(executor="aten"), plan.compile(executor="aten", strict=True)
    with pytest.warns(explorer.ExplorerWarning, match="runs eagerly"):
        gradient = torch.func.grad(lambda x: lenient(x).sum())(x)
    torch.testing.assert_close(gradient, -x.sin().sin() * x.cos())
    with pytest.raises(explorer.ExplorerError, match="Nothing is fused"):
        torch.func.grad(lambda x: strict(x).sum())(x)


def test_changing_a_saved_input_is_caught_as_in_eager():
    x = torch.randn(4, requires_grad=True)
    y = x * 1
    result = compiled(lambda y: y.sin() * y, y, backward=True)(y)
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_program_past_the_limit_is_refused_before_it_is_traced(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_OPS", 200)
    monkeypatch.setattr(tracer, "COUNT_FIRST_ABOVE", 20)

    def fn(x):
        for _ in range(10**9):
            x = x.sin()

    with pytest.raises(explorer.ExplorerError, match="more than 200 ops"):
        explorer.capture(fn, torch.ones(2))


def test_an_error_in_the_program_names_its_line():
    with pytest.raises(explorer.ExplorerError, match=r"test_capture.py:\d+ .*a @ b"):
        explorer.capture(lambda a, b: a @ b, torch.ones(2, 3), torch.ones(2, 3))


def test_an_rnn_is_captured_without_a_warning():
    model, x = nn.GRU(4, 4), torch.randn(3, 2, 4)
    torch.testing.assert_close(compiled(model, x)(x), model(x))


def test_a_branch_inside_torch_is_not_blamed_on_the_user():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    with pytest.raises(explorer.ExplorerError, match="That line is torch's"):
        explorer.capture(model, torch.randn(2, 5, 8), nn.Transformer.generate_square_subsequent_mask(5))


def root_of_width(x: torch.Tensor, factor: int):
    return x / torch.sqrt(torch.tensor(x.size(-1), dtype=torch.float) * factor)


def capped(x: torch.Tensor, factor: int):
    return torch.where(x > 0, torch.as_tensor(factor - 1).type_as(x), x.abs())


def shifted(x: torch.Tensor, factor: int):
    if factor > 1:
        x = root_of_width(x, factor) + torch.tensor([1.0, 2.0, 3.0, float(factor)])
    return x


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("source", [root_of_width, capped, shifted])
def test_a_scripted_function_may_make_tensors_from_numbers(source):
    scripted, x = torch.jit.script(source), torch.randn(3, 4, requires_grad=True)

    def fn(x, factor):
        return scripted(x.sin(), factor) * 2

    fused = compiled(fn, x, 3, backward=True)
    for factor in (3, 5):
        ours, eagers = ((out := run(x, factor), torch.autograd.grad(out.sum(), x)) for run in (fused, fn))
        torch.testing.assert_close(ours, eagers)


@pytest.mark.parametrize(
    ("gradient", "cause"),
    [
        (lambda grad: grad * grad.sum().item(), "Python value"),
        (lambda grad: grad * grad.tolist()[0], "Python value"),
        (lambda grad: grad * grad.nonzero().sum(), "shape depends on data"),
    ],
)
def test_a_backward_that_needs_data_is_refused_with_its_line_and_the_way_out(gradient, cause, recwarn):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: gradient(grad))

    with pytest.raises(explorer.ExplorerError, match=rf"test_capture.py:\d+ .*{cause}.*explorer.record"):
        explorer.capture(lambda x: Scaled.apply(x), torch.ones(3, requires_grad=True), backward=True)
    assert not [each for each in recwarn if "Traceback" in str(each.message)]
