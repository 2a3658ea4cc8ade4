import os
import shutil

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    # Only a worker can be replaced after a CUDA fault, so tests on a GPU run in one unless -n 0 is given.
    is_worker = hasattr(config, "workerinput")
    if config.option.numprocesses is None and not is_worker and not config.option.usepdb and torch.cuda.is_available():
        config.option.numprocesses = 1
    return (yield)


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ends a worker whose CUDA context is broken. xdist then fails this test, and gives the rest to a new worker."""
    result = yield
    if hasattr(item.config, "workerinput") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
    return result


@pytest.fixture(autouse=True)
def same_random_inputs():
    torch.manual_seed(0)
