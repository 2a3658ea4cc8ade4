"""Small programs whose pictures are known."""

import torch
import torch.nn.functional as F
from torch import nn

from explorer.view.data.state import ViewState


def gated(x, w, bias):
    h = F.gelu(x + bias)
    gate, up = (h @ w).chunk(2, -1)
    y = F.silu(gate) * up
    return y * torch.digamma(y.abs() + 1) + h


def gated_inputs():
    return torch.randn(64, 8, requires_grad=True), torch.randn(8, 16), torch.randn(8)


def halves(x):
    gate, up = (x * 2 + 1).chunk(2, -1)
    return F.silu(gate) * up


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).softmax(-1)


def branching(x, w):
    h = (x @ w).sin() * 2
    if h.sum() > 0:
        h = h.tanh() + 1
    print("<b>&amp; \\N", end="")
    return h.detach().exp().cos()


def branching_inputs():
    return torch.full((4, 8), 0.1), torch.full((8, 8), 0.1, requires_grad=True)


def twice(x):
    """Two graphs whose ops have the same names."""
    x = (x.sin() * 2).cos()
    torch._dynamo.graph_break()
    return (x.sin() * 3).erf().cos()


def pair(x, y, weight):
    return (x @ weight).sin().exp(), y.cos() + 1


def in_pieces(count, file="pieces.py"):
    """A function of `count` graphs."""
    scope = {"torch": torch}
    source = "def pieces(x):\n" + "    x = x.sin() + 1\n    torch._dynamo.graph_break()\n" * count + "    return x"
    exec(compile(source, file, "exec"), scope)
    return scope["pieces"]


def state_of(plan):
    return ViewState(plan.program.explored, plan.grouping)
