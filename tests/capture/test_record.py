import inspect
import json

import pytest
import torch
from comparing import assert_same
from torch import nn

import explorer


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"test_record.py:{first + next(at for at, line in enumerate(lines) if text in line)}"


def branchy(x):
    y = x.tanh() * 2
    if y.sum() > 0:
        return y.exp() + 1
    return y.sin() - 1


def training(optimizer=torch.optim.Adam, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8)).to(device)
    optimizer = optimizer(model.parameters(), lr=0.01)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, model, torch.randn(4, 8, device=device)


def test_a_branch_gives_two_graphs_and_a_break_with_its_line():
    program = explorer.record(branchy, torch.ones(4))
    [found] = program.breaks
    assert (found.source, found.after) == (line_of(branchy, "if y"), "forward")
    assert "branches on tensor data" in found.reason
    plan = program.partition()
    assert list(plan.to_dict()["graphs"]) == ["forward", "forward_1"]
    assert json.loads(json.dumps(plan.to_dict()))["breaks"][0]["source"] == found.source
    assert found.source in repr(plan)
    assert found.source in plan.why("tanh", "exp").text


def test_the_compiled_plan_takes_the_branch_that_was_not_recorded():
    fused = explorer.record(branchy, torch.ones(4)).partition().compile("aten")
    for x in (torch.ones(4), -torch.ones(4), torch.ones(2, 3)):
        assert_same(fused(x), branchy(x))


def test_recording_has_the_side_effects_of_one_call(capsys):
    calls, count = [], torch.zeros(())

    def noisy(x):
        calls.append(1)
        count.add_(1)
        print("once")
        return (x * 2).sin()

    explorer.record(noisy, torch.ones(3))
    assert (calls, count.item(), capsys.readouterr().out) == ([1], 1, "once\n")


def test_a_graph_that_needs_gradients_has_a_backward_that_was_never_called():
    plan = explorer.record(branchy, torch.ones(4, requires_grad=True)).partition()
    assert list(plan.to_dict()["graphs"]) == ["forward", "backward", "forward_1", "backward_1"]


def test_the_programs_own_error_comes_through():
    with pytest.raises(RuntimeError, match="size of tensor a"):
        explorer.record(lambda x: x.sin() + x[:2], torch.ones(3))


def test_a_program_with_no_tensor_op_is_refused():
    with pytest.raises(explorer.ExplorerError, match="no graph"):
        explorer.record(lambda: 1)


def test_a_graph_in_a_loop_is_charged_for_each_run():
    def once(x):
        return (x.sin() * 2).cos()

    def looped(x, times):
        for _ in range(times):
            torch._dynamo.graph_break()
            x = once(x)
        return x

    one, three = (explorer.record(looped, torch.ones(64), times).partition().traffic() for times in (1, 3))
    assert (three.eager, three.fused) == (3 * one.eager, 3 * one.fused)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_a_compiled_training_step_trains(optimizer):
    (step, model, x), (eager_step, eager_model, _) = training(optimizer), training(optimizer)
    fused = explorer.record(step, x).partition().compile("aten", strict=True)
    eager_step(x)
    for _ in range(3):
        torch.testing.assert_close(fused(x), eager_step(x))
    torch.testing.assert_close(model.state_dict(), eager_model.state_dict())


@pytest.mark.lengthy
@pytest.mark.parametrize("in_process", [True, False])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_benchmarking_a_training_step_checks_it_and_trains_nothing(in_process, device):
    step, model, x = training(device=device)
    plan = explorer.record(step, x).partition()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    timings = plan.benchmark(executor="aten" if device == "cpu" else "nvfuser", in_process=in_process)
    assert timings.fused.agreement.verdict == "match"
    assert timings.fused.partitions
    assert timings.fused.grouping == plan.to_dict()["grouping"]
    assert_same(dict(model.state_dict()), before, exact=True)


def test_benchmarking_a_decode_step_times_the_recorded_call_and_keeps_the_cache():
    cache = {"keys": torch.randn(2, 4)}

    def decode(x):
        cache["keys"] = torch.cat([cache["keys"], x.tanh() * 2])
        return cache["keys"].softmax(0) + 1

    plan = explorer.record(decode, torch.randn(1, 4)).partition()
    timings = plan.benchmark(executor="aten", in_process=True)
    assert timings.fused.agreement.verdict == "match"
    assert not [note for note in timings.notes if "graphs" in note]
    assert cache["keys"].shape == (3, 4)


@pytest.mark.gpu
def test_a_recorded_program_runs_in_cuda_graphs():
    x = torch.ones(64, device="cuda")
    fused = explorer.record(branchy, x).partition().compile("nvfuser", cuda_graph=True, strict=True)
    for sign in (1, 1, -1, 1, -1, -1):
        assert_same(fused(x * sign), branchy(x * sign))


def test_a_backends_plan_shows_its_break():
    torch.compile(branchy, backend="nvprims_aten")(torch.ones(5))
    assert [found.source for found in explorer.compiled_plans()[-2].program.breaks] == [line_of(branchy, "if y")]


def test_every_op_of_an_adam_step_can_fuse():
    weight = torch.nn.Parameter(torch.randn(8))
    weight.grad = torch.randn(8)
    graphs = explorer.record(torch.optim.AdamW([weight]).step).partition().to_dict()["graphs"]
    ops = [op for graph in graphs.values() for op in graph["ops"]]
    assert ops
    assert [op["target"] for op in ops if op["support"] == "none"] == []
