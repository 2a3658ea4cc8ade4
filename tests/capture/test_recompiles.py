import gc

import pytest
import torch
from torch import nn

import explorer


class WarmUp(nn.Module):
    ticks = 0

    def forward(self, x):
        self.ticks += 1
        return x.tanh() * (self.ticks / 100)


def line_of(function, offset):
    return f"test_recompiles.py:{function.__code__.co_firstlineno + offset}"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("is_first_call", [True, False])
def test_one_call_shows_that_a_counter_will_recompile(is_first_call):
    model, x = WarmUp(), torch.randn(8, 64)
    if not is_first_call:
        model(x)
    (found,) = explorer.record(model, x).recompiles
    assert (found.source, found.count, found.reaches_limit) == (line_of(WarmUp.forward, 1), 0, False)
    assert "ticks" in found.guard and found.guard in found.reason
    assert found.origin.file == __file__


def test_a_compiled_counter_reaches_the_limit():
    with explorer.dry_run("H100"):
        model, x = torch.compile(WarmUp()), torch.randn(8, 64, device="cuda")
        for _ in range(10):
            model(x)
        found = explorer.record(lambda: model(x)).recompiles[-1]
    assert found.source == line_of(WarmUp.forward, 1) and found.reaches_limit and "ticks" in found.guard
    assert found.origin.file == __file__


def test_an_ordinary_step_has_no_recompile_and_only_routine_breaks():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(torch.randn(4, 8))
    schedule.step()
    program = explorer.record(step, torch.randn(4, 8))
    assert not program.recompiles and all(each.is_routine for each in program.breaks)


def test_inference_mode_inside_a_graph_is_not_left_open():
    model, data = nn.Linear(8, 8), torch.randn(50, 8)

    def infer():
        with torch.inference_mode():
            return model(data[:33])

    assert explorer.record(lambda: infer()).partition().predict().kinds["matmul"] > 0
    gc.collect()
    assert not torch.is_inference_mode_enabled() and (torch.ones(1) + 1).item() == 2
