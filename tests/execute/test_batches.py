"""Lone casts and counts run many to a call, and give what they gave one by one."""

import copy

import pytest
import torch
from comparing import assert_same, backpropagate, compiled
from execute.test_view_chains import DEVICES, calls_of
from torch import nn

from explorer.execute.launching import batches


def count(calls, name):
    return sum(name in str(op) for op, _ in calls)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("most_bytes", [2**20, 300])
def test_a_step_under_autocast(device, most_bytes, monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", most_bytes)
    layers = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU()) for _ in range(4))
    model, x = nn.Sequential(*layers).to(device), torch.randn(16, 8, device=device)
    twin, results = copy.deepcopy(model), []
    with torch.autocast(device, torch.bfloat16):
        fused = compiled(model, x, backward=True)
        with monkeypatch.context() as patch:
            patch.setattr("explorer.execute.launching.codegen.batch_key", lambda op: None)
            one_by_one = compiled(twin, x, backward=True)
    for run, module in ((fused, model), (one_by_one, twin)):

        def step(run=run):
            with torch.autocast(device, torch.bfloat16):
                result = run(x)
            backpropagate(result)

        calls = calls_of(step)
        results.append((module.state_dict(), [p.grad for p in module.parameters()]))
        assert count(calls, "_foreach_add") == (run is fused)
        assert (count(calls, "_foreach_copy") >= 2) or run is one_by_one
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_layouts_and_the_old_values_of_written_inputs_are_kept(device):
    def fn(a, b, c, d, e):
        halves = [each.half() for each in (a, b, c, d)]
        a[0] = 7
        return halves, a.half(), b.cumsum(0).bfloat16(), d.cumsum(1).bfloat16(), e.sin().cos()

    def inputs():
        x = torch.arange(48.0, device=device).view(6, 8).div(7)
        return x.clone(), x.t().clone(), x.clone()[:, ::2], x.clone(), x

    fused = compiled(fn, *inputs())
    assert_same(*((run(*(given := inputs())), given) for run in (fused, fn)))
    assert count(calls_of(fused, *inputs()), "_foreach_copy") == 2
