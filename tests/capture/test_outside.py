"""What a program reads is watched, or its plan refuses to run. No answer is ever an old one."""

import array
import collections
import configparser
import contextvars
import ctypes
import datetime
import functools
import gc
import io
import itertools
import logging
import mmap
import multiprocessing
import os
import pathlib
import queue
import random
import sqlite3
import sys
import tempfile
import threading
import time
import types
import uuid
import warnings
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy
import pytest
import torch
from comparing import assert_same, compiled
from torch import nn

import explorer

X = torch.linspace(-2, 2, 4)
NAME = "explorer_test_scale"
LOG = logging.getLogger("a_users_model")


class Two:
    k = 2.0


class Three:
    k = 3.0


class Point(ctypes.Structure):
    _fields_ = (("z", ctypes.c_double),)


def setting(held, name, value=3.0):
    return lambda *_: setattr(held, name, value)


def item(held):
    return held, lambda held: held[0], lambda held, _: held.__setitem__(0, 3)


def variable(read):
    return None, lambda _: float(read() or 2), lambda _, patch: patch.setenv(NAME, "3")


def set_k(held, _):
    held.k = 3.0


def cached_settings():
    settings = functools.lru_cache(4)(lambda: {"k": 2.0})
    return settings, lambda settings: settings()["k"], lambda settings, _: settings().update(k=3.0)


def cleared_cache():
    source = [2.0]
    cached = functools.cache(lambda: source[0])
    cached()
    source[0] = 3.0
    return cached, lambda cached: cached(), lambda cached, _: cached.cache_clear()


def parser():
    made = configparser.ConfigParser()
    made.read_string("[a]\nk = 2")
    return made, lambda made: made.getfloat("a", "k"), lambda made, _: made.set("a", "k", "3")


def in_context():
    held = contextvars.ContextVar("held")
    held.set(Two())
    return held, lambda held: held.get().k, lambda held, _: set_k(held.get(), None)


def weakly(refer, read):
    target = Two()
    return refer(target), read, lambda *_: setattr(target, "k", 3.0)


def dying():
    owner = [Two()]
    return weakref.ref(owner[0]), lambda ref: 2 if ref() else 3, lambda *_: (owner.clear(), gc.collect(0))


def flag(owner, name):
    return None, lambda _: 2 + getattr(owner, name), lambda *_: setattr(owner, name, not getattr(owner, name))


@pytest.fixture
def flags_kept():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark
    with torch.backends.__allow_nonbracketed_mutation():  # importing torch's OpInfo forbids it
        yield
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark = before


def inner_callable():
    layer = nn.LeakyReLU(0.1)
    inner = compiled(nn.Sequential(layer, nn.Tanh()), X)
    return inner, lambda inner: inner(X), setting(layer, "negative_slope", 0.5)


def of_a_metaclass():
    meta = type("Meta", (type,), {"k": 2.0})
    return meta("Made", (), {}), lambda made: made.k, setting(meta, "k")


def other_base():
    made = type("Made", (Two,), {})
    return made(), lambda held: held.k, setting(made, "__bases__", (Three,))


def logger_by_name():
    def change(_, patch):
        patch.setattr(logging.getLogger(NAME), "level", 1)

    return None, lambda _: 2 + logging.getLogger(NAME).level, change


def temporary_folder():
    tempfile.gettempdir()
    return None, lambda _: len(tempfile.gettempdir()), lambda _, patch: patch.setattr(tempfile, "tempdir", "/")


def behind_a_built_name():
    held = types.SimpleNamespace(stop0=threading.Event())
    return held, lambda held: 2 + getattr(held, f"stop{0}").is_set(), lambda held, _: held.stop0.set()


# Each gives an object, a way to read a number from it, and a way to change that number.
WATCHED = {
    "getenv": lambda: variable(lambda: os.getenv(NAME)),
    "a variable's name made of parts": lambda: variable(lambda: os.environ.get("_".join(NAME.split("_")))),
    "in environ": lambda: variable(lambda: 3 * (NAME in os.environ)),
    "environb": lambda: variable(lambda: os.environb.get(NAME.encode())),
    "a copy of environ": lambda: variable(lambda: dict(os.environ).get(NAME)),
    "expandvars": lambda: variable(lambda: len(os.path.expandvars(f"${NAME}"))),
    "argv": lambda: (None, lambda _: len(sys.argv), lambda _, patch: patch.setattr(sys, "argv", [*sys.argv, "-v"])),
    "working directory": lambda: (None, lambda _: len(os.getcwd()), lambda _, patch: patch.chdir("/")),
    "mp.Value": lambda: (multiprocessing.Value("d", 2), lambda v: v.value, lambda v, _: setattr(v, "value", 3)),
    "mp.Array": lambda: item(multiprocessing.Array("d", [2])),
    "mp.Event": lambda: (multiprocessing.Event(), lambda event: 2 + event.is_set(), lambda event, _: event.set()),
    "Event": lambda: (threading.Event(), lambda event: 2 + event.is_set(), lambda event, _: event.set()),
    "Lock": lambda: (threading.Lock(), lambda lock: 2 + lock.locked(), lambda lock, _: lock.acquire()),
    "Queue": lambda: (queue.Queue(), lambda held: 2 + held.qsize(), lambda held, _: held.put(1)),
    "Future": lambda: (Future(), lambda future: 2 + future.done(), lambda future, _: future.set_result(1)),
    "ctypes number": lambda: (ctypes.c_int(2), lambda held: held.value, lambda held, _: setattr(held, "value", 3)),
    "ctypes structure": lambda: (Point(2), lambda point: point.z, lambda point, _: setattr(point, "z", 3)),
    "array": lambda: item(array.array("i", [2])),
    "memoryview": lambda: item(memoryview(bytearray([2]))),
    "mmap": lambda: item(mmap.mmap(-1, 8)),
    "array of objects": lambda: (numpy.array([Two()]), lambda held: held[0].k, lambda held, _: set_k(held[0], None)),
    "shape of an array": lambda: (numpy.ones(4), len, lambda held, _: held.resize((2, 2), refcheck=False)),
    "weakref": lambda: weakly(weakref.ref, lambda ref: ref().k),
    "proxy": lambda: weakly(weakref.proxy, lambda proxy: proxy.k),
    "weak dict": lambda: weakly(lambda target: weakref.WeakValueDictionary(a=target), lambda held: held["a"].k),
    "dead weakref": dying,
    "class": lambda: (Two(), lambda held: held.k, lambda held, _: setattr(held, "__class__", Three)),
    "key of a dict": lambda: ({Two(): 1}, lambda held: next(iter(held)).k, lambda held, _: set_k(*held, None)),
    "order": lambda: (collections.OrderedDict(a=2, b=3), lambda d: [*d.values()][-1], lambda d, _: d.move_to_end("a")),
    "cached dict": cached_settings,
    "cleared cache": cleared_cache,
    "ConfigParser": parser,
    "object in a context": in_context,
    "attribute of a weight": lambda: (nn.Parameter(X), lambda weight: getattr(weight, "k", 2.0), set_k),
    "log level": lambda: (logging.Logger("own"), lambda log: 2 + log.level, lambda log, _: log.setLevel(1)),
    "TF32": lambda: flag(torch.backends.cuda.matmul, "allow_tf32"),
    "cudnn.benchmark": lambda: flag(torch.backends.cudnn, "benchmark"),
    "another compiled callable": inner_callable,
    "a name that is built": behind_a_built_name,
    "metaclass": of_a_metaclass,
    "base class": other_base,
    "logger by its name": logger_by_name,
    "a setting of the standard library": temporary_folder,
    "a native attribute": lambda: (ValueError(2), lambda e: e.args[0], lambda e, _: setattr(e, "args", (3,))),
    "attribute of a number": lambda: (type("Scale", (float,), {})(2), lambda held: getattr(held, "k", 2), set_k),
    "a tensor's version": lambda: (torch.ones(1), lambda t: t._version + 1, lambda t, _: t.add_(1)),
    "a view's version": lambda: (torch.ones(2), lambda t: t[1:]._version + 1, lambda t, _: t.add_(1)),
    "row of an array": lambda: item(numpy.ones(1, [("k", "f4")])[0]),
}


@pytest.mark.usefixtures("flags_kept")
@pytest.mark.parametrize("name", WATCHED)
def test_a_change_gives_the_new_answer_and_no_change_no_capture(name, monkeypatch):
    held, read, change = WATCHED[name]()

    def fn(x):
        return (x * read(held)).sin()

    fused = compiled(fn, X)
    old = fused(X)
    assert_same(old, fn(X))
    assert_same(fused(X), old)
    assert fused._whole._captures == 1
    change(held, monkeypatch)
    assert not torch.allclose(old, fn(X))
    assert_same(fused(X), fn(X))


def count(counts):
    counts["n"] += 1
    return counts["n"]


UNWATCHED = {
    "time": lambda: (None, lambda _: time.time() % 1),
    "process time": lambda: (None, lambda _: time.process_time()),
    "a clock behind a partial": lambda: (functools.partial(time.monotonic), lambda clock: clock()),
    "datetime": lambda: (None, lambda _: datetime.datetime.now().microsecond),
    "a file's text": lambda: (pathlib.Path(__file__), lambda path: len(path.read_text())),
    "a file's presence": lambda: (None, lambda _: os.path.exists("stop") + 1),
    "a file through NumPy": lambda: (None, lambda _: len(numpy.fromfile(__file__, "u1"))),
    "a stream": lambda: (io.StringIO("2"), lambda stream: len(stream.getvalue())),
    "uuid": lambda: (None, lambda _: uuid.uuid4().int % 7),
    "random": lambda: (None, lambda _: random.uniform(1, 2)),
    "a Random": lambda: (random.Random(0), lambda generator: generator.random()),
    "a NumPy generator": lambda: (numpy.random.default_rng(0), lambda generator: generator.random()),
    "a new NumPy generator": lambda: (None, lambda _: numpy.random.default_rng().random()),
    "torch's seed": lambda: (None, lambda _: torch.initial_seed() % 7),
    "SimpleQueue": lambda: (queue.SimpleQueue(), lambda held: held.qsize()),
    "a pointer": lambda: (ctypes.pointer(ctypes.c_int(2)), lambda pointer: pointer[0]),
    "a C function": lambda: (ctypes.CDLL(None).getpid, lambda function: function()),
    "a database": lambda: (sqlite3.connect(":memory:"), lambda connection: connection.total_changes),
    "a counter": lambda: ({"n": 0}, count),
    "a growing list": lambda: ([], lambda held: held.append(1) or len(held)),
    "a long list of objects": lambda: ([Two() for _ in range(10_001)], lambda held: held[0].k),
    "a tensor's storage": lambda: (torch.ones(1), lambda tensor: tensor.untyped_storage().nbytes()),
    "a view's base": lambda: (torch.ones(4)[1:], lambda tensor: len(tensor[1:]._base)),
    "a tensor's id": lambda: (torch.ones(1), lambda tensor: {}.get(id(tensor), 2)),
    "a new Random": lambda: (None, lambda _: random.Random().random()),
    "NumPy's own generator": lambda: (None, lambda _: numpy.random.rand()),
    "sys.modules": lambda: (None, lambda _: sys.modules[__name__].Two.k),
    "an id": lambda: (Two(), lambda held: id(held) % 7),
    "ids through map": lambda: (Two(), lambda held: sum(map(id, [held])) % 7),
}


@pytest.mark.parametrize("name", UNWATCHED)
def test_what_cannot_be_watched_is_shown_and_refuses_to_run(name):
    held, read = UNWATCHED[name]()
    with pytest.warns(explorer.ExplorerWarning, match="cannot run"):
        plan = explorer.capture(lambda x: (x * read(held)).sin(), X).partition()
    plan.groups().expect(1)
    with pytest.raises(explorer.ExplorerError, match=r"test_outside.py:\d+ .*explorer.record"):
        plan.compile("aten")


def test_record_runs_what_a_capture_refuses():
    counts = {"n": 0}
    fused = explorer.record(lambda x: (x * count(counts)).sin(), X).partition().compile("aten")
    assert_same([fused(X), fused(X)], [(X * 2).sin(), (X * 3).sin()])


def test_record_follows_the_environment_and_the_order_of_keywords(monkeypatch):
    def joined(**parts):
        return torch.cat([*parts.values()]) * float(os.getenv(NAME, "2")) + 1

    fused = explorer.record(joined, a=X, b=-X).partition().compile("aten")
    assert_same(fused(a=X, b=-X), joined(a=X, b=-X))
    assert_same(fused(b=-X, a=X), joined(b=-X, a=X))
    monkeypatch.setenv(NAME, "3")
    assert_same(fused(a=X, b=-X), joined(a=X, b=-X))


@pytest.mark.parametrize("draw", [lambda: random.Random(1).random(), lambda: numpy.random.default_rng(1).random()])
def test_a_generator_that_each_call_makes_and_seeds_can_run(draw):
    def fn(x):
        return (x * draw()).sin()

    assert_same(compiled(fn, X)(X), fn(X))


def test_a_finalizer_is_not_part_of_the_program():
    class Garbage:
        def __del__(self):
            os.getppid()

    count = 2 * gc.get_threshold()[0]

    def fn(x):
        garbage = Garbage()
        garbage.cycle, garbage = garbage, None
        lists = [[] for _ in range(count)]  # which sets off a collection
        return (x * len(lists)).sin()

    assert_same(compiled(fn, X)(X), fn(X))


def test_a_branch_that_is_not_taken_is_refused_only_once_it_is():
    class Noisy(nn.Module):
        def forward(self, x):
            if self.training:
                x = x + numpy.random.rand()
            return (x * 2).sin()

    model = Noisy().eval()
    fused = compiled(model, X)
    assert_same(fused(X), model(X))
    model.train()
    with pytest.warns(explorer.ExplorerWarning), pytest.raises(explorer.ExplorerError, match=r"numpy\.random\.rand"):
        fused(X)


def test_a_custom_backward_is_watched_too(monkeypatch):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sin().cos())
        backward = staticmethod(lambda ctx, gradient: gradient * float(os.getenv(NAME, "2")))

    x = X.clone().requires_grad_()
    fused = compiled(lambda x: Scaled.apply(x), x, backward=True)
    fused(x)
    monkeypatch.setenv(NAME, "3")
    assert torch.autograd.grad(fused(x).sum(), x)[0].tolist() == [3] * 4


STEPS = itertools.count()


def test_a_global_iterator_is_refused_before_it_moves():
    class Stepping(nn.Module):
        def forward(self, x):
            return x * next(STEPS)

    with pytest.raises(explorer.ExplorerError, match="takes an item from an iterator"):
        explorer.capture(Stepping(), X)
    assert next(STEPS) == 0


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (lambda: torch.manual_seed(1234), torch.initial_seed),
        (lambda: torch.set_default_dtype(torch.float64), torch.get_default_dtype),
    ],
)
def test_a_change_to_torch_itself_is_undone_and_refused(change, read):
    def fn(x):
        change()
        return (x * 2).sin()

    before = read()
    with pytest.warns(explorer.ExplorerWarning), pytest.raises(explorer.ExplorerError, match="cannot run"):
        compiled(fn, X)
    assert read() == before


def test_logging_and_unused_state_cost_no_capture(capsys):
    class Chatty(nn.Module):
        def __init__(self):
            super().__init__()
            self.jobs, self.lock, self.generator = queue.Queue(), threading.Lock(), numpy.random.default_rng()

        def forward(self, x):
            LOG.warning("shape %s", x.shape)
            warnings.warn("deprecated", FutureWarning, stacklevel=1)
            print("called")
            with self.lock:
                return (x * numpy.sqrt(2.0)).sin()

    model = Chatty()
    with pytest.warns(FutureWarning):
        fused = compiled(model, X)
        for _ in range(3):
            model.jobs.put(model.generator.random())
            assert_same(fused(X), model(X))
    assert fused._whole._captures == 1


@pytest.mark.parametrize("prepare", [lambda model: model, torch.fx.symbolic_trace])
def test_a_layer_found_by_a_built_name_reaches_nothing_else(prepare):
    class Numbered(nn.Module):
        def __init__(self):
            super().__init__()
            self.block0, self.block1 = nn.Sequential(nn.GELU()), nn.Sequential(nn.Tanh())
            self.folder, self.generator = pathlib.Path("runs"), random.Random(0)

        def forward(self, x):
            for number in range(2):
                x = getattr(self, f"block{number}")(x)
            return x

    model = prepare(Numbered())
    assert_same(compiled(model, X)(X), model(X))


def test_plain_values_are_assigned_as_in_eager():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.length, self.said = 0, set()

        def forward(self, x):
            if self.length != len(x):
                self.length = len(x)
                self.table = torch.arange(len(x)).cos()
            self.said.add("called")
            return (x * self.table).sin()

    model, twin = Cached(), Cached()
    fused = compiled(model, X)
    assert (model.length, model.said) == (0, set())
    for x in (X, X, X[:2], X):
        assert_same(fused(x), twin(x))
        assert (model.length, model.said) == (len(x), {"called"})


@pytest.mark.parametrize("asks", [lambda x: torch.is_grad_enabled(), lambda x: (x * 2).requires_grad])
def test_a_program_that_asks_for_the_grad_mode_gets_the_callers(asks):
    def fn(x):
        return (x * (2 + asks(x))).sin().detach()

    x = X.clone().requires_grad_()
    fused = compiled(fn, x)
    for mode in (torch.enable_grad, torch.no_grad, torch.enable_grad):
        with mode():
            assert_same(fused(x), fn(x))


def test_a_setup_and_its_flag_are_made_together():
    layer, state = nn.Identity(), types.SimpleNamespace(is_ready=False)

    def fn(x):
        if not state.is_ready:
            layer.k, state.is_ready = 3, True
        return (x * layer.k).sin()

    fused = compiled(fn, X)
    assert_same([fused(X), fused(X), fn(X)], [(X * 3).sin()] * 3)


def test_each_thread_has_its_own_local():
    local = threading.local()
    fused = compiled(lambda x: (x * getattr(local, "k", 2)).sin(), X)
    local.k = 3
    assert_same(fused(X), (X * 3).sin())
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(fused, X).result(), (X * 2).sin())


def tagged(k):
    tensor = X.clone()
    tensor.k = k
    return tensor


DATA = torch.arange(8.0)
INPUTS = {
    "keywords": (lambda **parts: torch.cat([*parts.values()]), {"a": X, "b": -X}, {"b": -X, "a": X}),
    "dict": (lambda d: torch.cat([*d.values()]), {"d": {"a": X, "b": -X}}, {"d": {"b": -X, "a": X}}),
    "key's type": (lambda d: torch.cat([(v > 0) * k for k, v in d.items()]) + 1, {"d": {1: X}}, {"d": {1.0: X}}),
    "offset": (lambda x: x + x.storage_offset(), {"x": DATA[:4]}, {"x": DATA[4:]}),
    "a view's offset": (lambda x: x + x[1:].storage_offset(), {"x": DATA[:4]}, {"x": DATA[4:]}),
    "as_strided": (lambda x: x.as_strided((4,), (1,), 2), {"x": DATA[:4]}, {"x": DATA[4:]}),
    "attribute": (lambda x: x * x.k, {"x": tagged(2)}, {"x": tagged(3)}),
    "object attribute": (lambda x: x * x.k.k, {"x": tagged(Two())}, {"x": tagged(types.SimpleNamespace(k=3))}),
    "is_leaf": (lambda x: x + x.is_leaf, {"x": nn.Parameter(X) + 0}, {"x": X.clone().requires_grad_()}),
    "is a view": (lambda x: x + x._is_view(), {"x": X}, {"x": X[:]}),
    "is_shared": (lambda x: x + x.is_shared(), {"x": X}, {"x": X.clone().share_memory_()}),
    "a view's is_shared": (lambda x: x + x[1:].is_shared(), {"x": X}, {"x": X.clone().share_memory_()}),
    "a view's is_inference": (lambda x: x + x[1:].is_inference(), {"x": X}, {"x": torch.inference_mode()(X.clone)()}),
    "same tensor": (lambda a, b: a + (a is b), {"a": X, "b": X}, {"a": X, "b": X.clone()}),
}


@pytest.mark.parametrize("name", INPUTS)
@torch.no_grad()
def test_inputs_that_differ_in_what_was_read_get_their_own_answers(name):
    read, first, second = INPUTS[name]

    def fn(**inputs):
        return read(**inputs) * 2 + 1

    fused = compiled(fn, kwargs=first)
    for inputs in (first, second, first):
        assert_same(fused(**inputs), fn(**inputs))
    assert fused._whole._captures == 2


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("given", [X.clone(), DATA[2:6]], ids=["whole", "view"])
def test_questions_about_tensors_that_the_program_made_get_eagers_answers(given, backward):
    def fn(x):
        y = x * 2
        made = [y, y[1:], y.view(2, 2).t().reshape(4), y.detach(), (x + 1).add_(1), torch.ones(2)]
        of_input = [x[1:], x.detach(), x.contiguous(), x.float()]
        answers = [(t._is_view(), t.is_inference(), t.is_shared(), t.layout == torch.strided) for t in made + of_input]
        return y.sin(), answers, [(t._version, t._base is None, t._base is y, t._backward_hooks) for t in made]

    x = given.detach().requires_grad_() if backward else given
    assert_same(compiled(fn, x, backward=backward)(x), fn(x))


def test_a_version_counts_the_programs_own_writes():
    def fn(x):
        before = x._version
        x.mul_(2)
        return x.sin() + 1, before, x._version

    assert_same(compiled(fn, X.clone())(X.clone().add_(1)), fn(X.clone().add_(1)))


def test_inference_mode_is_refused_where_it_would_change_an_answer():
    fused = compiled(lambda x: (x + (x * 2)[1:]._is_view()).sin(), X)
    assert_same(fused(X), (X + 1).sin())
    refused = pytest.raises(explorer.ExplorerError, match="_is_view in inference mode")
    with torch.inference_mode(), pytest.warns(explorer.ExplorerWarning), refused:
        fused(X)


def test_tensors_as_keys_drop_duplicates():
    def fn(a, b):
        y = a.sin()
        return sum(dict.fromkeys([a, y, b, y]))

    fused = compiled(fn, X, -X)
    assert_same([fused(X, -X), fused(X, X)], [fn(X, -X), fn(X, X)])
