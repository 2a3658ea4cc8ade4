"""An op's line is the text that ran, whatever has happened to its file."""

import importlib
import pickle
import sys

import pytest
import torch

import explorer

FIRST = "def other(x):\n    return x.exp()\n\n\ndef f(x):\n    return x.sin()\n"
SECOND = FIRST.replace("    return x.sin()", "    # now with a comment\n    return x.tanh()")


@pytest.fixture
def edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text(FIRST)
    yield importlib.import_module("edited"), tmp_path / "edited.py"
    del sys.modules["edited"]


def origin_of(function):
    graph = explorer.capture(function, torch.ones(2)).explored.step.graphs["forward"]
    return graph.origins[graph.ops[0].name]


def test_an_edit_never_puts_another_line_in_an_ops_place(edited):
    module, path = edited
    before = origin_of(module.f)
    path.write_text(SECOND)
    stale, untouched = origin_of(module.f), origin_of(module.other)
    after = origin_of(importlib.reload(module).f)
    assert pickle.loads(pickle.dumps(after)).text() == "return x.tanh()"
    path.unlink()
    texts = [origin.text() for origin in (before, stale, untouched, after)]
    assert texts == ["return x.sin()", "", "return x.exp()", "return x.tanh()"]
