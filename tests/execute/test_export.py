import importlib.util
import random
import re
import sys
import types

import pytest
import torch
import torch.nn.functional as F

import explorer
from explorer.fusers.nvfuser.code import code_of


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
    fixed = load(code_of(direct.grouping.graphs[graph], 0).save(tmp_path / "fixed.py"))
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
        (lambda x: explorer.capture(lambda x: x.exp() + 1 if len(x) == 8 else x.sin() + 1, x), "exact batch size"),
        (lambda x: explorer.capture(lambda x: x.exp() * int(x.shape[0]), x), "exact batch size"),
        (lambda x: explorer.capture(lambda x: x.exp() * {8: 2}.get(len(x), 3), x), "with a symbol"),
        (lambda x: explorer.capture(lambda x: x.exp() * (len(x) // 2), x), "too few other batch sizes"),
        (lambda x: explorer.record(lambda x: x.exp() + 1, x), "Dynamo fixed"),
    ],
)
def test_a_partition_with_fixed_shapes_names_them(program, reason, tmp_path, no_nvfuser):
    module = load(program(torch.randn(8, 4)).partition().inspect(0).save(tmp_path / "kernel.py"))
    with pytest.raises(ValueError, match=rf"takes \S+: torch.float32 \[8, 4\].*{reason}.*given torch.float32 \[9, 4\]"):
        module.run(torch.randn(9, 4))


class Steeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.sin() * (2 if len(gradient) > 1000 else 3)


# A program, its captured batch size, the condition in its error, sizes that it takes, and sizes that it refuses.
BRANCHES = {
    "above": (lambda x: x.exp() * (2 if len(x) > 1000 else 3), 8, "batch <= 1000", (1, 1000), (1001,)),
    "below": (lambda x: x.exp() + 1 if len(x) > 4 else x.sin() + 1, 8, "batch > 4", (5, 99), (1, 4)),
    "a remainder": (lambda x: x.exp() * (2 if x.shape[0] % 7 == 0 else 3), 8, "% 7", (1, 50), (7, 49)),
    "a multiple": (lambda x: x.exp() * (2 if x.shape[0] % 7 == 0 else 3), 14, "% 7", (1, 49), (2, 50)),
    "a minimum": (lambda x: x.exp() / min(len(x), 512), 8, "batch <= 512", (512,), (513,)),
    "past a minimum": (lambda x: x.exp() / min(len(x), 512), 600, "batch > 512", (513, 4000), (511,)),
    "from one row": (lambda x: x.exp() / min(len(x), 512) + 2, 1, "512", (1,), (513,)),
    "a quotient": (lambda x: x.exp() * (len(x) // 1000 + 2), 8, "// 1000", (999,), (1000,)),
    "a slice": (lambda x: x[:512].exp() * 2, 8, "512", (511,), (513,)),
    "a slice that shrinks to one entry": (lambda x: x.sin()[3:] * 2, 8, "!= 1", (5,), (4,)),
    "where a convolution changes library": (
        lambda x: F.conv2d(x.exp()[:, None, None], torch.ones(1, 1, 1, 1)).sin() * (2 if len(x) >= 16 else 3),
        8,
        "batch < 16",
        (),
        (16,),
    ),
    "backward": (lambda x: Steeper.apply(x), 8, "batch <= 1000", (1000,), (1001,)),
}


@pytest.mark.parametrize("case", BRANCHES)
def test_a_batch_size_on_another_branch_is_refused(case, tmp_path, no_nvfuser):
    fn, captured, condition, taken, refused = BRANCHES[case]
    backward = case == "backward"
    graph = "backward" if backward else "forward"
    module = exported(tmp_path / "kernel.py", fn, torch.randn(captured, 4, requires_grad=backward), graph=graph)
    module._launched = lambda batch, inputs: [batch]
    for batch in taken:
        x = torch.randn(batch, 4, requires_grad=backward)
        direct = explorer.capture(fn, x, backward=backward).partition()
        fixed = load(code_of(direct.grouping.graphs[graph], 0).save(tmp_path / f"fixed_{batch}.py"))
        assert module.run(x.detach()) == batch
        assert asked_of_nvfuser(module, batch) == asked_of_nvfuser(fixed, batch)
    for batch in refused:
        with pytest.raises(ValueError, match=f"must have .*{condition}"):
            module.run(torch.randn(batch, 4))


BLOCKS = {
    "layer norm": (torch.nn.LayerNorm(8), lambda: (torch.randn(8, 8, 8),)),
    "convolution and batch norm": (
        torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU()),
        lambda: (torch.randn(4, 4, 3, 3),),
    ),
    "softmax": (lambda x: (x * 2).softmax(-1), lambda: (torch.randn(8, 8, requires_grad=True),)),
    "embedding": (torch.nn.Sequential(torch.nn.Embedding(8, 8), torch.nn.GELU()), lambda: (torch.arange(8),)),
    "cross entropy": (F.cross_entropy, lambda: (torch.randn(8, 8, requires_grad=True), torch.arange(8))),
}


@pytest.mark.parametrize("gpu", [None, "H100"])
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.lengthy
def test_an_ordinary_block_takes_any_batch(block, gpu, tmp_path, no_nvfuser):
    fn, inputs = BLOCKS[block]
    plan = explorer.capture(fn, *inputs(), backward=True, gpu=gpu).partition()
    assert load(plan.inspect(0).save(tmp_path / "kernel.py")).NEEDS.endswith("for a batch of 1 or more.")


def test_saving_leaves_the_program_and_the_random_state_alone(tmp_path, no_nvfuser):
    class Counting(torch.nn.BatchNorm1d):
        def forward(self, x):
            self.rows = len(x)
            return F.dropout(super().forward(x))

    model, plain_len = Counting(4), len
    model.rows = 0
    code = explorer.capture(model, torch.randn(8, 4), backward=True).partition().inspect(0)
    state, torchs, pythons = (
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
        random.getstate(),
    )
    assert load(code.save(tmp_path / "kernel.py")).NEEDS.endswith("or more.")
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert type(model.rows) is int and model.rows == 0 and model.weight.grad is None and len is plain_len
    assert torch.equal(torch.get_rng_state(), torchs) and random.getstate() == pythons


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
