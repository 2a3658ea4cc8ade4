"""What is read as a trace, and what is refused."""

import gzip
import json

import pytest
import torch
from trace_files import RECORDED, recorded

import explorer
from explorer.trace import reading

TEXT = json.dumps(recorded("cuda_graphs")).encode()


def load(content, tmp_path, name="trace.json"):
    (tmp_path / name).write_bytes(content)
    return explorer.load_trace(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.json", TEXT),
        ("packed but not named so.json", gzip.compress(TEXT, 1)),
        ("unpacked by a browser.json.gz", TEXT),
        ("marked.json", b"\xef\xbb\xbf" + TEXT),
        ("indented.json", json.dumps(json.loads(TEXT), indent=1).encode().replace(b"\n", b"\r\n")),
        ("odd bytes.json", TEXT.replace(b"aten::empty", b"aten::\xff\x01")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_trace_reads_the_same_however_it_was_saved(name, content, tmp_path, monkeypatch):
    clean = explorer.load_trace(f" {RECORDED / 'cuda_graphs.json.gz'} ")
    monkeypatch.setattr(reading, "_CHUNK", 257)  # so that every kind of value is cut in two somewhere
    trace = load(content, tmp_path, name)
    assert (trace.each_step, trace.gpu) == (clean.each_step, "H100")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_that_is_cut_off_anywhere_says_so(pack, tmp_path):
    content = pack(TEXT)
    for end in (*range(3, 60, 7), *range(5000, 5100, 9), len(content) - 2, len(content) - 1):
        with pytest.raises(explorer.ExplorerError, match="is cut off"):
            load(content[:end], tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a trace from torch.profiler: it is empty"),
        (b"\x80\x04import torch", "it is not JSON"),
        (b'{"format": 1, "kind": "Timings"}', "none of the profiler's events"),
        (b"[1, 2]", "it holds 1"),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "ts": NaN, "dur": 1}]}', "it holds"),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel", "name": 3, "ts": 0, "dur": 1}]}', "it holds"),
        (TEXT.replace(b'"dur"', b"dur", 1), "damaged.* at line 1"),
        (gzip.compress(TEXT)[:500] + bytes(500), "damaged|cut off"),
        (b"[" * 100_000, "damaged"),
    ],
    ids=range(9),
)
def test_what_is_not_a_trace_is_named(content, message, tmp_path):
    with pytest.raises(explorer.ExplorerError, match=message):
        load(content, tmp_path)


def test_a_missing_file(tmp_path):
    with pytest.raises(explorer.ExplorerError, match=r"Cannot read .*No such file"):
        explorer.load_trace(tmp_path / "none.json")


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_this_torchs_folder_and_its_trace_with_no_gpu_events(tmp_path):
    handler = torch.profiler.tensorboard_trace_handler(str(tmp_path), "worker", use_gzip=True)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True, with_stack=True, on_trace_ready=handler):
        torch.cat([torch.ones(2, 2)] * 2).sum()
    with pytest.raises(explorer.ExplorerError, match=r"is a folder.*worker\..*\.json\.gz"):
        explorer.load_trace(tmp_path)
    with pytest.raises(explorer.ExplorerError, match="has no GPU events"):
        explorer.load_trace(next(tmp_path.iterdir()))


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    assert reading.MAX_BYTES >= 1 << 30
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(explorer.ExplorerError, match="larger than 2 GB, which is the limit"):
        explorer.load_trace(tmp_path / "large.json")
    monkeypatch.setattr(reading, "MAX_BYTES", 100_000)
    with pytest.raises(explorer.ExplorerError, match="larger than 100 kB once unpacked"):
        load(gzip.compress(bytes(100_001)), tmp_path)
