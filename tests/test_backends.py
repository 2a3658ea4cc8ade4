import copy
import importlib.metadata
import subprocess
import sys

import pytest
import torch
from torch import nn

import explorer

BACKENDS = [("nvprims_aten", "cpu"), pytest.param("nvprims_nvfuser", "cuda", marks=pytest.mark.gpu)]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.first(x).sin() * 2
        return self.second(y).exp() + 1 if y.sum() > 0 else y.abs() - 1


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_graph_breaks_train_and_open(backend, device):
    torch.manual_seed(0)
    model, x = Branching().to(device), torch.randn(8, 4, device=device)
    twin, before = copy.deepcopy(model), explorer.compiled_plans()
    fast = torch.compile(model, backend=backend, options={"views": "trim", "strict": True})
    for batch in (x * 9, -x * 9, x[:5], x[:3]):
        got, expected = fast(batch), twin(batch)
        torch.testing.assert_close(got, expected)
        (got.sum() + expected.sum()).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    plans = [plan for plan in explorer.compiled_plans() if plan not in before]
    assert len(plans) >= 2
    assert {plan.rules for plan in plans} == {explorer.Rules(views="trim")}
    sources = {op["source"].partition(":")[0] for op in plans[0].to_dict()["graphs"]["forward"]["ops"]}
    assert sources == {"test_backends.py"}


@pytest.mark.lengthy
def test_a_captured_graph_can_be_benchmarked():
    torch.compile(Branching(), backend="nvprims_aten")(torch.randn(8, 4))
    timings = explorer.compiled_plans()[-1].benchmark(executor="aten")
    assert not timings.rows[1].is_wrong


def test_changing_python_numbers():
    fast, x = torch.compile(lambda x, scale, n: (x * scale).tanh() + n, backend="nvprims_aten"), torch.randn(4)
    for scale, n in ((0.5, 1), (1.5, 2), (2.5, 3)):
        torch.testing.assert_close(fast(x, scale, n), (x * scale).tanh() + n)


def test_nvfuser_backend_needs_cuda():
    with pytest.raises(explorer.ExplorerError, match="no CUDA input"):
        torch.compile(lambda x: x.sin() + 1, backend="nvprims_nvfuser")(torch.randn(4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"view": "trim"}}, "Did you mean 'views'"),
        ({"options": {"views": "trimm"}}, "Did you mean 'trim'"),
        ({"options": {"rules": explorer.Rules(), "views": "trim"}}, "both rules and views"),
        ({"mode": "max-autotune"}, "is Inductor's"),
    ],
)
def test_bad_options(settings, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        torch.compile(lambda x: x.sin() + 1, backend="nvprims_aten", **settings)(torch.randn(4))


def test_debug_backend_is_hidden_by_default():
    assert "nvprims_aten" not in torch.compiler.list_backends()
    assert "nvprims_aten" in torch.compiler.list_backends(exclude_tags=())


@pytest.mark.skipif(not importlib.metadata.entry_points(name="nvprims_nvfuser"), reason="the package is not installed")
@pytest.mark.lengthy
def test_nvfuser_backend_needs_no_import():
    script = """import torch
assert "nvprims_nvfuser" in torch.compiler.list_backends()
torch.compile(lambda x: x + 1, backend="nvprims_nvfuser")(torch.ones(2))"""
    assert "no CUDA input" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
