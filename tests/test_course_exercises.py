"""Each answer is typed into its notebook's own exercise cell, above the check."""

import re

import lessons
import pytest
import torch

import explorer

ROTARY = """
def real_rotary(x, cos, sin):
    a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)
"""
BRANCH = "def rewritten(x): y = x.tanh() * 2; return torch.where({}, y.exp() + 1, y.sin() - 1)"
SHARES = "def rewritten(x): g = x.sigmoid(); return {}"
LOSS = """
def rewritten(logits, labels, keep):
    losses, count = F.cross_entropy(logits, labels, reduction="none"), keep.sum()
    total = (losses * keep).sum()
    return {}
"""
RIGHT = [
    (1, 'rules = explorer.Rules(eager=["mul_3"])'),
    (1, 'rules = explorer.Rules(eager=["add"])'),
    (2, "speedup = 6"),
    (3, "def rewritten(x, y): return F.silu(torch.where(x > y, x, y))"),
    (3, "def rewritten(x, y): return F.silu((x + y + (x - y).abs()) / 2)"),
    (4, "def rewritten(x): return ((x.flip(0) * 2).sin() + 1).tanh()"),
    (4, "def rewritten(x): return ((x * 2).sin() + 1).tanh().flip(0)"),
    (5, 'rules = Rules(views="compute")'),
    (5, 'rules = Rules(alone=["add"])'),
    (6, "count = 2"),
    (7, BRANCH.format("y.sum() > 0")),
    (7, BRANCH.format("y.mean() > 0")),
    (8, ROTARY),
    (8, ROTARY.replace("x.float().unflatten(-1, (-1, 2)).unbind(-1)", "x[..., ::2], x[..., 1::2]")),
    (9, SHARES.format("g / g.sum(-1, keepdim=True)")),
    (10, LOSS.format("total / count.clamp(min=1)")),
    (10, LOSS.format("total / torch.where(count > 0, count, 1)")),
]
PIECEMEAL_TESTS = ["y > 0", "y.sum(-1, keepdim=True) > 0", "y.sum(0) > 0"]
BRANCH_TESTS = [
    "x.sum() > 0",
    "y.sum() >= 0",
    "y.max() > 0",
    "(y > 0).all()",
    "y.sign().sum() > 0",
]
WRONG = [
    (1, "rules = explorer.Rules()", "explorer.Rules(eager="),
    (1, 'rules = explorer.Rules(eager=["mul_5"])', "gives 1 partition."),
    (1, 'rules = explorer.Rules(eager=["tanh", "mul_4"])', "One op is enough"),
    (1, 'rules = explorer.Rules(eager=["tan"])', "tanh"),
    (1, 'rules = explorer.Rules(eager=["tanh"])', "the op that you tried above"),
    (1, 'rules = explorer.Rules(eager=["add_1"])', "no more traffic than keeping tanh eager"),
    (1, 'rules = "tanh"', "is an explorer.Rules(...)"),
    (2, "speedup = 12", "Divide it"),
    (2, "speedup = 7", "Too high"),
    (2, "speedup = 4", "Too low"),
    (2, "speedup = 3.5", "Too low"),
    (2, 'speedup = "4"', "is a number"),
    (2, "speedup = 6.5", "Too high"),
    (2, "speedup = 0.25", "Too low"),
    (2, 'speedup = float("nan")', "finite"),
    (3, "def rewritten(x, y): return F.silu(x * (x > y) + y * (y > x))", "where x equals y"),
    (3, "def rewritten(x, y): a, b = F.silu(x), F.silu(y); return torch.where(a > b, a, b)", "Choose first"),
    (3, "def rewritten(x, y): return F.silu(torch.where(x < y, x, y))", "takes the smaller"),
    (3, "def rewritten(x, y): return torch.where(x > y, x, y)", "leaves out the SiLU"),
    (3, "def rewritten(x, y): return F.silu(torch.fmax(x, y))", 'under ops="nvfuser". This exercise has only nvprims'),
    (3, "def rewritten(x, y): return F.silu(x).sum()", "the shape is [], and should be [24, 40]"),
    (3, "def rewritten(x, y): return F.silu(x.add_((y - x).relu()))", "changes its input"),
    (3, "rewritten = larger_silu", "needs the primitive maximum"),
    (3, "def rewritten(x, y): return F.silu(x)", "SiLU of the larger one"),
    (3, "def rewritten(x, y): pass", "should return a tensor"),
    (3, "def rewritten(x): return x", "raised TypeError"),
    (4, "rewritten = flipped", "gives 2 partitions"),
    (4, "def rewritten(x): return ((x * 2).sin() + 1).tanh()", "still have to be flipped"),
    (4, "def rewritten(x): return (x * 2).sin().tanh().flip(0) + 1", "Move only the flip"),
    (4, "def rewritten(x): return ((x * 2).sin() + 1).tanh().flip(1)", "dimension 0"),
    (4, "def rewritten(x): return ((x * 2).sin() + 1).flip(0).tanh()", "flip"),
    (4, "def rewritten(x): return ((x[torch.arange(23, -1, -1)] * 2).sin() + 1).tanh()", "raised IndexError"),
    (5, 'rules = Rules(eager=["sin"])', "score of 1"),
    (5, 'rules = Rules(single_op=True, eager=["add"])', "stays eager"),
    (5, 'rules = Rules(alone=["sin"])', "score of 1"),
    (5, "rules = Rules()", "score of 1"),
    (5, "rules = Rules(single_op=True)", "sin is fused too"),
    (6, "count = 4", "Too many"),
    (6, "count = 1", "Too few"),
    (6, "count = 3", "Too many"),
    (6, "count = True", "is a number"),
    *((7, BRANCH.format(test), "chooses once for the whole tensor") for test in PIECEMEAL_TESTS),
    *((7, BRANCH.format(test), "Is your condition that of branchy?") for test in BRANCH_TESTS),
    (7, BRANCH.format("y.sum() > 0").replace(" * 2", ""), "neither side"),
    (7, "rewritten = branchy", "torch.where"),
    (7, "def rewritten(x): return (x.tanh() * 2).exp() + 1", "takes the side y.exp() + 1"),
    (8, "real_rotary = rotary", "view_as_complex"),
    (8, ROTARY.replace("a * cos - b", "a * cos + b"), "check the formula of the first"),
    (8, ROTARY.replace("a * sin + b", "a * sin - b"), "check the formula of the second"),
    (8, ROTARY.replace("a * cos - b * sin, a", "a * cos + b * sin, -a"), "the other way"),
    (8, ROTARY.replace(".flatten(-2)", ""), "the shape is [2, 4, 8, 8, 2], and should be [2, 4, 8, 16]"),
    (8, ROTARY.replace(".to(x.dtype)", ""), "dtype"),
    (8, ROTARY.replace(".unflatten(-1, (-1, 2)).unbind(-1)", ".chunk(2, -1)"), "two neighbours"),
    (8, ROTARY.replace("torch.stack", "torch.cat").replace(".flatten(-2)", ""), "side by side"),
    (8, ROTARY.replace("(-1, 2)", "(8, 2)"), "raised RuntimeError"),
    (9, "rewritten = shares", "nvFuser runs it as"),
    (9, SHARES.format("g / g.sum()"), "Each row should add up to 1"),
    (9, "def rewritten(x): return x.softmax(-1)", "not shares of x.sigmoid()"),
    (9, SHARES.format("g / g.sum(0)"), "Each row should add up to 1"),
    (9, SHARES.format("g / g.sum(-1)"), "raised RuntimeError"),
    (9, SHARES.format("g / (g @ torch.ones_like(g[:1]).t())"), "nvFuser runs it as"),
    (10, "rewritten = masked_loss", "still a graph break"),
    (10, LOSS.format("losses[keep].sum() / count.clamp(min=1)"), "still a graph break"),
    (10, LOSS.format("total / max(count.item(), 1)"), "still a graph break"),
    (10, LOSS.format("total / len(keep)"), "With 7 of 24 rows kept, its results differ"),
    (10, LOSS.format("losses.mul(keep).mean()"), "divides by the number of all rows"),
    (10, LOSS.format("total"), "not their mean"),
    (10, LOSS.format("total / (count + 1)"), "exactly the number of those rows"),
    (10, LOSS.format("total / count"), "it gives nan in place of 0. There is nothing to average"),
    (10, LOSS.format("(total + total.detach()) / 2 / count.clamp(min=1)"), "detached"),
    (10, LOSS.format("torch.where(count > 0, total / count, 0)"), "both sides of a torch.where"),
    (10, LOSS.format("total.detach() / count.clamp(min=1)"), "no gradient"),
]

CHUNKED = """
def rewritten(head, hidden, targets):
    def part(h, t):
        return F.cross_entropy(head(h), t, reduction="sum")

    chunks = zip(hidden.split(2048), targets.split(2048))
    return sum(checkpoint(part, h, t, use_reentrant=False) for h, t in chunks) / len(targets)
"""
CALL = "checkpoint(part, h, t, use_reentrant=False)"
MEANS = CHUNKED.replace(', reduction="sum"', "")
RIGHT += [
    (11, CHUNKED),
    (11, MEANS.replace(CALL, f"{CALL} * len(t)").replace("split(2048)", "chunk(8)")),
    (12, "percent = 65"),
    (12, "percent = 66"),
    (12, "percent = 100 * (2 * 12288 * 50304 * 2) / 1127.1e-6 / 3.35e12"),
]
WRONG += [
    (11, "rewritten = whole_loss", "Which of the three trades"),
    (11, CHUNKED.replace(CALL, "part(h, t)"), "in chunks or not"),
    (11, CHUNKED.replace("2048", "10**6"), "makes all the logits again at once"),
    (11, CHUNKED.replace("2048", "4096"), "Use more chunks"),
    (11, CHUNKED.replace("2048", "1"), "more than 128 chunks"),
    (11, CHUNKED.replace("head(h)", "h").replace("hidden.split", "head(hidden).split"), "inside the checkpoint too"),
    (11, CHUNKED.replace(" / len(targets)", ""), "the loss is their mean"),
    (11, CHUNKED.replace("len(targets)", "12288"), "shorter last chunk"),
    (11, MEANS, "divide once"),
    (11, MEANS.replace(" / len(targets)", ""), "divide once"),
    (11, MEANS.replace("split(2048)", "chunk(8)").replace("len(targets)", "8"), "shorter last chunk"),
    (11, CHUNKED.replace("targets.split", "targets.flip(0).split"), "meet its own target"),
    (11, CHUNKED.replace("part, h, t,", "lambda h: part(h, t), h,"), "a loop's variables"),
    (11, CHUNKED.replace("part, h, t,", "part, h.detach(), t,"), "no gradient reaches `hidden`"),
    (11, CHUNKED.replace(CALL, "part(h, t).detach()"), "has no gradient"),
    (11, CHUNKED.replace(CALL, "part(h, t).item()"), "should return a tensor"),
    (11, CHUNKED.replace("targets.split(2048)", "targets.split(1024)"), "raised ValueError"),
    (11, CHUNKED.replace("/ len(targets)", "/ torch.tensor([len(targets)])"), "on the card your function raised"),
    (11, 'def rewritten(head, hidden, t): return F.cross_entropy(head(hidden), t, reduction="none")', "one number"),
    (11, "rewritten = 8", "is a function"),
    (12, "percent = 33", "inputs only"),
    (12, "percent = 16.4", "counts elements"),
    (12, "percent = 131", "No kernel passes 100%"),
    (12, "percent = 0.65", "in percent"),
    (12, "percent = 153", "upside down"),
    (12, "percent = 35", "leaves unused"),
    (12, "percent = 2.2", "That is its speed"),
    (12, "percent = 65e-6", "Check the units"),
    (12, "percent = 68", "Too high. Take the forward kernel's row"),
    (12, "percent = 45", "Too low"),
    (12, 'percent = "65%"', "is a number"),
]


def verdict(number, answer, capsys):
    names = lessons.definitions(number)
    names["x"] = torch.randn(8, 4096, requires_grad=number == 6)
    names["a"], names["b"], names["small"] = (torch.randn(8, 8) for _ in range(3))
    names["weight"] = torch.randn(4096)
    if number == 1:
        names["program"] = explorer.capture(names["gelu"], names["x"])
    [cell] = lessons.cells(number, tag="exercise")
    exec(cell.replace("course.check(", f"{answer}\ncourse.check("), names)
    return capsys.readouterr().out


@pytest.mark.parametrize("number", lessons.ALL_PATHS)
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
    assert not re.search("Tensor-likes|Scalars are not|Mismatched|do not match", said)  # torch's own words


def test_a_hint_does_not_give_the_rules_away(capsys):
    said = verdict(5, "rules = Rules()", capsys)
    assert "To fuse" not in said and "views=" not in said


def test_praise_says_what_the_rules_really_did(capsys):
    assert "with its transpose" in verdict(5, 'rules = Rules(views="compute")', capsys)
    assert "compiled alone" in verdict(5, 'rules = Rules(single_op=True, views="eager", eager=["sin"])', capsys)


def test_the_last_exercise_comes_with_inputs_that_show_its_breaks(capsys):
    [cell] = [source for source in lessons.cells(10) if "def masked_loss" in source]
    exec(cell, lessons.definitions(10))
    branch, mask = capsys.readouterr().out.splitlines()
    assert "branches on tensor data" in branch and "shape depends on data" in mask
