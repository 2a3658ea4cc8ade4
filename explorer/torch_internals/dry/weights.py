"""Which of the card's tensors are weights, and whether any has left the card, as it must to reach a file."""

from __future__ import annotations

import gc
import time
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from explorer.torch_internals.dry.arrays import expiring_arrays
from explorer.torch_internals.dry.placement import is_traced, is_valueless, storage_of
from explorer.torch_internals.fake_cuda import META


class Weights:
    """What is made from weights alone counts too: a cast, a shard, an average, an optimizer's state."""

    def __init__(self) -> None:
        self.left_at: float | None = None  # when the first did, or any other tensor of made-up values
        self._on_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.array_type = expiring_arrays()

    def follow(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Note an op on the card."""
        verdicts = [_is_weight(each) for each in operands if each.ndim]
        if verdicts and all(verdicts):
            for tensor in results:
                _mark(tensor)

    def note_leaving(self) -> None:
        self.left_at = self.left_at or time.time()

    def note_download(self, source: Tensor, copy: Tensor) -> None:
        if source.numel() > 1 and _is_weight(source):
            self.note_leaving()
            if (storage := storage_of(copy)) is not None and storage.nbytes() == copy.nbytes:
                self._on_host.add(storage)

    def is_host_copy(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._on_host

    def empty_host_copies(self) -> None:
        """Make meta tensors of those that are still alive, so that they cannot pass for trained weights."""
        self.array_type.has_expired = True
        if not self._on_host:
            return
        for tensor in [each for each in gc.get_objects() if type(each) in (Tensor, torch.nn.Parameter)]:
            if self.is_host_copy(tensor):
                empty = torch.empty_like(tensor, device=META, requires_grad=tensor.requires_grad)
                torch._C._swap_tensor_impl(tensor, empty)


def _is_weight(tensor: Tensor) -> bool:
    if isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
        _mark(tensor)  # so that its views are known
        return True
    return hasattr(storage_of(tensor), "holds_weights")


def _mark(tensor: Tensor) -> None:
    if is_valueless(tensor) and not is_traced(tensor) and (storage := storage_of(tensor)) is not None:
        vars(storage)["holds_weights"] = True
