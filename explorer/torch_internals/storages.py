"""Finds the storages behind tensors and modules, says what one takes on a card, and hears when one is resized."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from explorer.torch_internals.dynamo import never_compile

_BLOCK_BYTES = 512


def allocated_bytes(nbytes: int) -> int:
    """What CUDA's caching allocator takes for a request."""
    return -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES


def stored_parts(tensor: Any) -> list[torch.Tensor]:
    """The tensor itself, or those that it wraps, as a DTensor does its shard. A fake or sparse one has none."""
    if not issubclass(type(tensor), torch.Tensor) or nn.parameter.is_lazy(tensor):
        return []
    if type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl:
        is_plain = torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return [tensor] if is_plain and not (is_wrapped or tensor.is_nested) else []
    names = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else ()
    return [part for name in names for part in stored_parts(getattr(tensor, name, None))]


def members_of(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, buffers and submodules. One that is still being built may have none."""
    tables = (vars(module).get(name, {}) for name in ("_parameters", "_buffers", "_modules"))
    return {name: member for table in tables for name, member in table.items()}


def accumulated_leaf(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` an autograd node sets, if it is such a node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]


@contextmanager
def hearing_resizes(heard: Callable[[torch.UntypedStorage], None]) -> Iterator[None]:
    """Calls `heard` after each `storage.resize_()`, which does not pass the dispatcher."""
    resize = torch.UntypedStorage.resize_

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        heard(storage)
        return result

    never_compile(resize_)
    with mock.patch.object(torch.UntypedStorage, "resize_", resize_):
        yield
