"""An op's module is named by its path in the user's model."""

import pytest
import torch
from torch import nn

import explorer
from explorer.gallery.models import MODELS


class Rotate(nn.Module):
    def forward(self, x):
        return x.sin()


ROTATE = Rotate()


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.first, self.second, self.breaks = nn.Linear(4, 4), nn.Tanh(), breaks

    def forward(self, x):
        x = ROTATE(self.first(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.second(x).cos()


class Model(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layers = nn.Sequential(Block(breaks), Block(breaks))

    def forward(self, x):
        return self.layers(x)


def modules(plan):
    return [origin.module for p in plan.grouping.graphs.values() for origin in p.graph.origins.values()]


@pytest.mark.parametrize("take", [explorer.capture, explorer.record])
def test_a_helper_that_is_in_no_model_counts_as_its_caller(take):
    found = modules(take(Model(), torch.randn(2, 4)).partition())
    assert set(found) == {f"layers.{at}{part}" for at in (0, 1) for part in ("", ".first", ".second")}


def test_a_shorter_way_to_a_submodule_does_not_rename_it():
    model = Model()
    alias = model.layers[1]
    found = modules(explorer.capture(lambda x: model(x) * alias.first.in_features, torch.randn(2, 4)).partition())
    assert {"model.layers.1", "model.layers.1.first"} < set(found)
    assert not any("alias" in name for name in found)


def test_a_module_that_a_function_calls_has_its_variables_name():
    assert set(modules(explorer.capture(lambda x: ROTATE(x), torch.randn(4)).partition())) == {"ROTATE"}


def test_a_graph_inside_repeated_layers_is_named_for_all_of_them():
    program = explorer.record(Model(breaks=True), torch.randn(2, 4, requires_grad=True))
    plan = program.partition()
    assert set(modules(plan)) == {"layers.*", "layers.*.first", "layers.*.second"}
    assert {p.graph.calls for p in plan.grouping.graphs.values()} == {2}
    assert set(modules(program.inductor())) == set(modules(plan))


@pytest.mark.slow
@pytest.mark.parametrize("take", [explorer.capture, explorer.record])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "t5"])
def test_a_transformers_model_shows_only_its_own_modules(name, take):
    pytest.importorskip("transformers")
    model, inputs = MODELS[name]("cpu", small=True)
    program = take(model.requires_grad_(False), **inputs)
    for plan in (program.partition(), program.inductor()):
        assert len(set(modules(plan))) > 10 and set(modules(plan)) <= dict(model.named_modules()).keys()
