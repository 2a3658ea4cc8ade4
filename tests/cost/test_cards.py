import pytest

from explorer import ExplorerError
from explorer.graph.cards import CARDS, card_named

SPELLINGS = {
    "T4": ["t4", "Tesla T4", " T4 ", "nvidia-tesla-t4"],
    "A100": ["a100", "NVIDIA A100-SXM4-80GB", "A100 80G", "A-100", "NVIDIA A100 80GB PCIe"],
    "A100 40GB": ["NVIDIA A100-SXM4-40GB", "a100_40gb", "A100 40 GB", "NVIDIA A100-PCIE-40GB"],
    "L4": ["NVIDIA L4", "l4"],
    "L40S": ["NVIDIA L40S"],
    "RTX 4090": ["4090", "rtx4090", "RTX-4090", "NVIDIA GeForce RTX 4090", "rtx_4090"],
    "H100": ["NVIDIA H100 80GB HBM3", "h100", "H 100", "h100-sxm", "H100SXM5", "nvidia_h100"],
    "H100 PCIe": ["NVIDIA H100 PCIe", "h100pcie"],
    "H200": ["NVIDIA H200", "h200 141gb"],
    "B200": ["NVIDIA B200"],
}


@pytest.mark.parametrize(("name", "typed"), [(name, typed) for name, each in SPELLINGS.items() for typed in each])
def test_spellings(name, typed):
    assert card_named(typed).name == name


def test_every_card_answers_to_its_name():
    assert [card_named(card.name) for card in CARDS] == list(CARDS)


@pytest.mark.parametrize("typed", ["H1000", "L40", "A1000", "RTX 4090 Laptop GPU", "H100 A100", "", "cuda", 0, True])
def test_an_unknown_name_lists_the_known(typed):
    with pytest.raises(ExplorerError, match=r"T4, .*RTX 4090, H100, .*B200"):
        card_named(typed)
