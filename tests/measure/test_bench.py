import copy
import random

import pytest
import torch
import torch.nn.functional as F
from reference import hazards
from torch import nn
from torch.utils.checkpoint import checkpoint

import explorer
from explorer import ExplorerError, ExplorerWarning, Rules
from explorer.execute.kernel import Executor, Kernel
from explorer.measure.agreement import gap
from explorer.primitives.table import run_in_torch

HERE = {"in_process": True, "executor": "aten"}


def measured(fn, *args, backward=False, **options):
    return explorer.capture(fn, *args, backward=backward).partition().benchmark(**HERE | options)


def spoiling(change):
    def build(recipe, inputs, options):
        return Kernel(lambda tensors: [change(output) for output in run_in_torch(recipe, *tensors)])

    return Executor("spoiling", build)


def chain(x):
    return (x * 2).sin() + 1


def test_cpu_timings_say_what_they_are():
    plan = explorer.capture(chain, torch.randn(64, 8)).partition()
    timings = plan.benchmark(**HERE)
    eager, fused = timings.rows
    assert (timings.provenance, timings.hardware.device, timings.inputs) == ("measured", "cpu", "f32[64, 8]")
    assert (fused.label, fused.executor, fused.agreement.verdict) == ("aten: default rules", "aten", "match")
    assert fused.kernel is fused.kernel_count is timings.floor_seconds is None
    assert (eager.predicted_bytes, fused.predicted_bytes) == (6 * 2048, 2 * 2048)
    (partition,) = fused.partitions
    assert (partition.status, partition.ops, partition.bytes) == ("fused", ("mul", "sin", "add"), 4096)
    assert partition.seconds > 0 and partition.eager_seconds > 0
    assert fused.grouping == plan.to_dict()["grouping"]


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        (torch.float32, lambda t: t * 1.001),
        (torch.bfloat16, lambda t: t * 1.1),
        (torch.float32, lambda t: t.index_fill(0, torch.tensor([3]), torch.nan)),
    ],
)
@pytest.mark.parametrize("scale", [1, 1e-12])
def test_a_wrong_result_is_flagged_at_any_scale(dtype, change, scale):
    with pytest.warns(ExplorerWarning, match="WRONG RESULT"):
        timings = measured(lambda x: chain(x) * scale, torch.randn(99, dtype=dtype), executor=spoiling(change))
    assert timings.fused.is_wrong and "WRONG" in repr(timings)


def test_a_wrong_gradient_is_named():
    def build(recipe, inputs, options):
        factor = len(inputs)  # forward has one input, and backward has more
        return Kernel(lambda tensors: [output * factor for output in run_in_torch(recipe, *tensors)])

    with pytest.warns(ExplorerWarning, match="the gradient of x"):
        measured(chain, torch.randn(9, requires_grad=True), backward=True, executor=Executor("spoiling", build))


def test_being_more_precise_than_eager_is_not_wrong():
    exact = Executor("exact", lambda *_: Kernel(lambda tensors: [tensors[0].clone()]))
    timings = measured(lambda x: (x + 100) - 100, torch.linspace(0.5, 2, 999).bfloat16(), executor=exact)
    agreement = timings.fused.agreement
    assert agreement.verdict == "match" and agreement.error > agreement.tolerance
    assert "eager's own rounding" in agreement.detail and "off by 0.0e+00, and eager's by 1." in agreement.detail


def in_a_block(fn):
    def program(x):
        with torch.autocast("cpu", torch.bfloat16):
            return fn(x)

    return program


def checkpointed(fn):
    return lambda x: checkpoint(in_a_block(fn), x, use_reentrant=False)


@pytest.mark.parametrize("inside", [in_a_block, torch.autocast("cpu", torch.bfloat16), checkpointed])
def test_the_precise_run_leaves_out_an_autocast_inside_the_program(inside):
    fn = inside(lambda x: (x @ torch.eye(32) + 100) - 100)
    x = torch.linspace(0.5, 2, 1024).view(32, 32).requires_grad_()
    exact = Executor("exact", lambda *_: Kernel(lambda tensors: [tensors[0].clone()]))
    assert "eager's own rounding" in measured(fn, x, executor=exact, backward=True).fused.agreement.detail
    with pytest.warns(ExplorerWarning, match="WRONG"):
        measured(fn, x, executor=spoiling(torch.neg), backward=True)
    assert fn(x).dtype == torch.bfloat16


def test_a_wrong_verdict_says_when_the_precise_run_lacked_memory():
    def fn(x):
        if x.dtype == torch.float32:
            raise torch.OutOfMemoryError
        return chain(x)

    with pytest.warns(ExplorerWarning, match="WRONG"):
        timings = measured(fn, torch.randn(99).bfloat16(), executor=spoiling(torch.neg))
    assert "that would tell ran out of memory" in timings.fused.agreement.detail


def test_infinities_and_nans_must_be_where_eager_has_them():
    values = torch.tensor([3.0, torch.inf, torch.nan, 4.0])
    assert gap(values, values.clone()) == (0, 5)
    assert gap(values.nan_to_num(), values).distance == torch.inf


def test_random_results_are_not_compared_and_the_rest_are():
    x = torch.randn(99)
    assert measured(lambda x: F.dropout(chain(x)), x).fused.agreement.verdict == "not compared"
    partly = measured(lambda x: (chain(x), torch.rand(9)), x).fused.agreement
    assert measured(lambda x: (chain(x), torch.rand(()) < 0.5), x).fused.agreement.verdict == "match"
    assert partly.verdict == "match" and "1 of 2 depend on random numbers" in partly.detail
    with pytest.warns(ExplorerWarning, match="WRONG"):
        measured(lambda x: (chain(x), torch.rand(3)), x, executor=spoiling(torch.neg))


def test_a_fallback_is_marked_once_and_strict_raises():
    failing = spoiling(lambda _: 1 / 0)
    with pytest.warns(ExplorerWarning, match="runs eagerly") as caught:
        timings = measured(chain, torch.randn(5), executor=failing)
    (partition,) = timings.fused.fallbacks
    assert len(caught) == 1 and "ZeroDivisionError" in partition.error and "import torch" in partition.repro
    assert "FALLBACK in 1 of 1" in repr(timings)
    with pytest.raises(ExplorerError, match="P0"):
        measured(chain, torch.randn(5), executor=failing, strict=True)


def test_running_out_of_memory_names_the_partition():
    def exhausted(_):
        raise torch.OutOfMemoryError("no room")

    with pytest.raises(ExplorerError, match=r"out of memory while compiling forward P0"):
        measured(chain, torch.randn(5), executor=spoiling(exhausted))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, count):
        count += 1
        self.total = self.total + x.detach().sum()
        return self.layers(x).tanh() * 2


def test_nothing_of_the_users_changes():
    model, x, count = Stateful(), torch.randn(8, 4, requires_grad=True), torch.zeros(3)
    pending = model(x, count).sum()
    weight = model.layers[0].weight
    weight.grad = torch.ones(4, 4)
    before, total = copy.deepcopy(model.state_dict()), model.total
    states = torch.get_rng_state(), random.getstate()
    with torch.no_grad():
        assert measured(model, x, count, backward=True).fused.agreement.verdict == "match"
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.total is total and count.tolist() == [1, 1, 1]
    assert x.grad is None and weight.grad.eq(1).all()
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    pending.backward()


def test_an_input_from_an_earlier_graph_keeps_that_graph():
    source = torch.randn(5, requires_grad=True)
    x = source.exp() * 1
    timings = measured(lambda x, source: chain(x.mul_(2)) * source, x, source, backward=True)
    assert timings.fused.agreement.verdict == "match"
    x.sum().backward()
    torch.testing.assert_close(source.grad, source.exp())


def test_the_autocast_of_the_capture_is_used():
    with torch.autocast("cpu", torch.bfloat16):
        program = explorer.capture(lambda x: chain(x @ x), torch.randn(8, 8))
    agreement = program.partition().benchmark(**HERE).fused.agreement
    assert (agreement.verdict, agreement.tolerance) == ("match", 2e-2)


def test_a_program_that_changed_since_capture_is_refused():
    model = nn.Sequential(nn.Dropout(), nn.GELU())
    plan = explorer.capture(model, torch.randn(4)).partition()
    model.eval()
    with pytest.raises(ExplorerError, match="Capture it again"):
        plan.benchmark(**HERE)


def test_bad_requests_are_refused_at_once():
    with pytest.raises(ExplorerError, match="Meta tensors"):
        explorer.capture(chain, torch.empty(4, device="meta")).partition().benchmark()
    plan = explorer.capture(chain, torch.randn(4)).partition()
    for options, cause in [
        ({"fastmath": True}, "fast_math"),
        ({"progress": True}, "progress"),
        ({"in_process": "no"}, "True or False"),
    ]:
        with pytest.raises(ExplorerError, match=cause):
            plan.benchmark(**options)
    for sizes in ([], [0], [1.5], 8, range(1, 10**9)):
        with pytest.raises(ExplorerError, match="sizes"):
            plan.sweep(sizes=sizes)


def test_rank_times_each_distinct_plan_once():
    def fn(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    program = explorer.capture(fn, torch.randn(4, 8))
    ranked = program.rank(**HERE)
    rows = ranked.rows[1:]
    assert ranked.is_ranking and sum(1 + len(row.same_plan) for row in rows) == 16
    assert rows[0].label == "aten: default rules"
    assert {tuple(p.ops for p in row.partitions) for row in rows} == {(("split", "silu", "mul"),), (("silu", "mul"),)}
    assert len(rows) == 2 and program.partition(Rules(**rows[1].rules)).to_dict()["rules"] == rows[1].rules


@pytest.mark.parametrize(
    ("fn", "shapes", "expected"),
    [
        (lambda x, bias: chain(x + bias), [(4, 4), (4,)], "f32[9, 4], f32[4]"),
        (lambda x, w: chain(x @ w), [(4, 4), (4, 4)], "f32[9, 4], f32[4, 4]"),
        (lambda x, y: chain(x.sum(1) + y), [(3, 4), (3,)], "f32[9, 4], f32[9]"),
    ],
)
def test_a_sweep_resizes_the_batch_and_not_the_weights(fn, shapes, expected):
    sweep = explorer.capture(fn, *map(torch.randn, shapes)).partition().sweep(sizes=[9, 2], **HERE)
    assert sweep.sizes == [2, 9] and sweep.points[1].timings.inputs == expected


def test_a_sweep_takes_a_function_when_the_size_is_fixed():
    plan = explorer.capture(lambda x: chain(x.view(2, 3, -1)), torch.randn(6)).partition()
    with pytest.raises(ExplorerError, match="lambda n"):
        plan.sweep(**HERE)
    with pytest.warns(ExplorerWarning, match="Size 7 was skipped"):
        assert plan.sweep(torch.randn, [6, 7, 12], **HERE).sizes == [6, 12]


def test_default_sizes_span_the_range(monkeypatch):
    monkeypatch.setitem(explorer.measure.resize._LARGEST_BYTES, "cpu", 1 << 20)
    sweep = explorer.capture(chain, torch.randn(4, 512)).partition().sweep(**HERE)
    assert sweep.sizes == [1, 2, 4, 8, 16, 32, 64, 128]


@pytest.mark.slow
def test_torch_compile_leaves_the_users_compiled_functions_alone():
    graphs = []
    theirs = torch.compile(chain, backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.randn(8)
    theirs(x)
    assert measured(chain, x, torch_compile=True)["torch.compile"].agreement.verdict == "match"
    theirs(x)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [True, False])
@pytest.mark.parametrize("name", hazards.CASES)
def test_no_hazard_is_called_wrong(name, in_process):
    fn, args = hazards.CASES[name]("cpu")
    timings = measured(fn, *args, backward=name in hazards.BACKWARD, in_process=in_process)
    assert timings.fused.agreement.verdict == "match" or (name in hazards.RANDOM and not timings.fused.is_wrong)


def test_a_partition_that_fell_back_is_charged_eagers_bytes():
    def build(recipe, inputs, options):
        assert all(step.primitive != "sin" for step in recipe.steps)
        return Kernel(lambda tensors: run_in_torch(recipe, *tensors))

    plan = explorer.capture(lambda x: (chain(x) @ x).cos() * 3, torch.randn(16, 16)).partition()
    with pytest.warns(ExplorerWarning, match="runs eagerly"):
        timings = plan.benchmark(executor=Executor("picky", build), in_process=True)
    assert [partition.status for partition in timings.fused.partitions] == ["fallback", "fused"]
    assert (timings.eager.predicted_bytes, timings.fused.predicted_bytes) == (13 * 1024, 11 * 1024)
    assert timings.predicted_speedup() == 13 / 11


def test_a_change_of_threads_is_not_laid_to_the_plans(tmp_path):
    program = explorer.capture(chain, torch.randn(8))
    first, second = program.partition(), program.partition(Rules(eager=["aten.sin"]))
    first.benchmark(**HERE), second.benchmark(**HERE)
    assert first.diff(second).seconds
    torch.set_num_threads(2)
    latest = second.benchmark(**HERE)
    assert first.diff(second).seconds is None
    assert (
        second.program.explored.timings_beside(second.grouping) == [latest]
        and second.save_html(tmp_path / "plan.html").exists()
    )
