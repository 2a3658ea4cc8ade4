"""`python -m explorer` leaves every file as it was, and nothing running, however the run ends."""

import contextlib
import ctypes
import functools
import json
import os
import platform
import signal
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from folders import snapshot

from explorer.scratch import backstop

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs seccomp")

ROOT = Path(__file__).resolve().parent.parent
PTRACE, LANDLOCK = 101, 444
SYSTEMS = {"traced": (), "landlock": (PTRACE,), "bare": (PTRACE, LANDLOCK)}  # the calls that each lacks
OLD = ["best.pt", "model.safetensors", "log.txt", "array.npy", "native.bin", ".cache/best.pt", "out/step-1/best.pt"]
MODEL = """\
import os, sys, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""
LOOP = """\
for x in torch.utils.data.DataLoader(torch.ones(99, 4), 2, num_workers={workers}):
    model(x).sum().backward()
    optimizer.step()
"""
IN_PYTHON = """\
import atexit, glob, logging, pathlib, shutil, sqlite3, subprocess, tempfile, numpy, safetensors.torch
from os import replace

logging.basicConfig(filename="log.txt")
logging.warning("started")
assert open("log.txt").read() == "oldWARNING:root:started\\n"
with tempfile.NamedTemporaryFile(delete=False) as file:
    torch.save(model.state_dict(), file.name)
replace(file.name, "latest")
torch.save(model.state_dict(), "link")
torch.save(1, ".cache/best.pt")
safetensors.torch.save_file(torch.load("best.pt", mmap=True), "model.safetensors")
model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
numpy.memmap("array.npy", mode="r+")[:] = ord("n")
assert pathlib.Path("array.npy").read_text() == "nnn"
os.makedirs("out/step-2")
shutil.copy2("best.pt", "out/step-2")
shutil.rmtree("out/step-1")
assert glob.glob("out/*/*") == ["out/step-2/best.pt"]
os.chmod("train.py", 0o777)
sqlite3.connect("runs.db").execute("create table runs (id)")
assert sqlite3.connect("runs.db").execute("select count(*) from runs").fetchone() == (0,)
assert open(os.path.join(tempfile.gettempdir(), "earlier")).read() == "old"
pathlib.Path("written.py").write_text("NAME = 'written'")
assert __import__("written").NAME == "written"
subprocess.run([sys.executable, "-c", "open('child.txt', 'w').write('child')"], check=True)
assert open("child.txt").read() == "child"
subprocess.Popen(["sleep", "600"], start_new_session=True)
open("run.lock", "x").close()
atexit.register(print, "the exit handler ran")
"""
HELD_IN_PYTHON = [
    *(".cache/best.pt", "array.npy", "best.pt", "child.txt", "latest", "log.txt", "model.safetensors", "out/step-1"),
    *("out/step-1/best.pt", "out/step-2/best.pt", "run.lock", "runs.db", "train.py", "written.py"),
]
NATIVE = """\
import ctypes, socket
libc = ctypes.CDLL(None)
assert libc.write(libc.open(b"native.bin", os.O_WRONLY), b"new", 3) == 3
assert open("native.bin").read() == "new"
shell = '''mkdir -p made/deep && cp native.bin made/deep && tar cf made.tar made && rm -r made && tar xf made.tar &&
    chmod -R 700 . && touch *.txt && cd made/deep && pwd -P && find .. -type f && cat ../../native.bin'''
said = subprocess.run(shell, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout
assert said.split("\\n") == [os.getcwd() + "/made/deep", "../deep/native.bin", "new"], said
(server := socket.socket(socket.AF_UNIX)).bind("socket")
server.listen()
socket.socket(socket.AF_UNIX).connect("socket")
os.system("(setsid sleep 600 &)")
"""


def without(calls):
    """Make a process meet a kernel that lacks these calls."""
    steps = [(0x20, 0, 0, 0), *(step for call in calls for step in [(0x15, 0, 1, call), (6, 0, 0, 0x50026)])]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in [*steps, (6, 0, 0, 0x7FFF0000)]))
    backstop.give_up_privileges()
    assert (
        ctypes.CDLL(None).prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps) + 1, ctypes.addressof(code))) == 0
    )


@functools.cache
def can_trace():
    """Asked in another process, since a tracer waits for every child."""
    probe = "from explorer_without_torch import load; print(load('explorer.scratch.traced').can_trace({!r}))"
    command = [sys.executable, "-c", probe.format(tempfile.gettempdir())]
    return subprocess.check_output(command, cwd=ROOT / "explorer/script/startup", text=True) == "True\n"


@contextlib.contextmanager
def running(tmp_path, script, system="traced", command=("train.py",), on_gpu=False):
    """On exit, it checks that the run has left no trace."""
    if system == "traced" and not can_trace():
        pytest.skip("needs ptrace")
    work, temporary = tmp_path / "work", tmp_path / "a name that leaves no room for a socket's"
    for file in [*(work / name for name in OLD), temporary / "earlier"]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("old")
    (work / "link").symlink_to("best.pt")
    (work / "train.py").write_text(textwrap.dedent(script))
    before = snapshot(work)
    variables = os.environ | {"TMPDIR": str(temporary), "HF_HUB_CACHE": str(tmp_path / "hub")}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    if not on_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    with subprocess.Popen(
        [sys.executable, "-m", "explorer", "--json", *command],
        cwd=work,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: without(SYSTEMS[system]),
    ) as process:
        try:
            yield process
        finally:
            process.kill()
    deadline = time.monotonic() + 60
    while (left := processes_in(work)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left
    assert snapshot(work) == before
    assert not list(temporary.glob("explorer-*")) and not (tmp_path / "hub").exists()
    assert not [link for link in Path("/tmp").glob("explorer-*") if link.resolve().parent == temporary]


def processes_in(folder):
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]


def run(*args, **options):
    with running(*args, **options) as process:
        out, errors = process.communicate(timeout=300)
    return process.returncode, out and json.loads(out), errors


@pytest.mark.parametrize("system", ["traced", *(pytest.param(s, marks=pytest.mark.slow) for s in ("landlock", "bare"))])
@pytest.mark.lengthy
def test_a_script_reads_back_all_that_it_wrote_and_none_of_it_stays(system, tmp_path):
    script = MODEL + IN_PYTHON + (NATIVE if system == "traced" else "") + LOOP.format(workers=1)
    status, report, errors = run(tmp_path, script, system)
    assert status == 0, errors
    assert report["stopped"] and "exit handler" not in errors and report["new_files"] == []
    if system == "traced":
        assert {*HELD_IN_PYTHON, "native.bin", "made/deep/native.bin"} <= set(report["held_back"])
    else:
        assert report["held_back"] == HELD_IN_PYTHON


ON_GPU = """\
import torch, triton, triton.language as tl

@triton.jit
def fill(pointer):
    tl.store(pointer, 2.0)

rows = torch.ones(99, 4, device="cuda")
fill[(1,)](rows)
assert rows[0, 0] == 2 and torch.special.i0e(rows).isfinite().all()  # this one is compiled by NVRTC
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for x in torch.utils.data.DataLoader(rows.cpu(), 2, num_workers=1, pin_memory=True):
    model(x.cuda()).tanh().sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "best.pt")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("system", ["traced", "landlock"])
def test_a_script_compiles_kernels_and_trains_on_a_gpu(system, tmp_path):
    status, report, errors = run(tmp_path, ON_GPU, system, on_gpu=True)
    assert status == 0, errors
    assert report["recorded"] == "one pass of the training loop at train.py:12"
    assert "best.pt" in report["held_back"] and report["notes"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "message"),
    [("os.system('echo new > best.pt')", "It runs `echo new > best.pt`"), ("io.FileIO('best.pt', 'w')", "best.pt by")],
)
def test_it_stops_before_a_write_that_cannot_be_held_back(write, message, tmp_path):
    status, _, errors = run(tmp_path, f"import io, os\ntry: {write}\nfinally: print('went on')", "bare")
    assert status == 2 and "Stopped train.py before a write" in errors and message in errors
    assert "went on" not in errors


@pytest.mark.slow
@pytest.mark.skipif(not backstop.has_landlock(), reason="needs Landlock")
def test_the_system_refuses_native_writes_that_cannot_be_redirected(tmp_path):
    status, _, _ = run(
        tmp_path, "import ctypes\nraise SystemExit(8 + ctypes.CDLL(None).unlink(b'best.pt'))", "landlock"
    )
    assert status == 7


@pytest.mark.slow
@pytest.mark.parametrize("system", ["traced", "bare"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_command_ends_all_of_the_script_and_runs_no_handler(number, system, tmp_path):
    script = """\
    import signal, subprocess, sys, time
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: print("a handler ran", flush=True))
    open("best.pt", "w").close()
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("ready", flush=True)
    child.wait()
    print("it went on", flush=True)
    """
    with running(tmp_path, script, system) as process:
        assert "ready\n" in iter(process.stderr.readline, "")
        process.send_signal(number)
        assert process.communicate(timeout=120) == ("", "")
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)


@pytest.mark.slow
@pytest.mark.parametrize(("end", "status"), [("os._exit(3)", 3), ("os.abort()", 134), ("1 / 0", 1), ("pass", 2)])
def test_a_script_that_ends_by_itself_leaves_nothing_either(end, status, tmp_path):
    found, _, errors = run(tmp_path, f"import os\nos.remove('best.pt')\n{end}")
    assert found == status and "Held back its writes to best.pt." in errors


RANKS = """\
import os, torch, torch.distributed as dist

def train(rank, address):
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if rank == 0:
        torch.save(model.state_dict(), "best.pt")
    dist.barrier()
    model.load_state_dict(torch.load("best.pt"))
    while True:
        model(torch.ones(2, 4)).sum().backward()
        dist.all_reduce(model.weight.grad)
        optimizer.step()

if __name__ == "__main__":
    {start}
"""
IN_FILE = "('file://' + __import__('tempfile').mktemp(),)"


@pytest.mark.slow
@pytest.mark.parametrize("system", ["traced", "bare"])
@pytest.mark.parametrize(
    ("start", "launcher"),
    [
        (f"torch.multiprocessing.spawn(train, {IN_FILE}, 2)", []),
        (f"torch.multiprocessing.start_processes(train, {IN_FILE}, 2, start_method='fork')", []),
        ("train(int(os.environ['RANK']), 'env://')", ["torchrun", "--standalone", "--nproc-per-node=2"]),
    ],
    ids=["spawn", "fork", "torchrun"],
)
def test_a_step_in_other_processes_is_found_and_stopped(start, launcher, system, tmp_path):
    status, report, errors = run(tmp_path, RANKS.format(start=start), system, [*launcher, "train.py"])
    assert status == 0, errors
    assert report["recorded"] == "one pass of the training loop at train.py:11" and report["held_back"] == ["best.pt"]


@pytest.mark.slow
def test_the_model_of_a_process_that_ends_first_is_recorded(tmp_path):
    script = """\
    import torch
    def predict(_):
        torch.nn.Linear(4, 4)(torch.ones(2, 4))
    if __name__ == "__main__":
        torch.multiprocessing.spawn(predict)
    """
    status, report, errors = run(tmp_path, script)
    assert status == 0, errors
    assert (report["stopped"], report["recorded"]) == (False, "one call of Linear")


@pytest.mark.slow
@pytest.mark.parametrize("system", ["traced", "bare"])
def test_a_trainer_saves_and_rotates_its_checkpoints(system, tmp_path):
    pytest.importorskip("accelerate")
    script = """\
    import os, torch, transformers as t
    t.GPT2LMHeadModel(t.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).save_pretrained(".")
    model = t.GPT2LMHeadModel.from_pretrained(".")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (400, 8))]
    os.rename("out/step-1", "out/checkpoint-0")
    settings = t.TrainingArguments("out", save_steps=1, save_total_limit=1, report_to=[])
    t.Trainer(model, settings, train_dataset=rows).train()
    """
    status, report, errors = run(tmp_path, script, system)
    assert status == 0, errors
    assert {"model.safetensors", "out/checkpoint-2/model.safetensors", "out/step-1/best.pt"} <= set(report["held_back"])
