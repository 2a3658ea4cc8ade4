"""The ways in which a script names the card, and takes a tensor there."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from explorer.errors import warn
from explorer.torch_internals.dry.patches import replaced
from explorer.torch_internals.dry.placement import CardMemory, is_on_card, is_traced, seems_on_card, storage_of
from explorer.torch_internals.dynamo import never_compile
from explorer.torch_internals.fake_cuda import CUDA, META, with_tensors

_BASE: Any = torch._C.TensorBase
_OLD_TYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_FACTORIES = (
    *("tensor", "as_tensor", "asarray", "empty", "zeros", "ones", "full", "arange", "linspace", "eye"),
    *("rand", "randn", "randint", "randperm", "empty_like", "zeros_like", "ones_like"),
)


@contextlib.contextmanager
def moves_to_card(memory: CardMemory) -> Iterator[None]:
    methods: dict[str, Callable[..., Any]] = {
        "to": _to,
        "cuda": _cuda,
        "type": _type,
        "type_as": _type_as,
        "new_tensor": _new_tensor,
        "new": functools.partial(_new, memory),
    }
    old_types: dict[str, Any] = {
        f"{name}Tensor": _OldType(f"{name}Tensor", dtype) for name, dtype in _OLD_TYPES.items()
    }
    with (
        mock.patch.multiple(torch.cuda, **old_types),
        replaced((Tensor,), methods),
        replaced(
            (torch,), {"set_default_tensor_type": functools.partial(_set_default_type, torch.set_default_tensor_type)}
        ),
        replaced((torch.cuda,), {"set_device": _set_device}),
        mock.patch.multiple(FakeTensor, __getitem__=_get_item, __setitem__=_set_item),
        mock.patch.object(FakeTensorMode, "avoid_device_init", True),  # or it would really upload a small constant
        contextlib.nullcontext() if torch._C._has_cuda else _numbers_as_cards(),
    ):
        yield


def note_card(index: int | None) -> None:
    if index:
        warn(f"A dry run has one card, so cuda:{index} is counted as {CUDA}, and its time and memory are added there.")


@contextlib.contextmanager
def _numbers_as_cards() -> Iterator[None]:
    """A torch that was built without CUDA does not take `device=0` for a card."""
    _device_constructors()  # it lists torch's own, once
    factories = {name: _taking_numbers(getattr(torch, name)) for name in _FACTORIES}
    for_jit = {id(factory): f"aten::{name}" for name, factory in factories.items()}
    with (
        mock.patch.dict(torch.jit._builtins._get_builtin_table(), for_jit),
        mock.patch.multiple(torch, **factories),
        replaced((torch._C._nn,), {"_parse_to": functools.partial(_parse_to, torch._C._nn._parse_to)}),
    ):
        yield


def _parse_to(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For `Module.to`."""
    if args and type(args[0]) is int:
        args = (_as_device(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = _as_device(kwargs["device"])
    return real(*args, **kwargs)


def _taking_numbers(original: Callable[..., Tensor]) -> Any:
    def factory(*args: Any, **kwargs: Any) -> Tensor:
        if type(kwargs.get("device")) is int:
            kwargs["device"] = _as_device(kwargs["device"])
        return original(*args, **kwargs)

    never_compile(factory)
    return functools.update_wrapper(factory, original, ("__name__", "__doc__"), ())


def _as_device(named: Any) -> torch.device:
    return torch.device("cuda", named) if isinstance(named, int) else torch.device(named)


def _set_device(device: Any) -> None:
    if device != -1:  # which torch takes for no change
        note_card(_as_device(device).index)


def _to(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        args = (CUDA if seems_on_card(args[0]) else args[0].device, args[0].dtype, *args[1:])
    if args and type(args[0]) in (str, int, torch.device):
        args, kwargs = (), dict(zip(("device", "dtype", "non_blocking", "copy"), args, strict=False)) | kwargs
    if kwargs.get("device") is None:
        return _BASE.to(self, *args, **kwargs)
    device = _as_device(kwargs.pop("device"))
    if device.type == "meta" and not is_traced(self):  # a mode would take it for C++'s name for the card
        with _disable_current_modes():
            return _BASE.to(self, *args, device=device, **kwargs | ({"copy": True} if seems_on_card(self) else {}))
    if device.type != "cuda":
        return _BASE.to(self, *args, device=device, **kwargs)
    note_card(device.index)
    if is_on_card(self):
        return _BASE.to(self, *args, **kwargs)
    return _BASE.to(self, *args, device=META if is_traced(self) else CUDA, **kwargs)


def _cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return _to(self, CUDA if device is None else device, non_blocking=non_blocking, **kwargs)


def _type_as(self: Tensor, other: Tensor) -> Any:
    return _to(self, other)


def _type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return _BASE.type(self).replace("meta", "cuda") if seems_on_card(self) else _BASE.type(self)
    dtype = _type_named(dtype)
    return _to(self, CUDA, dtype.dtype) if isinstance(dtype, _OldType) else _BASE.type(self, dtype, *args, **kwargs)


def _type_named(kind: Any) -> Any:
    is_cudas = isinstance(kind, str) and kind.startswith("torch.cuda.")
    return getattr(torch.cuda, kind.rpartition(".")[2]) if is_cudas else kind


def _set_default_type(real: Callable[[Any], None], kind: Any) -> None:
    kind = _type_named(kind)
    torch.set_default_device(CUDA if isinstance(kind, _OldType) else None)
    real(kind.on_host if isinstance(kind, _OldType) else kind)


class _OldType:
    """Stands in for a type such as `torch.cuda.FloatTensor`."""

    is_cuda = True

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.on_host, self.dtype = getattr(torch, name), dtype

    def __call__(self, *args: Any, **_device: Any) -> Any:
        return _to(self.on_host(*args), CUDA)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype == self.dtype


def _new_tensor(self: Tensor, data: Any, **kwargs: Any) -> Any:
    """On the meta device it would lose its values, and be made behind a tracer's back."""
    if is_traced(self) and not isinstance(data, Tensor):
        like: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        return torch.tensor(data, **like | kwargs)
    return _BASE.new_tensor(self, data, **({"device": CUDA} if seems_on_card(self) else {}) | kwargs)


def _get_item(self: Tensor, index: Any) -> Any:
    return _BASE.__getitem__(self, with_tensors(index))


def _set_item(self: Tensor, index: Any, value: Any) -> None:
    _BASE.__setitem__(self, with_tensors(index), value)


def _new(memory: CardMemory, self: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], (list, tuple)) and not isinstance(args[0], torch.Size):  # values
        return _new_tensor(self, *args, **kwargs)
    tensor = _BASE.new(self, *args, **kwargs)
    if seems_on_card(self):
        memory.place(storage_of(tensor))
    return tensor
