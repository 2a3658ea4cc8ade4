"""Every private torch API that the package uses, so that a new torch release breaks one folder."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._refs.linalg
import torch._refs.nn.functional
import torch._refs.special
from torch import nn
from torch._decomp import decomposition_table
from torch._inductor import inductor_prims
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "TorchDispatchMode",
    "decomposition_table",
    "pytree",
    "suggest_memory_format",
]

Boxed = Callable[[list[Any]], Sequence[Any]]  # takes a list, and empties it so that inputs can be freed early

set_grad_enabled = torch._C._set_grad_enabled
without_torch_function = torch._C.DisableTorchFunction
assert_async = torch._assert_async
any_autocast = torch._C._is_any_autocast_enabled
# Takes sizes, strides and a step in offset. Autograd does not know its result for a view.
untracked_view = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
FMA = inductor_prims.fma
TO_COPY = torch.ops.aten._to_copy.default
UNCHECKED_INDEX = torch.ops.aten._unsafe_index.Tensor
NEAREST_UPSAMPLING = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in "123"]
SMOOTH_UPSAMPLING = [f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")]
MODULE_CALL_CODE = nn.Module._call_impl.__code__
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # the dicts behind a module's attributes
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOK_SETTINGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
SAVING_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
TORCH_OPERATORS = (torch._ops.OpOverloadPacket, torch._ops.OperatorBase, torch._library.custom_ops.CustomOpDef)
RNN_WEIGHT_CACHE = "_flat_weight"  # how the names of an RNN's lists of its own parameters begin


_TRACING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FUNCTIONAL)
_SWITCHES = (
    torch.get_default_dtype,
    torch._C._get_deterministic_algorithms,
    torch._C._get_cudnn_enabled,
    torch._C._get_mkldnn_enabled,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_enabled,
)


def switches() -> tuple[Any, ...]:
    """The settings of torch's C++ side that choose which ops a call becomes, apart from autocast and the grad mode."""
    return *map(operator.call, _SWITCHES), torch._C._len_torch_function_stack() and torch.get_default_device()


def is_negative_zero(value: object) -> bool:
    """Python's `==` takes -0.0 for 0.0, and so do several of torch's passes."""
    return isinstance(value, float) and value == 0 and math.copysign(1, value) < 0


def is_transformed() -> bool:
    """Whether forward AD or a transform such as vmap is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_under_tracer() -> bool:
    return bool(
        is_dynamo_compiling()
        or torch._C._is_tracing()
        or (torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)))
    )


def layouts_check(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Whether these tensors still have their types, sizes, strides and flags. It may say no when they have."""
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(guards.check, *tensors)


def attention_order(*, prefers_cudnn: bool) -> list[SDPBackend]:
    """The attention backends that are turned on, in the order that CUDA tries them."""
    cuda, order = torch.backends.cuda, [SDPBackend(number) for number in torch._C._get_sdp_priority_order()]
    if prefers_cudnn and order[:3] == [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]:
        order.insert(0, SDPBackend.CUDNN_ATTENTION)
    is_on = {
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }
    return [backend for backend in order if is_on.get(backend)]


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true of a tensor subclass."""
    tensor._is_param = True  # type: ignore[attr-defined]


def is_traced(tensor: torch.Tensor) -> bool:
    while torch._C._functorch.is_batchedtensor(tensor):  # under vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return isinstance(tensor, (FunctionalTensor, FakeTensor)) or is_inside_traced(tensor)


def is_inside_traced(value: object) -> bool:
    """Whether it is what a traced tensor wraps. Under vmap, a torch function mode sees torch's own work on those."""
    return type(value) is torch.Tensor and torch._is_functional_tensor(value)


def version_of(tensor: torch.Tensor) -> int:
    """Counts the in-place writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def has_no_values(tensor: torch.Tensor) -> bool:
    """Whether it is fake or on the meta device, whatever it says of itself."""
    return is_traced(tensor) or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Meta)


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema  # type: ignore[no-any-return]


_BINDINGS = frozenset(
    f"aten.{name}"
    for names in (
        "view.default t.default transpose.int permute.default expand.default unsqueeze.default squeeze.dim select.int",
        "mm.default addmm.default bmm.default clone.default convolution.default",
    )
    for name in names.split()
)


def fastest_entry(op: Any) -> Any:
    """A model calls its views and matrix products by the thousand, and their bindings take half the time."""
    if str(op) in _BINDINGS:
        name = op.overloadpacket.__name__
        return getattr(torch._C.TensorBase, name, None) or getattr(torch, name)
    return op._op if type(op) is torch._ops.OpOverload else op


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


def nvfuser_version() -> str:
    from nvfuser_direct.version import _version_str

    return _version_str  # type: ignore[no-any-return]


def is_tensor_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()
