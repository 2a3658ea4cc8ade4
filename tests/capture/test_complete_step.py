"""A recorded step has every op that eager ran, in a graph of Dynamo's or outside."""

import collections
import copy
import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import explorer
from explorer.cost.traffic import as_eager
from explorer.graph.ops import is_view, kind_name, specs_of


def name_of(kind):
    """A captured graph has `add` where eager ran `add_`."""
    return kind.removeprefix("aten.").removesuffix("_")


class PlainCount(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func.namespace != "profiler":
            self.ops[name_of(str(func.overloadpacket))] += 1
        return func(*args, **(kwargs or {}))


def work_in(counts):
    """Functional graphs express copies and allocations in their own way, and a read into Python is a break."""
    apart = ("_unsafe_view", "_local_scalar_dense", "copy", "clone", "empty", "empty_like", "lift_fresh_copy")
    return {name: count for name, count in counts.items() if name not in apart}


def eager_count(fn):
    with PlainCount() as counted:
        fn()
    return work_in(counted.ops)


def recorded_count(plan):
    counts = collections.Counter()
    for p in plan.grouping.graphs.values():
        for op in as_eager(p).graph.ops:
            if not is_view(op) and specs_of(op):
                counts[name_of(kind_name(op))] += p.graph.calls
    return work_in(+counts)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def training(forward=lambda model, x: model(x), optimizer=None, clips=False, passes=1):
    model, x = mlp(), torch.randn(4, 8, requires_grad=True)
    optimizer = optimizer and optimizer(model.parameters())

    def step():
        for _ in range(passes):
            forward(model, x).square().mean().backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if optimizer:
            optimizer.step()
        model.zero_grad()
        x.grad = None

    return step


@torch.compiler.disable
def skipped(fn, *args):
    return fn(*args)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2).sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def across_a_break(model, x):
    y = model(x).sin()
    torch._dynamo.graph_break()
    return model(y.cos()) + y


def with_a_metric(model, x):
    out = model(x)
    torch._dynamo.graph_break()
    out.exp().sum().item()  # it could be differentiated, and is not
    return out


def abandoned(model, x):
    for _ in range(3):
        x = model(x).sin()
        if x.sum() > 1e9:
            break
    return x


def checkpointed_attention(model, x):
    def block(x):
        heads = (model(x) * torch.rand_like(x))[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads).sin()

    return checkpoint(block, x, use_reentrant=False)


def llama(checkpointed):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    model, ids = transformers.LlamaForCausalLM(config).train(), torch.zeros(2, 8, dtype=torch.long)
    if checkpointed:
        model.gradient_checkpointing_enable()

    def step():
        model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()

    return step


STEPS = {
    "one graph": training,
    "skipped code": lambda: training(lambda model, x: skipped(model, x.sin()).cos()),
    "weights in two graphs": lambda: training(across_a_break),
    "an abandoned loop": lambda: training(abandoned),
    "accumulation": lambda: training(passes=3),
    "a metric": lambda: training(with_a_metric),
    "a function that Dynamo refuses": lambda: training(lambda model, x: skipped(Doubled.apply, model(x))),
    "a checkpoint": lambda: training(lambda model, x: checkpoint(model, x.sin(), use_reentrant=False)),
    "a checkpoint with a draw and attention": lambda: training(checkpointed_attention),
    "a skipped reentrant checkpoint": lambda: training(
        lambda model, x: skipped(lambda: checkpoint(model, x.sin(), use_reentrant=True))
    ),
    "a skipped checkpoint": lambda: training(
        lambda model, x: skipped(lambda: checkpoint(model, x.sin(), use_reentrant=False))
    ),
    "a fused optimizer": lambda: training(optimizer=lambda weights: torch.optim.AdamW(weights, fused=True)),
    "clipping": lambda: training(clips=True),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_recorded_step_has_the_ops_that_eager_ran(name):
    step = STEPS[name]()
    step()
    assert recorded_count(explorer.record(step).partition()) == eager_count(step)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["weights in two graphs", "a skipped reentrant checkpoint", "a fused optimizer"])
def test_so_has_one_whose_backward_runs_on_a_gpus_thread(name):
    with torch.device("cuda"):
        step = STEPS[name]()
    step()
    plan = explorer.record(step).partition()
    assert recorded_count(plan) == eager_count(step)
    graphs = plan.to_dict()["graphs"].values()
    assert not [op for graph in graphs for op in graph["ops"] if op["source"] == "<unknown>:0"]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_llama_has_all_its_matrix_products(checkpointed):
    step = llama(checkpointed)
    recorded, eager = recorded_count(explorer.record(step).partition()), eager_count(step)
    assert recorded["mm"] == eager["mm"] >= 24


def test_a_compiled_checkpoint_differentiates_the_values_that_it_drew():
    def step(x):
        y = checkpoint(lambda x: F.dropout(x.exp(), 0.5).square(), x, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), x)[0]

    x = torch.randn(256, requires_grad=True)
    y, gradient = explorer.record(step, x).partition().compile("aten", strict=True)(x)
    assert 0 < y.count_nonzero() < 256
    torch.testing.assert_close(gradient, 2 * y)


def test_under_inference_mode_a_layer_is_heard_as_the_ops_that_run():
    model, x = mlp(), torch.randn(4, 8)
    with torch.inference_mode():
        plan = explorer.record(lambda: skipped(model, x)).partition()
    assert [group.kind for group in plan.groups()] == ["matmul", "eager", "matmul"]


def test_a_call_that_leaves_backward_to_its_caller_has_the_gradients_of_what_is_not_compiled():
    model, x, seed = mlp(), torch.randn(4, 8, requires_grad=True), torch.ones(4, 8)

    def forward():
        return skipped(model, x.sin()).cos()

    plan = explorer.record(forward).partition()
    assert all(weight.grad is None for weight in model.parameters())
    assert recorded_count(plan) == eager_count(lambda: forward().backward(seed))


def test_an_op_that_is_not_compiled_has_its_line_its_module_and_the_reason():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        @torch.compiler.disable
        def forward(self, x):
            self.body(x).sum().backward()

    program = explorer.record(Net(), torch.randn(4, 8))
    for plan in (program.partition(), program.inductor()):
        [graph] = json.loads(json.dumps(plan.to_dict()))["graphs"].values()
        assert {op["support"] for op in graph["ops"]} == {"uncompiled"}
        [gradient] = [op for op in graph["ops"] if op["name"] == "tanh_backward"]
        assert (gradient["module"], gradient["source"].partition(":")[0]) == ("body.1", "test_complete_step.py")
        assert "not compiled" in plan.why("tanh").text
        assert "not compiled" in repr(plan)
        assert "not compiled" in plan.to_svg()
        cost = plan.predict()
        assert cost.fused == cost.eager > 0
        assert any("100% of the kernel time" in note for note in cost.notes)


def test_a_recomputed_op_is_in_its_module_though_only_forward_is_called():
    class Block(nn.Module):
        def forward(self, x):
            return x.exp().sin()

    blocks, x = nn.ModuleList([Block(), nn.Linear(4, 4)]), torch.ones(4, requires_grad=True)
    plan = explorer.record(
        lambda: skipped(lambda: checkpoint(blocks[0].forward, x, use_reentrant=False).sum().backward())
    ).partition()
    [graph] = plan.to_dict()["graphs"].values()
    assert [op["module"] for op in graph["ops"] if op["target"] == "aten.exp.default"] == ["blocks.0"] * 2


def test_a_compilers_cuda_graph_is_not_advised_for_ops_that_it_would_not_replay():
    def launches(x):
        for _ in range(50):
            x = x.cumsum(0)
        return x

    def patterns(fn):
        return [(advice.pattern, advice.variant) for advice in explorer.record(fn, torch.ones(4)).partition().advice()]

    assert ("launches", "") in patterns(launches)
    uncompiled = patterns(lambda x: skipped(launches, x))
    assert ("launches", "") not in uncompiled and ("launches", "whole step") in uncompiled


def test_a_step_with_no_compiled_graph_still_runs_and_is_timed():
    x = torch.randn(8)
    plan = explorer.record(lambda x: skipped(torch.sin, x), x).partition()
    assert torch.equal(plan.compile("aten")(x), x.sin())
    assert plan.benchmark(executor="aten", in_process=True).fused.agreement.verdict == "match"


def test_a_write_in_place_is_charged_for_what_it_touches():
    cache, row, at = torch.zeros(4096, 256), torch.ones(1, 256), torch.tensor([3])

    def bytes_of(write):
        return explorer.record(lambda: skipped(write)).partition().traffic().eager

    assert bytes_of(lambda: cache.index_copy_(0, at, row)) == 2 * row.nbytes + at.nbytes
    assert bytes_of(lambda: cache[3:4].copy_(row)) == 2 * row.nbytes
    assert bytes_of(cache.zero_) == cache.nbytes
    assert bytes_of(lambda: cache.mul_(2)) == 2 * cache.nbytes


class Tagged(torch.Tensor):
    pass


UNUSUAL = {
    "a copied module": lambda x: copy.deepcopy(nn.LayerNorm(8))(x).detach(),
    "a subclass": lambda x: (x.as_subclass(Tagged) + 1).as_subclass(torch.Tensor),
    "nested tensors": lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).sin().values(),
    "a sparse tensor": lambda x: torch.sparse.mm(x.to_sparse(), x.T),
    "a generator": lambda x: x + torch.rand(8, generator=torch.Generator().manual_seed(1)),
    "a transform": lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
    "new strides and sizes": lambda x: x.clone().t_().contiguous().resize_(4) + 1,
    "shapes from data": lambda x: x[x > 0].unique(),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_listening_changes_no_result(name):
    x, results = torch.randn(4, 8), []
    plan = explorer.record(lambda: results.append(skipped(UNUSUAL[name], x))).partition()
    assert torch.equal(results[0], UNUSUAL[name](x))
    assert plan.predict().eager > 0


def test_the_ops_of_a_graph_that_cannot_be_captured_keep_their_lines():
    def step(x):
        return x.sin().nonzero()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        [graph] = explorer.record(step, torch.ones(4)).partition().to_dict()["graphs"].values()
    line = f"test_complete_step.py:{step.__code__.co_firstlineno + 1}"
    assert [(op["name"], op["source"]) for op in graph["ops"]] == [("sin", line), ("nonzero", line)]
    assert "could not be captured" in graph["ops"][0]["reason"]


def test_recording_keeps_no_tensor_alive():
    made = []

    def step(x):
        made.append(weakref.ref(skipped(torch.sin, x.cos())))
        return made[0]() is None

    program = explorer.record(step, torch.ones(4))
    assert made[0]() is None
    assert list(program.partition().to_dict()["graphs"]) == ["forward", "uncompiled"]


def allocated_peak(step, held):
    """By the profiler's own account of the allocator."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    live = peak = 0
    for event in events:
        if event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live)
    return held + peak


@pytest.mark.parametrize(
    "call",
    [
        lambda block, x: block(x),
        lambda block, x: skipped(block, x),
        lambda block, x: skipped(lambda: checkpoint(block, x, use_reentrant=False)),
    ],
    ids=["compiled", "skipped", "checkpointed"],
)
def test_eagers_peak_memory_is_the_allocators(call):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4))
    optimizer, x = torch.optim.AdamW(blocks.parameters(), fused=True), torch.randn(512, 64)

    def step():
        y = x
        for block in blocks:
            y = F.relu(call(block, y))
        y.mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    held = x.nbytes + 3 * sum(weight.nbytes for weight in blocks.parameters())
    predicted = explorer.record(step).partition().predict().eager_peak_bytes
    assert predicted == pytest.approx(allocated_peak(step, held), rel=0.1)
