import importlib.util
import re
import sys
import types

import pytest
import torch
import torch.nn.functional as F

import explorer
from explorer.execute.code import code_of


def gate(x, bias):
    left, right = (x + bias).chunk(2, -1)
    return F.silu(left) * right


def heads(x):
    return F.layer_norm(x.flatten(0, 1).tanh(), x.shape[-1:]) * 3


def mean_square(x):
    return (x * x).mean()


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def exported(path, fn, *args, graph="forward"):
    plan = explorer.capture(fn, *args, backward=graph == "backward").partition()
    return load(plan.inspect(0, graph=graph).save(path))


class Calls:
    """Stands in for nvFuser, and keeps what is asked of it."""

    def __init__(self, log, name="fd"):
        self._log, self._name = log, name

    def __getattr__(self, name):
        return Calls(self._log, f"{self._name}.{name}")

    def __getitem__(self, at):
        return Calls(self._log, f"{self._name}[{at}]")

    def __call__(self, *args, **kwargs):
        numbers = [f"{arg:.5e}" if isinstance(arg, float) else arg for arg in args]
        self._log.append(f"{self._name}{numbers}{kwargs}")
        return Calls(self._log, f"r{len(self._log)}")

    def __repr__(self):
        return self._name


def asked_of_nvfuser(module, batch):
    specs, _, defines = module._source_for(batch)
    log = []
    for define in defines:
        define(Calls(log))
    return specs, log


@pytest.fixture
def no_nvfuser(monkeypatch):
    stand_in = types.SimpleNamespace(DataType=Calls([], "DataType"), FusionDefinition=None)
    monkeypatch.setitem(sys.modules, "nvfuser_direct", stand_in)


CASES = {
    "a bias as long as the batch": (gate, lambda n: (torch.randn(n, 8), torch.randn(8)), "forward"),
    "a flattened batch": (heads, lambda n: (torch.randn(n, 8, 16),), "forward"),
    "a mean's gradient": (mean_square, lambda n: (torch.randn(n, 12, requires_grad=True),), "backward"),
    "running statistics": (torch.nn.BatchNorm2d(4), lambda n: (torch.randn(n, 4, 3, 3),), "forward"),
    "pairs of rows": (lambda x: (x[:, None] - x[None]).square().mean(), lambda n: (torch.randn(n, 3),), "forward"),
}


@pytest.mark.parametrize("case", CASES)
def test_another_batch_size_gets_the_definition_of_a_capture_at_that_size(case, tmp_path, no_nvfuser):
    fn, inputs, graph = CASES[case]
    module = exported(tmp_path / "kernel.py", fn, *inputs(8), graph=graph)
    direct = explorer.capture(fn, *inputs(37), backward=graph == "backward").partition()
    fixed = load(code_of(direct._grouping.graphs[graph], 0).save(tmp_path / "fixed.py"))
    assert "batch" not in fixed.NEEDS
    assert asked_of_nvfuser(module, 37) == asked_of_nvfuser(fixed, 37)
    assert "for a batch of 1 or more" in module.NEEDS
    imports = re.findall(r"^\s*(?:import|from) (\w+)", (tmp_path / "kernel.py").read_text(), re.MULTILINE)
    assert set(imports) - sys.stdlib_module_names == {"torch", "nvfuser_direct", "nvfuser_common"}


def test_a_constant_follows_the_batch(tmp_path, no_nvfuser):
    module = exported(tmp_path / "kernel.py", lambda x: x.exp() / len(x) + 8, torch.randn(8, 4))
    asked = " ".join(asked_of_nvfuser(module, 50)[1])
    assert "2.00000e-02" in asked and re.search(r"define_scalar\[(8|'8.0+e)", asked)


def test_a_capture_of_one_row_takes_more(tmp_path, no_nvfuser):
    module = exported(tmp_path / "kernel.py", heads, torch.randn(1, 8, 16))
    assert asked_of_nvfuser(module, 5)[0] == [((5, 8, 16), (128, 16, 1), torch.float32)]


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda x: explorer.capture(lambda x: x.exp() * len(x) ** 0.5, x), "no simple formula"),
        (lambda x: explorer.capture(lambda x: x.view(2, 16).exp() + 1, x), "does not accept"),
        (lambda x: explorer.capture(lambda x: x.exp() + 1 if len(x) > 4 else x.sin() + 1, x), "other partitions"),
        (lambda x: explorer.record(lambda x: x.exp() + 1, x), "Dynamo fixed"),
    ],
)
def test_a_partition_with_fixed_shapes_names_them(program, reason, tmp_path, no_nvfuser):
    module = load(program(torch.randn(8, 4)).partition().inspect(0).save(tmp_path / "kernel.py"))
    with pytest.raises(ValueError, match=rf"takes \S+: torch.float32 \[8, 4\].*{reason}.*given torch.float32 \[9, 4\]"):
        module.run(torch.randn(9, 4))


def test_wrong_inputs_are_named(tmp_path, no_nvfuser):
    module = exported(tmp_path / "kernel.py", gate, torch.randn(4, 8), torch.randn(8))
    bias = torch.randn(8)
    for x in (torch.randn(4, 6), torch.randn(0, 8), torch.randn(()), torch.randn(4, 8).half()):
        with pytest.raises(ValueError, match=r"x: torch.float32 \[batch, 8\], bias: torch.float32 \[8\]"):
            module.run(x, bias)
    with pytest.raises(TypeError, match="given"):
        module.run(bias)
    with pytest.raises(ValueError, match="one CUDA device"):
        module.run(torch.randn(5, 8), bias)


@pytest.mark.filterwarnings("error")
def test_a_gradient_that_reaches_the_kernels_raises(tmp_path, no_nvfuser):
    module = exported(tmp_path / "kernel.py", lambda x: x.exp() + 1, torch.randn(4, 8))
    module._launched = lambda batch, inputs: [inputs[0].detach().exp() + 1]
    x = torch.randn(5, 8, requires_grad=True)
    y = module.run(x)
    torch.testing.assert_close(y, x.exp() + 1)
    with pytest.raises(RuntimeError, match=r"A gradient reached kernel\.run"):
        y.add_(x).sum().backward()
    assert not module.run(x.detach()).requires_grad
    with torch.no_grad():
        assert not module.run(x).requires_grad


def test_a_bad_path_is_refused(tmp_path):
    code = explorer.capture(mean_square, torch.randn(4, 8)).partition().inspect(0)
    with pytest.raises(explorer.ExplorerError, match=r"ends in \.py"):
        code.save(tmp_path / "kernel.txt")
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_values_at_other_batch_sizes_and_strides(tmp_path):
    bias = torch.randn(64, device="cuda")
    module = exported(tmp_path / "kernel.py", gate, torch.randn(8, 64, device="cuda"), bias)
    for x in (torch.randn(1, 64), torch.randn(8, 64), torch.randn(64, 37).T):
        torch.testing.assert_close(module.run(x.cuda(), bias), gate(x.cuda(), bias))


@pytest.mark.gpu
def test_values_of_a_partition_captured_on_a_cpu(tmp_path):
    module = exported(tmp_path / "kernel.py", heads, torch.randn(4, 8, 32))
    x = torch.randn(19, 8, 32, device="cuda")
    torch.testing.assert_close(module.run(x), heads(x))


@pytest.mark.gpu
def test_values_of_a_gradient_that_divides_by_the_batch(tmp_path):
    example = torch.randn(8, 12, device="cuda", requires_grad=True)
    module = exported(tmp_path / "kernel.py", mean_square, example, graph="backward")
    x, gradient = torch.randn(21, 12, device="cuda"), torch.tensor(3.0, device="cuda")
    got = module.run(*(x if name == "x" else gradient for name in module.INPUTS))
    torch.testing.assert_close(got, 6 * x / x.numel())


@pytest.mark.parametrize(
    ("fn", "results"),
    [
        (lambda i, w: F.embedding(i, w).sin(), 1),
        (lambda i, w: F.embedding(i + 1, w).sin(), 2),
        (lambda i, w: F.embedding(torch.arange(len(i)), w) + i[:, None], 1),
    ],
    ids=["given", "computed", "positions"],
)
def test_a_module_checks_its_indices(fn, results, tmp_path, no_nvfuser):
    table = torch.randn(64, 8)
    module = exported(tmp_path / "kernel.py", lambda i: fn(i, table), torch.arange(4))

    def launch(batch):
        index = torch.arange(batch)
        _, checked, defines = module._source_for(batch)
        outputs = [torch.zeros(batch, 8), index + 1][:results]
        return checked([lambda _: outputs] * len(defines), [index, table])

    assert len(launch(63)) == len(module.OUTPUTS) == 1
    with pytest.raises(RuntimeError, match="index 64 is out of bounds"):
        launch(65)
