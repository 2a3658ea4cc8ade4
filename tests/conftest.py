import os
import random
import shutil
import uuid

import pytest
import torch

QUICK_CASES = 6


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow or lengthy")
    parser.addoption("--quick", action="store_true", help=f"run at most {QUICK_CASES} cases of each test")
    parser.addoption("--blocks", type=int, help="run this many of the random programs in tests/execute/blocks.py")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    # Only a worker can be replaced after a CUDA fault, so tests on a GPU run in one unless -n 0 is given.
    is_worker = hasattr(config, "workerinput")
    if not is_worker and not config.option.usepdb and torch.cuda.is_available():
        config.option.numprocesses = 1 if config.option.numprocesses is None else config.option.numprocesses
        config.option.maxschedchunk = 1  # so that the long tests, which come first, go to different workers
    return (yield)


def pytest_configure(config):
    # xdist's workers inherit this. With a thread for each core in each of them, they wait on one another.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    from explorer.execute.building.executors import nvfuser_problem

    no_nvfuser = nvfuser_problem()
    reasons = {
        "nvfuser": no_nvfuser,
        "gpu": no_nvfuser if torch.cuda.is_available() else "needs a CUDA GPU",
        "browser": None if shutil.which("chromium") else "needs Chromium on the PATH",
        "slow": None if config.getoption("--slow") else "slow: pass --slow",
        "lengthy": None if config.getoption("--slow") else "lengthy: pass --slow",
    }
    for item in items:
        for marker, reason in reasons.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))
    if config.getoption("--quick"):
        items[:] = sampled(items)
    if torch.cuda.is_available():
        items.sort(key=lambda item: item.path.parent.name == "execute")  # notebooks and whole models first


def sampled(items):
    """A few cases of each test, the same ones every time."""
    cases = {}
    for item in items:
        cases.setdefault((item.path, item.originalname), []).append(item)
    kept = {item for each in cases.values() for item in random.Random(0).sample(each, min(len(each), QUICK_CASES))}
    return [item for item in items if item in kept]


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


@pytest.fixture(autouse=True)
def no_kernels_on_disk(tmp_path_factory, monkeypatch):
    """A test neither finds another's kernels, nor fills the user's cache."""
    monkeypatch.setenv("FUSION_EXPLORER_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "kernels" / uuid.uuid4().hex))
