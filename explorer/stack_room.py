"""Gives deep Python calls one block of memory for their frames."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_SLOTS = 2**16  # CPython rounds the block up to a power of two, which leaves as many again for the calls inside

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_stack_room(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Calls `function` from a frame so large that the frames under it fit in the rest of its block.

    CPython keeps frames in blocks of 16 KiB. A call that crosses a block's end maps a new one, and its return unmaps
    it. A trace goes up and down through several blocks for each op.
    """

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)
    return functools.wraps(function)(call)
