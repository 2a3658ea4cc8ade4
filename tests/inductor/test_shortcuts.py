"""The shortcuts through Inductor give the plan that it gives without them, and leave torch as it was."""

import contextlib
import inspect
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import sympy
import torch
import torch.nn.functional as F
from inductor.kernel_cases import CASES
from inductor.record_kernels import autocast
from torch._inductor import ir
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.sizevars import SizeVarAllocator

import explorer
from explorer.torch_internals.scheduler import compile as compiling
from explorer.torch_internals.scheduler.shortcuts.taken import shortcuts_taken


def all_of(plan):
    graphs = plan.grouping.graphs.values()
    launches = [(each.name, each.source, each.turns, each.bytes) for p in graphs for each in p.log.launches]
    decisions = [(p.log.refusals, p.log.stored, p.log.buffers, p.primitives.takes_over) for p in graphs]
    assert [p.log.no_source for p in graphs] == [None] * len(graphs)
    return plan.grouping.digest, launches, decisions


def assert_same_without_shortcuts(fn, *args, **settings):
    plan = explorer.capture(fn, *args, gpu="H100", **settings).inductor()
    with mock.patch.object(compiling, "shortcuts_taken", contextlib.nullcontext):
        assert all_of(plan) == all_of(explorer.capture(fn, *args, gpu="H100", **settings).inductor())


def empty(*shape, **how):
    return torch.empty(shape, device="meta", **how)


def layers(x, weight, count=3):
    for _ in range(count):
        x = x + F.dropout(F.layer_norm(x @ weight, (64,)), 0.1)
    return x


def test_repeated_layers_have_the_same_plan():
    assert_same_without_shortcuts(layers, empty(32, 64), empty(64, 64, requires_grad=True), backward=True)


def test_kernels_that_only_look_alike_are_kept_apart():
    def fn(x, weight, bias, half, shifted, state):
        for zero in (0.0, -0.0, 0.0):
            x = x.where(x > 1, zero) @ weight
        for operand in (bias, half, shifted, bias):
            x = (x * operand) @ weight
        kept = x  # so the next kernel may not write over it
        x = (x * bias) @ weight
        for _ in range(2):
            x = state.add_(x) @ weight
        return x, kept

    inputs = empty(32, 64), empty(64, 64), empty(64), empty(64, dtype=torch.half), empty(65)[1:], empty(32, 64)
    assert_same_without_shortcuts(fn, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv_bn_relu", "attention_by_hand", "adam", "route", "cumsum", "scatter"])
def test_other_programs_have_the_same_plan(name):
    build, dtype, backward = CASES[name]
    fn, args, kwargs = build("meta")
    with autocast("cpu", dtype):
        assert_same_without_shortcuts(fn, *args, kwargs=kwargs, backward=backward)


def test_more_layers_generate_no_more_kernels():
    def generated(count):
        program = explorer.capture(layers, empty(32, 64), empty(64, 64), count, gpu="H100")
        with mock.patch.object(TritonKernel, "codegen_kernel", autospec=True, side_effect=generate) as spy:
            program.inductor().groups().expect(count, kind="fused")
        return spy.call_count

    generate = TritonKernel.codegen_kernel
    assert 0 < generated(4) == generated(8)


def test_another_thread_gets_no_remembered_answer():
    x, y = sympy.symbols("x y")
    with shortcuts_taken(), ThreadPoolExecutor(1) as other:
        ours = sympy.Eq(x, y)
        assert sympy.Eq(x, y) is ours
        assert other.submit(sympy.Eq, x, y).result() is not ours


def test_torch_and_sympy_are_left_as_they_were():
    def members():
        owners = sympy.Eq, sympy.Basic, SizeVarAllocator, TritonScheduling, ir
        return [[inspect.getattr_static(owner, name) for name in sorted(vars(owner))] for owner in owners]

    before = members()
    with pytest.raises(KeyboardInterrupt), shortcuts_taken():
        assert members() != before
        raise KeyboardInterrupt
    assert members() == before
