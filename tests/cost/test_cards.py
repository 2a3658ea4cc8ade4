import pytest

from explorer import ExplorerError
from explorer.graph.cards import CARDS, card_named

SPELLINGS = {
    "T4": ["t4", "Tesla T4", " T4 ", "nvidia-tesla-t4"],
    "A100": ["a100", "NVIDIA A100-SXM4-80GB", "A100 80G", "A-100"],
    "A100 PCIe": ["NVIDIA A100 80GB PCIe", "a100 pci-e"],
    "A100 PCIe 40GB": ["NVIDIA A100-PCIE-40GB"],
    "A100 40GB": ["NVIDIA A100-SXM4-40GB", "a100_40gb", "A100 40 GB"],
    "V100 16GB": ["Tesla V100-SXM2-16GB"],
    "V100 PCIe": ["Tesla V100-PCIE-32GB"],
    "V100 PCIe 16GB": ["Tesla V100-PCIE-16GB"],
    "A10": ["NVIDIA A10", "A10 24G", "A10 PCIe"],
    "A10G": ["NVIDIA A10G", "a10g 24gb"],
    "RTX 6000 Ada": ["NVIDIA RTX 6000 Ada Generation"],
    "H200 NVL": ["NVIDIA H200 NVL"],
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


@pytest.mark.parametrize("typed", ["H1000", "L20", "A1000", "RTX 4090 Laptop GPU", "H100 A100", "", "cuda", 0, True])
def test_an_unknown_name_lists_the_known(typed):
    with pytest.raises(ExplorerError, match=r"T4, .*RTX 4090, .*H100, .*B200"):
        card_named(typed)


@pytest.mark.parametrize(
    "typed",
    ["H200 PCIe", "B200 NVL", "H100 96GB", "H100 PCIe 94GB", "RTX 4090 48GB", "L4 SXM", "Tesla V100-SXM3-32GB", "T4G"],
)
def test_another_board_of_a_known_model_is_refused(typed):
    with pytest.raises(ExplorerError, match="not a known card"):
        card_named(typed)
