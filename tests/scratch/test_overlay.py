import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from folders import snapshot

from explorer.scratch import programs
from explorer.scratch.overlay import CannotHold, Overlay

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="makes symbolic links")

CHANGES = Path(__file__).with_name("random_changes.py")


def changed_at_random(folder, how, seeds):
    """What the program saw, and whether the folder is as it was. No system protection is on."""
    for seed in seeds:
        runpy.run_path(CHANGES)["fill"](folder / f"{how}/{seed}/deep/down")
    before = snapshot(folder / how)
    command = [sys.executable, CHANGES, how, folder / f"scratch of {how}"]
    done = subprocess.run(command, cwd=folder / how, capture_output=True, text=True)
    if done.stderr == "cannot trace\n":
        pytest.skip("needs ptrace")
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), snapshot(folder / how) == before


@pytest.mark.parametrize("how", ["traced", "python"])
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.slow)], ids=["few", "many"])
def test_a_program_sees_what_it_would_have_and_changes_nothing(how, seeds, tmp_path):
    expected, is_unchanged = changed_at_random(tmp_path, "real", seeds)
    assert not is_unchanged
    seen, is_unchanged = changed_at_random(tmp_path, how, seeds)
    assert is_unchanged
    for ours, real in zip(seen, expected, strict=True):
        assert ours == real


def write(overlay, path, flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
    Path(overlay.opening(overlay.find(str(path), ""), flags)).write_text("new")


def test_only_finished_new_downloads_stay(tmp_path):
    model = tmp_path / "hub/models--gpt2"
    model.mkdir(parents=True)
    (model / "main").write_text("old")
    overlay = Overlay(str(tmp_path / "scratch"), str(tmp_path / "hub"))
    os.mkdir(overlay.creating(overlay.find(str(model / "blobs"), "")))
    os.mkdir(overlay.creating(overlay.find(str(model / "empty"), "")))
    for name in ("main", "blobs/1.incomplete", "blobs/2.incomplete", "../best.pt"):
        write(overlay, model / name)
    overlay.rename(overlay.find("blobs/1.incomplete", str(model)), overlay.find("blobs/1", str(model)))
    assert overlay.finish_downloads() == [str(model / "blobs/1")]
    assert overlay.held_back() == [str(tmp_path / "hub/best.pt"), str(model / "main")]
    left = {str(path.relative_to(model)) for path in (tmp_path / "hub").glob("*/**/*")}
    assert left == {"main", "blobs", "blobs/1"} and (model / "main").read_text() == "old"


def test_a_file_too_large_to_copy_can_be_replaced_but_not_updated(tmp_path, monkeypatch):
    (data := tmp_path / "data.bin").write_text("tokens")
    overlay, usage = Overlay(str(tmp_path / "scratch")), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4))
    with pytest.raises(CannotHold, match="no room for a copy of 6 B"):
        write(overlay, data, os.O_RDWR)
    write(overlay, data)
    assert data.read_text() == "tokens"


@pytest.mark.parametrize(
    ("command", "only_reads"),
    [
        ("nvidia-smi -L | wc -l", True),
        ("git rev-parse HEAD 2>/dev/null", True),
        (["/bin/sh", "-c", "uname -a 2>&1"], True),
        ("echo done > status", False),
        ("ls && rm -rf out", False),
        ("echo $(rm best.pt)", False),
        ("git diff --output=changes", False),
        (["git", "checkout", "."], False),
        (["lsyncd"], False),
    ],
)
def test_which_commands_only_read(command, only_reads):
    commands = programs.commands_in(command)
    assert (commands is not None and all(map(programs.only_reads, commands))) == only_reads
