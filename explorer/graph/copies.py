"""Which lone copies move 16 bytes at a time. Torch's strided copy moves one element a thread, however small that is."""

from __future__ import annotations

import torch
from torch import fx

from explorer.graph.ops import specs_of
from explorer.graph.spec import TensorSpec

WIDE = torch.complex128
FEWEST_BYTES = 2 << 20  # below this, the two extra views cost more than the kernel gains


def is_wide_copy(op: fx.Node) -> bool:
    """A large `clone` on a GPU that rearranges whole rows, as `contiguous()` on attention heads does."""
    if op.target is not torch.ops.aten.clone.default:
        return False
    specs = [*specs_of(op.all_input_nodes[0]), *specs_of(op)]
    if len(specs) < 2 or specs[0].stride == specs[1].stride or specs[1].nbytes < FEWEST_BYTES:
        return False
    return _is_on_cuda(specs[1]) and all(map(_has_wide_rows, specs))


def _is_on_cuda(spec: TensorSpec) -> bool:
    return spec.device.type == "cuda"


def _has_wide_rows(spec: TensorSpec) -> bool:
    lengths = (*spec.shape[-1:], *spec.stride[:-1])
    is_whole = not any(length * spec.dtype.itemsize % WIDE.itemsize for length in lengths)
    return is_whole and spec.stride[-1] == 1 and not spec.dtype.is_complex
