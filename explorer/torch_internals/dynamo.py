"""Dynamo, the front end of torch.compile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._dynamo.backends.registry import register_backend

__all__ = ["register_backend"]


def uncompiled(fn: Any) -> Any:
    """The function or module behind a `torch.compile` wrapper."""
    if isinstance(fn, torch._dynamo.OptimizedModule):
        return fn._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(fn)


@contextlib.contextmanager
def pretend_compiling() -> Iterator[None]:
    """Libraries skip their checks on tensor data when they believe that torch.compile is tracing."""
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        yield


def is_wrapped_number(placeholder: fx.Node) -> bool:
    """Dynamo passes a Python float that has changed between calls as a 0-dim tensor."""
    argument = placeholder.meta.get("grapharg")
    return bool(argument and argument.pass_arg_as_tensor and not argument.is_tensor)
