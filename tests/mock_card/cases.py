"""Tests that need the mock card. test_mock_card.py runs them in a process that has it."""

import pytest
import torch
from comparing import compiled
from execute.faults import LEFT_TO_COPY, ONE_ENTRY, STORED_PAST_THE_END, joined_slices
from execute.test_export import exported

from explorer.execute import layout
from explorer.execute.launching.stream_capture import capturing
from explorer.execute.nvfuser import source
from explorer.execute.nvfuser.safety import gate
from explorer.execute.nvfuser.safety.hooks import hooks
from mock_card.sweep import launches, watched


@pytest.fixture(autouse=True)
def hooks_in_place():
    hooks()  # which launches a kernel of its own


@pytest.fixture
def no_guard(monkeypatch):
    """So that nvFuser makes the kernels that we know how to steer it away from."""
    monkeypatch.setattr(source, "could_misplace_writes", lambda recipe, step: False)


def report_on(fn, *inputs):
    with watched() as report:
        fused = compiled(fn, *inputs, executor="nvfuser")
        fused(*inputs)
    assert {partition.status for partition in fused.partitions} == {"fused"}
    return report


@pytest.mark.parametrize("name", STORED_PAST_THE_END)
def test_a_store_past_the_end_is_refused_and_another_arrangement_runs(name, no_guard):
    fn, make = STORED_PAST_THE_END[name]
    assert "would store to" in report_on(fn, *make("cuda"))["refused"][0]


def test_a_refused_kernel_never_reaches_the_driver(no_guard, tmp_path):
    fn, make = STORED_PAST_THE_END["after a large reduction"]
    inputs = make("cuda")
    module, before = exported(tmp_path / "kernel.py", fn, *inputs), launches()
    given = dict(zip(("x", "y", "column"), inputs, strict=True))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"would store to T\d+ at element [\d,]+, outside the 32"):
            module.run(*map(given.get, module.INPUTS))
    assert launches() == before + 1 + 2  # one tries the module's own hooks, and each call gets as far as the maximum


def test_an_exported_module_launches_a_safe_kernel(tmp_path):
    module = exported(tmp_path / "kernel.py", lambda x: (x * 2).softmax(-1), torch.randn(8, 64, device="cuda"))
    module.run(torch.randn(8, 64, device="cuda"))
    before = launches()
    assert module.run(torch.randn(19, 64, device="cuda")).shape == (19, 64)
    assert launches() == before + 1


def test_registers_are_declared_as_aligned_as_their_vectors(monkeypatch):
    assert not report_on(joined_slices, torch.randn(32, device="cuda"))["refused"]
    monkeypatch.setattr(gate, "with_registers_aligned", lambda text: text)
    x = torch.randn(32, device="cuda")
    with watched() as report:
        compiled(joined_slices, x, executor="nvfuser", fast_math=True)(x)
    assert "not aligned" in report["refused"][0]


def test_a_later_input_that_would_be_loaded_in_misaligned_vectors_is_copied():
    flat = torch.randn(33, device="cuda")
    fused = compiled(joined_slices, flat[:-1], executor="nvfuser", strict=True)
    with watched() as report:
        for x in (flat[:-1], flat[1:], flat[1:]):
            fused(x)
    assert len(report["refused"]) == 1
    assert "not aligned" in report["refused"][0]


def test_another_alignment_is_checked_when_it_comes_and_only_then():
    flat = torch.randn(64 * 96 + 1, device="cuda")
    aligned, shifted = flat[:-1].view(64, 96), flat[1:].view(64, 96)
    fused = compiled(lambda x: x.sin() + x, aligned, executor="nvfuser", strict=True)
    proofs = []
    for x in (aligned, aligned, shifted, shifted):
        with watched() as report:
            fused(x)
        proofs.append(report["proved"])
    assert proofs == [1, 0, 1, 0]


def assert_random_ops_work():
    generator = torch.cuda.default_generators[0]
    before = generator.get_offset()
    torch.rand(4, device="cuda")
    assert generator.get_offset() > before


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_random_ops_work_beside_a_graph_that_was_made_in_inference_mode(cuda_graph):
    theirs = torch.cuda.CUDAGraph()
    with torch.inference_mode(), torch.cuda.graph(theirs):
        torch.rand(4, device="cuda")
    x = torch.randn(8, 40 + cuda_graph, device="cuda")
    fused = compiled(lambda x: x.cos() * 2, x, executor="nvfuser", cuda_graph=cuda_graph, strict=True)
    for _ in range(3):
        fused(x)
    assert_random_ops_work()


def test_random_ops_and_the_allocator_work_after_a_spoilt_capture():
    spoilt = pytest.raises(RuntimeError, match="refused by the mock card")
    with spoilt, torch.cuda.stream(torch.cuda.Stream()), capturing(torch.cuda.CUDAGraph(), "relaxed"):
        torch.cuda.synchronize()
    assert_random_ops_work()
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 2**30


@pytest.mark.parametrize("name", LEFT_TO_COPY)
def test_no_output_is_left_for_torch_to_copy(name, monkeypatch):
    fn, shape = LEFT_TO_COPY[name]
    monkeypatch.setattr(layout, "_copied", lambda *_: pytest.fail("torch had to copy an output"))
    assert not report_on(fn, torch.randn(shape, device="cuda"))["refused"]


@pytest.mark.parametrize("name", ONE_ENTRY)
def test_nvfuser_is_given_no_slice_of_one_entry(name, monkeypatch):
    sizes, lower = [], source.in_nvfuser

    def noting(step, args):
        if step.primitive in ("slice", "strided_slice"):
            sizes.append(step.spec.shape[step.args[1]])
        return lower(step, args)

    monkeypatch.setattr(source, "in_nvfuser", noting)
    report = report_on(ONE_ENTRY[name], torch.randn(13, 11, 7, device="cuda"))
    assert report["proved"] and not report["refused"] and 1 not in sizes
