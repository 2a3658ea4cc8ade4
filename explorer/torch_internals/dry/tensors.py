"""Has the card's tensors say that they are CUDA's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from explorer.torch_internals.dry.patches import answering, replaced
from explorer.torch_internals.dry.placement import (
    CardMemory,
    address_on_card,
    is_on_card,
    is_traced,
    is_valueless,
    seems_on_card,
    storage_of,
)
from explorer.torch_internals.dynamo import never_compile
from explorer.torch_internals.fake_cuda import CUDA, META

_BASE: Any = torch._C.TensorBase
_ANSWERS = {"device": CUDA, "is_cuda": True, "is_meta": False}


@contextlib.contextmanager
def tensors_on_cuda(memory: CardMemory) -> Iterator[None]:
    attributes: dict[str, Any] = {name: _Answer(name, answer) for name, answer in _ANSWERS.items()}
    methods: dict[str, Callable[..., Any]] = {
        "get_device": _get_device,
        "data_ptr": _data_ptr,
        "pin_memory": pinned,
        "is_pinned": _is_pinned,
        "record_stream": answering(None),
        "share_memory_": functools.partial(_share_memory, Tensor.share_memory_),
    }
    functions: dict[str, Callable[..., Any]] = {
        "_has_compatible_shallow_copy_type": functools.partial(_can_share, torch._has_compatible_shallow_copy_type),
        "_group_tensors_by_device_and_dtype": functools.partial(_grouped, torch._C._group_tensors_by_device_and_dtype),
    }
    with (
        mock.patch.multiple(Tensor, data=_Data(), **attributes),
        mock.patch.object(Tensor, "_make_wrapper_subclass", staticmethod(_wrapper)),
        replaced((Tensor,), methods),
        replaced((torch.UntypedStorage,), _storage_methods(memory)),
        replaced((torch, torch._C), functions),
    ):
        yield


class _Attribute:
    """Stands before one of TensorBase's attributes. A torch function mode knows it by its name."""

    def __init__(self, name: str) -> None:
        self.__name__, self._real = name, getattr(_BASE, name)

    def __get__(self, tensor: Tensor | None, _owner: Any = None) -> Any:
        return self if tensor is None else self._real.__get__(tensor)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        self._real.__set__(tensor, value)


class _Answer(_Attribute):
    def __init__(self, name: str, answer: Any) -> None:
        super().__init__(name)
        self._answer = answer

    def __get__(self, tensor: Tensor | None, _owner: Any = None) -> Any:
        return self._answer if tensor is not None and seems_on_card(tensor) else super().__get__(tensor)


class _Data(_Attribute):
    """`parameter.data = ...` may move it to the card or back, which C++ refuses for a meta tensor."""

    def __init__(self) -> None:
        super().__init__("data")

    def __set__(self, tensor: Tensor, data: Tensor) -> None:
        if not _crosses(tensor, data):
            super().__set__(tensor, data)
            return
        moved = data.detach().requires_grad_(tensor.requires_grad)
        if tensor.is_leaf and tensor.grad is not None:
            moved.grad = tensor.grad.detach().to(data)
        hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        torch._C._swap_tensor_impl(tensor, moved)
        if tensor.requires_grad:  # assigning them registers them with the new autograd state
            tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks


for _method in (_Attribute.__get__, _Answer.__get__, _Data.__set__):
    never_compile(_method)


def _crosses(tensor: Tensor, other: Tensor) -> bool:
    return is_valueless(tensor) != is_valueless(other) and (is_on_card(tensor) or is_on_card(other))


def _can_share(real: Callable[..., bool], tensor: Tensor, other: Tensor) -> bool:
    """If so, `Module.to` keeps each parameter, and with it tied weights and an optimizer that was made earlier."""
    return _crosses(tensor, other) or real(tensor, other)


def _get_device(self: Tensor) -> Any:
    return 0 if seems_on_card(self) else _BASE.get_device(self)


def _data_ptr(self: Tensor) -> int:
    """Libraries tell tied weights by it."""
    storage = storage_of(self) if seems_on_card(self) else None
    return _BASE.data_ptr(self) + (0 if storage is None else address_on_card(storage) or 0)  # type: ignore[no-any-return]


def _share_memory(real: Callable[[Tensor], Tensor], self: Tensor) -> Tensor:
    """A card's memory is always shared."""
    return self if seems_on_card(self) else real(self)


def _is_pinned(self: Tensor, device: Any = None) -> bool:
    return hasattr(storage_of(self), "is_pinned_for_card")


def pinned(self: Tensor, device: Any = None) -> Tensor:
    if not is_traced(self):
        vars(storage_of(self))["is_pinned_for_card"] = True
    return self


def _wrapper(cls: type, *args: Any, **kwargs: Any) -> Any:
    """A subclass such as DTensor gives C++ the device that its inner tensor names."""
    if kwargs.get("device") != CUDA:
        return _BASE._make_wrapper_subclass(cls, *args, **kwargs)
    wrapper = _BASE._make_wrapper_subclass(cls, *args, **kwargs | {"device": META})
    vars(storage_of(wrapper))["address_on_card"] = 0  # the memory is its inner tensor's
    return wrapper


def _grouped(real: Callable[..., Any], *args: Any) -> dict[Any, Any]:
    return {(CUDA if device == META else device, dtype): lists for (device, dtype), lists in real(*args).items()}


def _storage_methods(memory: CardMemory) -> dict[str, Callable[..., Any]]:
    to, data_ptr, resize = torch.UntypedStorage.to, torch.UntypedStorage.data_ptr, torch.UntypedStorage.resize_

    def moved(self: torch.UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
        """As `torch.load` does."""
        if torch.device(device).type != "cuda":
            return to(self, device=device, non_blocking=non_blocking)
        memory.place(storage := torch.UntypedStorage(self.nbytes(), device=META))
        return storage

    def resized(self: torch.UntypedStorage, size: int) -> Any:
        resize(self, size)
        if address_on_card(self):
            memory.place(self)
        return self

    return {
        "to": moved,
        "cuda": lambda self, device=None, non_blocking=False: moved(self, device=CUDA),
        "resize_": resized,
        "data_ptr": lambda self: address_on_card(self) or data_ptr(self),
    }
