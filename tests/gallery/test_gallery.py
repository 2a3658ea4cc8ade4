import sys

import pytest

from explorer import ExplorerError
from explorer.gallery import MODELS, WORKLOADS
from explorer.gallery.workloads import MAX_SCALE


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_differentiable_at_its_smallest(name):
    fn, args = WORKLOADS[name]("cpu", MAX_SCALE)
    output = fn(*args)
    assert output.numel() and output.requires_grad and output.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_small_model_gives_a_loss(name):
    pytest.importorskip("transformers")
    model, kwargs = MODELS[name]("cpu", small=True)
    assert model(**kwargs).loss.isfinite()


def test_a_missing_transformers_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ExplorerError, match="pip install transformers"):
        MODELS["gpt2"]("cpu", small=True)
