"""Which meta tensors stand for the card's, and how much memory they would take. A script's own stay meta tensors."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from explorer.torch_internals.storages import allocated_bytes

_BASE = torch._C.TensorBase
_is_meta, _storage = _BASE.is_meta.__get__, _BASE.untyped_storage  # type: ignore[attr-defined]
# No processor maps such an address, so native code that is given one cannot reach real memory.
_ADDRESSES = itertools.count(1 << 62, 1 << 40)
_thread = threading.local()


def is_valueless(tensor: torch.Tensor) -> bool:
    """Whether C++ takes it for a meta tensor. The card's are, and so are their fakes."""
    with torch._C.DisableTorchFunction():
        return _is_meta(tensor)  # type: ignore[no-any-return]


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        return _storage(tensor) if torch._C._has_storage(tensor) else None


def address_on_card(storage: torch.UntypedStorage) -> int | None:
    return getattr(storage, "address_on_card", None)


def is_on_card(tensor: torch.Tensor) -> bool:
    """Whether a dry run has put it on its card. That stays so once the dry run has ended."""
    if not is_valueless(tensor) or is_traced(tensor):
        return False
    if (shard := getattr(tensor, "_local_tensor", None)) is not None:  # a DTensor
        return is_on_card(shard)
    storage = storage_of(tensor)
    return storage is None or address_on_card(storage) is not None


def seems_on_card(tensor: torch.Tensor) -> bool:
    """What a script is told."""
    return is_on_card(tensor) and not getattr(_thread, "is_truthful", False)


@contextlib.contextmanager
def truthfully() -> Iterator[None]:
    """This thread's tensors say that they are meta tensors, as torch's own meta kernels expect."""
    before, _thread.is_truthful = getattr(_thread, "is_truthful", False), True
    try:
        yield
    finally:
        _thread.is_truthful = before


class CardMemory:
    """The storages on a card, from when they are placed there to when they are freed."""

    def __init__(self, workspace: int) -> None:
        self.allocated = self.peak = workspace
        self._sizes: dict[int, int] = {}  # by address

    def place(self, storage: torch.UntypedStorage | None) -> None:
        """Put a storage on the card, or note that its size has changed."""
        if storage is None:
            return
        address = address_on_card(storage) or vars(storage).setdefault("address_on_card", next(_ADDRESSES))
        if address not in self._sizes:
            weakref.finalize(storage, self._free, address).atexit = False
        size = allocated_bytes(storage.nbytes())
        self.allocated += size - self._sizes.get(address, 0)
        self._sizes[address] = size
        self.peak = max(self.peak, self.allocated)

    def holds(self, storage: torch.UntypedStorage | None) -> bool:
        return storage is not None and address_on_card(storage) in self._sizes

    def reset_peak(self) -> None:
        self.peak = self.allocated

    def _free(self, address: int) -> None:
        self.allocated -= self._sizes.pop(address)
