import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import explorer
from explorer.__main__ import main

ROOT = Path(__file__).resolve().parent.parent
NET = """\
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(8, 4)

    def forward(self, x):
        y = self.fc(x).tanh()
        return y / 2 if y.mean() > 9 else y * 2
"""
TRAIN = """\
import argparse, atexit, os, torch
from net import Net

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-o")
    print("given", parser.parse_args().o)
    atexit.register(lambda: open("exit.txt", "w").close())
    model = torch.compile(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4)
    with torch.no_grad():
        for x in loader:
            model(x)
    try:
        while True:
            for at, x in enumerate(loader):
                with torch.autocast("cpu"):
                    loss = model(x).square().mean()
                loss.backward()
                print(loss.item())
                torch.save(model.state_dict(), "last.pt")
                torch.save(model.state_dict(), "partial")
                os.replace("partial", "best.pt")
                if at % 3:
                    continue
                optimizer.step()
                optimizer.zero_grad()
    except BaseException:
        torch.save(model.state_dict(), "interrupted.pt")

if __name__ == "__main__":
    main()
"""
START = """\
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
x = torch.randn(6, 4, 8)
"""


def run(folder, script, *options, arguments=(), named=("code/train.py",)):
    (folder / "code").mkdir()
    (folder / "code/net.py").write_text(NET)
    (folder / "code/train.py").write_text(script)
    command = [sys.executable, "-m", "explorer", *options, *named, *arguments]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300)


def report(folder, script):
    done = run(folder, script, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_training_script_is_recorded_and_stopped_and_keeps_its_checkpoints(tmp_path):
    for name in ("last.pt", "best.pt"):
        (tmp_path / name).write_text("a week of training")
    done = run(tmp_path, TRAIN, "--gpu", "a100", arguments=["-o", "its own"])
    assert done.returncode == 0, done.stderr
    text = " ".join(done.stdout.split())
    for part in (
        "given its own",
        "Stopped train.py",
        "Held back its writes to best.pt and last.pt.",
        "training loop at train.py:17",
        "accumulate over 3 passes",
        "net.py:11: It branches on tensor data",
        "the script calls torch.compile",
        "Predicted for the A100",
        "matmul",
        "1. ",
    ):
        assert part in text
    assert {path.name for path in tmp_path.iterdir()} == {"code", "last.pt", "best.pt"}
    assert {(tmp_path / name).read_text() for name in ("last.pt", "best.pt")} == {"a week of training"}


@pytest.mark.lengthy
def test_a_script_that_fails_in_the_recorded_step_shows_its_own_traceback(tmp_path):
    script = START + "for at in range(9):\n    model(x).sum().backward()\n    1 / (2 - at)\n"
    done = run(tmp_path, script, "-o", "out.html")
    assert done.returncode == 1
    assert 'train.py", line 6' in done.stderr and done.stderr.rstrip().endswith("division by zero")
    assert str(ROOT / "explorer") not in done.stderr
    assert not (tmp_path / "out.html").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "missing/out.html", "train.py"], "Cannot write"),
        (["-o", "train.py", "train.py"], "such as out.html"),
        (["--gpu", "H1000", "train.py"], "H100"),
        (["trian.py"], "There is no file trian.py"),
    ],
)
def test_a_bad_command_is_refused_before_the_script_runs(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("raise AssertionError")
    assert main(options) == 2
    assert message in capsys.readouterr().err


def test_a_view_is_traced_on_a_named_card():
    program = explorer.capture(torch.nn.Linear(8, 8), torch.randn(3, 4, 8)[1], gpu="H100")
    assert [group.kind for group in program.partition().groups()] == ["matmul"]


@pytest.mark.slow
def test_the_page_is_written_where_the_command_was_given(tmp_path):
    script = START + "import os\nos.chdir('code')\nwhile True: y = model(x); print(y.sum().item())\n"
    done = run(tmp_path, script, "-o", "out.html")
    assert done.returncode == 0, done.stderr
    assert "inference loop at train.py:6" in done.stdout and "matmul" in done.stdout
    assert "train.py:6: It reads tensor data" in done.stdout
    page = (tmp_path / "out.html").read_text()
    assert "<title>the loop at train.py:6" in page and "_loop_body" not in page


@pytest.mark.slow
def test_a_reader_that_leaves_early_is_no_error():
    command = [sys.executable, "-m", "explorer", ROOT / "notebooks/course/recorded_gpt/gpt.json.gz"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "BrokenPipeError" not in process.stderr.read() and process.wait() == 0


@pytest.mark.slow
def test_bytecode_is_not_listed_as_held_back(tmp_path):
    writes = "import py_compile\npy_compile.compile('code/net.py')\nopen('log.txt', 'w').close()\n"
    assert report(tmp_path, START + writes + "while True: model(x)\n")["held_back"] == ["log.txt"]


@pytest.mark.slow
def test_an_inner_loop_counts_each_of_its_passes(tmp_path):
    loop = """\
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        for micro in range({}):
            model(x[micro]).square().mean().backward()
        optimizer.step()
    """
    times = []
    for count in (1, 3):
        (folder := tmp_path / str(count)).mkdir()
        times.append(report(folder, START + textwrap.dedent(loop).format(count))["prediction"]["kinds"]["matmul"])
    assert times[0] > 0 and times[1] == pytest.approx(3 * times[0])


@pytest.mark.slow
def test_a_script_that_ends_first_has_its_model_recorded(tmp_path):
    found = report(tmp_path, START + "print('noise')\nwith torch.inference_mode(): model(x)\nsys.exit()\n")
    assert (found["stopped"], found["recorded"], found["breaks"]) == (False, "one call of Sequential", [])
    assert found["prediction"]["kinds"]["matmul"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "status", "message"),
    [("print(1)", 2, "No model ran"), ("raise SystemExit(7)", 7, ""), ("def broken(:", 1, "SyntaxError")],
)
def test_a_script_with_no_step(script, status, message, tmp_path):
    done = run(tmp_path, script)
    assert done.returncode == status and message in done.stderr


@pytest.mark.slow
def test_transformers_trainer(tmp_path):
    pytest.importorskip("accelerate")
    script = """\
    import torch, transformers as t
    model = t.GPT2LMHeadModel(t.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (400, 8))]
    t.Trainer(model, t.TrainingArguments("out", report_to=[]), train_dataset=rows).train()
    """
    found = report(tmp_path, textwrap.dedent(script))
    assert found["stopped"] and "optimizer's update" in found["recorded"]
    assert found["prediction"]["kinds"]["attention"] > 0


@pytest.mark.slow
def test_a_result_that_nothing_reads_is_still_counted(tmp_path):
    script = START + "def main():\n    for row in x.repeat(9, 1, 1):\n        y = model(row)\nmain()\n"
    assert report(tmp_path, script)["prediction"]["kinds"]["matmul"] > 0


@pytest.mark.slow
def test_a_module_with_one_step_and_no_loop_has_its_loss(tmp_path):
    script = """\
    optimizer = torch.optim.SGD(model.cuda().parameters(), float(sys.argv[2]))
    x = x.cuda()
    (model(x) @ x.mT).sum().backward()
    optimizer.step()
    """
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/train.py").write_text(START + textwrap.dedent(script))
    done = run(tmp_path, "", "--json", named=["-m", "pkg.train"], arguments=["--lr", "0.1"])
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["as_written"] == "eager" and "one step of training under train.py:7" in found["recorded"]
    assert "only step" in found["notes"][0]


@pytest.mark.slow
def test_a_script_that_fails_after_its_steps_is_reported_on(tmp_path):
    loop = "model = torch.compile(model)\nfor _ in range(4):\n    model(x).sum().backward()\nassert False\n"
    assert "After that step, the script ended with AssertionError." in report(tmp_path, START + loop)["notes"]


@pytest.mark.slow
def test_clipping_in_a_dry_run_has_no_break(tmp_path):
    """It needs a new process, in which Dynamo first lists torch's functions as the dry run starts."""
    loop = """\
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1)
    while True:
        model(x.cuda()).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    """
    found = report(tmp_path, START + textwrap.dedent(loop))
    assert found["recorded"].startswith("one pass") and all(each["routine"] for each in found["breaks"])


@pytest.mark.slow
def test_a_script_that_does_not_compile_hears_nothing_from_dynamo(tmp_path):
    loop = "import time\nfor _ in range(9):\n    time.time()\n    model(x).sum().backward()\n"
    done = run(tmp_path, START + loop)
    assert "time.time" in done.stdout and "UserWarning: Dynamo" not in done.stderr
