"""The Python state as a recorded call found it, so that the same call can be timed later."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from explorer.capture.state.holders import Holder
from explorer.capture.state.snapshot import PythonState


class Rewind:
    """Made after the call, from the state taken before. Tensors keep their new values, and optimizers their state."""

    def __init__(self, state: PythonState) -> None:
        optimizers = [item for item in state.objects if isinstance(item, torch.optim.Optimizer)]
        kept = {
            id(part) for one in optimizers for part in (vars(one), one.state, *one.state.values(), *one.param_groups)
        }
        self._holders = [
            holder
            for holder in state.writable()
            if id(holder.target) not in kept and holder.differences(holder.before) and not _has_gradient(holder)
        ]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for holder in self._holders:
                stack.callback(holder.reset, holder.read())
                holder.reset(holder.before)
            yield


def _has_gradient(holder: Holder) -> bool:
    """Then the new one serves, and the old one's memory can go."""
    return isinstance(holder.target, torch.Tensor) and holder.target.grad is not None
