"""No other thread can tell that a capture is under way, or loses anything to it."""

import contextlib
import copy
import inspect
import logging
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from comparing import assert_same, compiled
from torch import nn
from torch.utils.checkpoint import checkpoint

import explorer

X = torch.linspace(-2, 2, 8).view(2, 4)
LOG = logging.getLogger("a_model_in_two_threads")
SHARED = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
EVENTS = []


@contextlib.contextmanager
def meanwhile(work):
    """Each time that the program logs, another thread does `work`, and the program waits. Gives the results."""
    futures = []

    def pause(_record):
        if threading.get_ident() != other:  # which may run the program too
            futures.append(pool.submit(work))
            futures[-1].exception()

    results = []
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(threading.get_ident).result()
        LOG.addFilter(pause)
        try:
            yield results
        finally:
            LOG.removeFilter(pause)
    results += [future.result() for future in futures]
    assert results


class Pausing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.replay, self.latest = inner, [], None

    def forward(self, x):
        self.latest = self.inner(x)
        LOG.warning("halfway")
        return (self.latest * 2).sin()


class UsesGlobals(nn.Module):
    def forward(self, x):
        x = SHARED(x) * bool(EVENTS is not None)
        LOG.warning("halfway")
        return x.sin()


def own_layer():
    return Pausing(nn.Linear(4, 4))


def normed_layer():
    with pytest.warns(FutureWarning):
        return Pausing(nn.utils.weight_norm(nn.Linear(4, 4)))


def parametrized_layer():
    return Pausing(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).eval())


def with_a_weak_parent():
    model = own_layer()
    model.inner.parent = weakref.ref(model)
    return model


@pytest.mark.parametrize("make", [own_layer, normed_layer, parametrized_layer, UsesGlobals])
def test_another_thread_calls_and_trains_the_same_model(make):
    model = make()
    weights = [*model.parameters()] or [*SHARED.parameters()]

    def step():
        result = model(X)
        return result.detach(), torch.autograd.grad(result.sum(), weights)

    expected = step()
    with meanwhile(step) as results:
        fused = compiled(lambda x: model(x), X, backward=True)
    for result in results:
        assert_same(result, expected, exact=True)
    assert_same(torch.autograd.grad(fused(X).sum(), weights), expected[1])


@pytest.mark.parametrize("make", [own_layer, with_a_weak_parent])
def test_another_thread_sees_none_of_the_programs_writes_or_of_torchs_patches(make):
    model = make()
    doubled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")

    def look():
        patched = nn.Module.__call__, nn.Module.__getattr__, torch.compiler.is_compiling()
        return model.latest, type(model.inner.weight), patched, doubled(X).tolist()

    expected = look()
    with meanwhile(look) as results:
        explorer.capture(model, X, backward=True)
    assert results == [expected] * len(results)


def test_another_thread_updates_the_buffers_that_the_program_does():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model, layer.calls = Pausing(layer), 0

    def call():
        layer.calls += 1
        return type(layer(X))

    with meanwhile(call) as results:
        explorer.capture(model, X, backward=True)
    assert results == [torch.Tensor] * layer.calls


def test_a_tensor_that_another_thread_replaces_costs_no_new_capture():
    model = own_layer()
    model(X)
    with meanwhile(lambda: model(X)):
        fused = compiled(model, X, backward=True)
    assert_same(fused(X), model(X))
    assert fused._whole._captures == 1


@pytest.mark.parametrize("make", [own_layer, UsesGlobals])
def test_another_threads_writes_stay(make):
    model = make()
    model.step = 0
    EVENTS.clear()

    def write():
        model.step += 1
        EVENTS.append(model.step)
        SHARED.step = model.step

    with meanwhile(write) as results:
        explorer.capture(model, X)
    assert model.step == SHARED.step == len(results)
    assert list(range(1, len(results) + 1)) == EVENTS


def test_only_the_programs_own_items_leave_a_shared_list():
    class Appends(nn.Module):
        def forward(self, x):
            EVENTS.append("traced")
            LOG.warning("halfway")
            return x.sin()

    EVENTS.clear()
    with meanwhile(lambda: EVENTS.append("other")) as results, pytest.warns(explorer.ExplorerWarning):
        explorer.capture(Appends(), X)
    assert ["other"] * len(results) == EVENTS


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand, lambda: torch.rand(()).item()])
def test_another_thread_never_draws_a_number_twice(draw):
    with meanwhile(draw) as results:
        explorer.capture(own_layer(), X, backward=True)
    assert draw() not in results


def test_a_change_during_a_recapture_is_not_missed():
    model = Pausing(nn.LeakyReLU(0.1))
    fused = compiled(model, X)
    with meanwhile(lambda: setattr(model.inner, "negative_slope", 0.5)):
        fused(X[:1])
    assert_same(fused(X[:1]), model(X[:1]))


@pytest.mark.parametrize("other", [explorer.capture, explorer.record])
def test_two_captures_at_once(other):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Tanh())
    torch.compile(nn.Tanh(), backend="eager")(X)  # Dynamo's first use changes nn.Module for good
    before = dict(vars(nn.Module)), torch.compiler.is_compiling, torch.random.set_rng_state
    with ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(lambda take: take(model, X), [explorer.capture, other]))
    assert (dict(vars(nn.Module)), torch.compiler.is_compiling, torch.random.set_rng_state) == before
    for program in programs:
        torch.testing.assert_close(program.partition().compile("aten")(X), model(X))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, weight: weight * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def test_shared_weights_get_gradients_through_a_checkpoint_and_a_custom_function():
    class Outer(nn.Module):
        def forward(self, x):
            return checkpoint(SHARED, x, use_reentrant=False) * Doubled.apply(SHARED[0].bias)

    model, weights = Outer(), list(SHARED.parameters())
    assert_same(*(torch.autograd.grad(run(X).sum(), weights) for run in (compiled(model, X, backward=True), model)))


def test_a_shared_weight_never_loses_its_gradient_to_a_renamed_apply():
    doubled = Doubled.apply

    class Outer(nn.Module):
        def forward(self, x):
            return (x * doubled(SHARED[0].bias)).sin()

    model = Outer()
    if inspect.isbuiltin(doubled):  # a newer torch's, whose inputs cannot be exchanged
        with pytest.raises(explorer.ExplorerError, match=r"TheFunction\.apply"):
            explorer.capture(model, X, backward=True)
    else:
        runs = compiled(model, X, backward=True), model
        assert_same(*(torch.autograd.grad(run(X).sum(), SHARED[0].bias) for run in runs))


def test_the_program_cannot_tell_its_state_from_the_original():
    layer = nn.Linear(4, 4)

    class Registry:
        scales = {layer: 3.0, layer.bias: 5.0}  # noqa: RUF012

    def fn(x):
        return layer(x).sin() * Registry.scales.get(layer, 1.0) * Registry.scales.get(layer.bias, 1.0), layer

    twin = copy.deepcopy(layer)
    result, returned = compiled(fn, X)(X)
    torch.testing.assert_close(result, twin(X).sin() * 15)
    assert returned is layer
