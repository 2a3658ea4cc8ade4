"""Fake tensors that are on CUDA as far as Python can tell, with no driver and in a CPU-only build.

Autograd and torch's bindings ask the driver about any tensor that C++ believes to be on CUDA. So C++ is told "meta".
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from explorer.torch_internals.autograd import meta_gradients, overridden
from explorer.torch_internals.card_caches import card_forgotten
from explorer.torch_internals.card_properties import properties

CUDA, META = torch.device("cuda", 0), torch.device("meta")
_HOST = torch.device("cpu")
_Key = torch._C.DispatchKey
# Each is one op on CUDA, and a composite on the meta device.
WHOLE_ON_CUDA = [
    getattr(torch.ops.aten, name).default for name in ("_fused_rms_norm", "silu_backward", "mish_backward")
]
_DEVICE = torch.ops.prim.device.default


@contextlib.contextmanager
def fakes_on_cuda(
    card: Any, composites: Mapping[Any, Callable[..., Any]], *, keeps_host: bool = False
) -> Iterator[None]:
    """Every fake tensor made inside is on `card`, a row of the table of cards. With `keeps_host`, the CPU's are not.

    `composites` replace the ops that look at the device in C++.
    """
    new, dispatch = FakeTensor.__new__, FakeTensor.__torch_dispatch__.__func__  # type: ignore[attr-defined]

    def for_python(device: Any) -> torch.device:
        return _HOST if keeps_host and torch.device(device).type == "cpu" else CUDA

    def for_cpp(device: Any) -> torch.device:
        return META if for_python(device) == CUDA else _HOST

    def made(cls: Any, mode: Any, elem: Any, device: Any, *args: Any, **kwargs: Any) -> FakeTensor:
        tensor = new(cls, mode, elem, for_cpp(device), *args, **kwargs)
        tensor.fake_device = device
        return tensor

    def assigned(tensor: FakeTensor, name: str, value: Any) -> None:  # the fake of a view is given the real device
        torch.Tensor.__setattr__(tensor, name, for_python(value) if name == "fake_device" else value)

    def device_in_cpp(args: Any) -> torch.device:
        return META if args[0].fake_mode.in_kernel_invocation else for_cpp(args[0].fake_device)

    def dispatched(cls: Any, func: Any, types: Any, args: Any = (), *rest: Any, **kwargs: Any) -> Any:
        return device_in_cpp(args) if func is _DEVICE else dispatch(cls, func, types, args, *rest, **kwargs)

    with (
        card_forgotten(),
        mock.patch.object(FakeTensor, "__new__", staticmethod(made)),
        mock.patch.object(FakeTensor, "__torch_dispatch__", classmethod(dispatched)),
        mock.patch.object(FakeTensor, "__setattr__", assigned),
        mock.patch.object(FakeTensor, "is_cuda", property(lambda tensor: tensor.fake_device == CUDA)),
        mock.patch.object(FakeTensor, "is_meta", False),
        mock.patch.dict(fake_tensor._DISPATCH_META_HANDLERS, {_DEVICE: device_in_cpp}),
        mock.patch.object(fake_tensor, "init_gpu_context", lambda _: None),
        mock.patch.object(FakeTensorMode, "cache", _results_on(card, keeps_host)),
        in_this_thread(torch.cuda, "get_device_properties", lambda device=None: properties(card)),
        in_this_thread(torch.cuda, "current_device", lambda: 0),
        in_this_thread(torch.backends.cudnn, "is_acceptable", lambda _: False),  # an RNN would repack its weights
        mock.patch.object(torch._C, "_conv_determine_backend_memory_format", cudnn_memory_format),
        meta_gradients(),
        overridden(
            _Key.AutogradMeta,
            {**composites, **{op: functools.partial(op._op_dk, _Key.Autograd) for op in WHOLE_ON_CUDA}},
        ),
        contextlib.ExitStack() as stack,
    ):
        for op in WHOLE_ON_CUDA:
            stack.enter_context(mock.patch.object(op, "decompose", lambda *_, **__: NotImplemented))
        yield


@functools.cache
def _results_on(_card: Any, _keeps_host: bool) -> dict[Any, Any]:
    """What fake ops have given under this pretence. Torch's own cache has what they give without one."""
    return {}


def is_pretending() -> bool:
    """Inside `fakes_on_cuda`, where torch.cuda describes the named card."""
    return "is_cuda" in vars(FakeTensor)


@contextlib.contextmanager
def never_moved() -> Iterator[None]:
    """Torch 2.16 would see that the fake of `torch.tensor(...)` is not on the CPU, and trace a copy back to it."""
    earlier = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(False)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(earlier)


@contextlib.contextmanager
def in_this_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """For a function that eager code calls too, which may be running in another thread."""
    original, thread = getattr(owner, name), threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    try:
        with mock.patch.object(owner, name, chosen):
            yield
    finally:
        replacement = original  # a module that was imported meanwhile may have kept the patch


def with_tensors(index: Any) -> Any:
    """An index with its lists of numbers as tensors. Indexing would make meta tensors behind the tracer's back."""
    if isinstance(index, tuple):
        return tuple(map(with_tensors, index))
    is_numbers = isinstance(index, (list, range)) and all(isinstance(n, int) for n in tree_leaves(list(index)))
    return torch.tensor(index, dtype=None if index else torch.long) if is_numbers else index


def retarget(graph: fx.Graph) -> None:
    """C++ has written its own idea of the device into the ops that make tensors."""
    for node in graph.nodes:
        device = CUDA if getattr(node.meta.get("val"), "device", CUDA) != _HOST else _HOST
        if any(isinstance(value, torch.device) and value != device for value in (*node.args, *node.kwargs.values())):
            node.args, node.kwargs = _on(device, (node.args, node.kwargs))


def _on(device: torch.device, arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda value: device if type(value) is torch.device else value)


def cudnn_memory_format(input: torch.Tensor, weight: torch.Tensor, _backend: Any = None) -> torch.memory_format:
    """A convolution gives channels_last if either operand has it."""
    formats = [suggest_memory_format(tensor) for tensor in (input, weight) if tensor.dtype != torch.float64]
    return next((each for each in formats if each != torch.contiguous_format), torch.contiguous_format)


@contextlib.contextmanager
def cuda_autocast() -> Iterator[None]:
    """Autocast for any device is CUDA's, with CUDA's lists of ops, and applies to the fake tensors."""

    def for_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: function(*("cuda" if arg in ("cpu", "meta") else arg for arg in args))

    outer = next((kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), None)
    dtype = torch.get_autocast_dtype(outer or "cuda")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", enabled=False))
        for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
            stack.enter_context(in_this_thread(torch, name, for_cuda(getattr(torch, name))))
        stack.enter_context(in_this_thread(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False))
        stack.enter_context(in_this_thread(torch.cuda, "is_bf16_supported", lambda *_, **__: True))
        stack.enter_context(torch.autocast("cuda", dtype, enabled=bool(outer)))
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_Key.AutocastCUDA))
        stack.enter_context(overridden(_Key.AutocastCUDA, {op: _autocast_kernel(op) for op in autocast_ops()}))
        yield


@functools.cache
def autocast_ops() -> list[Any]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    paths = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    return [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in paths]


def _autocast_kernel(op: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: run_autocast(op, args, kwargs, lambda tensor, dtype: tensor.to(dtype))


def run_autocast(op: Any, args: Any, kwargs: Any, cast: Callable[[torch.Tensor, torch.dtype], torch.Tensor]) -> Any:
    """Asks torch's own autocast what it would call, by showing it probes in place of the tensors, and calls that."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
        probes = tree_map_only(torch.Tensor, lambda tensor: _Probe(tensor, tensor.dtype), (args, kwargs))
        try:
            with torch._C._DisablePythonDispatcher():
                op(*probes[0], **probes[1])
        except _Called as called:
            op, *probes = called.args
    with torch._C._DisableAutocast():
        args, kwargs = tree_map_only(_Probe, lambda probe: cast(probe.tensor, probe.dtype), probes)
        return op(*args, **kwargs)


class _Called(Exception):
    pass


class _Probe(torch.Tensor):
    tensor: torch.Tensor

    @staticmethod
    def __new__(cls: Any, tensor: torch.Tensor, dtype: torch.dtype) -> Any:
        probe = torch._C.TensorBase._make_wrapper_subclass(cls, tensor.shape, dtype=dtype, device=CUDA)
        probe.tensor = tensor
        return probe

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.to.dtype:
            return _Probe(args[0].tensor, args[1])
        raise _Called(func, args, kwargs or {})
