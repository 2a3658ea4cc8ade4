"""One thing that the host launches: a generated kernel, or the call of a library."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import fx

CHECK_OF_VALUES = "check of values"  # a role


@dataclass(frozen=True, eq=False)
class Launch:
    """A partition's kernel, or with no `partition` an op that runs by itself.

    numbers: its nodes in the primitive graph.
    name: for a library call, starts with the op's kind, such as "aten.mm".
    call: a library call as the fuser has it, perhaps padded or rewritten.
    role: what it does, if it runs no op of the program's or only serves a kernel.
    loop_size: how many values it goes through, if the fuser knows.
    turns: how often each block of threads goes round a loop over the values that it reduces.
    is_dense_copy: it copies as fast as if its operand were dense.
    """

    numbers: tuple[int, ...]
    partition: int | None
    bytes: int
    name: str = ""
    call: fx.Node | None = None
    role: str = ""
    loop_size: float = math.inf
    turns: int = 0
    is_channels_last: bool = False
    is_dense_copy: bool = False
