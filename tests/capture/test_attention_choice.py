import pytest
import torch
import torch.nn.functional as F
from torch.torch_version import TorchVersion

import explorer
from explorer.capture.attention_choice import attention_backend
from explorer.graph.cards import card_named


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def choice(gpu, query, key=None, mask=None, dropout=0.0, enable_gqa=False):
    key = query if key is None else key
    backend = attention_backend(card_named(gpu), query, key, key, mask, dropout, False, enable_gqa)
    return backend.name.partition("_")[0].lower()


QUERY, MASK = meta(2, 8, 64, 64), torch.empty(64, 64, dtype=torch.bool, device="meta")
# Each has the first release that differs, the choice before it, and the choice from it on.
CHANGES = {
    "cuDNN first": (lambda: choice("H100", QUERY), 11, "flash", "cudnn"),
    "dropout of 0.1": (lambda: choice("H100", QUERY, dropout=0.1), 12, "cudnn", "flash"),
    "masked groups": (
        lambda: choice("A100", QUERY, meta(2, 2, 64, 64), MASK, enable_gqa=True),
        14,
        "math",
        "efficient",
    ),
    "one key head": (lambda: choice("A100", QUERY, meta(2, 1, 64, 64)), 14, "math", "flash"),
    "no batch": (lambda: choice("H100", meta(8, 64, 64)), 14, "math", "cudnn"),
    "heads of 160": (lambda: choice("H100", meta(2, 8, 64, 160)), 14, "cudnn", "flash"),
    "heads of 256": (lambda: choice("B200", meta(2, 8, 64, 256)), 14, "flash", "cudnn"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_choice_follows_the_release(name, monkeypatch):
    chosen, release, before, after = CHANGES[name]
    for minor, expected in ((release - 1, before), (release, after), (16, after)):
        monkeypatch.setattr(torch, "__version__", TorchVersion(f"2.{minor}.0"))
        assert chosen() == expected


def test_what_cudnn_leaves_to_the_others(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))
    assert choice("H100", QUERY, mask=MASK, dropout=0.125) == "cudnn"
    assert choice("H100", QUERY, mask=MASK[None]) == "efficient"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert choice("H100", QUERY) == "flash"


def test_operands_with_no_batch_keep_their_shape(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.16.0"))
    x = meta(8, 64, 64)
    program = explorer.capture(lambda x: F.scaled_dot_product_attention(x, x, x, MASK).view_as(x), x, gpu="A100")
    assert program.partition().predict().kinds["attention"] > 0
