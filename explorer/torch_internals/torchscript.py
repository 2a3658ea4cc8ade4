"""Lets a trace see the tensors that a TorchScript function makes from numbers."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from explorer.torch_internals.fake_cuda import in_this_thread

_MAKE_TENSORS = ("aten::tensor", "aten::as_tensor")


def scripts_as_python() -> AbstractContextManager[None]:
    """Runs such a function's Python source in its place, as Dynamo does. TorchScript fills them outside any mode."""
    call = torch.jit.ScriptFunction.__call__

    def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = getattr(function, "_torchdynamo_inline", None)
        if source and any(map(function.inlined_graph.findAllNodes, _MAKE_TENSORS)):
            return source(*args, **kwargs)
        return call(function, *args, **kwargs)

    return in_this_thread(torch.jit.ScriptFunction, "__call__", run)
