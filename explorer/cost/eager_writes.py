"""A traced graph copies a whole tensor to change a part of it. Eager changes that part where it lies."""

from __future__ import annotations

from torch import fx

from explorer.capture.runtime.writes import in_place, indexed_bytes, is_view_write
from explorer.capture.tracing.joint import is_gradient_op
from explorer.graph.ops import is_op, kind_name
from explorer.primitives.memory import value_bytes

_ZEROS = ("aten.zeros", "aten.new_zeros", "aten.zeros_like")


def bytes_in_eager(op: fx.Node, traced: int) -> int:
    """What eager moves for an op that moves `traced` bytes as it stands."""
    if in_place(op) or "seq_nr" not in op.meta:  # counted already, or heard in a real call
        return traced
    if is_view_write(op):
        return 0
    touched = indexed_bytes(op)
    if touched is None or not is_op(whole := op.all_input_nodes[0]):
        return traced
    # Autograd fills in its own zeros, and `x[index] = values` is the usual way to an index_put.
    is_in_place = kind_name(whole) in _ZEROS if is_gradient_op(op) else kind_name(op) == "aten.index_put"
    return traced - 2 * max(value_bytes(op) - touched, 0) if is_in_place else traced
