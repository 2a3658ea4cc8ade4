"""Each answer is typed into its notebook's own exercise cell, above the check."""

import lessons
import pytest
import torch

import explorer

ROTARY = """
def real_rotary(x, cos, sin):
    a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)
"""
RIGHT = [
    (1, 'rules = explorer.Rules(eager=["tanh"])'),
    (1, 'rules = explorer.Rules(eager=["add"])'),
    (2, "speedup = 4"),
    (3, "def rewritten(x, y): return F.silu(torch.where(x > y, x, y))"),
    (4, "def rewritten(x): return ((x.flip(0) * 2).sin() + 1).tanh()"),
    (4, "def rewritten(x): return ((x * 2).sin() + 1).tanh().flip(0)"),
    (5, 'rules = Rules(views="compute")'),
    (5, 'rules = Rules(alone=["add"])'),
    (6, "count = 2"),
    (7, "def rewritten(x): y = x.tanh() * 2; return torch.where(y.sum() > 0, y.exp() + 1, y.sin() - 1)"),
    (8, ROTARY),
    (8, ROTARY.replace("x.float().unflatten(-1, (-1, 2)).unbind(-1)", "x[..., ::2], x[..., 1::2]")),
]
WRONG = [
    (1, "rules = explorer.Rules()", "still fused"),
    (1, 'rules = explorer.Rules(eager=["mul_5"])', "gives 1 partition."),
    (1, 'rules = explorer.Rules(eager=["tanh", "mul_4"])', "One op is enough"),
    (1, 'rules = explorer.Rules(eager=["tan"])', "tanh"),
    (1, 'rules = "tanh"', "is a Rules(...)"),
    (2, "speedup = 8", "Divide it"),
    (2, "speedup = 5", "Too high"),
    (2, "speedup = 2.5", "Too low"),
    (2, 'speedup = "4"', "is a number"),
    (3, "rewritten = larger_silu", "needs the primitive maximum"),
    (3, "def rewritten(x, y): return F.silu(x)", "results differ"),
    (3, "def rewritten(x, y): pass", "should return a tensor"),
    (3, "def rewritten(x): return x", "raised TypeError"),
    (4, "rewritten = flipped", "gives 2 partitions"),
    (4, "def rewritten(x): return ((x * 2).sin() + 1).tanh()", "results differ"),
    (5, "rules = Rules()", "score of 1"),
    (5, "rules = Rules(single_op=True)", "sin is fused too"),
    (6, "count = 4", "Too many"),
    (6, "count = 1", "Too few"),
    (7, "rewritten = branchy", "torch.where"),
    (7, "def rewritten(x): return (x.tanh() * 2).exp() + 1", "results differ"),
    (8, "real_rotary = rotary", "view_as_complex"),
    (8, ROTARY.replace("a * cos - b", "a * cos + b"), "results differ"),
]


def verdict(number, answer, capsys):
    names = lessons.definitions(number)
    names["x"] = torch.randn(8, 4096, requires_grad=number == 6)
    names["a"], names["b"], names["small"] = (torch.randn(8, 8) for _ in range(3))
    if number == 1:
        names["program"] = explorer.capture(names["gelu"], names["x"])
    [cell] = lessons.cells(number, tag="exercise")
    exec(cell.replace("course.check(", f"{answer}\ncourse.check("), names)
    return capsys.readouterr().out


@pytest.mark.parametrize("number", lessons.PATHS)
def test_no_answer_is_no_error(number, capsys):
    assert verdict(number, "", capsys).startswith("Not answered yet")


@pytest.mark.parametrize(("number", "answer"), RIGHT)
def test_a_right_answer_passes(number, answer, capsys):
    assert verdict(number, answer, capsys).startswith("✓ Right.")


@pytest.mark.parametrize(("number", "answer", "hint"), WRONG)
def test_a_wrong_answer_gets_a_hint(number, answer, hint, capsys):
    said = verdict(number, answer, capsys)
    assert said.startswith("✗ Not yet.")
    assert hint in said
