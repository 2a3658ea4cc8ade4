"""What a tensor on the card becomes when it is printed, pickled or handed to another library."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from explorer.errors import ExplorerError
from explorer.torch_internals.dry.patches import replaced
from explorer.torch_internals.dry.placement import CardMemory, seems_on_card, storage_of, truthfully
from explorer.torch_internals.dry.weights import Weights
from explorer.torch_internals.fake_cuda import CUDA, META

LARGE = 2**16  # elements. A copy of so many stand-ins is never filled in or written out
_REPR, _REDUCE, _NUMPY = Tensor.__repr__, Tensor.__reduce_ex__, Tensor.numpy
_PICKLED = "is_from_a_dry_run"


@contextlib.contextmanager
def leaving_the_card(memory: CardMemory, weights: Weights) -> Iterator[None]:
    methods: dict[str, Callable[..., Any]] = {
        "__repr__": _repr,
        "__reduce_ex__": functools.partial(_without_values, weights),
        "numpy": functools.partial(_numpy, weights),
        "__dlpack__": functools.partial(_exported, Tensor.__dlpack__),
    }
    interface = functools.partial(_exported, vars(Tensor)["__cuda_array_interface__"].fget)
    unpickled = property(fset=lambda tensor, _: memory.place(storage_of(tensor)))
    with (
        replaced((Tensor,), methods),
        mock.patch.object(Tensor, "__cuda_array_interface__", property(interface)),
        mock.patch.object(Tensor, _PICKLED, unpickled, create=True),
    ):
        yield


def _repr(self: Tensor, **kwargs: Any) -> str:
    if not seems_on_card(self):
        return _REPR(self, **kwargs)
    with truthfully():
        return _REPR(self, **kwargs).replace("device='meta'", f"device='{CUDA}'")


def _without_values(weights: Weights, self: Tensor, protocol: Any) -> Any:
    """It is pickled as a meta tensor, which takes no room, and which a dry run loads to its card."""
    if not (seems_on_card(self) or (weights.is_host_copy(self) and self.numel() >= LARGE)):
        return _REDUCE(self, protocol)
    if self.numel() > 1:
        weights.note_leaving()
    if type(self) is not Tensor or self.layout != torch.strided:
        with truthfully():
            return _REDUCE(self, protocol)
    empty = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=META)
    vars(empty).update(vars(self) | {_PICKLED: True})
    return _REDUCE(empty.requires_grad_(self.requires_grad), protocol)


def _numpy(weights: Weights, self: Tensor, *, force: bool = False) -> Any:
    if not seems_on_card(self):
        array = _NUMPY(self, force=force)
        return array.view(weights.array_type) if weights.is_host_copy(self) else array
    if force:
        return self.detach().cpu().numpy()
    raise TypeError(
        f"can't convert {CUDA} device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host memory first."
    )


def _exported(real: Callable[..., Any], self: Tensor, *args: Any, **kwargs: Any) -> Any:
    if seems_on_card(self):
        raise ExplorerError("In a dry run a tensor on the card has no memory, so no other library can be given it.")
    return real(self, *args, **kwargs)
