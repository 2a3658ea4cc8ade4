"""Remembers what an op gave on fake tensors, and makes the same again when a later layer repeats the call.

Torch has such a cache, but a hit in it costs several times as much, and it leaves out common ops such as `split`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

DEVICE_OF = torch.ops.prim.device.default
_META = torch.device("meta")
_PLAIN_TYPES = frozenset(
    (int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_NEED_MORE_THAN_LAYOUTS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class _UnusualError(Exception):
    """An argument is more than a plain value or a dense fake tensor."""


@functools.cache
def _depends_only_on_layouts(op: Any) -> bool:
    return (
        type(op) is torch._ops.OpOverload
        and op.namespace in ("aten", "prims")
        and torch._C._dispatch_has_kernel(op.name())
        and not op._schema.is_mutable
        and not op.name().startswith("aten::lift")  # these make a constant
        and bool(op._schema.returns)
        and all(str(result.type) in ("Tensor", "List[Tensor]") for result in op._schema.returns)
        and _NEED_MORE_THAN_LAYOUTS.isdisjoint(op.tags)
        and not op.has_kernel_for_dispatch_key(_COMPOSITE)
    )


def is_plain_op(op: Any) -> bool:
    """Whether it is one of torch's own, writes to nothing, is not made of others, and gives tensors of known shapes."""
    return _depends_only_on_layouts(op) and _COMPOSITE not in op.py_kernels


def device_in_cpp(tensor: FakeTensor) -> torch.device:
    return fake_tensor._DISPATCH_META_HANDLERS[DEVICE_OF]((tensor,))  # type: ignore[return-value]


class Call(NamedTuple):
    """A plain op's call. Two with the same `key` give results that are alike."""

    key: Hashable
    tensors: list[FakeTensor]


def call_of(mode: FakeTensorMode, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call | None:
    """None if the results could depend on more than a key holds."""
    if not is_plain_op(op):
        return None
    key, tensors = [id(op), torch.get_default_dtype(), torch.is_inference_mode_enabled(), *kwargs], list[FakeTensor]()
    try:
        _describe((*args, *kwargs.values()), mode, key, tensors)
    except _UnusualError:
        return None
    return Call(tuple(key), tensors)


def _describe(values: Iterable[Any], mode: FakeTensorMode, key: list[Any], tensors: list[FakeTensor]) -> None:
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            key += kind, value
        elif kind is list or kind is tuple:
            key += kind, len(value)
            _describe(value, mode, key, tensors)
        elif _is_ordinary(value, mode):
            key.append(_layout(value))
            tensors.append(value)
        else:
            raise _UnusualError


def _is_ordinary(value: Any, mode: FakeTensorMode) -> bool:
    return (
        type(value) is FakeTensor
        and value.fake_mode is mode
        and value.constant is None
        and value.layout is torch.strided
        and not value.is_nested
        and not value._has_symbolic_sizes_strides
    )


def _layout(tensor: FakeTensor) -> tuple[Any, ...]:
    return (
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.untyped_storage().nbytes(),
        tensor.dtype,
        tensor.fake_device,
        tensor.requires_grad,
        tensor.is_conj(),
        tensor.is_neg(),
        tensor.is_inference(),
        tensor._is_zerotensor(),
    )


class _Form:
    """How to make a fake tensor like a given one. A view is made on the memory of its call's first tensor."""

    def __init__(self, tensor: FakeTensor, is_view: bool) -> None:
        self._shape, self._stride, self._offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        self._dtype, self._device, self._is_view = tensor.dtype, device_in_cpp(tensor), is_view
        self._attributes = dict(vars(tensor))
        allows_pointer = tensor.fake_mode._allow_unsafe_data_ptr_access
        self._guard_pointer = (
            torch._C._set_warn_deprecated_on_mutable_data_ptr
            if allows_pointer
            else torch._C._set_throw_on_mutable_data_ptr
        )

    def meta(self, operands: Sequence[FakeTensor]) -> torch.Tensor:
        meta = torch.empty_strided(self._shape, self._stride, dtype=self._dtype, device=_META)
        if self._is_view:
            meta.set_(operands[0].untyped_storage(), self._offset, self._shape, self._stride)
        return meta

    def fake(self, meta: torch.Tensor) -> FakeTensor:
        fake = torch.Tensor._make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=self._device
        )
        self._guard_pointer(fake)
        vars(fake).update(self._attributes)
        return fake


class Results:
    """What a call gave: a tensor, or a tuple or list of them."""

    def __init__(self, container: type | None, forms: list[_Form]) -> None:
        self._container, self._forms = container, forms

    @classmethod
    def of(cls, mode: FakeTensorMode, op: Any, call: Call, given: Any) -> Results | None:
        """None unless results that are made again come out the same as those `given`."""
        container = type(given) if type(given) in (tuple, list) else None
        tensors = given if container else [given]
        operands = set(map(id, call.tensors))
        if not all(_is_ordinary(tensor, mode) and id(tensor) not in operands for tensor in tensors):
            return None
        is_view = op.is_view or op is torch.ops.aten._unsafe_view.default
        results = cls(container, [_Form(tensor, is_view) for tensor in tensors])
        [again] = results.made(call, copies=1)
        return results if _aliased_layouts(call, again) == _aliased_layouts(call, tensors) else None

    def made(self, call: Call, copies: int) -> list[list[FakeTensor]]:
        """New results for `call`, as several lists of tensors on the same memory."""
        with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
            metas = [form.meta(call.tensors) for form in self._forms]
            return [list(map(_Form.fake, self._forms, metas)) for _ in range(copies)]

    def packed(self, tensors: list[FakeTensor]) -> Any:
        """The tensors as the op returns them."""
        return self._container(tensors) if self._container else tensors[0]


def _aliased_layouts(call: Call, results: Sequence[FakeTensor]) -> list[Any]:
    """Each result's layout and dispatch keys, with the first of the operands and results that has its memory."""
    first: dict[int, int] = {}
    for at, tensor in enumerate((*call.tensors, *results)):
        first.setdefault(tensor.untyped_storage()._cdata, at)
    return [(_layout(each), torch._C._dispatch_keys(each), first[each.untyped_storage()._cdata]) for each in results]
