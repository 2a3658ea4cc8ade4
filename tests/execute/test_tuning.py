import pytest
import torch
from comparing import compiled

import explorer
from explorer.execute.tuning import race as tuning
from explorer.primitives.table import run_in_torch


def fn(x):
    return x.sin() + 1


def tuned(monkeypatch, costs):
    """Each kernel states its own cost, so that no clock decides the test. Eager costs 5."""
    clock = {"cost": 5.0}

    def host_seconds(call):
        clock["cost"] = 5.0
        call()
        return clock["cost"]

    def kernel(recipe, label):
        def run(tensors):
            clock["cost"] = costs[label]
            if label == "broken":
                raise RuntimeError
            return [output + (label == "wrong") for output in run_in_torch(recipe, *tensors)]

        return explorer.Kernel(run, label)

    def search(recipe, inputs, options, trial):
        for label in list(costs)[1:]:
            trial(lambda label=label: kernel(recipe, label))

    monkeypatch.setattr(tuning, "host_seconds", host_seconds)
    x = torch.randn(8)
    fused = compiled(fn, x, executor=explorer.Executor("staged", lambda r, *_: kernel(r, "own"), search), tune=True)
    torch.testing.assert_close(fused(x), fn(x))
    return fused.partitions[0]


def test_keeps_the_fastest_correct_kernel(monkeypatch):
    site = tuned(monkeypatch, {"own": 4, "wrong": 1, "broken": 1, "better": 2, "worse": 3})
    assert (site.status, site.tuning.partition(":")[0]) == ("fused", "Chose better")


def test_leaves_eager_what_is_faster_there(monkeypatch):
    site = tuned(monkeypatch, {"own": 9, "better": 7})
    assert (site.status, site.tuning.partition(":")[0]) == ("eager", "Left eager")


@pytest.mark.gpu
def test_tunes_nvfuser():
    x = torch.randn(8192, 2048, device="cuda")
    fused = compiled(lambda x: (x * 2).softmax(-1), x, executor="nvfuser", tune=True, fast_math=True, strict=True)
    torch.testing.assert_close(fused(x), (x * 2).softmax(-1))
    assert "(1 tried" not in fused.partitions[0].tuning
    assert "__global__" in fused.partitions[0].cuda_source()
