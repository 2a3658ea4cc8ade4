"""What a newcomer gets wrong. Each slip works, or gets a message that says what to do."""

import logging

import pytest
import torch
from comparing import assert_same
from torch import nn

import explorer
from explorer import ExplorerError, Rules

each_entry = pytest.mark.parametrize("entry", [explorer.capture, explorer.explore])
X, Y = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)).clone().unbind()


def wave(x, y):
    return (x * y).sin() + 1


def block(**where):
    return nn.Sequential(nn.Linear(4, 4, **where), nn.GELU())


@each_entry
def test_a_class_in_place_of_an_instance(entry):
    with pytest.raises(ExplorerError, match=r"GELU is a class\. Pass an instance"):
        entry(nn.GELU, X)


@each_entry
def test_a_result_in_place_of_the_function(entry):
    with pytest.raises(ExplorerError, match=r"explore\(fn, x\), not explore\(fn\(x\)\)"):
        entry(wave(X, Y))


@pytest.mark.parametrize("pack", [tuple, list])
@pytest.mark.parametrize(
    ("fn", "inputs"),
    [(wave, [X, Y]), (block(), [X]), (torch.sin, [X]), (lambda x: x.sin(), [X])],
    ids=["two inputs", "module", "torch function", "method"],
)
def test_inputs_packed_in_a_sequence(fn, inputs, pack):
    with pytest.raises(ExplorerError, match=r"explore\(fn, \*inputs\)"):
        explorer.explore(fn, pack(inputs))


def test_a_function_that_takes_a_tuple_gets_it():
    def of_pair(pair):
        return wave(*pair)

    assert_same(explorer.capture(of_pair, (X, Y)).partition().compile("aten")((X, Y)), wave(X, Y))


@each_entry
@pytest.mark.parametrize(
    ("fn", "inputs"),
    [(wave, [X, Y.numpy()]), (block(), [X.numpy()]), (lambda batch: batch["x"].sin(), [{"x": X.numpy()}])],
    ids=["function", "module", "nested"],
)
def test_a_numpy_array(entry, fn, inputs):
    with pytest.raises(ExplorerError, match=r"NumPy array.*torch\.from_numpy"):
        entry(fn, *inputs)


@pytest.mark.parametrize(
    ("fn", "inputs", "on_meta", "on_cpu"),
    [
        (wave, [X, Y.to("meta")], "y", "x"),
        (block(), [X.to("meta")], "input", "0.weight"),
        (block(device="meta"), [X], "0.weight", "input"),
    ],
    ids=["two inputs", "meta input", "meta module"],
)
def test_mixed_devices(fn, inputs, on_meta, on_cpu):
    with pytest.raises(ExplorerError, match=r"\.to\(device\)") as caught:
        explorer.explore(fn, *inputs)
    assert f"`{on_meta}` is on meta" in str(caught.value)
    assert f"`{on_cpu}` is on cpu" in str(caught.value)


@pytest.mark.parametrize(
    ("inputs", "way_out"),
    [([(X, Y)], "Unpack"), ([X, Y.numpy()], "from_numpy"), ([X, Y.to("meta")], r"\.to\(device\)")],
    ids=["packed", "numpy", "devices"],
)
def test_the_same_slips_with_a_compiled_callable(inputs, way_out):
    fused = explorer.capture(wave, X, Y).partition().compile("aten")
    with pytest.raises(ExplorerError, match=way_out):
        fused(*inputs)
    assert_same(fused(X, Y), wave(X, Y))


def compiled_whole(module):
    return torch.compile(module, backend="eager")


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


def compiled_layer(module):
    return nn.Sequential(compiled_whole(module[0]), module[1])


def compiled_behind_a_function(module):
    inner = compiled_whole(module)
    return lambda x: inner(x)


@pytest.mark.parametrize("compile_it", [compiled_whole, compiled_in_place, compiled_layer, compiled_behind_a_function])
def test_an_already_compiled_module(compile_it):
    module = block()
    with torch.no_grad():
        expected = module(X)
    uncompiled = explorer.capture(module, X).partition()
    plan = explorer.capture(compile_it(module), X).partition()
    assert plan.inspect(0).ops == uncompiled.inspect(0).ops
    assert plan.traffic().eager == uncompiled.traffic().eager
    assert_same(plan.compile("aten")(X), expected)


def test_wrongly_cased_or_padded_choices_work():
    assert Rules(ops=" NVPrims", views="Trim ", eager="SIN") == Rules(ops="nvprims", views="trim", eager=["sin"])
    assert explorer.capture(wave, X, Y).partition().compile("ATen").executor == "aten"


@pytest.mark.parametrize(
    ("settings", "meant"),
    [
        ({"views": "trimm"}, "trim"),
        ({"ops": "nvprim"}, "nvprims"),
        ({"Views": "trim"}, "views"),
        ({"singleop": True}, "single_op"),
        ({"eager": "sinn"}, "sin"),
    ],
)
def test_a_misspelt_rule(settings, meant):
    with pytest.raises(ExplorerError, match=f"Did you mean '{meant}'"):
        explorer.explore(wave, X, Y, rules=Rules(**settings))


@pytest.mark.parametrize("rules", ["nvprims", Rules])
def test_something_else_in_place_of_rules(rules):
    with pytest.raises(ExplorerError, match=r"such as Rules\("):
        explorer.explore(wave, X, Y, rules=rules)


def test_a_wrong_shape_gets_one_message_and_no_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    with pytest.raises(ExplorerError, match=r"\[3, 5\] X \[4, 4\]"):
        explorer.explore(block(), torch.ones(3, 5))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("entry", [explorer.capture, explorer.explore])
@pytest.mark.parametrize(
    ("keyword", "message"),
    [("z", "takes no 'z'"), ("tune", "compile"), ("ops", "is a rule"), ("backwards", "Did you mean 'backward'")],
)
def test_a_stray_keyword_says_where_it_belongs(entry, keyword, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        entry(lambda x, y=1: x + y, torch.ones(2), **{keyword: 1})
