"""Checks nvFuser's real kernels with no GPU, in processes that see a mock card."""

import json
import re
import subprocess
import sys
from pathlib import Path

import mock_card
import pytest
import torch

pytestmark = [
    pytest.mark.nvfuser,
    pytest.mark.slow,
    pytest.mark.skipif(torch.version.cuda != "12.8", reason="the mock card is written for torch's CUDA 12.8 build"),
]
TESTS = Path(__file__).parents[1]
SWEEPS = {f"small {n}": [f"small:{seed}" for seed in range(n, 184, 4)] for n in range(4)}
SWEEPS |= {f"blocks {n}": [f"block:{seed}" for seed in range(100 + n, 116, 4)] for n in range(4)}


@pytest.fixture(scope="module")
def on_the_card(tmp_path_factory):
    environment = mock_card.environment(tmp_path_factory.mktemp("card"))

    def run(*arguments, status=0):
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(command, env=environment, cwd=TESTS, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout

    return run


def test_the_known_faults(on_the_card):
    assert " passed" in on_the_card("pytest", "-n", "0", "--tb=native", "mock_card/cases.py")


def test_a_cuda_fault_fails_only_its_own_test(on_the_card):
    verdicts = on_the_card("pytest", "-rfEp", "mock_card/faulting.py", status=1).partition("short test summary")[2]
    assert re.findall(r"(?:FAILED|ERROR) \S+::(\w+)", verdicts) == ["test_that_faults"]
    assert re.search(r"PASSED \S+::test_that_comes_after", verdicts)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_random_programs_run_on_kernels_that_are_proved_safe(sweep, on_the_card):
    reports = list(map(json.loads, on_the_card("mock_card.sweep", *SWEEPS[sweep]).splitlines()))
    assert [report["program"] for report in reports] == SWEEPS[sweep]
    assert sum(report["proved"] for report in reports) > 2 * len(reports)
    assert not [report for report in reports if report["fell back"]]
    # A kernel that is shown to be unsafe is nvFuser's fault. One that cannot be decided is ours.
    assert not [why for report in reports for why in report["refused"] if "its kernel would" not in why]
