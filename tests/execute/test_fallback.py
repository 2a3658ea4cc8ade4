import subprocess
import sys

import pytest
import torch
from comparing import compiled

import explorer
from explorer.primitives.table import run_in_torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def twice(x, w):
    return ((x.sin() + 1) @ w).sin() + 1


def failing(log, *, after=None):
    """An executor that fails to compile, or else after so many runs."""

    def build(recipe, inputs, options):
        log.append("build")
        if after is None:
            raise RuntimeError("no such schedule")

        def run(tensors):
            log.append("run")
            if log.count("run") > after:
                raise RuntimeError("launch failed")
            return run_in_torch(recipe, *tensors)

        return explorer.Kernel(run)

    return explorer.Executor("failing", build)


def test_failure_warns_once_and_is_never_retried():
    log, x = [], torch.randn(4, 4)
    executor = failing(log)
    fused = compiled(twice, x, x + 1, executor=executor)
    with pytest.warns(
        explorer.ExplorerWarning, match=r"P0 \(sin and add\) failed on failing.*no such schedule"
    ) as caught:
        for _ in range(3):
            assert torch.equal(fused(x, x + 1), twice(x, x + 1))
    assert [warning.filename for warning in caught] == [__file__]
    assert [site.status for site in fused.partitions] == ["fallback", "fallback"]
    with pytest.warns(explorer.ExplorerWarning):
        compiled(twice, x, x + 1, executor=executor)(x, x + 1)
    assert log == ["build"]


def test_failure_in_a_later_run_falls_back():
    log, x = [], torch.randn(4)
    fused = compiled(lambda x: x.sin() + 1, x, executor=failing(log, after=2))
    fused(x)
    with pytest.warns(explorer.ExplorerWarning, match="launch failed"):
        assert torch.equal(fused(x), x.sin() + 1)
    assert torch.equal(fused(x), x.sin() + 1)
    assert log.count("run") == 3


def test_strict_raises_every_time():
    x = torch.randn(4)
    fused = compiled(lambda x: x.sin() + 1, x, executor=failing([]), strict=True)
    for _ in range(2):
        with pytest.raises(explorer.ExplorerError, match="no such schedule"):
            fused(x)


def test_backward_falls_back():
    x = torch.randn(4, requires_grad=True)
    fused = compiled(lambda x: x.sin() * x, x, executor=failing([]), backward=True)
    with pytest.warns(explorer.ExplorerWarning) as caught:
        fused(x).sum().backward()
    assert [str(warning.message).split()[1] for warning in caught] == ["forward", "backward"]
    torch.testing.assert_close(x.grad, x.cos() * x + x.sin())


def test_an_error_of_the_program_is_no_fallback():
    a, zero = torch.ones(3, dtype=torch.int64), torch.zeros(3, dtype=torch.int64)
    fused = compiled(lambda a, b: (a + 1) % b, a, zero)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fused(a, zero)
    assert fused(a, a + 2).tolist() == [2, 2, 2]
    assert fused.partitions[0].status == "fused"


def test_out_of_memory_is_not_remembered():
    def build(recipe, inputs, options):
        raise torch.OutOfMemoryError

    x = torch.randn(4)
    fused = compiled(lambda x: x.sin() + 1, x, executor=explorer.Executor("full", build))
    with pytest.raises(torch.OutOfMemoryError):
        fused(x)
    assert fused.partitions[0].status == "waiting"


@pytest.mark.parametrize(
    ("executor", "device"),
    [
        ("aten", "cpu"),
        pytest.param("inductor", "cpu", marks=pytest.mark.slow),
        pytest.param("nvfuser", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_repro_script_runs_by_itself(executor, device, tmp_path):
    def fn(x, count):
        low, high = x.chunk(2, -1)
        return torch.cat([high.clamp(max=float("inf")), low * count], -1).softmax(-1)

    args = torch.randn(8, 64, device=device), torch.ones(32, dtype=torch.uint8, device=device)
    fused = compiled(fn, *args, executor=executor)
    script = tmp_path / "repro.py"
    script.write_text(fused.partitions[0].repro())
    assert "explorer" not in script.read_text()
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert float(printed.split("differs by at most")[1]) < 1e-5
