"""What only a real profiler can show."""

import pytest
import torch
import torch.nn.functional as F

import explorer

pytestmark = pytest.mark.gpu


def block(x, up, down):
    return (x + F.gelu(F.layer_norm(x, (1024,)) @ up) @ down).softmax(-1)


@pytest.fixture(scope="module")
def inputs():
    shapes = (8192, 1024), (1024, 4096), (4096, 1024)
    return [(torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 32).requires_grad_() for shape in shapes]


@pytest.fixture(scope="module")
def plan(inputs):
    return explorer.capture(block, *inputs, backward=True).inductor()


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_run_times_each_of_inductors_kernels(plan, cuda_graph):
    row = plan.benchmark(cuda_graph=cuda_graph).fused
    fused = [group for group in plan.groups() if group.kind == "fused"]
    assert [(each.graph, each.id) for each in row.partitions] == [(group.graph, group.partition) for group in fused]
    for each in row.partitions:
        [kernel] = each.kernels
        assert kernel.name.rpartition("_")[0] == plan.inspect(each.id, graph=each.graph).name.rpartition("_")[0]
    assert len([op for op in row.ops if op.name.startswith("mm")]) == 6
    placed = sum(each.seconds for each in (*row.partitions, *row.ops))
    assert placed >= (0.8 if cuda_graph else 0.95) * row.kernel.median  # a replay first copies its inputs


def test_a_fresh_trace_is_placed(plan, inputs, tmp_path):
    gradient = torch.randn_like(inputs[0])
    for ran, fn in (("eager", block), ("torch.compile", torch.compile(block))):
        torch.autograd.grad(fn(*inputs), inputs, gradient)
        with torch.profiler.profile(record_shapes=True) as profile:
            for _ in range(3):
                torch.autograd.grad(fn(*inputs), inputs, gradient)
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        measured = plan.measured(explorer.load_trace(tmp_path / "trace.json"))
        # The profiler's start can make the first step so slow that it is left out as a warm-up, which a note says.
        left_out = any(note.startswith("Left out") for note in measured.trace.notes)
        assert (measured.ran, measured.trace.steps) == (ran, 3 - left_out)
        assert measured.matched > 0.95
