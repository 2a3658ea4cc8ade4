"""A benchmark repeats a step many times. The user's files and generators must not show it."""

import csv
import ctypes
import functools
import gzip
import io
import itertools
import logging
import os
import queue
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from os import replace
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from folders import snapshot

import explorer
from explorer import ExplorerError
from explorer.measure import jobs
from explorer.measure.files_held import files_held
from explorer.scratch import backstop

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo does not know")

X = torch.ones(4)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recorded(effect, *args):
    """The plan of a step that calls `effect(*args)` between two ops."""

    def step(x, *args):
        y = x.sin()
        effect(*args)
        return y.cos()

    return explorer.record(step, X, *args).partition()


@torch.compiler.disable
def saves_everything():
    torch.save(X, "last.pt")
    safetensors.torch.save_file({"x": X}, "model.safetensors")
    numpy.save("partial.npy", X.numpy())
    replace("partial.npy", "best.npy")
    with open("log.txt", "a") as log:
        log.write("row\n")
    shutil.rmtree("old", ignore_errors=True)
    os.makedirs("old/new")
    Path("old/new/state").write_text("state")
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"0")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.save, X, "later.pt").result()
    saver = threading.Thread(target=Path("later.txt").write_text, args=("later",))
    saver.start()
    saver.join()
    assert torch.equal(torch.load("last.pt"), X) and os.listdir("old") == ["new"]


@pytest.mark.parametrize("in_process", [True, False])
@pytest.mark.lengthy
def test_a_step_that_saves_is_timed_and_changes_no_file(in_process, tmp_path):
    plan = recorded(lambda: saves_everything())
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.write_text("a week of training")
    before, functions = snapshot(tmp_path), (open, os.replace, replace, torch.save, threading.Thread.start)
    timings = plan.benchmark(executor="aten", in_process=in_process)
    assert timings.fused.agreement.verdict == "match"
    assert snapshot(tmp_path) == before
    assert list(map(id, (open, os.replace, replace, torch.save, threading.Thread.start))) == list(map(id, functions))


def test_a_compilers_own_writes_are_not_held(tmp_path):
    from torch._inductor.codecache import write_atomic

    with files_held():
        write_atomic(str(tmp_path / "kernel.cpp"), "compiled")
        Path("last.pt").write_text("held")
    assert os.listdir() == ["kernel.cpp"]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("in_process", [True, False])
def test_the_compilers_work_while_the_steps_writes_are_held(device, in_process, tmp_path):
    noise, scale = torch.Generator(device).manual_seed(1), random.random()  # so that no cache has the kernel

    def step(x):
        y = (x.sin() + 1).softmax(-1)
        torch.save(torch.randn(2, device=device, generator=noise), "last.pt")
        return y.cos() * scale

    plan = explorer.record(step, torch.randn(64, 128, device=device)).partition()
    executor = "nvfuser" if device == "cuda" else "inductor"
    before = snapshot(tmp_path), noise.get_state().tolist()
    timings = plan.benchmark(torch_compile=True, executor=executor, in_process=in_process)
    assert [row.agreement.verdict for row in timings.rows[1:]] == ["match", "match"]
    assert not timings.fused.fallbacks
    assert (snapshot(tmp_path), noise.get_state().tolist()) == before


def test_sweeps_and_rankings_change_no_file(tmp_path):
    def inputs(rows):
        torch.save(rows, "last.pt")
        return torch.ones(rows)

    plan, program = explorer.capture(lambda x: x.sin().cos(), X).partition(), recorded(lambda: inputs(1)).program
    Path("last.pt").write_text("a week of training")
    before = snapshot(tmp_path)
    assert plan.sweep(inputs, sizes=[2, 8], executor="aten", in_process=True).sizes == [2, 8]
    assert program.rank(executor="aten", in_process=True).is_ranking
    assert snapshot(tmp_path) == before


def test_open_files_get_only_what_other_threads_and_progress_write():
    logger, handler = logging.Logger("steps"), logging.FileHandler("steps.log")
    logger.addHandler(handler)
    with open("log.csv", "w", newline="") as log, open("raw", "wb") as raw:
        rows, calls = csv.writer(log), itertools.count().__next__

        def writes():
            print("printed", file=log)
            rows.writerow(["row"])
            raw.seek(0)
            raw.write(b"first")
            raw.flush()
            os.write(raw.fileno(), b"!")
            logger.warning("logged")

        def progress(*_):
            other = threading.Thread(target=print, args=("other",), kwargs={"file": log})
            other.start()
            other.join()
            Path("progress").write_text(str(calls() + 1))

        plan = recorded(writes)
        raw.write(b"second")
        plan.benchmark(executor="aten", in_process=True, progress=progress)
        print("after", file=log)
    logger.warning("after")
    handler.close()
    others = ["other"] * int(Path("progress").read_text())
    assert Path("log.csv").read_text().split() == ["printed", "row", *others, "after"]
    assert Path("raw").read_bytes() == b"first!second"
    assert Path("steps.log").read_text().split() == ["logged", "after"]


def test_a_compressed_log_that_the_step_writes_and_closes_stays_whole(monkeypatch):
    with gzip.open("log.gz", "wt") as log:

        def writes():
            print("row", file=log, flush=True)
            if "IS_LAST_STEP" in os.environ:
                log.close()

        plan = recorded(torch.compiler.disable(writes))
        monkeypatch.setenv("IS_LAST_STEP", "1")
        plan.benchmark(executor="aten", in_process=True)
        print("after", file=log)
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"row\nafter\n"


def inserts():
    database = sqlite3.connect("runs.db")
    database.execute("create table losses (loss)")
    return lambda: (database.execute("insert into losses values (1)"), database.commit())


def hands_over():
    tasks = queue.Queue()
    return lambda: tasks.put("save")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lambda: os.system("echo row >> log"), "It runs `echo row >> log`"),
        (lambda: lambda: subprocess.run(["touch", "log"]), "It runs `touch log`"),
        (lambda: lambda: io.FileIO("log", "w").close(), "log by a call of open"),
        (lambda: lambda touch=os.utime: touch("."), "by a call of os.utime"),
        (inserts, "not authorized"),
        (hands_over, "uses a queue"),
    ],
)
def test_a_write_that_cannot_be_held_back_is_refused(make, message, tmp_path):
    plan = recorded(make())
    before = snapshot(tmp_path)
    with pytest.raises(ExplorerError, match=message):
        plan.benchmark(executor="aten", in_process=True)
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(not backstop.has_landlock(), reason="needs Landlock")
def test_the_system_stops_native_code_in_the_worker():
    plan = recorded(lambda: ctypes.CDLL(None).unlink(b"best.pt"))
    Path("best.pt").write_text("a week of training")
    plan.benchmark(executor="aten")
    assert Path("best.pt").read_text() == "a week of training"


@pytest.mark.slow
def test_a_worker_whose_folder_was_cleared_away_is_replaced():
    plan = explorer.capture(lambda x: x.sin().cos(), X).partition()
    plan.benchmark(executor="aten")
    shutil.rmtree(jobs._workers_folder().name)
    assert plan.benchmark(executor="aten").fused.agreement.verdict == "match"


def test_a_module_that_the_worker_imports_does_not_empty_its_log(monkeypatch, tmp_path):
    Path("keeps_a_log.py").write_text("open('train.log', 'w').close()\ndef f(x): return x.sin().cos()\n")
    monkeypatch.syspath_prepend(tmp_path)
    plan = explorer.capture(__import__("keeps_a_log").f, X).partition()
    Path("train.log").write_text("a week of losses")
    plan.benchmark(executor="aten")
    del sys.modules["keeps_a_log"]
    assert Path("train.log").read_text() == "a week of losses"


def test_random_generators_and_read_files_are_where_they_were():
    class Dice(random.Random):
        pass

    Path("data").write_text("a\nb\nc\n")
    noise, order, dice = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2), Dice(3)
    draw, legacy, bits = numpy.random.default_rng(4).random, numpy.random.RandomState(5), numpy.random.PCG64(6)
    loader = torch.utils.data.DataLoader(range(8), shuffle=True, generator=order)
    with open("data") as data:
        line = data.readline

        def draws():
            torch.randn(2, generator=noise), next(iter(loader)), dice.random(), draw(), legacy.rand(), bits.random_raw()
            assert line()

        def states():
            numpys = draw.__self__.bit_generator.state, legacy.get_state()[2], bits.state
            return noise.get_state().tolist(), order.get_state().tolist(), dice.getstate(), numpys, data.tell()

        plan = recorded(draws)
        before = states()
        plan.benchmark(executor="aten", in_process=True)
        assert states() == before


def test_noise_from_the_steps_own_generator_is_the_same_on_both_sides():
    noise = torch.Generator().manual_seed(1)
    plan = explorer.record(lambda x: (x + torch.randn(4, generator=noise)).sin().cos(), X).partition()
    agreement = plan.benchmark(executor="aten", in_process=True).fused.agreement
    assert (agreement.verdict, agreement.error) == ("match", 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda items: (next, items),
        lambda items: (lambda: next(items),),
        lambda items: (lambda take=items.__next__: take(),),
        lambda items: (lambda take: take(), functools.partial(next, items)),
        lambda items: (lambda pair=(0, items): next(pair[1]),),
    ],
    ids=["argument", "closure", "method", "partial", "tuple"],
)
@pytest.mark.lengthy
def test_a_step_that_takes_from_an_iterator_is_refused_before_it_does(make):
    items = (number for number in range(9))
    effect, *args = make(items)
    plan = recorded(lambda *args: effect(*args), *args)
    with pytest.raises(ExplorerError, match="takes an item from an iterator"):
        plan.benchmark(executor="aten", in_process=True)
    assert next(items) == 1
