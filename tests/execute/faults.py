"""Programs for which nvFuser 0.2.36, left to itself, makes a kernel that leaves its own memory."""

import torch
import torch.nn.functional as F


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
