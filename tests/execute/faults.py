"""Programs for which nvFuser 0.2.36, left to itself, makes a kernel that leaves its own memory or misplaces values."""

import torch
import torch.nn.functional as F
from comparing import compiled


def assert_neighbours_are_spared(fn, inputs, **options):
    """Runs `fn` on nvFuser with a live tensor just past the end of its first output."""
    fused, expected = compiled(fn, *inputs, executor="nvfuser", strict=True, **options), fn(*inputs)
    fused(*inputs)
    # Freeing every other one leaves holes of the small output's size, each just before a live tensor.
    neighbours = [torch.full_like(expected[0], 7) for _ in range(8192)][1::2]
    results = [fused(*inputs) for _ in range(8)]
    assert torch.stack(neighbours).eq(7).all()
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def after_a_counted_prefix(x, mask, table):
    ids = torch.arange(x.shape[1], device=x.device) + mask.sum()
    return ids, F.layer_norm(x + F.embedding(ids[None], table), x.shape[-1:])


def after_a_large_reduction(x, y, column):
    shifted = column + y.amax()
    return shifted, (x * shifted[:, None]).softmax(-1)


def beside_a_norm(x, table):
    ids = torch.arange(x.shape[1], device=x.device) + 1
    return ids, F.layer_norm(x + F.embedding(ids[None], table), x.shape[-1:])


def joined_slices(x):
    """Its kernel moves vectors through registers that are not declared as aligned."""
    wide = x.expand(3, 32)
    turned = (torch.cat([-wide[1:], wide[:1]]) * wide).sin() * 2
    return torch.cat([turned.cos(), wide], 1).sum(1) / 64


def _normal(*shapes):
    return lambda device: [torch.randn(shape, device=device) for shape in shapes]


def _tokens(device):
    x, table = _normal((4, 32, 1024), (100, 1024))(device)
    return x, torch.ones(50, dtype=torch.int64, device=device), table


# The first output of each is small, and every block of a larger kernel would store it at the block's own number.
STORED_PAST_THE_END = {
    "after a counted prefix": (after_a_counted_prefix, _tokens),
    "after a large reduction": (after_a_large_reduction, _normal((4, 32, 1024), (4, 32, 1024), 32)),
    "beside a norm": (beside_a_norm, _normal((4, 32, 1024), (33, 1024))),
}


def _grouped_heads(x):
    batch, heads, length = x.shape
    return x[:, :, None].expand(batch, heads, 3, length).reshape(batch, 3 * heads, length)


# nvFuser would move each repeat past what follows it, and put it back in another order.
INTERLEAVED = {
    "then a sine": lambda x: x.repeat_interleave(2, -1).sin(),
    "then a cast down": lambda x: x.float().sin().repeat_interleave(2, -1).half(),
    "then a cast up": lambda x: x.half().repeat_interleave(2, -1).float(),
    "then casts and a product": lambda x: (x.float().cos().repeat_interleave(2, -1).half() * 2).float(),
    "then a pad": lambda x: F.pad(x[..., :20].repeat_interleave(2, -1)[:, 1:], (0, 0, 0, 1)),
    "then a softmax": lambda x: (x.repeat_interleave(3, -1) * 2).softmax(-1),
    "twice": lambda x: x.repeat_interleave(2, 1).repeat_interleave(2, 2) * 3 + 1,
    "beside a repeat": lambda x: x.repeat_interleave(2, -1) * x.repeat(1, 1, 2).cos(),
    "beside a cat": lambda x: x.repeat_interleave(2, -1) - torch.cat([x, x], -1),
    "grouped heads": lambda x: _grouped_heads(x.tanh()) * 0.125,
    "a spread mean": lambda x: x.mean(1, keepdim=True).expand_as(x).flatten(0, 1).exp(),
    "after a transpose": lambda x: x[:, None].expand(-1, 2, -1, -1).transpose(1, 2).flatten(1, 2).abs(),
}


def masks_of_three_layers(x):
    return [torch.where(x > 0, 0.0, -1e4) for _ in range(3)]


def normed_twice(x):
    return F.layer_norm(x, x.shape[-1:]), F.layer_norm(x, x.shape[-1:]), x.mean(-1), x.mean(-1, keepdim=True)


def shifted_right(x):
    shifted = torch.zeros_like(x)
    shifted[:, 1:] = x[:, :-1].clone()
    return shifted


# Each has an output that nvFuser would return as a view. The shape is that of its input.
LEFT_TO_COPY = {
    "equal outputs": (masks_of_three_layers, (16, 1024)),
    "equal reductions": (normed_twice, (64, 256)),
    "a copy of an input": (lambda x: (x[:, 8:].clone(), x.clone(), x.exp() + 1), (16, 72)),
    "a write to a slice": (shifted_right, (16, 72)),
    "a large repeat": (lambda x: (x * x.sigmoid())[:, :32].repeat_interleave(2, -1), (32768, 64)),
}


# Each takes single entries of a tensor that its own kernel makes. Their input is [13, 11, 7] or wider.
ONE_ENTRY = {
    "a row": lambda x: x.sin()[5] * 2,
    "two rows": lambda x: (y := x.sin())[3:4] * y[12:],
    "rows apart": lambda x: [row * 3 for row in x.sin().unbind()[4:7]],
    "a row that is broadcast": lambda x: (y := x.exp()) - y[9],
    "the last token of a batch of one": lambda x: x[None, 0].sin()[:, -1] * 2,
    "outermost in memory": lambda x: x.permute(2, 1, 0).sin()[..., 5] * 2,
    "inner entries": lambda x: (y := x.sin())[:, 4, :1] * y[:, 2, 6:],
    "a slice of a slice": lambda x: x.sin()[5:7][:1] * 2,
    "one step of a long stride": lambda x: x.sin()[5::20] * 2,
    "odd rows": lambda x: x.sin()[1::2] * 2,
    "odd and even columns": lambda x: (y := x.sin())[:, 1::2] * y[:, :10:2],
    "integers": lambda x: (x > 0).long()[5] + 1,
    "copies of an input's rows": lambda x: [part.clone() for part in x.split([5, 1, 7])],
}
