"""Lessons 11 and 12: their text against their outputs and recordings, and a reader's edits."""

import ast
import gzip
import json
import math
import re

import lessons
import nbformat
import pytest
import torch
from lessons import says
from pytest import approx
from test_course_exercises import CHUNKED, verdict

import explorer
from explorer.graph.cards import card_named

from course import gpt_exercises, recorded_gpt, run  # isort: skip
from course.recorded_gpt import COMPILED_TRACE, COSTS, EAGER_TRACE, launches, script  # isort: skip

BENCHMARKS = lessons.FOLDER.parent / "benchmarks"
H100 = card_named("H100")
LOGITS = 12 * 1024 * 50304 * 2  # bytes


class Printed:
    """What a notebook's cells printed."""

    def __init__(self, notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
        self.text = "".join(output.text for output in outputs if output.output_type == "stream")

    def rows(self, pattern):
        """The figures of each match, where # stands for one."""
        found = re.finditer(pattern.replace("#", r" *(\d[\d,]*(?:\.\d+)?)"), self.text, re.MULTILINE)
        return [[float(figure.replace(",", "")) for figure in match.groups()] for match in found]

    def row(self, pattern):
        [row] = self.rows(pattern)
        return row


def line_of(number, text):
    """As a result names it."""
    [at] = [at for at, line in enumerate(lessons.cells(number)[0].splitlines(), 1) if text in line]
    return rf"In\[1\]:{at}\b"


def weights(**sizes):
    with torch.device("meta"):
        return sum(weight.numel() for weight in lessons.definitions(11)["GPT"](**sizes).parameters())


def check_will_it_fit(printed):
    says(11, "121 million weights in float32", "The weights take 482 MB", "about 20 times the weights", "over 80% of")
    [peak], [activations] = printed.row("Eager's peak, predicted for the H100: # GB"), printed.row("activations# GB")
    assert (round(weights() / 1e6), round(4 * weights() / 1e6)) == (121, 482)
    assert peak * 1e9 / (4 * weights()) == approx(20, rel=0.05)
    assert activations > 0.8 * peak

    says(11, "no weight has a gradient yet", "Most of it is at the loss", "1.24 GB in bfloat16", "five times 1.24 GB")
    assert printed.row("gradients# GB") == [0]
    [loss] = printed.row(rf"The most is at {line_of(11, 'cross_entropy')}: # GB. Its largest tensor is f32")
    assert round(LOGITS / 1e9, 2) == 1.24
    assert loss == approx(5 * LOGITS / 1e9, abs=0.01) and loss > peak / 2
    says(11, "to 128, and run both cells again. Does it fit?")
    assert 12 < printed.row("The largest batch that fits is #")[0] < 128

    says(11, "Both predictions are within 1%")
    for label, name in ("eager", "gpt"), ("torch.compile", "gpt --compile"):
        predicted, recorded = printed.row(f"^{label}# GB# GB")
        assert recorded == round(COSTS["scripts"][name]["peak_bytes"] / 1e9, 2)
        assert predicted == approx(recorded, rel=0.01)

    labels = "eager", "eager, blocks checkpointed", "our plan, for nvFuser", "torch.compile"
    eager, checkpointed, ours, compiled = (printed.row(f"^{label}# GB# ms") for label in labels)
    says(11, "saves 1.9 GB, for a little over 10% more kernel time", "saves time, but only 1.2 GB", "halves the peak")
    assert (round(eager[0] - checkpointed[0], 1), round(eager[0] - ours[0], 1)) == (1.9, 1.2)
    assert 1.1 < checkpointed[1] / eager[1] < 1.13
    assert ours[1] < eager[1]
    assert compiled[0] == approx(eager[0] / 2, rel=0.05)
    says(11, "our plan keeps the float32 log-softmax", "is most of why", "It keeps only the bfloat16 logits")
    assert "our plan keeps for backward: bf16[12288, 50304] and f32[12288, 50304]\n" in printed.text
    assert "torch.compile keeps for backward: bf16[12288, 50304]\n" in printed.text
    assert (eager[0] - compiled[0]) / 2 < 2 * LOGITS / 1e9

    says(11, "6.9 billion weights", "It does not fit, and nearly all of the 110 GB is those 16 bytes")
    large, (needed, capacity) = weights(width=4096, layers=32), printed.row("Predicted peak: # GB, on a card of # GB")
    assert (round(large / 1e9, 1), needed) == (6.9, 110)
    assert capacity < 16 * large / 1e9 == approx(needed, rel=0.01)


def check_predicted_against_measured(printed):
    says(12, "The lines add up to about 15.5 ms, which is within 5% of the prediction")
    lines = printed.rows(r"^# ms +# ms") + [[us / 1e3 for us in row] for row in printed.rows(r"^# µs +# µs +\S+× +In")]
    measured, predicted = map(sum, zip(*lines, strict=True))
    assert measured == approx(15.5, abs=0.1)
    assert predicted == approx(sum(ms for [ms] in printed.rows("# ms predicted")), rel=0.01)
    assert measured == approx(predicted, rel=0.05)
    says(12, "What is left over is the optimizer and the clipping", "Find a ⚠")
    assert re.search(r"Left over.*\n.*AdamW.*\n.*_foreach_mul_\n.*_foreach_norm\n", printed.text)
    assert re.search(rf"Far slower than their bytes allow:\n  aten.sum at {line_of(12, 'self.norm1(x)')}", printed.text)

    says(12, "log-softmax twice as long, and `sum` seven times", "`nvjet`, are within 10%", "The 26 sums", "13 layer n")
    row = r"^# # µs# µs +\S+×  "
    softmax, sums = printed.row(row + "triton_red_fused__log_softmax_prepare"), printed.row(row + "sum$")
    assert [softmax[1] / softmax[2], sums[1] / sums[2]] == approx([2, 7], rel=0.05)
    with torch.device("meta"):
        norms = [each for each in script.GPT().modules() if isinstance(each, torch.nn.LayerNorm)]
    assert (sums[0], len(norms)) == (26, 13)
    products = printed.rows(row + "nvjet")
    assert products and all(found == approx(expected, rel=0.1) for _, found, expected in products)

    says(12, "took the sum's 2.4 MB to move at the speed of the whole card", "forward to go at the speed of memory")
    assert round(768 * 768 * 4 / 1e6, 1) == 2.4
    assert sums[2] / 26 - 768 * 768 * 4 / H100.bandwidth * 1e6 < 2  # µs, for starting a kernel
    assert softmax[2] == approx(LOGITS / H100.bandwidth * 1e6, rel=0.15)

    says(12, "the two gaps are 0.75 ms, or about 4% of the step's kernel time", "The traced step took 28.6 ms")
    wall, kernel = printed.row("A step takes # ms, with # ms of kernel time")
    gaps = (softmax[1] - softmax[2] + sums[1] - sums[2]) / 1e3
    assert (round(gaps, 2), round(100 * gaps / kernel), wall) == (0.75, 4, 28.6)
    says(12, "with no profiler, it took 19.7 ms. The two runs' kernel times are within 2%")
    other_run = COSTS["scripts"]["gpt --compile"]
    assert round(other_run["wall_ms"], 1) == 19.7
    assert kernel == approx(other_run["kernel_ms"], rel=0.02)


CHECKS = {11: check_will_it_fit, 12: check_predicted_against_measured}
# What the text says and the lesson does not print. These run after its last cell.
UNPRINTED = {
    11: """
[kept] = [tensor.name for tensor in inductors.saved() if tensor.bytes > 1e9]
assert kept == "mm", kept
assert {"_log_softmax", "_log_softmax_backward_data"} <= {
    op for group in inductors.groups() if group.graph == "backward" for op in group.ops
}
assert "_log_softmax" in largest.name and "nll_loss_backward" in largest.name, largest
""",
    12: """
groups = [group for group in plan.measured(recorded_gpt.compiled_trace(plan)).groups if group.seconds]
assert all(group.ops[0].startswith("native_layer_norm_backward") for group in groups if group.kernels == ("sum",))
[first], [second] = ([g for g in groups if g.kernels[-1].startswith(name)] for name in (forward, backward))
assert abs(second.seconds / second.predicted - 1) < 0.02, second
first, second = (plan.inspect(group.partition, graph=group.graph) for group in (first, second))
assert [round(kernel.bytes / (12288 * 50304 * 2), 2) for kernel in (first, second)] == [1, 2]
assert "online_softmax_combine" in first.source and "tl.store(in_out_ptr0 + (r0_1 + 50304*x0)" in second.source
""",
}


@pytest.mark.parametrize("number", lessons.DRY_RUNS)
def test_the_text_is_true_of_the_saved_outputs(number):
    CHECKS[number](Printed(lessons.notebook(number)))


@pytest.mark.lengthy
@pytest.mark.parametrize("number", lessons.DRY_RUNS)
def test_runs_and_the_text_is_true_of_what_it_prints(number):
    notebook = lessons.notebook(number)
    notebook.cells.append(nbformat.v4.new_code_cell(UNPRINTED[number]))
    assert run.execute(notebook) == []
    CHECKS[number](Printed(notebook))


def test_the_slow_sum_does_not_fill_the_card():
    says(12, "has 6 blocks, and the H100 has 132", "at least 126", "1,152 blocks", "16 times as many numbers in less")
    slow, other = launches(COMPILED_TRACE, "aten::sum", "triton_red_fused_sum_4")
    assert (slow.blocks, H100.sms, H100.sms - slow.blocks, other.blocks) == (6, 132, 126, 1152)
    assert math.prod(other.shapes[0]) == 16 * math.prod(slow.shapes[0])
    assert other.seconds < slow.seconds / 2


def test_memory_does_not_hold_the_log_softmax_back():
    says(
        12, "Both kernels have 12,288 blocks", "one large argument: the logits, of 1.24 GB", "two numbers for each row"
    )
    names = "triton_red_fused__log_softmax_prepare", "triton_red_fused__log_softmax__log_softmax_backward"
    forward, backward = launches(COMPILED_TRACE, *names)
    for kernel in forward, backward:
        assert kernel.blocks == 12288
        assert [2 * math.prod(shape) for shape in kernel.shapes if math.prod(shape) > 12288] == [LOGITS]
    assert forward.shapes.count((12288, 1)) == 2
    says(12, "in nearly the same time: 2.8 TB/s against forward's 1.5, on a card that allows 3.35")
    assert backward.seconds == approx(forward.seconds, rel=0.1)
    assert (round(2 * LOGITS / backward.seconds / 1e12, 1), round(LOGITS / forward.seconds / 1e12, 1)) == (2.8, 1.5)
    assert H100.bandwidth == gpt_exercises.BANDWIDTH == 3.35e12


def test_a_name_that_no_op_has_is_said_so(capsys):
    recorded_gpt.print_launches(EAGER_TRACE, "softmax")
    assert capsys.readouterr().out == "No op in gpt.json.gz that launches a kernel starts with 'softmax'.\n"


def test_the_recorded_costs_are_the_benchmarks():
    measured = json.loads((BENCHMARKS / "measured" / "H100_scripts.json").read_text())
    assert measured | {"scripts": {name: measured["scripts"][name] for name in ("gpt", "gpt --compile")}} == COSTS


@pytest.mark.parametrize("path", [COMPILED_TRACE, EAGER_TRACE], ids=lambda path: path.name)
def test_a_trace_names_its_card_and_nothing_of_its_host(path):
    says(12, "two steps", "recorded on an H100 with torch 2.11")
    text = gzip.decompress(path.read_bytes()).decode()
    data = json.loads(text)
    assert data.keys() == {"schemaVersion", "deviceProperties", "traceEvents"}
    assert data["deviceProperties"] == [{"id": 0, "name": COSTS["card"]}]
    assert not re.search(r"/[A-Za-z]|\.py\b", text)
    assert explorer.load_trace(path).steps == 2


def test_the_courses_copy_is_the_script_that_ran():
    def statements(path):
        tree = ast.parse(path.read_text())
        return {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.Expr | ast.Return)}

    ran = statements(BENCHMARKS / "scripts" / "gpt.py")
    missing = ran - statements(recorded_gpt.FOLDER / "script.py")
    set_up = "'A small GPT", "parser", "args =", "torch.backends.cuda.matmul.allow_tf32", "model =", "text =", "print("
    assert [line for line in missing if not line.startswith(set_up)] == []
    says(11, "12 texts of 1,024 tokens")
    assert "parser.add_argument('--batch', type=int, default=12)" in ran


def edited(number, *changes):
    """The names of a lesson's first cell, after a reader's edits."""
    source, names = lessons.cells(number)[0], {"__name__": "lesson"}
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    exec(source, names)
    return names


OUR_PLAN = ".inductor()", ".partition()"


@pytest.mark.lengthy
def test_an_edit_that_keeps_every_shape_loses_the_trace():
    plan = edited(12, ("is_causal=True", "is_causal=False"), OUR_PLAN)["plan"]
    with pytest.raises(recorded_gpt.NotRecorded, match="There is no trace for this program"):
        recorded_gpt.compiled_trace(plan)


@pytest.mark.lengthy
def test_only_inductors_default_plan_gets_the_trace():
    with pytest.raises(recorded_gpt.NotRecorded, match="default settings"):
        recorded_gpt.compiled_trace(edited(12, OUR_PLAN)["plan"])


@pytest.mark.lengthy
def test_an_edit_that_keeps_the_peak_loses_the_recorded_one():
    program = edited(11, ("torch.optim.AdamW(", "torch.optim.Adam("))["program"]
    recorded = COSTS["scripts"]["gpt"]["peak_bytes"]
    assert program.partition().predict().eager_peak_bytes == approx(recorded, rel=0.01)
    assert not recorded_gpt.is_recorded_step(program)


def test_another_step_has_predicted_peaks_alone(capsys):
    with explorer.dry_run("H100"):
        program = explorer.record(torch.sin, torch.empty(2**28, device="cuda"))
    recorded_gpt.print_peaks(program)
    heading, eager, compiled, note = capsys.readouterr().out.splitlines()
    assert heading.split() == ["peak", "memory", "predicted"]
    assert (eager.count("GB"), compiled.count("GB")) == (1, 1)
    assert note.startswith("There is no recorded peak for this program")


def test_the_exercise_states_the_peaks_that_it_checks(capsys):
    says(11, "peak at over 6 GB in eager", "**under 2 GB**", "12,288 tokens")
    after, before = map(float, re.findall(r"([\d.]+) GB", verdict(11, CHUNKED, capsys)))
    assert after < 2 == gpt_exercises.PEAK_ALLOWED / 1e9
    assert 6 < before < 7
