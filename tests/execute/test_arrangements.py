"""Every way to arrange a partition for nvFuser gives eager's answer."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from comparing import backpropagate, compiled, relative_error
from execute.faults import LEFT_TO_COPY
from execute.programs import program

import explorer
from explorer.execute.building import compiled_partition
from explorer.execute.kernel import Executor, Kernel
from explorer.execute.layout import conform
from explorer.execute.nvfuser.compiled_fusion import CompiledFusion, definition
from explorer.execute.nvfuser.executor import assembled
from explorer.execute.nvfuser.rewrites import arrangements as arranging
from explorer.execute.nvfuser.rewrites import reductions
from explorer.execute.nvfuser.schedules.nests import as_loops
from explorer.execute.recipes.algebra import simplified
from explorer.execute.tuning.checking import check_values
from explorer.gallery.workloads import WORKLOADS
from explorer.primitives.table import run_in_torch

EVERYTHING = explorer.Rules(single_op=True)
NVFUSER_FAILS_ON = 135  # a rank-0 reduction ahead of two cats, which compiles only in small pieces
TRANSPOSES = {
    "one input": lambda a, b: (a * 2).mT.contiguous(),
    "crossed inputs": lambda a, b: a * 2 + b.mT,
    "crossed outputs": lambda a, b: ((both := a * b + 1), both.mT.contiguous()),
    "a mask": lambda a, b: ((both := (a + b).mT).contiguous(), both > 0),
    "an output used again": lambda a, b: ((both := (a + b).mT.contiguous()), (both * 2).mT.contiguous()),
    "outer dimensions": lambda a, b: (a - b).permute(2, 0, 1).contiguous(),
}


class InTorch:
    """Stands in for a fusion, so that all around it runs without a GPU."""

    def __init__(self, fusion, fast_math):
        self.fusion = fusion

    def run(self, tensors):
        recipe = self.fusion.recipe
        inputs, destinations = tensors[: len(recipe.inputs)], iter(tensors[len(recipe.inputs) :])
        assert [t.shape for t in inputs] == [spec.shape for spec in recipe.inputs]
        returned = []
        outputs = run_in_torch(recipe, *inputs)
        for output, spec, window in zip(outputs, recipe.output_specs, self.fusion.writes, strict=True):
            if window.spec:
                next(destinations).copy_(output)
            else:
                returned.append(conform(output.clone(), spec))
        return returned


def on_nvfuser(fusion, fast_math):
    """A loop nest is written for our schedule, and need not compile under nvFuser's."""
    return as_loops(fusion, fast_math) if fusion.loops else CompiledFusion(fusion, fast_math)


def checking_every_arrangement(fusion_type, labels=None):
    def build(recipe, inputs, options):
        expected = run_in_torch(simplified(recipe), *inputs)
        for arrangement in arranging.arrangements(simplified(recipe)):
            kernel = assembled(arrangement, [fusion_type(fusion, False) for fusion in arrangement.fusions], "")
            for got, wanted in zip(kernel.run(inputs), expected, strict=True):
                half = wanted.dtype == torch.bfloat16
                torch.testing.assert_close(got, wanted, rtol=2e-2 if half else 1e-4, atol=2e-2 if half else 1e-4)
            if labels is not None:
                labels.append(arrangement.label)
        return Kernel(kernel.run)

    return Executor("every arrangement", build)


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(arranging, "LARGE_BYTES", 0)
    monkeypatch.setattr(reductions, "ON_CHIP_ELEMENTS", 16)


def check_program(seed, device, executor):
    fn, args = program(seed, device)
    backward = seed % 2 == 0
    args = [arg.requires_grad_(backward) for arg in args]
    got, expected = (
        compiled(fn, *args, executor=executor, rules=EVERYTHING, backward=backward, strict=True)(*args),
        fn(*args),
    )
    assert [t.squeeze().stride() for t in got] == [t.squeeze().stride() for t in expected]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    if backward:
        gradients = []
        for result in (got, expected):
            backpropagate(result)
            gradients.append([torch.zeros_like(arg) if arg.grad is None else arg.grad for arg in args])
            for arg in args:
                arg.grad = None
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 40)) for seed in range(400)])
def test_random_programs(seed):
    check_program(seed, "cpu", checking_every_arrangement(InTorch))


@pytest.mark.parametrize("name", LEFT_TO_COPY)
def test_outputs_that_repeat_other_values(name):
    fn, shape = LEFT_TO_COPY[name]
    x = torch.randn(shape)
    torch.testing.assert_close(compiled(fn, x, executor=checking_every_arrangement(InTorch), strict=True)(x), fn(x))


@pytest.mark.parametrize("seed", [77, 101])  # each takes the variance of equal values
def test_another_order_of_summing_passes_the_check_of_values(seed):
    def build(recipe, inputs, options):
        arrangement = next(arranging.arrangements(simplified(recipe)))
        kernel = assembled(arrangement, [InTorch(fusion, False) for fusion in arrangement.fusions], "")
        check_values(recipe, list(inputs), kernel.run)
        return kernel

    check_program(seed, "cpu", Executor("checked", build))


@pytest.mark.parametrize("at_views", [False, True])
@pytest.mark.parametrize("seed", range(0, 40, 4))
def test_random_programs_in_small_pieces(seed, at_views, monkeypatch):
    def only_pieces(recipe):
        return [list(arranging.last_resorts(recipe))[1 + at_views]]

    monkeypatch.setattr(arranging, "arrangements", only_pieces)
    check_program(seed, "cpu", checking_every_arrangement(InTorch))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(200))
def test_random_programs_on_nvfuser(seed):
    check_program(seed, "cuda", "nvfuser")


@pytest.mark.gpu
def test_a_real_failure_of_nvfuser_falls_back(monkeypatch):
    monkeypatch.setattr("explorer.execute.nvfuser.executor.last_resorts", lambda recipe: ())
    monkeypatch.setattr(compiled_partition, "_outcomes", OrderedDict())
    fn, args = program(NVFUSER_FAILS_ON, "cuda")
    with pytest.warns(explorer.ExplorerWarning, match="two different const extents"):
        torch.testing.assert_close(compiled(fn, *args, executor="nvfuser", rules=EVERYTHING)(*args), fn(*args))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TRANSPOSES)
def test_tiled_transposes(name, dtype):
    a, b = (torch.randint(-8, 8, (3, 264, 264), device="cuda").to(dtype) for _ in "ab")
    fn = TRANSPOSES[name]
    torch.testing.assert_close(compiled(fn, a, b, executor="nvfuser", strict=True)(a, b), fn(a, b), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "fusion_type"), [("cpu", InTorch), pytest.param("cuda", on_nvfuser, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name, device, fusion_type):
    fn, args = WORKLOADS[name](device, 32 if name == "batch_norm_relu" else 256)
    fused = compiled(fn, *args, executor=checking_every_arrangement(fusion_type), backward=True, strict=True)
    leaves = [arg for arg in args if arg.requires_grad]
    got, expected = fused(*args), fn(*args)
    grad = torch.randn_like(got)
    pairs = zip(torch.autograd.grad(got, leaves, grad), torch.autograd.grad(expected, leaves, grad), strict=True)
    assert max(relative_error(*pair) for pair in [(got, expected), *pairs]) < 1e-2


def gated_by_slices(x):
    return F.silu(x[:, :32]) * x[:, 32:]


def gated_by_chunks(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize("fn", [gated_by_slices, gated_by_chunks])
def test_gated_gradient_is_one_pointwise_fusion(fn):
    x = torch.randn(8, 64, dtype=torch.bfloat16, requires_grad=True)
    plan = explorer.capture(fn, x, backward=True).partition()
    assert len(plan.to_dict()["graphs"]["backward"]["partitions"]) == 1
    (fusion,) = next(arranging.arrangements(plan.inspect(0, graph="backward").recipe)).fusions
    assert not {"cat", "pad", "slice"} & {step.primitive for step in fusion.recipe.steps}


def test_variance_by_sums_survives_a_large_mean():
    x = torch.randn(64, 4, 8, 8) + 1000
    labels = []
    fused = compiled(
        lambda x: torch.var_mean(x, (0, 2, 3)), x, executor=checking_every_arrangement(InTorch, labels), strict=True
    )
    torch.testing.assert_close(fused(x), torch.var_mean(x, (0, 2, 3)), rtol=1e-4, atol=0)
    assert "passes, outer dimensions first" in labels


@pytest.mark.nvfuser
@pytest.mark.parametrize("seed", range(20))
def test_random_programs_build_real_definitions(seed):
    fn, args = program(seed)
    plan = explorer.capture(fn, *args).partition(EVERYTHING)
    for partition in plan.to_dict()["graphs"]["forward"]["partitions"]:
        recipe = plan.inspect(partition["id"]).recipe
        for arrangement in arranging.arrangements(recipe) if recipe.outputs else ():
            for fusion in arrangement.fusions:
                assert len(definition(fusion).fusion.outputs()) == len(fusion.writes)


def test_nested_slices_are_cut_before_they_multiply():
    plan = explorer.capture(lambda x: x.diff(10), torch.randn(4, 64)).partition()
    assert plan.inspect(0).definition.count("segment_set") == 2  # of nine levels: the first is strides


def layer_norm_of_a_product(x, weight, bias):
    return F.layer_norm((x @ x.new_ones(16, 16)).view(2, 4, 16), (16,), weight, bias).view(8, 16) @ x.new_ones(16, 16)


def test_the_sums_of_one_gradient_keep_one_shape():
    inputs = (torch.randn(shape, requires_grad=True) for shape in ((8, 16), 16, 16))
    plan = explorer.capture(layer_norm_of_a_product, *inputs, backward=True).partition()
    partitions = plan.to_dict()["graphs"]["backward"]["partitions"]
    recipes = [simplified(plan.inspect(partition["id"], graph="backward").recipe) for partition in partitions]
    summed = {
        recipe.specs[step.args[0]].shape for recipe in recipes for step in recipe.steps if step.primitive == "sum"
    }
    assert summed == {(2, 4, 16)}


@pytest.mark.parametrize("fn", [lambda x: x.sum(-1, keepdim=True), lambda x: x.mT * 2, lambda x: (x + 1).sum(0)])
def test_outputs_end_in_no_view_for_nvfuser_to_cut_at(fn, monkeypatch):
    monkeypatch.setattr(arranging, "in_loops", lambda recipe: None)
    definition = explorer.capture(fn, torch.randn(4, 8, 16, dtype=torch.bfloat16)).partition().inspect(0).definition
    assert "set_allocation_domain" in definition
    assert not any(f"fd.ops.{view}" in definition for view in ("stride_order", "broadcast_in_dim"))


@pytest.mark.gpu
def test_an_expanded_value_between_kernels():
    a, b = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((2, 3), (2, 1, 3)))
    fused = compiled(lambda a, b: F.cosine_similarity(a, b, -1), a, b, executor="nvfuser", strict=True)
    torch.testing.assert_close(fused(a, b), F.cosine_similarity(a.float(), b.float(), -1).bfloat16())
