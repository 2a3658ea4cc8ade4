import errno
import os
import stat
import sys
import threading

import pytest
from folders import snapshot

from explorer import ExplorerError, files
from explorer.files import write_text

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and pipes")


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old.json").write_text("the earlier text")
    return tmp_path / "old.json"


def test_links_are_written_through_even_if_they_dangle(old, tmp_path):
    for link, target in (("link", "old.json"), ("to_link", "link"), ("dangling", "new.json")):
        (tmp_path / link).symlink_to(target)
        assert write_text(tmp_path / link, link) == tmp_path / link
        assert os.readlink(tmp_path / link) == target and (tmp_path / target).read_text() == link


def test_a_hard_link_still_shares_its_file(old, tmp_path):
    os.link(old, tmp_path / "twin")
    write_text(old, "new")
    assert (tmp_path / "twin").read_text() == "new" and old.samefile(tmp_path / "twin")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_the_mode_and_the_owner_are_kept(mode, old):
    owner = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(old, *owner)
    old.chmod(mode)
    os.utime(old, (1, 1))
    status = write_text(old, "new").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, old.read_text()) == (mode, *owner, "new")
    assert status.st_mtime > 1


def test_a_new_file_follows_the_umask_and_may_have_the_longest_name(tmp_path):
    (tmp_path / "plain").touch()
    assert write_text(tmp_path / ("n" * 255), "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize(("name", "message"), [("old.json", "read-only"), ("loop", "symbolic links")])
def test_a_read_only_file_or_a_loop_of_links_is_refused(name, message, old, tmp_path):
    old.chmod(0o444)
    (tmp_path / "loop").symlink_to("loop")
    before = snapshot(tmp_path)
    with pytest.raises(ExplorerError, match=message):
        write_text(tmp_path / name, "new")
    assert snapshot(tmp_path) == before


def test_a_file_that_cannot_be_replaced_is_rewritten(old, tmp_path, monkeypatch):
    def mounted(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(os, "replace", mounted)
    assert write_text(old, "new").read_text() == "new" and os.listdir(tmp_path) == [old.name]


def test_an_interrupted_rewrite_leaves_the_earlier_text(old, tmp_path, monkeypatch):
    def halfway(file, data):
        monkeypatch.undo()
        files._overwrite(file, data[:1])
        raise KeyboardInterrupt

    os.link(old, tmp_path / "twin")
    monkeypatch.setattr(files, "_overwrite", halfway)
    with pytest.raises(KeyboardInterrupt):
        write_text(old, "new")
    assert old.read_text() == "the earlier text"


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    write_text(pipe, "new")
    reader.join(60)
    assert read == ["new"] and pipe.is_fifo()


def test_standard_output_keeps_what_it_was_sent_before(capfd):
    os.write(1, b"earlier ")
    write_text("/dev/stdout", "new")
    assert capfd.readouterr().out == "earlier new"
