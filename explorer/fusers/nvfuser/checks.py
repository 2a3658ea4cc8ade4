"""The launches with which a GPU checks the values that a partition is given, such as indices."""

from __future__ import annotations

import torch

from explorer.partition.grouping import GroupedGraph
from explorer.partition.launch import CHECK_OF_VALUES, Launch
from explorer.primitives.checks import Between, Index, checks_to_run


def check_launches(p: GroupedGraph) -> list[Launch]:
    """One for each kernel of execute/launching/assertions.py, with the bytes that it moves."""
    moved: list[int] = []
    for check in checks_to_run(p.primitives, set(p.partition_of)):
        spec = p.primitives.nodes[check.value].spec
        if spec.device.type != p.graph.device.type:
            continue
        if isinstance(check.allowed, Between):  # its extremes, two comparisons, their conjunction and the assertion
            moved += [spec.nbytes, 1, 1, 1, 1]
        elif isinstance(check.allowed, Index):
            count = spec.nbytes // spec.dtype.itemsize
            if spec.dtype != torch.int64:
                moved.append(spec.nbytes + 8 * count)
            if check.allowed.ignored is not None:
                moved += [9 * count, 17 * count]
            moved.append(9 * count)
    return [Launch((), None, nbytes, role=CHECK_OF_VALUES) for nbytes in moved]
