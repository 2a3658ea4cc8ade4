"""What `compare` says of time and memory, and of the lines where they changed."""

import importlib.util
import re
from dataclasses import replace

import pytest
import torch
from measure import samples

import explorer
from explorer.cost.line_changes import LineCost, line_changes
from explorer.cost.line_words import place_of, place_with_shares

MODEL = """
import torch
from torch import nn

class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(1024, width), nn.Linear(width, 1024)

    def forward(self, x):
        h = self.up(x).relu()
        h = self.down(h)
        return x + h
"""


def plan_of(folder, source=MODEL, widths=(4096, 4096, 4096), gpu="H100"):
    folder.mkdir(exist_ok=True)
    (folder / "model.py").write_text(source)
    spec = importlib.util.spec_from_file_location("model", folder / "model.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with torch.device("meta"):
        model = torch.nn.Sequential(*map(module.Layer, widths)).bfloat16()
        return explorer.capture(model, torch.empty(16384, 1024, dtype=torch.bfloat16), gpu=gpu).partition()


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return plan_of(tmp_path_factory.mktemp("first"))


def test_a_slowdown_that_moves_no_cut_comes_first_with_its_module_and_line(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slower = plan_of(tmp_path / "src", f"# moved\n\n{MODEL}", widths=(4096, 4095, 4096))
    comparison = explorer.compare(plan, slower)
    assert str(comparison).startswith("b is slower") and not comparison.differences
    assert {(line.source, line.modules) for line in comparison.lines[:2]} == {
        ("src/model.py:13", ("1.up",)),
        ("src/model.py:14", ("1.down",)),
    }
    gain = sum(line.seconds[1] - line.seconds[0] for line in comparison.lines)
    assert gain == pytest.approx(slower.predict().fused - plan.predict().fused)
    assert str(plan.diff(slower)).startswith("predicted kernel time")
    assert "addmm" not in str(comparison) and "addmm_2" in str(explorer.compare(plan, slower, ops=True))


def test_a_file_that_is_edited_in_place_changes_only_at_the_edit(tmp_path):
    before = plan_of(tmp_path)
    after = plan_of(tmp_path, "\n\n" + MODEL.replace("return x + h", "return x + h.cumsum(0)"))
    (line,) = explorer.compare(before, after).lines
    assert (line.text, line.status, line.modules) == ("return x + h.cumsum(0)", "edited", ("0–2 ×3",))
    assert not re.search(r"\b(add|cumsum)_\d", str(explorer.compare(before, after)))
    traced_again = before.program.inductor()
    assert {line.status for line in explorer.compare(traced_again, before).lines} == {"kept"}


def test_each_plan_is_priced_for_its_own_card_unless_one_is_named(plan, tmp_path):
    other = plan_of(tmp_path, gpu="A100")
    comparison = explorer.compare(plan, other)
    assert re.match("b is slower.*a predicted for the H100 and b predicted for the A100", str(comparison))
    assert comparison.totals.kernel.after == other.predict().fused
    assert explorer.compare(plan, other, gpu="T4").lines == []


def test_benchmarks_are_shown_beside_the_prediction_with_how_each_ran(plan):
    a, b = plan.program.partition({"eager": ["aten.relu"]}), plan.program.partition({"eager": ["aten.add"]})
    plan.program.explored.remember(a.grouping, samples.timings())
    assert "measured" not in str(explorer.compare(a, b))
    wrong = replace(samples.row("torch.compile", 250, "torch.compile"), agreement=samples.WRONG, grouping="b")
    plan.program.explored.remember(b.grouping, samples.timings(wrong))
    text = str(explorer.compare(a, b))
    assert re.search(r"a was measured on Made-up GPU.* with nvfuser, and b .*torch.compile \(WRONG", text, re.S)
    assert re.search(r"kernel time +125 µs → +250 µs", text)


def lines(*rows):
    return [LineCost(f"m.py:{number}", text, by_module) for number, (text, by_module) in enumerate(rows, 1)]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lines(("x=f( x )", {"module.a": 1}), ("x = f(x)", {"module.a": 2}), ("y = g(x)", {"module.b": 4})), []),
        (lines(("x = f(x)", {"a": 2}), ("y = g(x)", {"b": 4})), [("gone", (1, 0))]),
        (lines(("x = f(x)", {"a": 1}), ("x = f(x)", {"a": 2}), ("y = g(x)", {"b": 4, "c": 3})), [("kept", (0, 3))]),
        (
            lines(("x = f(x)", {"a": 1}), ("x = f(x)", {"a": 2}), ("return sort(z)", {"b": 5})),
            [("new", (0, 5)), ("gone", (4, 0))],
        ),
    ],
    ids=["wrapped and spaced", "one of two alike is deleted", "another module runs it", "rewritten"],
)
def test_lines_are_matched(after, expected):
    before = lines(("x = f(x)", {"a": 1}), ("x = f(x)", {"a": 2}), ("y = g(x)", {"b": 4}))
    assert [(each.status, each.seconds) for each in line_changes(before, after)] == expected


@pytest.mark.parametrize(
    ("shares", "words"),
    [
        ({"layer1.0–2.conv1 ×3": 0.6, "layer2.0–3.conv1 ×4": 0.4}, " in layer*.*.conv1"),
        ({"h.0–5.fc1 ×6": 0.5, "h.0–5.fc2 ×6": 0.4, "h.0–5 ×6": 0.1}, " in h.0–5.{fc1 (50%), fc2 (40%)}"),
        ({"head": 0.5, "norm": 0.01}, " in head (50%)"),
        ({}, ""),
    ],
)
def test_a_lines_modules_in_few_words(shares, words):
    assert place_with_shares("m.py:1", shares) == f"m.py:1{words}"


def test_a_change_in_a_modules_own_ops_is_not_laid_to_its_parts():
    assert place_of("m.py:1", ["h.0–1 ×2", "h.0–1.up ×2"]) == "m.py:1 in h.0–1"
