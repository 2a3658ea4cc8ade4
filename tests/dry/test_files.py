"""Made-up tensors reach no file, a stand-in replaces none, and a block that reads neither loses nothing."""

import contextlib
import gzip
import importlib
import json
import logging
import os
import pickle
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import explorer


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run/last").mkdir(parents=True)
    for name in ("run/last/model.npy", "run/last/config.json", "notes.txt"):
        Path(name).write_text(f"the real {name}")


def files(folder="."):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def pickled(model, path):
    with open(path, "wb") as file:
        pickle.dump(model, file)


def in_a_thread(model, path):
    (thread := threading.Thread(target=torch.save, args=(model.state_dict(), path))).start()
    thread.join()


def renamed(model, path):
    torch.save(model.state_dict(), "partial")
    os.replace("partial", path)


SAVES = {
    "torch": lambda model, path: torch.save(model.state_dict(), path),
    "torch, from the host": lambda model, path: torch.save(model.cpu().state_dict(), path),
    "safetensors": lambda model, path: pytest.importorskip("safetensors.torch").save_file(model.state_dict(), path),
    "pickle": pickled,
    "numpy": lambda model, path: numpy.save(path, model.weight.data.half().cpu().numpy()),
    "text": lambda model, path: numpy.savetxt(path, model.weight.detach().cpu().numpy()),
    "thread": in_a_thread,
    "renamed": renamed,
}


QUICK = ("torch", "pickle", "numpy")


@pytest.mark.parametrize("how", [pytest.param(how, marks=[] if how in QUICK else pytest.mark.slow) for how in SAVES])
def test_a_save_changes_no_file(how):
    before = files()
    with pytest.warns(explorer.ExplorerWarning, match="held back.*run/last/model.npy"), explorer.dry_run("H100"):
        Path("run/last/config.json").write_text("{}")
        SAVES[how](nn.Linear(4, 4).cuda(), "run/last/model.npy")
        os.makedirs("run/next")
        SAVES[how](nn.Linear(4, 4).cuda(), "run/next/model.npy")
        shutil.rmtree("run/last")
        assert os.listdir("run") == ["next"]
    assert files() == before


def test_logs_and_our_own_files_outlast_a_save_and_an_error():
    with pytest.warns(explorer.ExplorerWarning), contextlib.suppress(KeyError), explorer.dry_run("H100"):
        model = nn.Linear(4, 4).cuda()
        os.mkdir("out")
        explorer.capture(model, torch.ones(4, device="cuda")).partition().save_json("out/plan.json")
        with open("notes.txt", "a") as log:
            log.write(", and more")
        torch.save(model, "out/model.pt")
        Path("losses.csv").write_text("1")
        torch.hub.download_url_to_file(Path("notes.txt").absolute().as_uri(), "download", progress=False)
        raise KeyError
    assert os.listdir("out") == ["plan.json"] and json.loads(Path("out/plan.json").read_text())
    assert Path("notes.txt").read_text() == Path("download").read_text() == "the real notes.txt, and more"
    assert Path("losses.csv").read_text() == "1"


@pytest.mark.parametrize("name", ["model.pt", "model.pkl"])
def test_a_save_that_fails_empties_no_checkpoint(name):
    pickled([1], name)
    before = files()
    with (
        pytest.warns(explorer.ExplorerWarning, match=name),
        pytest.raises(TypeError, match="lock"),
        explorer.dry_run("H100"),
    ):
        Path("results.json").write_text("{}")
        pickled([threading.Lock(), nn.Linear(4, 4).cuda()], name)
    assert files() == before | {"results.json": b"{}"}


def tidy(results):
    os.rename("notes.txt", "notes.old")
    Path("notes.txt").write_text("new")
    os.rename("run/last", "run/best")
    os.makedirs("run/last/deep")
    Path("run/last/deep/a").write_text("a")
    Path("run/best/config.json").write_text("changed")
    os.rename("run/best/model.npy", "run/last/model.npy")
    os.makedirs("new/gone")
    numpy.save("new/results.npy", results)
    shutil.copytree("run", "new/gone/copy")
    shutil.rmtree("new/gone")
    os.rename("new", "newer")
    os.symlink("newer", "latest")
    with tempfile.TemporaryDirectory(dir="."), tempfile.NamedTemporaryFile(dir=".") as file:
        file.write(b"gone")


def test_a_block_that_reads_only_true_values_leaves_what_it_would_have(tmp_path_factory):
    shutil.copytree(".", expected := tmp_path_factory.mktemp("expected") / "all")
    with contextlib.chdir(expected):
        tidy(numpy.arange(4))
    with explorer.dry_run("H100"):
        nn.Linear(4, 4).cuda()(torch.ones(4, device="cuda"))
        tidy(torch.arange(4, device="cuda").cpu().numpy())
    assert files() == files(expected)


def result():
    return nn.Linear(4, 16).cuda()(torch.ones(2, 4, device="cuda")).detach()


def into_host(tensor):
    return torch.empty(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("path", ["run/last/model.npy", "cache.npy"])
@pytest.mark.parametrize(
    "save",
    [
        lambda path: numpy.save(path, result().cpu().numpy()),
        lambda path: numpy.save(path, result().argmax(-1).tolist()),
        lambda path: numpy.savetxt(path, result().cpu().numpy()),
        lambda path: torch.save(into_host(result()), path),
    ],
)
def test_a_made_up_result_reaches_no_file(save, path):
    before = files()
    with pytest.warns(explorer.ExplorerWarning, match=f"made up.*{path}"), explorer.dry_run("H100"):
        save(path)
    assert files() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda loss: Path("run/last/config.json").write_text(json.dumps({"loss": loss.item()})),
        lambda loss: Path("notes.txt").write_text(f"{loss:.3f}"),
        lambda loss: os.remove("notes.txt") if loss > 0 else None,
        lambda loss: shutil.move("run/last", "run/worse") if loss.cpu() > 0 else None,
    ],
)
def test_a_stand_in_replaces_and_deletes_nothing(change):
    before = files()
    with pytest.warns(explorer.ExplorerWarning, match="made-up values.*held back"), explorer.dry_run("H100"):
        change(result().mean())
        Path("new.json").write_text("{}")
    assert files() == before | {"new.json": b"{}"}


def test_a_modules_bytecode_is_no_file_of_the_users(tmp_path_factory, monkeypatch):
    Path("imported_late.py").touch()
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", str(prefix := tmp_path_factory.mktemp("bytecode")))
    with pytest.warns(explorer.ExplorerWarning, match="held back: model.pt.$"), explorer.dry_run("H100"):
        importlib.import_module("imported_late")
        torch.save(nn.Linear(4, 4).cuda(), "model.pt")
    assert list(prefix.rglob("imported_late.*.pyc"))


def test_a_log_that_stays_open_goes_on():
    with explorer.dry_run("H100"):
        handler = logging.FileHandler("train.log", "w")
        handler.emit(logging.makeLogRecord({"msg": "inside"}))
        nn.Linear(4, 4).cuda().cpu()
    handler.emit(logging.makeLogRecord({"msg": "after"}))
    handler.close()
    assert Path("train.log").read_text() == "inside\nafter\n"


def test_host_copies_of_weights_have_no_values_afterwards():
    with explorer.dry_run("H100"):
        model, real = nn.Linear(4, 4).cuda(), torch.ones(4)
        best = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        model.cpu()
    assert best["weight"].is_meta and model.weight.is_meta and not real.is_meta


@pytest.mark.parametrize(
    "save",
    [
        numpy.save,
        numpy.savetxt,
        lambda path, array: numpy.savez(path, weight=array.T * 2),
        lambda path, array: array.astype("float16").tofile(path),
        lambda path, array: Path(path).write_bytes(pickle.dumps({"weight": array})),
    ],
)
def test_a_numpy_copy_of_weights_cannot_be_saved_afterwards(save):
    before = files()
    with explorer.dry_run("H100"):
        weight = nn.Linear(4, 4).cuda().weight.detach().cpu().numpy()
        assert isinstance(weight.mean(), numpy.float32) and numpy.stack([weight] * 2).shape == (2, 4, 4)
    with pytest.raises(explorer.ExplorerError, match="never computed"):
        save("run/last/model.npy", weight)
    assert files() == before


def test_a_large_checkpoint_takes_no_room_and_loads_again():
    safetensors = pytest.importorskip("safetensors.torch")
    with pytest.warns(explorer.ExplorerWarning), explorer.dry_run("H100"):
        model = nn.Linear(2**15, 2**14, device="cuda")
        state = model.state_dict() | {"step": torch.tensor([7], dtype=torch.uint8)}
        for saved in (state, {name: tensor.cpu() for name, tensor in state.items()}):
            torch.save(saved, "a.pt")
            safetensors.save_file(saved, "a.safetensors")
            assert os.stat("a.pt").st_blocks + os.stat("a.safetensors").st_blocks < 1000
            for loaded in (torch.load("a.pt", map_location="cpu"), safetensors.load_file("a.safetensors")):
                assert loaded.pop("step").item() == 7
                assert not model.load_state_dict(loaded).missing_keys


def test_a_closed_compressed_file_does_not_cost_the_block_its_writes(tmp_path):
    with gzip.open(tmp_path / "earlier.gz", "wt") as closed:
        closed.write("kept")
    with explorer.dry_run("H100"):
        (tmp_path / "result.json").write_text("{}")
    assert closed.closed and (tmp_path / "result.json").read_text() == "{}"
