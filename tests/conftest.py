import os
import shutil

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    # xdist's workers inherit this. With a thread for each core in each of them, they wait on one another.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(config, items):
    from explorer.execute.executors import nvfuser_problem

    no_nvfuser = nvfuser_problem()
    reasons = {
        "nvfuser": no_nvfuser,
        "gpu": no_nvfuser if torch.cuda.is_available() else "needs a CUDA GPU",
        "browser": None if shutil.which("chromium") else "needs Chromium on the PATH",
        "slow": None if config.getoption("--slow") else "slow: pass --slow",
    }
    for item in items:
        for marker, reason in reasons.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def same_random_inputs():
    torch.manual_seed(0)
