"""The worker where the platform is not Linux, with the differences mocked."""

import enum
import types

import pytest
import torch

from explorer.measure import worker

WINDOWS_SIGNALS = enum.IntEnum("Signals", {"SIGINT": 2, "SIGSEGV": 11, "SIGTERM": 15})


@pytest.fixture
def windows(monkeypatch):
    signals = types.SimpleNamespace(Signals=WINDOWS_SIGNALS, SIGINT=2, SIG_DFL=0, SIG_IGN=1, signal=lambda *_: None)
    monkeypatch.setattr(worker, "signal", signals)
    started_with_c = {"__main__": types.ModuleType("__main__")}
    monkeypatch.setattr(worker, "sys", types.SimpleNamespace(platform="win32", modules=started_with_c))


def test_the_worker_serves_on_windows(windows):
    messages, answers = [(lambda number, progress: number + 1, (1,))], []

    def receive():
        if not messages:
            raise BrokenPipeError
        return messages.pop()

    worker._serve(types.SimpleNamespace(recv=receive, send=answers.append), parent=0)
    assert answers == [("result", 2)]


@pytest.mark.parametrize(
    ("code", "cause"),
    [(-15, "was killed by SIGTERM"), (0xC0000005, "crashed with status 0xC0000005"), (1, "exited with status 1")],
)
def test_a_death_on_windows_is_named(windows, code, cause):
    assert worker._cause_of_death(code) == cause


def test_a_signal_with_no_name_is_given_by_number():
    assert worker._cause_of_death(-40) == "was killed by signal 40"


def test_a_machine_with_cuda_installed_and_no_gpu_is_not_warned_of_it(monkeypatch, tmp_path):
    from torch.utils import cpp_extension

    logged = []
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cpp_extension.logger, "callHandlers", lambda record: logged.append(record.getMessage()))
    assert cpp_extension._find_cuda_home() == str(tmp_path)  # which Inductor's first CPU kernel leads to
    cpp_extension.logger.warning("Something else")
    assert logged == ["Something else"]
