import pytest
import torch

from explorer.measure import wall


@pytest.fixture(autouse=True)
def brief_and_on_one_thread(monkeypatch):
    monkeypatch.setattr(wall, "BUDGET_SECONDS", 0.001)
    monkeypatch.setattr(wall, "SAMPLE_SECONDS", 0.0002)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
