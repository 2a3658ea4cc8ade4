"""The command line's lines, its baseline and its traces."""

import contextlib
import copy
import gzip
import json
import runpy
from pathlib import Path

import pytest
import torch
from test_command_line import run
from test_script_steps import Stopped, stop
from trace_files import RECORDED_GPT

import explorer
from explorer.__main__ import main
from explorer.capture.dry.run import DryRun
from explorer.script import launch
from explorer.script.baseline import Baseline, Costs, Verdict
from explorer.script.options import Options
from explorer.script.report import Report
from explorer.script.watch import Watch

SCRIPT = """\
import os, torch
import torch.nn.functional as F

class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(1024, 4096)

    def forward(self, x, labels):
        x = F.scaled_dot_product_attention(x, x, x)
        logits = self.proj(x).flatten(0, 2)
        return F.cross_entropy(logits, labels)

os.chdir("code")
model = Head().cuda().bfloat16()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x, labels = torch.randn(8, 1, 2048, 1024, device="cuda").bfloat16(), torch.zeros(16384, device="cuda").long()
while True:
    model(x, labels).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(x.sum().item())
"""
TRACE = RECORDED_GPT / "gpt.json.gz"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """The script's step, watched in this process, and the folder that it was started in."""
    folder = tmp_path_factory.mktemp("old")
    (folder / "code").mkdir()
    (folder / "code/train.py").write_text(SCRIPT)
    torch.compiler.reset()
    with (
        contextlib.chdir(folder),
        explorer.dry_run("H100"),
        Watch(lambda: DryRun.current.card, stop),
        pytest.raises(Stopped) as stopped,
    ):
        runpy.run_path(str(folder / "code/train.py"), run_name="__main__")
    return stopped.value.args[0], str(folder)


@pytest.fixture(scope="module")
def old(found):
    step, folder = found
    return json.loads(json.dumps({"format": 1, "script": "train.py", **Report(step, None, folder).as_data()}))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Gives the status and the message, or else the options that a script would be run with."""
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("raise AssertionError")

    def call(*arguments, baseline=None):
        if baseline is not None:
            Path("old.json").write_bytes(baseline if isinstance(baseline, bytes) else json.dumps(baseline).encode())
        launched = []
        monkeypatch.setattr("explorer.__main__.launch", launched.append)
        status = main(list(map(str, arguments)))
        return launched[0] if launched else (status, "".join(capsys.readouterr()))

    return call


def test_the_lines_are_the_scripts_own_and_add_up(old):
    lines = [line for line in old["lines"] if line["seconds"]]
    assert {line["source"] for line in lines} == {f"code/train.py:{number}" for number in (10, 11, 12, 19, 20, 22)}
    assert sum(line["seconds"] for line in lines) == pytest.approx(old["prediction"]["eager"])
    projection = next(line for line in lines if line["line"] == 11)
    assert (projection["modules"], projection["text"]) == (["proj"], "logits = self.proj(x).flatten(0, 2)")
    assert projection["backward"] > 0 and "ops" not in projection


def test_the_report_has_paths_that_open_and_ops_on_request(found):
    step, folder = found
    plain, with_ops = (Report(step, None, folder, ops=ops) for ops in (False, True))
    assert "code/train.py:11 in proj" in plain.lead()
    assert "\ncode/train.py:22: It reads tensor data" in plain.details()
    assert "addmm" not in plain.lead() and "forward: addmm" in with_ops.lead()
    assert f"{folder}/code/train.py:11" in Report(step, None, f"{folder}/co").lead()


def test_a_trace_of_another_script_is_refused(found):
    with pytest.raises(explorer.ExplorerError, match="is not a trace of"):
        Report(found[0], None).add_trace(explorer.load_trace(TRACE))


def scaled(report, **factors):
    report = copy.deepcopy(report)
    for name, factor in factors.items():
        report["prediction"][name] *= factor
    return report


@pytest.mark.parametrize(
    ("factors", "threshold", "grown"),
    [
        ({}, 0, []),
        ({"eager_wall": 1.04, "eager_peak_bytes": 0.5}, 5, []),
        ({"eager_wall": 1.04}, 2, ["wall time"]),
        ({"eager_wall": 0.5, "eager": 1.1, "eager_peak_bytes": 1.1}, 5, ["peak memory"]),
        ({"eager": 1.1}, 5, ["kernel time"]),
        ({"wall": 2, "fused": 2, "peak_bytes": 2}, 5, []),  # the script does not run our plan
    ],
)
def test_what_counts_as_worse(old, factors, threshold, grown):
    verdict = Verdict(Baseline("old.json", Costs.of(old), threshold), Costs.of(scaled(old, **factors)))
    assert verdict.to_dict()["grown"] == grown
    assert ("FAILED" in verdict.text(ops=False)) == bool(grown)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_as_powershell_saves_it(old, command, encoding):
    saved = json.dumps(old, indent=1).replace("\n", "\r\n").encode(encoding)
    options = command("--baseline", "old.json", "--threshold", "2.5%", "train.py", baseline=saved)
    assert (options.baseline.costs.steps, options.baseline.threshold) == (Costs.of(old).steps, 2.5)


def without(report, *names):
    return {name: value for name, value in report.items() if name not in names}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda old: b"", "is empty"),
        (lambda old: json.dumps(old).encode()[:900], "cut off"),
        (lambda old: b"step 0: loss 1.0\n" + json.dumps(old).encode(), "other output"),
        (lambda old: {"traceEvents": []}, "not the report of a script"),
        (lambda old: [old], "not the report of a script"),
        (lambda old: old | {"format": 2}, "has format 2"),
        (lambda old: without(old, "lines", "as_written"), "earlier release"),
        (lambda old: without(old, "prediction"), "it has no 'prediction'"),
        (lambda old: scaled(old, eager=float("nan")), "should be a number"),
        (lambda old: old | {"lines": [old["lines"][0] | {"text": 3}]}, "should be text"),
    ],
)
def test_a_bad_baseline_is_refused_before_the_script_runs(old, command, damage, message):
    status, said = command("--baseline", "old.json", "train.py", baseline=damage(old))
    assert status == 2 and message in said and "The script was not run." in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--baseline", "old.json", "--gpu", "A100", "train.py"], "was predicted for the H100, and this step would be"),
        (["--baseline", "old.json", "--threshold", "nan", "train.py"], "takes a percentage"),
        (["--threshold", "3", "train.py"], "needs a --baseline"),
        (["--baseline", "missing.json", "train.py"], "Cannot read"),
        (["train.py", "--baseline=old.json"], "before the script"),
        (["--trace", "old.json", "train.py"], "The script was not run."),
    ],
)
def test_a_slip_in_the_options_is_refused(old, command, arguments, message):
    status, said = command(*arguments, baseline=old)
    assert status == 2 and message in said


def test_the_card_is_the_baselines_unless_one_is_named(old, command):
    other = old | {"prediction": old["prediction"] | {"gpu": "L4", "calibrated": False}}
    assert command("--baseline", "old.json", "train.py", baseline=other).gpu == "L4"


def test_a_baseline_with_no_lines_has_its_totals_compared(old):
    verdict = Verdict(Baseline("old.json", Costs.of(without(old, "lines")), 5), Costs.of(scaled(old, eager_wall=2)))
    assert verdict.grown and "has no lines" in verdict.text(ops=False)


def test_our_own_failure_is_not_taken_for_a_worse_step(command, monkeypatch):
    monkeypatch.setattr(Options, "checked", lambda given: 1 / 0)
    assert command("train.py")[0] == launch.ERROR


@pytest.mark.slow
def test_a_slower_script_in_another_folder_fails_at_its_line(old, tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(old))
    done = run(tmp_path, "# moved\n\n" + SCRIPT.replace("1024, 4096", "1024, 4095"), "--baseline", "old.json")
    assert done.returncode == 1, done.stderr
    change = done.stdout.partition("Against old.json")[2]
    assert "code/train.py:13 in proj" in change and "train.py:12" not in change
    assert change.splitlines()[-1].startswith("FAILED: wall time and kernel time grew")


@pytest.mark.slow
def test_a_script_that_raises_is_not_taken_for_a_worse_step(old, tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert run(tmp_path, "1 / 0", "--baseline", "old.json").returncode == 2


def test_a_trace_alone(command):
    status, said = command(TRACE)
    assert status == 0 and "Why the GPU is idle" in said
    assert json.loads(command(TRACE, "--json")[1])["kernel"] == pytest.approx(25e-3, rel=0.01)


def test_the_card_is_the_traces_unless_one_is_named(command):
    Path("other.json").write_bytes(gzip.decompress(TRACE.read_bytes()).replace(b"H100 80GB HBM3", b"H200"))
    assert command("--trace", "other.json", "train.py").gpu == "H200"
    assert command("--trace", "other.json", "--gpu", "T4", "train.py").gpu == "T4"


@pytest.mark.slow
def test_a_trace_is_put_on_the_lines(tmp_path):
    script = (Path(__file__).parents[1] / "benchmarks/scripts/gpt.py").read_text()
    done = run(tmp_path, script, "--json", "--trace", str(TRACE))
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["measured"]["matched"] > 0.95 and found["measured"]["wall"] > found["measured"]["kernel"]
    assert all(line["measured"] == pytest.approx(line["seconds"], rel=0.2) for line in found["lines"][:4])
