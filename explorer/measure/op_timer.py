"""Tells the kernels of a real eager run apart by the aten op that launched them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from explorer.graph.spec import TensorSpec
from explorer.measure.kernels import KernelRecorder
from explorer.torch_internals import TorchDispatchMode, pytree


class OpTimer(TorchDispatchMode):
    """Inside it, the kernels of `calls[n]` are labelled `(label, n)`. With no recorder it only lists the calls.

    cold: empty the L2 cache before each op.
    """

    def __init__(self, recorder: KernelRecorder | None = None, label: Hashable = None, cold: bool = False) -> None:
        super().__init__()
        self.calls: list[dict[str, Any]] = []
        self._recorder, self._label, self._cold = recorder, label, cold

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if self._recorder:
            if self._cold:
                self._recorder.mark(None)
                self._recorder.flush_cache()
            self._recorder.mark((self._label, len(self.calls)))
        results = op(*args, **kwargs)
        call = {"op": str(op), "args": args, "kwargs": kwargs, "results": results}
        self.calls.append(pytree.tree_map_only(torch.Tensor, TensorSpec.of, call))
        return results
