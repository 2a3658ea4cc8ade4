"""Seeded random programs of views, broadcasts, joins and reductions, which is where layouts go wrong."""

import random

import torch
import torch.nn.functional as F

SHAPES = [(4, 6, 32), (16, 3, 4, 8), (8, 64), (2, 1, 48), (5, 7), (32,)]


def _input(rng, shape, dtype, device):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))

    def draw(sizes):
        return torch.randn(sizes, generator=generator).to(device, dtype)

    match rng.choice(["dense", "dense", "permuted", "expanded", "gapped", "shifted"]):
        case "permuted":
            return draw(shape[::-1]).permute(*reversed(range(len(shape))))
        case "expanded":
            return draw((1, *shape[1:])).expand(shape)
        case "gapped":
            return draw((*shape[:-1], 2 * shape[-1]))[..., : shape[-1]]
        case "shifted":
            return draw([torch.Size(shape).numel() + 1])[1:].view(shape)
    return draw(shape)


def _step(rng, x, others):
    dim = rng.randrange(x.ndim)
    size, half = x.shape[dim], x.shape[dim] // 2
    twins = [other for other in others if other.shape == x.shape]
    around = [d for d in range(x.ndim) if d != 1]
    steps = [
        lambda: x.sin() * 2,
        lambda: F.silu(x) - 0.5,
        lambda: x + rng.choice(twins),
        lambda: x * rng.choice(twins).tanh(),
        lambda: x.transpose(dim, -1),
        lambda: x.transpose(0, -1).contiguous(),
        lambda: x.flatten(0, min(1, x.ndim - 1)),
        lambda: x.unflatten(dim, (2, half)) if size == 2 * half and x.ndim < 5 else x.cos(),
        lambda: x.narrow(dim, size - max(half, 1), max(half, 1)),
        lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]) if x.ndim < 4 else -x,
        lambda: torch.cat([x.cos(), rng.choice(twins)], dim) if x.numel() < 4096 else x / 3,
        lambda: torch.cat([-x.narrow(dim, half, size - half), x.narrow(dim, 0, half)], dim) * x if half else x + 1,
        lambda: F.pad(x, (x.shape[-1], 0)) + F.pad(x.sin(), (0, x.shape[-1])) if x.numel() < 4096 else x * x,
        lambda: F.pad(x, (1, 2), value=0.5),
        lambda: x - x.mean(dim, keepdim=True),
        lambda: x.softmax(dim),
        lambda: x.sum(dim) / size if x.ndim > 1 else x.abs(),
        lambda: x * x.var(around, keepdim=True, correction=0).tanh(),
        lambda: x + sum(torch.var_mean(x, around, keepdim=True, correction=0)).tanh(),
        lambda: x - x.amax(dim, keepdim=True),
    ]
    return rng.choice(steps)()


def program(seed, device="cpu", dtype=torch.float32):
    rng = random.Random(seed)
    shape = rng.choice(SHAPES)
    inputs = [_input(rng, shape, dtype, device) for _ in range(2)]

    def fn(*values):
        rng = random.Random(seed)
        values = list(values)
        for _ in range(rng.randint(2, 7)):
            values.append(_step(rng, values[-1], values))
        return (values[-1], rng.choice(values[2:])) if rng.random() < 0.4 else (values[-1],)

    return fn, inputs
