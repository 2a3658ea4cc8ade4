"""Made-up weights reach no file, and a block that saves none loses nothing."""

import contextlib
import gzip
import json
import logging
import os
import pickle
import shutil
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


def test_a_block_that_saves_no_weights_leaves_what_it_would_have(tmp_path_factory):
    shutil.copytree(".", expected := tmp_path_factory.mktemp("expected") / "all")
    with contextlib.chdir(expected):
        tidy(numpy.ones(4, "float32"))
    with explorer.dry_run("H100"):
        tidy(nn.Linear(4, 4).cuda()(torch.ones(4, device="cuda")).detach().cpu().numpy())
    assert files() == files(expected)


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
