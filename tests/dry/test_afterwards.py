"""A dry run's programs, inside it and after it, and torch once it has ended."""

import contextlib
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import explorer


def training():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step, torch.randn(4, 8, device="cuda")


def state_of_torch():
    cuda = torch.cuda
    owners = [torch, torch._C, torch.Tensor, torch.UntypedStorage, torch.version, torch.accelerator, threading.Thread]
    owners += [cuda, cuda.memory, cuda.random, cuda.nvtx, cuda.CUDAGraph, torch.backends.cuda, torch.multiprocessing]
    owners += [torch._subclasses.FakeTensor, torch.distributed.distributed_c10d]
    state = {
        (owner.__name__, name): id(value)
        for owner in owners
        for name, value in vars(owner).items()
        if not isinstance(value, (type(sys), int, list)) and name not in ("__warningregistry__", "__slotnames__")
    }
    return state | {
        "included": str(torch._C._dispatch_tls_local_include_set()),
        "excluded": str(torch._C._dispatch_tls_local_exclude_set()),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "kernels": [torch._C._dispatch_dump(f"aten::{op}") for op in ("mm", "dropout", "empty.memory_format")],
        "lifts": torch._C._only_lift_cpu_tensors(),
        "default": torch.get_default_device(),
        "cards": (cuda.is_available(), cuda.device_count(), torch.accelerator.is_available()),
        "kind": torch._utils._get_available_device_type(),
        "module": torch.get_device_module(),
        "triton": torch.utils._triton.has_triton(),
    }


@pytest.mark.parametrize("fails", [False, True])
def test_torch_is_as_it_was(fails):
    before = state_of_torch()
    with contextlib.suppress(ZeroDivisionError), explorer.dry_run("H100"):
        assert torch.get_device_module() is torch.cuda
        torch.utils._triton.has_triton()
        _, step, x = training()
        step(x)
        list(DataLoader(range(2), pin_memory=True))
        torch.set_default_device("cuda")
        if fails:
            raise ZeroDivisionError
    after = state_of_torch()
    assert {name for name in before | after if before.get(name) != after.get(name)} == set()
    with torch.autocast("cpu", torch.bfloat16):
        product = torch.ones(2, 2) @ torch.ones(2, 2)
    assert (product.dtype, product.sum().item()) == (torch.bfloat16, 8)


@pytest.mark.slow
def test_a_later_compile_is_real():
    def double(x):
        return x.sin() * 2

    x = torch.arange(4.0)
    with explorer.dry_run("H100"):
        assert torch.compile(double)(x.cuda()).is_cuda
        torch.compile(double)(x)
    _, sources = torch._inductor.utils.run_and_get_code(torch.compile(double), x)
    assert "cpp_fused" in sources[0]
    torch.testing.assert_close(torch.compile(double)(x), double(x))


def check_predicts_and_does_not_run(program):
    plan = program.partition()
    assert plan.predict().memory.weights > 0
    assert explorer.explore(program) is not None
    for run in (plan.compile, plan.benchmark, program.rank):
        with pytest.raises(explorer.ExplorerError, match="dry run"):
            run()


def test_programs_predict_and_do_not_run():
    with explorer.dry_run("H100"):
        model, step, x = training()
        programs = explorer.capture(model, x, backward=True), explorer.record(step, x)
        check_predicts_and_does_not_run(programs[0])
    check_predicts_and_does_not_run(programs[1])


@pytest.mark.slow
def test_inductors_plan_and_the_page_are_alike_inside_and_after(tmp_path):
    with explorer.dry_run("H100"):
        model, step, x = training()
        programs = [explorer.capture(model, x, backward=True), explorer.record(step, x)]
        later = [explorer.capture(model, x, backward=True), explorer.record(step, x)]
        inside = [len(program.inductor().groups()) for program in programs]
        programs[1].partition().save_html(tmp_path / "inside.html")
    assert [len(program.inductor().groups()) for program in later] == inside
    later[1].partition().save_html(tmp_path / "after.html")
    assert all("<html" in (tmp_path / name).read_text() for name in ("inside.html", "after.html"))


def test_an_earlier_runs_tensors_take_no_memory_in_a_later_one():
    with explorer.dry_run("H100"):
        earlier = nn.Linear(2**14, 2**14, device="cuda")
        earlier(torch.ones(2**14, device="cuda")).sum().backward()
    with explorer.dry_run("H100"):
        model = nn.Linear(16, 16, bias=False).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(16, device="cuda")).sum().backward()
        optimizer.step()
        program = explorer.record(lambda: optimizer.step())
    assert not [name for name in program.explored.step.graphs if "uncompiled" in name]
    memory = program.partition().predict().eager_memory
    assert memory.weights == 16 * 16 * 4 and memory.other < earlier.weight.nbytes


def test_a_real_plan_does_not_run_inside():
    x = torch.ones(4)
    plan = explorer.capture(lambda x: x.sin() + 1, x).partition()
    compiled = plan.compile(executor="aten")
    with explorer.dry_run("H100"):
        for run in (lambda: compiled(x), plan.compile, plan.benchmark):
            with pytest.raises(explorer.ExplorerError, match="dry run"):
                run()
    torch.testing.assert_close(compiled(x), x.sin() + 1)


@pytest.mark.gpu
def test_a_real_gpu_is_not_used():
    torch.cuda.manual_seed(0)
    expected, before = torch.rand(4, device="cuda").tolist(), torch.cuda.memory_allocated()
    torch.cuda.manual_seed(0)
    with explorer.dry_run("A100"):
        _, step, x = training()
        step(x)
        assert torch.empty(2**40, device="cuda").sum().item() == 1
        assert "A100" in torch.cuda.get_device_name()
    assert torch.cuda.memory_allocated() == before
    assert torch.rand(4, device="cuda").tolist() == expected


@pytest.mark.gpu
def test_real_tensors_never_meet_made_up_ones():
    real = torch.arange(4.0, device="cuda")
    with explorer.dry_run("H100"):
        made_up = torch.randn(4, device="cuda")
        assert "3." in repr(real) and real.sort(descending=True).values.tolist() == [3, 2, 1, 0]
        for mix in (real.add, real.add_, real.copy_, made_up.add):
            with pytest.raises(explorer.ExplorerError, match="real GPU"):
                mix(real if mix.__self__ is made_up else made_up)
    torch.cuda.synchronize()
    assert real.tolist() == [0, 1, 2, 3]
