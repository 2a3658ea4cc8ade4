"""Partitions are built together, before the first call."""

import ctypes
import functools
import gc
import os

import pytest
import torch
import torch.nn.functional as F
from comparing import compiled

import explorer
from explorer.execute.kernel import Built, NativeExecutor
from explorer.execute.nvfuser.compiled_fusion import definition
from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.native import bridge
from explorer.primitives.table import run_in_torch


def layers(x):
    for _ in range(3):
        x = (x.sin() * 2) @ x.new_ones(8, 8).tril()
    return (x + 1).softmax(-1)


def in_torch(recipe):
    return explorer.Kernel(lambda tensors: run_in_torch(recipe, *tensors))


def broken(recipe):
    def run(tensors):
        raise RuntimeError("misaligned")

    return explorer.Kernel(run)


def logging(log, ahead):
    def build(recipe, inputs, options):
        log.append("alone")
        return in_torch(recipe)

    def build_together(recipes, options, done):
        assert len({recipe.key for recipe in recipes}) == len(recipes)
        for recipe in recipes:
            log.append("together")
            done(recipe, ahead and Built(ahead(recipe), 7))

    return NativeExecutor(
        "logging",
        build,
        build_together=build_together,
        quickened=lambda kernel, *_: kernel,
        restored=None,
        toolchain=lambda device: None,
    )


def check_step(fn, fused, x):
    grad = torch.randn_like(fn(x))
    got, expected = ((y, *torch.autograd.grad(y, x, grad)) for y in (fused(x), fn(x)))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_each_distinct_partition_is_built_once():
    log, x = [], torch.randn(4, 8, requires_grad=True)
    executor = logging(log, in_torch)
    fused = compiled(layers, x, executor=executor, backward=True, strict=True)
    assert not log
    check_step(layers, fused, x)
    built = sum(site.compile_seconds >= 7 for site in fused.partitions)
    assert log == ["together"] * built
    assert 2 < built < len(fused.partitions)
    check_step(layers, compiled(layers, x, executor=executor, backward=True), x)
    assert len(log) == built


@pytest.mark.parametrize("ahead", [None, broken])
def test_what_fails_ahead_is_built_from_its_real_inputs(ahead):
    log, x = [], torch.randn(4, 8, requires_grad=True)
    check_step(layers, compiled(layers, x, executor=logging(log, ahead), backward=True, strict=True), x)
    assert log.count("alone") == log.count("together") > 2


@pytest.mark.nvfuser
@pytest.mark.parametrize("fast_math", [False, True])
def test_the_bridge_builds_and_raises_nvfusers_errors(fast_math):
    import nvfuser_direct

    x = torch.randn(8)
    recipe = explorer.capture(lambda x: x.sin() + 1, x).partition().inspect(0).recipe
    cache = nvfuser_direct.FusionExecutorCache(definition(Fusion.whole(recipe)).fusion)
    users = x._use_count()
    with pytest.raises(RuntimeError, match="ASSERT FAILED"), bridge.bridge().opened(fast_math):
        bridge.bridge().run(cache, [x, x], torch.device("cuda", 0))  # one input too many
    assert x._use_count() == users
    assert not bridge.options_lock.locked()


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda patch: patch.setenv("CXX", "no-such-compiler"), "no-such-compiler could not build it"),
        (lambda patch: patch.setattr(bridge, "KNOWN_BUILD", "0.0"), "it fits nvFuser 0.0"),
        (lambda patch: patch.setenv("FUSION_EXPLORER_BRIDGE", " Off"), "FUSION_EXPLORER_BRIDGE turns it off"),
        (lambda patch: patch.setattr(bridge, "_wrapped", lambda bound: ctypes.c_void_p(id(bound))), "its self-test"),
    ],
)
def test_a_bridge_that_cannot_be_used_says_why(change, why, monkeypatch):
    monkeypatch.setattr(bridge, "_loaded", functools.cache(bridge._loaded.__wrapped__))
    change(monkeypatch)
    assert bridge.bridge() is None
    assert why in bridge.why_unused()


@pytest.mark.gpu
@pytest.mark.parametrize("has_bridge", [True, False])
def test_on_nvfuser(has_bridge, monkeypatch):
    if not has_bridge:
        monkeypatch.setenv(bridge.SWITCH, "0")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    x = torch.randn(5 + has_bridge, 8, device="cuda", requires_grad=True)
    fused = compiled(layers, x, executor="nvfuser", backward=True, strict=True)
    fused(x)
    assert bool(fused._whole._current.setting.built_ahead) == has_bridge  # the backward graph's
    assert (fused.bridge == "bridge used") == has_bridge
    check_step(layers, fused, x)
    assert not fused._whole._current.setting.built_ahead


@pytest.mark.gpu
def test_building_ahead_keeps_the_random_state_and_no_memory():
    x = torch.ones(1 << 20, device="cuda", requires_grad=True)
    fused = compiled(lambda x: F.dropout(x.cos() * 3), x, executor="nvfuser", backward=True, strict=True)
    gc.collect()  # or earlier tests' tensors could go in between
    before, draws = torch.cuda.memory_allocated(), []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(fused(x).detach().cpu())
    assert torch.equal(*draws)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_fast_math_reaches_only_the_kernels_that_ask_for_it():
    x = torch.full((77,), 1e-40, device="cuda", requires_grad=True)  # fast math flushes it to zero
    for fast_math in (True, False):
        fused = compiled(lambda x: x * 3 + x * x, x, executor="nvfuser", backward=True, fast_math=fast_math)
        assert bool(fused(x).any()) != fast_math


@pytest.mark.gpu
@pytest.mark.parametrize("fast_math", [False, True])
def test_our_own_schedules_are_built_ahead(fast_math):
    def fn(x):
        return (x.softmax(-1).cumsum(0) * 3).mT.contiguous()

    x = torch.randn(1536, 1536, device="cuda", requires_grad=True)
    fused = compiled(fn, x, executor="nvfuser", backward=True, fast_math=fast_math, strict=True)
    fused(x)
    assert len(fused._whole._current.setting.built_ahead) == sum(site.graph == "backward" for site in fused.partitions)
    check_step(fn, fused, x)
    assert not any("CacheOp::Streaming" in site.cuda_source() for site in fused.partitions[:2])


@pytest.mark.gpu
def test_progress_may_run_a_kernel():
    x, results = torch.randn(9, 8, device="cuda", requires_grad=True), []
    other = compiled(lambda x: x.cos() * 2, x, executor="nvfuser")
    plan = explorer.capture(layers, x, backward=True).partition()
    plan.benchmark(executor="nvfuser", in_process=True, progress=lambda *_: results.append(other(x)))
    torch.testing.assert_close(results, [x.cos() * 2] * len(results))
