"""Makes seeded changes to each folder in the working one, and prints all that it sees. It needs no torch.

python random_changes.py (real | traced | python) SCRATCH
"""

import errno
import mmap
import os
import random
import shutil
import sqlite3
import stat
import sys
import tempfile
from pathlib import Path

NAMES = ["a", "b", "c", "link", "linked"]
CHANGES = 60


def fill(folder):
    for name in ("a/a/a", "a/b", "b/c/a", "c"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"old {name}")
    (folder / "link").symlink_to("a/b")
    (folder / "linked").symlink_to("b")
    (folder / "a/link").symlink_to("../b/b")


def write(path, mode):
    with open(path, mode) as file:
        file.write(mode)


def through_mmap(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:1] = b"M"


def from_temporary(path, folder):
    descriptor, name = tempfile.mkstemp(dir=folder)
    os.write(descriptor, b"replaced")
    os.close(descriptor)
    try:
        os.replace(name, path)
    except OSError:
        os.remove(name)
        raise


def in_folder(path, other):
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.rename(os.path.basename(path), other, src_dir_fd=folder)
    finally:
        os.close(folder)


def from_inside(path):
    before = os.getcwd()
    os.chdir(path)
    try:
        write("c", "a")
        return sorted(os.listdir())
    finally:
        os.chdir(before)


def emptied(path):
    for entry in os.scandir(path):
        if entry.is_file(follow_symlinks=False):
            os.remove(entry)


def link_then_remove(path, other):
    if stat.S_ISREG(os.lstat(path).st_mode):
        os.link(path, other)
        os.remove(path)


def in_database(path):
    if os.path.isdir(path):
        database = sqlite3.connect(f"{path}/runs.db")
        database.executescript("create table if not exists runs (id); insert into runs values (1)")
        rows = database.execute("select count(*) from runs").fetchone()
        database.close()
        return rows
    return None


ACTIONS = [
    *(lambda path, _, mode=mode: write(path, mode) for mode in ("w", "a", "r+", "x")),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: through_mmap(path),
    lambda path, _: os.remove(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.makedirs(path, exist_ok=True),
    lambda path, _: shutil.rmtree(path),
    lambda path, _: os.chmod(path, 0o777),
    lambda path, _: os.utime(path, (1, 1)),
    lambda path, _: from_temporary(path, "."),
    lambda path, _: from_temporary(path, None),
    lambda path, _: from_inside(path),
    lambda path, _: emptied(path),
    lambda path, _: in_database(path),
    lambda path, _: Path(path, "../c").read_text() if Path(path).resolve() != Path.cwd() else None,
    lambda path, other: os.symlink(other, path),
    lambda path, other: shutil.copy2(path, other),
    lambda path, other: os.rename(path, other),
    lambda path, other: os.replace(path, other),
    in_folder,
    link_then_remove,
]


def seen(folder):
    found = {}
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            found[entry.name] = "link", os.readlink(entry), os.path.exists(entry)
        else:
            found[entry.name] = seen(entry.path) if entry.is_dir() else Path(entry).read_bytes()[:40]
    return found


def change_all():
    for seed in sorted(os.listdir()):
        os.chdir(f"{seed}/deep/down")
        dice = random.Random(seed)
        for _ in range(CHANGES):
            paths = ["/".join(dice.choices(NAMES, k=dice.choice([1, 1, 2, 2, 3]))) for _ in range(2)]
            number = dice.randrange(len(ACTIONS))
            try:
                result = ACTIONS[number](*paths)
            except OSError as error:  # of two things wrong with a call, either may be named
                result = "missing or failed" if error.errno != errno.EACCES else "denied"
            except (ValueError, sqlite3.Error):
                result = "invalid"
            print(seed, number, paths, result, seen("."))
        os.chdir("../../..")
    sys.stdout.flush()


if __name__ == "__main__":
    how, scratch = sys.argv[1:]
    sys.path.insert(0, str(Path(__file__).parents[2] / "explorer/script/startup"))
    from explorer_without_torch import load

    overlay = load("explorer.scratch.overlay").Overlay(scratch)
    tempfile.tempdir = overlay.temporary
    if how == "traced":
        traced = load("explorer.scratch.traced")
        if not traced.can_trace(scratch):
            sys.exit("cannot trace")
        sys.exit(traced.Traced(lambda: (change_all(), os._exit(0)), overlay).wait(600))
    if how == "python":
        interception = load("explorer.scratch.interception")
        interception.hold_in_process(interception.Hold(overlay))
    change_all()
