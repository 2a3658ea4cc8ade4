"""The GPUs that can be named, with the figures of their makers' data sheets."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from explorer.errors import ExplorerError, did_you_mean


@dataclass(frozen=True)
class Card:
    """Rates are dense and per second. `tf32_flops` is None where the tensor cores take no float32."""

    name: str
    capability: tuple[int, int]
    sms: int
    memory: int  # bytes
    l2_bytes: int
    bandwidth: float
    half_flops: float  # on the tensor cores, summed in float32
    tf32_flops: float | None
    float_flops: float
    double_flops: float

    def __str__(self) -> str:
        return self.name


def _card(name: str, cc: int, sms: int, gib: int, l2_mib: int, gb_per_s: int, *tflops: float) -> Card:
    half, tf32, single, double = (rate * 1e12 for rate in tflops)
    return Card(name, divmod(cc, 10), sms, gib << 30, l2_mib << 20, gb_per_s * 1e9, half, tf32 or None, single, double)


# A name with no suffix is the SXM board with the most memory, where there are several.
CARDS = (
    _card("T4", 75, 40, 16, 4, 320, 65, 0, 8.1, 0.25),
    _card("V100", 70, 80, 32, 6, 900, 125, 0, 15.7, 7.8),
    _card("V100 16GB", 70, 80, 16, 6, 900, 125, 0, 15.7, 7.8),
    _card("V100 PCIe", 70, 80, 32, 6, 900, 112, 0, 14, 7),
    _card("V100 PCIe 16GB", 70, 80, 16, 6, 900, 112, 0, 14, 7),
    _card("A10", 86, 72, 24, 6, 600, 125, 62.5, 31.2, 0.49),
    _card("A10G", 86, 80, 24, 6, 600, 70, 35, 35, 0.55),
    _card("A30", 80, 56, 24, 24, 933, 165, 82, 10.3, 10.3),
    _card("A40", 86, 84, 48, 6, 696, 149.7, 74.8, 37.4, 0.58),
    _card("A100", 80, 108, 80, 40, 2039, 312, 156, 19.5, 19.5),
    _card("A100 40GB", 80, 108, 40, 40, 1555, 312, 156, 19.5, 19.5),
    _card("A100 PCIe", 80, 108, 80, 40, 1935, 312, 156, 19.5, 19.5),
    _card("A100 PCIe 40GB", 80, 108, 40, 40, 1555, 312, 156, 19.5, 19.5),
    _card("L4", 89, 58, 24, 48, 300, 121, 60, 30.3, 0.47),
    _card("L40", 89, 142, 48, 96, 864, 181, 90.5, 90.5, 1.4),
    _card("L40S", 89, 142, 48, 96, 864, 362, 183, 91.6, 1.4),
    _card("RTX A6000", 86, 84, 48, 6, 768, 154.8, 77.4, 38.7, 0.6),
    _card("RTX 6000 Ada", 89, 142, 48, 96, 960, 364, 182, 91.1, 1.4),
    _card("RTX 3090", 86, 82, 24, 6, 936, 71, 35.6, 35.6, 0.56),
    _card("RTX 4090", 89, 128, 24, 72, 1008, 165, 82.6, 82.6, 1.3),
    _card("RTX 5090", 120, 170, 32, 96, 1792, 209.5, 104.8, 104.8, 1.6),
    _card("H100", 90, 132, 80, 50, 3350, 989, 495, 67, 67),
    _card("H100 PCIe", 90, 114, 80, 50, 2000, 756, 378, 51, 51),
    _card("H100 NVL", 90, 132, 94, 50, 3900, 835, 418, 60, 60),
    _card("H200", 90, 132, 141, 50, 4800, 989, 495, 67, 67),
    _card("H200 NVL", 90, 132, 141, 50, 4800, 835, 418, 60, 60),
    _card("B200", 100, 148, 180, 126, 7700, 2250, 1100, 75, 37),
)
_SXM_MODELS = {"v100", "a100", "h100", "h200", "b200"}  # the others come only as PCIe boards
_FORMS = {"sxm", "pcie", "nvl"}
# Words that come with a card's name and do not make it another card.
_FILLER = re.compile(r"nvidia|geforce|tesla|rtx|gpu|tensor|core|generation|hbm\d?e?")
_WORDS = re.compile(rf"{_FILLER.pattern}|{'|'.join(_FORMS)}|\d+gb|[a-z]?\d+(?:[sg]\b)?|[a-z]+")


class _Name(NamedTuple):
    """The words of a name, by what they tell."""

    model: set[str]
    form: set[str]
    memory: set[str]

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls, text: str) -> _Name:
        text = re.sub(r"\b([a-z])[\s-]+(?=\d)", r"\1", text.lower().replace("_", " ").replace("pci-e", "pcie"))
        text = re.sub(r"sxm[2456]", "sxm ", text)  # the V100's SXM3 is a faster board than its SXM2
        text = re.sub(r"(?<!\d)(?<!\b[a-z])(\d+)\s*gi?b?\b", r"\1gb", text)
        words = {word for word in _WORDS.findall(text) if not _FILLER.fullmatch(word)}
        memory = {word for word in words if re.fullmatch(r"\d+gb", word)}
        return cls(words - _FORMS - memory, words & _FORMS, memory)

    def names(self, card: Card) -> bool:
        """Whether it says all that the card's own name does, and nothing that is untrue of the card."""
        own = _Name.of(card.name)
        form = own.form or {"sxm" if own.model <= _SXM_MODELS else "pcie"}
        memory = {f"{card.memory >> 30}gb"}
        return self.model == own.model and own.form <= self.form <= form and own.memory <= self.memory <= memory


def card_named(text: object) -> Card:
    """Takes "H100", "h100-sxm", "rtx4090", or what torch.cuda.get_device_name() gives."""
    if isinstance(text, Card):
        return text
    typed = _Name.of(text if isinstance(text, str) else "")
    for card in CARDS:
        if typed.names(card):
            return card
    names = [card.name for card in CARDS]
    close = did_you_mean(str(text).strip().upper(), names)
    raise ExplorerError(
        f"gpu={text!r} is not a known card. Those known are {', '.join(names)}.{close} "
        "For another, run `python -m explorer.calibrate` on it and pass the file that it writes."
    )
