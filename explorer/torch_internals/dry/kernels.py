"""Has torch's dispatcher take CUDA's paths for the card's tensors, in this thread and in those that start meanwhile."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from explorer.torch_internals.dispatch import flat_tensors, taken_off
from explorer.torch_internals.dry.patches import replaced
from explorer.torch_internals.dry.placement import CardMemory, is_traced, is_valueless, storage_of
from explorer.torch_internals.dynamo import never_compile
from explorer.torch_internals.fake_cuda import META, WHOLE_ON_CUDA, autocast_ops, run_autocast

aten = torch.ops.aten
Kernels = Mapping[Any, Callable[..., Any]]

# A key above autograd that torch keeps for modes and never uses. Only a thread that includes it comes to its kernels.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)  # type: ignore[arg-type]
_ONLY_KEY, _BELOW = torch._C.DispatchKeySet(_KEY), torch._C._dispatch_keyset_full_after(_KEY)


@functools.cache
def _fall_through() -> torch.library.Library:
    """It stays for good, since a thread may outlive the dry run."""
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    return library


@contextlib.contextmanager
def dispatching(
    mode: TorchDispatchMode, composites: Kernels, memory: CardMemory, *, has_real_tensors: bool
) -> Iterator[None]:
    """`mode` runs every op. `composites` replace the ops that look at the device in C++."""
    _fall_through()
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]
    casts: dict[tuple[Tensor, torch.dtype], Tensor] = {}

    def started(thread: threading.Thread) -> None:
        with _in_this_thread(mode):
            start(thread)

    def clear_casts(clear: Any = torch.clear_autocast_cache) -> None:
        casts.clear()
        clear()

    cast, keys_of = functools.partial(_cast, casts), torch._ops.key_extractor
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        replaced((torch,), {"clear_autocast_cache": clear_casts}),
        mock.patch.object(threading.Thread, "_bootstrap_inner", started),
        # A higher-order op is dispatched in Python, where nothing falls through the key.
        mock.patch.object(torch._ops, "key_extractor", lambda *args: keys_of(*args) - _ONLY_KEY),
        _in_this_thread(mode),
    ):
        autocasts = set(autocast_ops()) - {aten._cudnn_rnn.default}  # its autocast calls cuDNN
        for op in {*autocasts, *composites}:
            kernel = functools.partial(_as_on_cuda, op, cast if op in autocasts else None, composites.get(op))
            library.impl(op, kernel, _KEY_NAME, with_keyset=True)
        # A real GPU's kernels allocate with these too, and must never be given a meta tensor.
        for op in () if has_real_tensors else (aten.empty.memory_format, aten.empty_strided.default):
            library.impl(op, functools.partial(_empty, op, memory), _KEY_NAME)
        for op in (aten.to.device, aten.to.dtype_layout):
            library.impl(op, functools.partial(_to_device, op), _KEY_NAME, with_keyset=True)
        for op in WHOLE_ON_CUDA:
            library.impl(op, functools.partial(op._op_dk, torch._C.DispatchKey.Autograd), "AutogradMeta")
        yield


@contextlib.contextmanager
def _in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    lifted_on_host = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would upload its values where no mode sees it
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        taken_off(mode)
        torch._C._set_only_lift_cpu_tensors(lifted_on_host)


def _as_on_cuda(op: Any, cast: Any, composite: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [tensor for tensor in flat_tensors(args, kwargs) if is_valueless(tensor)]
    if tensors and cast and torch.is_autocast_enabled("cuda"):
        return run_autocast(op, args, kwargs, cast)
    if any(map(is_traced, tensors)):  # a redispatch would pass by the kernels that tracing has in Python
        with torch._C._ExcludeDispatchKeyGuard(_ONLY_KEY):
            return op(*args, **kwargs)
    if tensors and composite:
        return composite(*args, **kwargs)
    return op.redispatch(keys & _BELOW, *args, **kwargs)


def _cast(casts: dict[tuple[Tensor, torch.dtype], Tensor], tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast narrows each weight once, until its outermost block ends."""
    if not is_valueless(tensor):
        return tensor
    is_weight = tensor.dtype == torch.float32 != dtype and tensor.requires_grad and tensor.is_leaf
    is_kept = is_weight and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not is_kept or tensor._is_view() or is_traced(tensor):
        return tensor.to(dtype)
    if (tensor, dtype) not in casts:
        with torch.enable_grad():
            casts[tensor, dtype] = tensor.to(dtype)
    return casts[tensor, dtype]


def _empty(op: Any, memory: CardMemory, /, *args: Any, **kwargs: Any) -> Any:
    """Every factory ends here, even while modes are off, as they are when Dynamo makes an optimizer's state."""
    is_for_card = getattr(kwargs.get("device"), "type", None) == "cuda"
    with torch._C._ExcludeDispatchKeyGuard(_ONLY_KEY):
        if not is_for_card or torch._C._len_torch_dispatch_stack():
            return op(*args, **kwargs)
        tensor = op(*args, **kwargs | {"device": META})
    memory.place(storage_of(tensor))
    return tensor


def _to_device(op: Any, keys: Any, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """C++ would ask a driver which card "cuda" is, and a tracer would really upload a small constant."""

    def named(value: Any) -> Any:
        if type(value) is not torch.device or value.type != "cuda":
            return value
        return META if is_traced(tensor) else torch.device("cuda", value.index or 0)

    return _as_on_cuda(op, None, None, keys, tensor, *map(named, args), **{k: named(v) for k, v in kwargs.items()})


for _kernel in (_as_on_cuda, _empty, _to_device):
    never_compile(_kernel)
