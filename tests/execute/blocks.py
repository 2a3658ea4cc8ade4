"""Seeded random programs made of the steps that models take, at sizes from kilobytes to tens of megabytes."""

import math
import random

import torch

# x is [B, T, C] before and after each.
STEPS = [
    "F.layer_norm(x, (C,), w, b)",
    "F.rms_norm(x, (C,), w)",
    "x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3) * (1 + w)",
    "F.gelu(x + b)",
    "F.silu(x) * y",
    "x + y",
    "x * y.sigmoid()",
    "x + row",
    "x * column",
    "(x / 3).tanh() * 3",
    "F.normalize(x, dim=-1) * 8",
    "x.softmax(-1) * C",
    "x.softmax(1) * T",
    "x.log_softmax(-1) + 5",
    "x - x.mean(1, keepdim=True)",
    "x + x.mean((0, 1))",
    "x * x.mean(-1, keepdim=True).sigmoid()",
    "x + x.logsumexp(-1, keepdim=True) / 8",
    "x + x.var(0, correction=0, keepdim=True).tanh()",
    "x + table[ids]",
    "x + F.embedding(keep(torch.arange(T, device=x.device)[None] % 50), table)",
    "x * keep((ids > 5).to(x.dtype))[..., None]",
    "x.masked_fill(keep(ids < 5)[..., None], 0.5)",
    "(x + keep(row.mean(-1).cos())[..., None]).softmax(-1) * C",
    "x + keep(x.mean(-1))[..., None]",
    "x * keep(w.sin() * 2)",
    "x.roll(3, 1)",
    "x.flip(-1) + x",
    "F.pad(x[:, 1:], (0, 0, 0, 1))",
    "torch.cat([y[:, :1], x[:, :-1]], 1)",
    "x * row.cos() + torch.cat([-x[..., C // 2 :], x[..., : C // 2]], -1) * row.sin()",
    "torch.stack([x[..., 1::2], -x[..., ::2]], -1).flatten(-2)",
    "torch.cat([F.silu(x[..., : C // 2]) * x[..., C // 2 :]] * 2, -1)",
    "F.rms_norm(x.unflatten(-1, (2, -1)).transpose(1, 2), (C // 2,)).transpose(1, 2).flatten(2)",
    "x.unflatten(-1, (2, -1)).transpose(1, 2).softmax(-1).transpose(1, 2).reshape(B, T, C) * C",
    "F.group_norm(x.mT, 2, w, b).mT",
    "F.group_norm(x.mT.contiguous(), 2, w, b).mT",
    "F.batch_norm(x.mT, None, None, w, b, True).mT",
    "F.silu(F.batch_norm(x.mT[..., None], None, None, w, b, True))[..., 0].mT",
    "F.instance_norm(x.mT).mT",
    "x.mT.contiguous().mT",
    "x.transpose(0, 1).contiguous().transpose(0, 1)",
    "x @ square",
    "F.linear(x, square, b)",
    "x + F.cross_entropy(x.flatten(0, 1), keep(ids.flatten() % C), reduction='none').view(B, T, 1) / 8",
    "x + x.gather(-1, (ids % C)[..., None])",
    "x[..., : C // 2].repeat_interleave(2, -1)",
    "x.cumsum(1) / T**0.5",
    "F.pad(x, (1, 2)).softmax(-1)[..., 1:-2] * C",
    "x + torch.cat([x, y], 1).mean(1, keepdim=True)",
]
ENDS = ["x", "x", "x.mT", "x.mean(1)", "x.mean(-1)", "x[:, -1]", "x.flatten(0, 1)", "F.cross_entropy(x.mT, ids % C)"]
SIZES = [1, 2, 3, 8, 17, 64], [7, 49, 77, 128, 197, 512, 1500], [6, 30, 64, 100, 320, 768, 1026, 4096]
GUARD = 4096  # elements on each side of an input


class Block:
    """`fn(*floats, ids)` is the program. Each of `floats` lies in the middle of one of `arenas`."""

    def __init__(self, seed, device):
        rng = random.Random(seed)
        while math.prod(shape := tuple(map(rng.choice, SIZES))) > 2**24:
            pass
        lines = ["B, T, C = x.shape", "kept = []", "keep = lambda t: (kept.append(t), t)[1]"]
        lines += [f"x = {rng.choice(STEPS)}" for _ in range(rng.randint(2, 6))]
        lines.append(f"return ({rng.choice(ENDS)}, *kept)")
        self.source = "\n    ".join(["def fn(x, y, w, b, row, column, table, square, ids):", *lines])
        scope = {"torch": torch, "F": torch.nn.functional}
        exec(self.source, scope)
        self.fn, self.arenas = scope["fn"], []
        self.dtype = getattr(torch, rng.choice(["float32", "bfloat16", "bfloat16", "float16"]))

        def make(*shape, shift=0, scale=1):
            size = math.prod(shape)
            self.arenas.append((torch.randn(size + 2 * GUARD, device=device) * scale).to(self.dtype))
            return self.arenas[-1][GUARD + shift :][:size].view(shape)

        torch.manual_seed(seed)
        B, T, C = shape
        match rng.choice(["dense"] * 3 + ["transposed", "sliced", "shifted"]):
            case "dense":
                x = make(B, T, C)
            case "transposed":
                x = make(B, C, T).mT
            case "sliced":
                x = make(B, T, C + 3)[..., 1 : C + 1]
            case "shifted":
                x = make(B, T, C, shift=1)
        self.floats = [x, make(B, T, C), make(C), make(C), make(T, C), make(B, T, 1), make(50, C)]
        self.floats.append(make(C, C, scale=C**-0.5))
        self.ids = torch.randint(0, 50, (B, T), device=device)

    def leaves(self, dtype=None):
        return [tensor.detach().to(dtype).requires_grad_() for tensor in self.floats]

    def results(self, call, dtype=None):
        """The outputs, and then the gradients."""
        leaves = self.leaves(dtype)
        outputs = call(*leaves, self.ids)
        live = [output for output in outputs if output.requires_grad]
        torch.manual_seed(1)
        weights = [torch.randn(each.shape, device=each.device).bfloat16().to(each.dtype) / 16 for each in live]
        gradients = torch.autograd.grad(live, leaves, weights, materialize_grads=True)
        return [tensor.detach() for tensor in (*outputs, *gradients)]
