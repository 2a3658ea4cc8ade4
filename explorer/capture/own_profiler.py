"""Keeps a program's own `torch.profiler` out of the way while the program is watched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch.autograd.profiler import profile


@contextlib.contextmanager
def profiler_on_host() -> Iterator[None]:
    """It still runs, but asks no GPU for events, and does not follow Python's calls, where it would meet our hooks."""
    make, configure = profile.__init__, profile.config

    def on_host(own: profile, *args: Any, **settings: Any) -> None:
        settings.pop("use_cuda", None)
        settings.update(use_device=None, use_cpu=True)
        make(own, *args, **settings)

    def without_stacks(own: profile, *args: Any, **settings: Any) -> Any:
        with mock.patch.object(own, "with_stack", False), mock.patch.object(own, "with_modules", False):
            return configure(own, *args, **settings)

    with mock.patch.object(profile, "__init__", on_host), mock.patch.object(profile, "config", without_stacks):
        yield
