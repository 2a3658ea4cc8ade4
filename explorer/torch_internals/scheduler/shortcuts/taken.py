"""Takes all the shortcuts at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from explorer.torch_internals.scheduler.shortcuts.arithmetic import arithmetic_remembered
from explorer.torch_internals.scheduler.shortcuts.fakes import propagation_repeated
from explorer.torch_internals.scheduler.shortcuts.kernels import kernels_generated_once
from explorer.torch_internals.scheduler.shortcuts.loop_bodies import loop_bodies_bare
from explorer.torch_internals.scheduler.shortcuts.patterns import patterns_screened
from explorer.torch_internals.scheduler.shortcuts.sets import sets_joined_at_once
from explorer.torch_internals.scheduler.shortcuts.split import split_shortened
from explorer.torch_internals.scheduler.shortcuts.unread import unread_work_skipped

_FIRST_UNCHECKED_TORCH = "2.17"
_SHORTCUTS = (
    arithmetic_remembered,
    kernels_generated_once,
    loop_bodies_bare,
    patterns_screened,
    propagation_repeated,
    sets_joined_at_once,
    split_shortened,
    unread_work_skipped,
)


@contextlib.contextmanager
def shortcuts_taken() -> Iterator[None]:
    """Each rests on what Inductor's code reads, so a release that they were not checked against takes none."""
    with contextlib.ExitStack() as stack:
        for shortcut in _SHORTCUTS if torch.__version__ < _FIRST_UNCHECKED_TORCH else ():
            stack.enter_context(shortcut())
        yield
