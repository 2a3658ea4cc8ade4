"""With no GPU, against what torch.compile did on a real card. record_kernels.py made the recording.

Inductor changes with each release, so every case is compared only on the torch that was recorded.
"""

import itertools
import json
from pathlib import Path

import pytest
import torch
from inductor.kernel_cases import CASES, MODELS, PROGRAMS
from inductor.record_kernels import autocast

import explorer
from explorer.capture.attention_choice import attention_backend
from explorer.graph.cards import card_named

LINES = Path(__file__).with_name("recorded_kernels.jsonl").read_text().splitlines()
RECORDED = {entry["name"]: entry for entry in map(json.loads, LINES)}
CARD = RECORDED.pop("card")
IS_SAME_TORCH = torch.__version__.split(".")[:2] == CARD["torch"].split(".")[:2]
ON_ANY_TORCH = (
    "embed_and_flip",
    "causal_attention",
    "attention_by_hand",
    "conv_bn_relu",
    "float_attention",
    "odd_head",
)
on_that_torch = pytest.mark.skipif(not IS_SAME_TORCH, reason=f"recorded with torch {CARD['torch']}")


def counts(name):
    """Ours and the recorded: for each graph, its generated kernels and its library calls."""
    build, dtype, backward = CASES[name]
    fn, args, kwargs = build("meta")
    with autocast("cpu", dtype):
        groups = explorer.capture(fn, *args, kwargs=kwargs, backward=backward, gpu=CARD["card"]).inductor().groups()
    ours, real = {}, {}
    for graph, kernels in RECORDED[name]["graphs"].items():
        is_call = [group.kind != "fused" for group in groups if group.graph == graph]
        ours[graph] = is_call.count(False), is_call.count(True)
        is_call = [kernel["kind"] == "library" for kernel in kernels]
        real[graph] = is_call.count(False), is_call.count(True)
    return ours, real


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ANY_TORCH)
def test_a_few_programs_on_any_torch(name):
    ours, real = counts(name)
    assert ours == real


@pytest.mark.slow
@on_that_torch
def test_nine_programs_in_ten_have_the_same_kernels():
    found = {name: counts(name) for name in PROGRAMS if name in RECORDED}
    different = {name: pair for name, pair in found.items() if pair[0] != pair[1]}
    assert len(found) >= 40 and len(different) <= len(found) / 10, different


@pytest.mark.slow
@on_that_torch
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_within_five_percent(name):
    if pytest.importorskip("transformers").__version__ != CARD["transformers"]:
        pytest.skip(f"recorded with the models of transformers {CARD['transformers']}")
    ours, real = (sum(map(sum, side.values())) for side in counts(name))
    assert ours == pytest.approx(real, rel=0.05)


def test_attention_takes_the_kernel_that_the_card_took(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.11.0"))

    def choice(dtype, size, lengths, mask, dropout, grad, key_heads):
        like = {"dtype": getattr(torch, dtype), "device": "meta"}
        query = torch.empty(2, 4, lengths[0], size, **like, requires_grad=grad)
        key = torch.empty(2, key_heads, lengths[1], size, **like, requires_grad=grad)
        bias = (
            None if mask in (None, "causal") else torch.empty(2, 1, *lengths, **like, requires_grad=mask == "learned")
        )
        return str(int(attention_backend(card, query, key, key, bias, dropout, mask == "causal", True)))

    card, cases = card_named(CARD["card"]), list(itertools.product(*CARD["attention"]["settings"].values()))
    assert [case for case, real in zip(cases, CARD["attention"]["choices"], strict=True) if choice(*case) != real] == []
