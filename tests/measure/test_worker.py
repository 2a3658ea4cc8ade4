import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import loky
import psutil
import pytest
import torch
from torch import nn

import explorer
from explorer import ExplorerError, ExplorerWarning, Rules
from explorer.execute.kernel import Executor
from explorer.measure import benchmark, jobs
from explorer.measure.jobs import Cancelled, benchmark_job, sweep_job


def chain(x):
    return (x * 2).sin() + 1


@pytest.fixture
def plan():
    return explorer.capture(chain, torch.randn(8)).partition()


def start_benchmark(plan, **options):
    return benchmark_job(plan.grouping, **options).start()


def worker_id():
    return jobs._worker._process.pid


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hang(*_):
    time.sleep(600)


def test_a_toggle_reuses_the_worker_the_capture_and_the_kernels():
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

        def forward(self, x):
            return self.norm(self.linear(x)).tanh()

    model = Local()
    program = explorer.capture(model, torch.randn(8, 4), backward=True)
    program.partition().benchmark(executor="aten")
    first, steps = worker_id(), []
    timings = program.partition(Rules(ops="nvprims")).benchmark(
        executor="aten", progress=lambda *step: steps.append(step[2])
    )
    assert timings.fused.agreement.verdict == "match" and worker_id() == first
    assert not any(step.startswith(("Compiling", "Capturing")) for step in steps)
    assert model.norm.num_batches_tracked == 0 and model.linear.weight.grad is None


def test_aliasing_strides_and_settings_arrive():
    def fn(a, b):
        assert a.stride() == (1, 6) and torch.get_float32_matmul_precision() == "high"
        a.add_(1)
        return chain(b) + torch.ones(1)

    base = torch.randn(4, 6)
    before = base.clone()
    torch.set_float32_matmul_precision("high")
    torch.set_default_dtype(torch.float64)
    try:
        timings = explorer.capture(fn, base.t(), base[1]).partition().benchmark(executor="aten")
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    assert timings.fused.agreement.verdict == "match" and timings.hardware.name.endswith("1 thread")
    assert torch.equal(base, before)


def test_a_module_that_was_edited_after_import_is_sent_as_it_is_here(tmp_path, monkeypatch):
    (tmp_path / "edited_module.py").write_text("def f(x):\n    return x.sin().cos()\n")
    monkeypatch.syspath_prepend(tmp_path)
    from edited_module import f

    plan = explorer.capture(f, torch.randn(4)).partition()
    (tmp_path / "edited_module.py").write_text("def f(x):\n    return x.exp().log().abs()\n")
    assert plan.benchmark(executor="aten").fused.partitions[0].ops == ("sin", "cos")


def test_what_cannot_be_pickled_points_to_in_process():
    model = nn.Sequential(nn.GELU())
    model.lock = threading.Lock()
    plan = explorer.capture(model, torch.randn(4)).partition()
    with pytest.raises(ExplorerError, match="in_process=True") as caught:
        plan.benchmark(executor="aten")
    assert caught.value.argument == "in_process" and "in_process" not in caught.value.cause
    assert plan.benchmark(executor="aten", in_process=True).fused.agreement.verdict == "match"


def test_warnings_and_errors_come_back(plan):
    failing = Executor("failing", lambda *_: 1 / 0)
    with pytest.warns(ExplorerWarning, match="runs eagerly"):
        assert plan.benchmark(executor=failing).fused.fallbacks
    first = worker_id()
    with pytest.raises(ExplorerError, match="nvfuser executor cannot run"):
        plan.benchmark(executor="nvfuser")
    assert worker_id() == first


@pytest.mark.lengthy
def test_a_crash_names_the_partition_and_the_next_run_works(plan):
    with pytest.raises(ExplorerError, match=r"SIGKILL.* while compiling forward P0"):
        plan.benchmark(executor=Executor("dying", lambda *_: os.kill(os.getpid(), signal.SIGKILL)))
    assert plan.benchmark(executor="aten").fused.agreement.verdict == "match"


def test_cancel_kills_the_worker(plan):
    compiling = threading.Event()
    job = start_benchmark(
        plan, executor=Executor("slow", hang), progress=lambda *step: "Compiling" in step[2] and compiling.set()
    )
    assert compiling.wait(120) and not job.done()
    running, queued = worker_id(), start_benchmark(plan)
    queued.cancel()
    assert queued.done() and not job.done()
    job.cancel()
    with pytest.raises(Cancelled):
        job.result()
    assert is_gone(running)


@pytest.mark.lengthy
def test_an_interrupt_kills_the_worker(plan, request):
    # A shell starts background jobs with interrupts ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    running = []

    def interrupt(done, total, text):
        if "Compiling" in text:
            running.append(worker_id())
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        plan.benchmark(executor=Executor("slow", hang), progress=interrupt)
    assert is_gone(*running)


@pytest.mark.lengthy
@pytest.mark.parametrize("in_process", [False, True])
def test_a_run_has_the_thread_count_of_when_it_was_asked_for(plan, in_process):
    with ThreadPoolExecutor(1) as button:  # a widget's callbacks can have a thread of their own
        button.submit(torch.get_num_threads).result()
        started = []
        for count in (1, 2, 1):
            torch.set_num_threads(count)
            started.append(button.submit(start_benchmark, plan, executor="aten", in_process=in_process).result())
    assert [job.result().hardware.name.rpartition(", ")[2] for job in started] == ["1 thread", "2 threads", "1 thread"]


@pytest.mark.lengthy
def test_advice_comes_back_from_the_worker_apart_from_its_cause():
    plan = explorer.capture(lambda x: chain(x.view(2, 3)), torch.randn(6)).partition()
    with pytest.raises(ExplorerError, match="lambda n") as caught:
        plan.sweep(executor="aten")
    assert caught.value.argument == "inputs" and caught.value.cause.endswith("leading dimension.")


def test_cancel_stops_a_sweep_in_this_process_in_the_middle_of_a_step(plan, monkeypatch):
    monkeypatch.setattr(benchmark, "REPEAT_SECONDS", 0)
    steps = []

    def cancel_while_timing(done, total, text):
        steps.append(text)
        if steps.count("Measuring wall time at size 2") == 8:
            job.cancel()

    job = sweep_job(plan.grouping, sizes=[2, 4], executor="aten", in_process=True, progress=cancel_while_timing)
    with pytest.raises(Cancelled):
        job.start().result()
    assert steps[-8:] == ["Measuring wall time at size 2"] * 8


@pytest.mark.lengthy
def test_an_interrupt_of_the_process_group_stops_a_sweep_that_no_cell_waits_for(plan):
    def interrupt(done, total, text):
        if "Compiling" in text:
            os.kill(worker_id(), signal.SIGINT)

    job = sweep_job(plan.grouping, sizes=[2, 4], executor=Executor("slow", hang), progress=interrupt)
    with pytest.raises(Cancelled, match="interrupted"):
        job.start().result()


INTERRUPTS_ITSELF = """
import os, signal, sys

def interrupt(event, details):
    if event == "import" and details[0] == os.environ["AT_IMPORT_OF"]:
        os.kill(os.getpid(), signal.SIGINT)

sys.addaudithook(interrupt)
"""

STARTS_WORKERS = """
import signal, sys, threading, explorer
from explorer.measure.worker import Worker

signal.signal(signal.SIGINT, signal.default_int_handler)
for module in sys.argv[2:]:
    worker = Worker({"PYTHONPATH": sys.argv[1], "AT_IMPORT_OF": module})
    try:
        print(worker.call(callable, progress=lambda *_: None, notices=[], cancelled=threading.Event()))
    except explorer.ExplorerError as error:
        print(error)
print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""


@pytest.mark.lengthy
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no signal masks")
def test_an_interrupt_of_a_worker_that_is_still_starting_is_no_crash(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(INTERRUPTS_ITSELF)
    # In a new process, because the first worker of one also starts the resource trackers.
    command = [sys.executable, "-c", STARTS_WORKERS, tmp_path, "torch", "loky", "nothing"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["The run was interrupted.", "The run was interrupted.", "True", "set()"]
    assert "Traceback" not in done.stderr


LOSES_ITS_WORKER = """
import gc, os, signal, time, torch, explorer
from explorer.measure.worker import Worker

start = Worker._start

def start_and_die(worker):
    start(worker)
    os.kill(worker._process.pid, signal.SIGKILL)
    worker._process.join()

Worker._start = start_and_die
try:
    explorer.capture(torch.sin, torch.randn(4)).partition().benchmark(executor="aten")
except explorer.ExplorerError as error:
    print(error)
    error.cycle = error  # as a widget's job and its error are
time.sleep(0.5)  # for the job's thread to let go of it
gc.collect()
"""


@pytest.mark.lengthy
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_a_worker_that_dies_before_its_call_is_sent_does_not_take_this_process_along():
    done = subprocess.run([sys.executable, "-c", LOSES_ITS_WORKER], capture_output=True, text=True)
    assert done.returncode == 0 and "BytesIO" not in done.stderr, done.stderr
    assert "SIGKILL" in done.stdout and "while starting the worker process" in done.stdout


SCRIPT = """
import ctypes, os, threading, torch, explorer
from explorer.execute.kernel import Executor

class Scale:
    def __init__(self): self.by = torch.randn(4)

scale = Scale()

def hold_the_gil(*_):
    print(os.getpid(), flush=True)
    ctypes.PyDLL(None).sleep(600)

plan = explorer.capture(lambda x: (x * scale.by).sin(), torch.randn(4)).partition()
thread = threading.Thread(target=lambda: print(plan.benchmark(executor="aten").fused.agreement.verdict, flush=True))
thread.start()
thread.join()
plan.benchmark(executor=Executor("stuck", hold_the_gil))
"""


@pytest.mark.lengthy
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can kill a child with its parent")
def test_a_script_needs_no_guard_and_its_worker_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as parent:
        try:
            verdict, pid = parent.stdout.readline(), int(parent.stdout.readline())
        finally:
            parent.kill()
    assert verdict == "match\n"
    deadline = time.monotonic() + 30
    while not is_gone(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert is_gone(pid)


@pytest.mark.gpu
def test_a_cuda_fault_is_survived_and_memory_is_given_back():
    def fault(recipe, inputs, options):
        inputs[0][torch.tensor([10**9], device="cuda")].sum().item()

    plan = explorer.capture(chain, torch.randn(1 << 26, device="cuda")).partition()
    with pytest.raises(ExplorerError, match="forward P0"):
        plan.benchmark(executor=Executor("faulting", fault))
    for _ in range(2):
        assert plan.benchmark().fused.kernel_count == 1
    ask = loky.wrap_non_picklable_objects(lambda _progress: torch.cuda.memory_reserved())
    assert jobs._worker.call(ask, progress=print, notices=[], cancelled=threading.Event()) < 1 << 26
