"""Modes that change what an op does, such as the one that makes every tensor fake."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes as no_modes

from explorer.torch_internals.fake_cuda import in_this_thread

__all__ = ["no_modes"]


@contextlib.contextmanager
def autocast_frozen() -> Iterator[None]:
    """`torch.autocast` changes nothing. Backward stays on this thread, since a checkpoint runs forward code there."""
    with (
        in_this_thread(torch, "set_autocast_enabled", lambda *_: None),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
