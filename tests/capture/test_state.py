"""A compiled plan follows every change to Python state, and capture changes none."""

import contextvars
import copy
import dataclasses
import functools
import os
import signal
import sys
import types
from collections import deque

import numpy
import pytest
import torch
from comparing import assert_same, compiled
from torch import nn
from torch.overrides import TorchFunctionMode

import explorer

X = torch.linspace(-2, 2, 4)
SCALE = 2.0


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 2.0


class Table(dict):
    pass


def slots():
    held = Slotted()
    return lambda: held.k, lambda: setattr(held, "k", 3.0)


def global_behind_a_property():
    class Settings:
        k = property(lambda self: SCALE)

    held = Settings()
    return lambda: held.k, lambda: globals().update(SCALE=SCALE + 1)


def class_attribute():
    class Settings:
        k = 2.0

    held = Settings()
    return lambda: held.k, lambda: setattr(Settings, "k", 3.0)


def member_of_a_set():
    flags = {"a"}
    return lambda: 2 if "b" in flags else 3, lambda: flags.add("b")


def renamed_key():
    table = {"a": True}
    return lambda: 2 if "a" in table else 3, lambda: table.update(b=table.pop("a"))


def moved_item():
    left, right = [2.0], []
    return lambda: sum(left) - sum(right), lambda: right.append(left.pop())


def rotated_deque():
    ring = deque([2.0, 3.0])
    return lambda: ring[0], ring.rotate


def keyword_default():
    def read(*, k=2.0):
        return k

    return read, lambda: read.__kwdefaults__.update(k=3.0)


def function_attribute():
    def read():
        return read.k

    read.k = 2.0
    return read, lambda: setattr(read, "k", 3.0)


def attribute_of_a_dict():
    held = Table()
    held.k = 2.0
    return lambda: held.k, lambda: setattr(held, "k", 3.0)


def replaced_code():
    def read():
        return 2.0

    return read, lambda: setattr(read, "__code__", (lambda: 3.0).__code__)


def imported_module():
    module = sys.modules["a_users_settings"] = types.ModuleType("a_users_settings")
    module.k = 2.0

    def read():
        import a_users_settings

        return a_users_settings.k

    return read, lambda: setattr(module, "k", 3.0)


def keyword_of_a_partial():
    read = functools.partial(lambda k: k, k=2.0)
    return read, lambda: read.keywords.update(k=3.0)


def array_element():
    array = numpy.array([2.0])
    return lambda: float(array[0]), lambda: array.fill(3.0)


def context_variable():
    variable = contextvars.ContextVar("k", default=2.0)
    return lambda: variable.get(), lambda: variable.set(3.0)


def environment_variable():
    os.environ["EXPLORER_TEST_K"] = "2"
    return lambda: float(os.environ["EXPLORER_TEST_K"]), lambda: os.environ.update(EXPLORER_TEST_K="3")


def name_built_from_text():
    held = types.SimpleNamespace(k1=2.0)
    return lambda: getattr(held, f"k{1}"), lambda: setattr(held, "k1", 3.0)


@pytest.mark.parametrize(
    "kind",
    [
        *(slots, global_behind_a_property, class_attribute, member_of_a_set, renamed_key, moved_item, rotated_deque),
        *(keyword_default, function_attribute, attribute_of_a_dict, replaced_code, imported_module),
        *(keyword_of_a_partial, array_element, context_variable, environment_variable, name_built_from_text),
    ],
)
def test_a_change_of_state_gives_the_new_answer(kind):
    read, change = kind()

    def fn(x):
        return (x * read()).sin()

    fused = compiled(fn, X)
    old = fused(X)
    change()
    assert not torch.allclose(old, fn(X))
    assert_same(fused(X), fn(X))


@pytest.mark.parametrize(
    "register",
    [
        lambda m: m.register_forward_hook(lambda m, i, o: o * 0.5),
        lambda m: m.register_forward_pre_hook(lambda m, i: (i[0] * 0.5,)),
        lambda m: m.register_full_backward_hook(lambda m, gi, go: (gi[0] * 0.5,)),
        lambda m: m.register_full_backward_pre_hook(lambda m, go: (go[0] * 0.5,)),
        lambda m: nn.modules.module.register_module_forward_hook(lambda m, i, o: o * 0.5),
    ],
)
def test_a_hook_added_later_runs(register):
    model, x = nn.Sequential(nn.GELU(), nn.SiLU()), X.clone().requires_grad_()
    fused = compiled(model, x, backward=True)
    fused(x)
    with register(model[0]):
        assert_same(*(torch.autograd.grad(run(x).sum(), x) for run in (fused, model)))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.weight, "data", torch.randn(4, 4).t()),
        lambda m: setattr(m.bias, "data", torch.randn(1)),
        lambda m: setattr(m.bias, "data", m.bias.data._neg_view()),
        lambda m: m.bias.requires_grad_(),
        lambda m: m.register_state_dict_post_hook(lambda m, found, *_: found.update(bias=found["bias"] * 2)),
    ],
)
def test_a_parameter_changed_in_place_is_followed(change):
    model = nn.Linear(4, 4)
    model.bias.requires_grad_(False)

    def fn(x):
        return ((x * model.weight).sum(0) * model.bias + model.state_dict()["bias"]).sin()

    x = torch.randn(4, 4)
    fused = compiled(fn, x, backward=True)
    fused(x), fused(x)
    change(model)
    wanted = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert_same(*((result := run(x), torch.autograd.grad(result.sum(), wanted)) for run in (fused, fn)))
    assert fused._whole._captures == 2


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.history, self.latest, self.calls = [], None, 0
        self.at_each_op = lambda: None

    def forward(self, x, cache):
        for name, layer in (("linear", self.linear), ("norm", self.norm), ("gate", torch.sigmoid)):
            self.at_each_op()
            x = cache[name] = self.latest = layer(x)
            self.history.append(x)
            self.calls += 1
        self.at_each_op()
        return x


def fail():
    raise ValueError("the program's own")


@pytest.fixture
def interruptible():
    """A shell's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def assert_unharmed(model, twin, x):
    assert (model.history, model.latest, model.calls) == ([], None, 0)
    assert [type(t) for t in model.parameters()] == [nn.Parameter] * 4
    assert_same(dict(model.state_dict()), dict(twin.state_dict()), exact=True)
    assert torch.is_grad_enabled()
    assert_same(model(x, {}), twin(x, {}), exact=True)


@pytest.mark.parametrize(("stop", "raised"), [(fail, explorer.ExplorerError), (interrupt, KeyboardInterrupt)])
@pytest.mark.parametrize("point", range(8))  # the program runs twice in a trace
def test_a_capture_that_stops_in_the_program_harms_nothing(point, stop, raised, interruptible):
    model, x, cache = Stateful(), torch.randn(3, 4), {}
    twin, reached = copy.deepcopy(model), os.pipe()  # a count that capture cannot put back

    def count():
        os.write(reached[1], b".")
        written = os.read(reached[0], 64)
        os.write(reached[1], written)
        if len(written) == point + 1:
            stop()

    model.at_each_op = count
    with pytest.raises(raised):
        explorer.capture(model, x, cache, backward=True)
    assert cache == {}
    assert_unharmed(model, twin, x)
    for end in reached:
        os.close(end)


@pytest.mark.filterwarnings("ignore::explorer.ExplorerWarning")
@pytest.mark.parametrize("point", [0, 3, 10, 20, 40, 60])
def test_an_interrupt_inside_torch_harms_nothing(point, interruptible):
    model, x = Stateful(), torch.randn(3, 4)
    twin = copy.deepcopy(model)

    class Interrupter(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            if self.calls == 100 + 7 * point:
                interrupt()
            return func(*args, **(kwargs or {}))

    with pytest.raises(KeyboardInterrupt), Interrupter():
        explorer.capture(model, x, {}, backward=True)
    assert_unharmed(model, twin, x)


def test_a_cached_function_keeps_no_traced_tensor():
    @functools.cache
    def table(size):
        return torch.arange(size).cos()

    def fn(x):
        return x * table(4) + 1

    fused = compiled(fn, X)
    assert_same(fn(X), X * torch.arange(4).cos() + 1)
    assert_same(fused(X), fn(X))


def test_a_tensor_kept_from_the_last_call_moves_no_partition():
    class Keeps(nn.Linear):
        def forward(self, x):
            self.latest = super().forward(x)
            return self.latest.sin() + self.latest

    model = Keeps(4, 4)
    fused = compiled(model, X)
    assert_same([fused(X), fused(X)], [model(X)] * 2)
