"""Joins Inductor's ordered sets without a Python step for each member.

A kernel's set of ancestors grows with the model, and the scheduler goes through it for every kernel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils._ordered_set import OrderedSet

from explorer.torch_internals.fake_cuda import in_this_thread


@contextlib.contextmanager
def sets_joined_at_once() -> Iterator[None]:
    join = OrderedSet.__or__

    def joined(own: Any, other: Any) -> Any:
        return own.union(other) if type(own) is type(other) is OrderedSet else join(own, other)

    with in_this_thread(OrderedSet, "__or__", joined):
        yield
