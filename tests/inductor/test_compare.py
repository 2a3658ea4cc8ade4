"""`explorer.compare`: two fusers on one program, and two versions of a model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer


def sorted_rows(x):
    y = x.exp() + 1
    return y.cumsum(-1) * 2 + 1


class Layer(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        h = torch.tanh(h) * 2
        return torch.sigmoid(h) + x


class EditedLayer(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        h = torch.tanh(h) * 2
        h = h.sort(-1).values
        return torch.sigmoid(h) + x


def stack(layer):
    model = nn.Sequential(*(layer(16, 16) for _ in range(3)))
    return explorer.capture(model, torch.randn(4, 16)).partition()


def test_two_fusers():
    program = explorer.capture(sorted_rows, torch.randn(64, 64), gpu="A100")
    ours, theirs = program.partition(), program.inductor()
    comparison = explorer.compare(ours, theirs)
    (difference,) = comparison.differences
    assert comparison.kernels == (3, 1) == tuple(map(len, difference.groups))
    assert comparison.bytes == difference.bytes == (6 * 64 * 64 * 4, 2 * 64 * 64 * 4)
    assert [cut.partition(".")[0] for cut in difference.cuts] == [
        "Only a cuts add → cumsum",
        "Only a cuts cumsum → mul",
    ]
    assert "it is a scan" in str(comparison) and "by Inductor" in str(comparison)


def test_two_versions_are_matched_by_module_and_line():
    comparison = explorer.compare(stack(Layer), stack(EditedLayer))
    (difference,) = comparison.differences
    assert (difference.count, difference.modules, comparison.kernels) == (3, ("0",), (6, 12))
    assert [[group.ops for group in side] for side in difference.groups] == [
        [("tanh", "mul", "sigmoid", "add")],
        [("tanh", "mul"), ("sort",), ("sigmoid", "add")],
    ]
    assert 3 * (difference.bytes[1] - difference.bytes[0]) == comparison.bytes[1] - comparison.bytes[0]


def test_equal_plans_have_no_differences():
    plan = stack(Layer)
    assert explorer.compare(plan, plan).differences == explorer.compare(plan, stack(Layer)).differences == []
    assert "cut in the same places" in str(explorer.compare(plan, plan))


def test_a_graph_break_shows_as_a_difference():
    def broken(x):
        y = x.sin().exp()
        print(end="")
        return y.cos() + 1

    x = torch.randn(8)
    comparison = explorer.compare(explorer.capture(broken, x).partition(), explorer.record(broken, x).partition())
    assert [group.graph for group in comparison.differences[0].groups[1]] == ["forward", "forward_1"]


def test_the_page_keeps_the_users_text_as_text(tmp_path):
    def fn(x):
        return F.silu(x).cumsum(0)

    fn.__name__ = "<script>{x}"
    program = explorer.capture(fn, torch.randn(8))
    comparison = explorer.compare(program.partition(), program.partition({"eager": ["silu"]}))
    page = comparison.save_html(tmp_path / "both.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;{x}" in page
    assert comparison._repr_html_() in page and page.count("<img") == 2


def test_only_plans_are_compared():
    plan = stack(Layer)
    with pytest.raises(explorer.ExplorerError, match=r"two plans.*not Program"):
        explorer.compare(plan, plan.program)
