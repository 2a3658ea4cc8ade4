"""`why` asked in modules and lines."""

import pytest
import torch
from torch import nn

import explorer
from explorer import ExplorerError


class Norm(nn.Module):
    def forward(self, x):
        scale = x.square().mean(-1, keepdim=True)
        return x * scale.rsqrt()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k = Norm(), nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        x = self.norm(x)
        return self.q(x).sin() * self.k(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.Sequential(Layer(), Layer()), Norm()

    def forward(self, x):
        with torch.autocast("cpu"):
            return self.norm(self.layers(x))


SCALE, NORMED = (f"test_why_places.py:{Norm.forward.__code__.co_firstlineno + offset}" for offset in (1, 2))
CALL, PRODUCT = (f"test_why_places.py:{Layer.forward.__code__.co_firstlineno + offset}" for offset in (1, 2))


@pytest.fixture(scope="module")
def plan():
    return explorer.capture(Net(), torch.randn(2, 4, 8), backward=True).partition()


@pytest.mark.parametrize(
    ("words", "ops", "together"),
    [
        (("layers.0.norm", "layers.0.q"), ("mul", "mm"), False),  # past the cast and the view before the product
        (("model.layers[1].k", " Layers.1.norm"), ("mm_3", "mul_2"), False),
        (("layers.*.norm", "layers.0–1.q ×2"), ("mul", "mm"), False),
        (("q", "k"), ("mm", "mm_1"), False),
        (("layers.1", "layers.1.q"), ("mul_2", "mm_2"), False),
        (("layers.1", "norm"), ("mul_3", "pow_3"), True),
        ((SCALE, NORMED), ("mean", "rsqrt"), True),
        ((NORMED.replace("test_why_places.py", __file__), SCALE + ":9"), ("rsqrt", "mean"), True),
        ((CALL, PRODUCT), ("mul", "mm"), False),
        ((NORMED, "mm_2"), ("mul_2", "mm_2"), False),
        ((PRODUCT,), ("mm",), False),
        (("layers.1.norm",), ("pow_2",), True),
    ],
)
def test_a_place_stands_for_its_ops_at_the_boundary(plan, words, ops, together):
    answer = plan.why(*words)
    assert (answer.graph, answer.ops, answer.together) == ("forward", ops, together)


def test_the_answer_starts_with_the_places_and_counts_their_meetings(plan):
    assert plan.why("layers.0.norm", "layers.0.q").text.startswith(
        f"layers.0.norm ({NORMED}, mul) and layers.0.q ({PRODUCT}, mm) are not fused. mm "
    )
    assert plan.why(SCALE, NORMED).text.startswith(f"{SCALE} and {NORMED} meet in 3 places, and are fused in all")
    with pytest.raises(ExplorerError, match=r"Did you mean 'layers.0.norm'"):
        plan.why("layers.0.nrom")


def test_two_files_of_one_name_are_told_apart_by_their_folders():
    first, second = (eval(compile("lambda x: x.sin().cos()", f"/{name}/model.py", "eval")) for name in "ab")
    plan = explorer.capture(lambda x: second(first(x)), torch.randn(4)).partition()
    assert plan.why("a/model.py:1", "/b/model.py:1").ops == ("cos", "sin_1")
    with pytest.raises(ExplorerError, match=r"fits 2 files: /a/model.py:1 and /b/model.py:1"):
        plan.why("model.py:1")


def test_lines_on_both_sides_of_a_graph_break_give_the_ops_beside_it():
    def broken(x):
        x = x.sin().cos()
        torch._dynamo.graph_break()
        return x.exp().tanh()

    before, after = (f"test_why_places.py:{broken.__code__.co_firstlineno + offset}" for offset in (1, 3))
    answer = explorer.record(broken, torch.ones(4)).partition().why(after, before)
    assert answer.ops == ("exp", "cos")
    assert answer.text.startswith(f"{after} (exp) is in forward_1 and {before} (cos) is in forward")
