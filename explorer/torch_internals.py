"""Every private torch API that the package uses, so that a new torch release breaks one file."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
import torch._refs.linalg
import torch._refs.nn.functional
import torch._refs.special
from torch import fx, nn
from torch._decomp import decomposition_table
from torch._dynamo.backends.registry import register_backend
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "TorchDispatchMode",
    "decomposition_table",
    "pytree",
    "register_backend",
]

Boxed = Callable[[list[Any]], Sequence[Any]]  # takes a list, and empties it so that inputs can be freed early

set_grad_enabled = torch._C._set_grad_enabled
any_autocast = torch._C._is_any_autocast_enabled
next_autograd_number = torch.autograd._get_sequence_nr
MODULE_CALL_CODE = nn.Module._call_impl.__code__


def running_autograd_number() -> int:
    """During backward: the sequence number of the autograd node that is running."""
    return torch._C._current_autograd_node()._sequence_nr()  # type: ignore[no-any-return]


def fastest_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only `torch.func` needs."""
    bare = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    is_transforming = torch._C._are_functorch_transforms_active
    return lambda *args: function.apply(*args) if is_transforming() else bare(*args)  # type: ignore[no-untyped-call]


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, (FunctionalTensor, FakeTensor))


def version_of(tensor: torch.Tensor) -> int:
    """Counts the in-place writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema  # type: ignore[no-any-return]


def fastest_entry(op: Any) -> Any:
    """An operator's C++ entry point, which saves a Python frame on each call."""
    return op._op if type(op) is torch._ops.OpOverload else op


def uncompiled(fn: Any) -> Any:
    """The function or module behind a `torch.compile` wrapper."""
    if isinstance(fn, torch._dynamo.OptimizedModule):
        return fn._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(fn)


@contextlib.contextmanager
def pretend_compiling() -> Iterator[None]:
    """Libraries skip their checks on tensor data when they believe that torch.compile is tracing."""
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        yield


@contextlib.contextmanager
def meta_gradients() -> Iterator[None]:
    """Under tracing, a composite op with a Python meta kernel, such as nll_loss, loses its gradient on meta tensors."""
    key = torch._C.DispatchKey
    packets = [getattr(torch.ops.aten, name) for name in list(torch.ops.aten)]
    composite = [
        op
        for op in {getattr(packet, overload) for packet in packets for overload in list(packet)}
        if isinstance(op, torch._ops.OpOverload) and key.Meta in op.py_kernels and key.AutogradMeta not in op.py_kernels
        if torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key.CompositeImplicitAutograd)
    ]
    for op in composite:
        op.py_impl(key.AutogradMeta)(op.decompose)
    try:
        yield
    finally:
        for op in composite:
            del op.py_kernels[key.AutogradMeta]
            op._dispatch_cache.clear()


def aot_trace(
    flat_fn: Callable[..., list[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    *,
    on_forward: Callable[[fx.GraphModule], Boxed],
    on_backward: Callable[[fx.GraphModule], Boxed],
    on_joint: Callable[[fx.GraphModule, int], None],
    recompute: bool,
) -> Callable[..., Sequence[torch.Tensor]]:
    """Trace without running. The result applies input mutations, restores aliasing and hooks into autograd."""

    class Flat(nn.Module):
        def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
            return flat_fn(*inputs)

    def compiler(receive: Callable[[fx.GraphModule], Boxed]) -> Any:
        def compile_graph(module: fx.GraphModule, _inputs: Any) -> Boxed:
            run = receive(module)
            run._boxed_call = True  # type: ignore[attr-defined]
            return run

        return compile_graph

    def split(joint: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        on_joint(joint, settings["num_fwd_outputs"])
        return (min_cut_rematerialization_partition if recompute else default_partition)(joint, inputs, **settings)

    settings = {"force_non_lazy_backward_lowering": True, "donated_buffer": False, "backward_pass_autocast": "off"}
    with (
        torch._functorch.config.patch(settings),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),  # compiled parts are traced through
        # torch logs a shape error in full before it raises it.
        mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True),
    ):
        return aot_module_simplified(Flat(), tensors, compiler(on_forward), compiler(on_backward), split)  # type: ignore


def input_position(placeholder: fx.Node) -> int | None:
    """Which of the traced tensors a placeholder stands for. Aliased inputs may be merged into one that has none."""
    return getattr(placeholder.meta.get("desc"), "idx", None)


def output_position(tangent: fx.Node) -> int | None:
    """Which output a placeholder of the backward graph is the gradient of."""
    return getattr(getattr(tangent.meta.get("desc"), "output", None), "idx", None)


def is_wrapped_number(placeholder: fx.Node) -> bool:
    """Dynamo passes a Python float that has changed between calls as a 0-dim tensor."""
    argument = placeholder.meta.get("grapharg")
    return bool(argument and argument.pass_arg_as_tensor and not argument.is_tensor)


def inductor_compile(fn: Callable[..., Any], inputs: Sequence[torch.Tensor], options: dict[str, Any]) -> Any:
    import torch._inductor.config
    from torch._inductor.codegen.cpp import CppKernel

    def compile_it() -> Any:
        # In torch 2.10, the CPU backend skips every cast to half precision that is followed by one back.
        casts_kept = mock.patch.object(CppKernel, "cache_dtype_convert", lambda *_: None, create=True)
        with torch._inductor.config.patch(options), casts_kept, torch.no_grad():  # type: ignore[attr-defined]
            tensors: list[Any] = [tensor.detach() for tensor in inputs]
            return torch._inductor.compile(make_fx(fn, tracing_mode="fake")(*tensors), tensors)

    # A partition compiles in the middle of an autograd call, whose thread-local modes break Inductor's tracing.
    with ThreadPoolExecutor(1) as fresh:
        return fresh.submit(compile_it).result()


def inductor_cpp_compilers() -> list[str]:
    import torch._inductor.config

    return [name for name in torch._inductor.config.cpp.cxx if name]


def aten_source(fn: Callable[..., Any], make_inputs: Callable[[], Sequence[torch.Tensor]]) -> str:
    """`fn` as the source of `forward(self, *inputs)`. It is traced on fake tensors, so it needs no device."""
    with FakeTensorMode():
        return make_fx(fn)(*make_inputs()).code  # type: ignore[no-any-return]


def storage_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def tensor_address(tensor: torch.Tensor) -> int:
    """The one pointer that a C++ `at::Tensor` consists of."""
    return tensor._cdata


def spin(cycles: int) -> None:
    """Launch a CUDA kernel, named `spin_kernel`, that only waits."""
    torch.cuda._sleep(cycles)


def gpu_events(profile: Any) -> list[tuple[str, int, int]]:
    """Name, start and length in ns of each kernel, copy and fill. `profile.events()` takes seconds on a model."""
    return [
        (torch._C._demangle(event.name()), event.start_ns(), event.duration_ns())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]


def versions_kept(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Writes that are undone afterwards must not invalidate a graph that saved these tensors for backward."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(t for t in tensors if not t.is_inference()))


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base
