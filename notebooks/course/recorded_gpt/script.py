"""The model and the step that were recorded, as benchmarks/scripts/gpt.py has them. Do not edit them here."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import explorer
from explorer.program import Program

CARD = "H100"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(768), nn.LayerNorm(768)
        self.qkv, self.out = nn.Linear(768, 2304), nn.Linear(768, 768)
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(-1, (12, 64)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50304, 768), nn.Embedding(1024, 768)
        self.blocks = nn.Sequential(*(Block() for _ in range(6)), nn.LayerNorm(768))
        self.head = nn.Linear(768, 50304, bias=False)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return F.cross_entropy(self.head(self.blocks(x)).flatten(0, 1), targets.flatten())


def forward_and_backward() -> Program:
    """The model's part of a step, which is what the script compiles."""
    with explorer.dry_run(CARD), torch.autocast("cuda", torch.bfloat16):
        model, text = _on_card()
        return explorer.capture(model, text[:, :-1], text[:, 1:], backward=True)


def step_and_batch() -> tuple[Callable[[Tensor], None], Tensor]:
    """The step after the first, without the upload of its batch and the printing of its loss. It needs a card."""
    model, text = _on_card()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def step(text: Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(text[:, :-1], text[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step(text)
    return step, text


def _on_card() -> tuple[GPT, Tensor]:
    with torch.device("cuda"):
        return GPT(), torch.randint(50257, (12, 1025))
