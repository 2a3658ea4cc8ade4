"""Casts between float32 and float8, in torch and in nvFuser. torch takes every other dtype through float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from explorer.graph.spec import TensorSpec
from explorer.primitives.definition import Code, data_type, operand, operand_as, ops
from explorer.primitives.numbers import held_as
from explorer.torch_internals import TO_COPY
from explorer.torch_internals.fake_cuda import is_pretending

FLOAT8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
_OLDEST_GPU = (8, 9)
_LAST_THAT_ROUNDS_DOWN = 464.0  # to 448, the largest float8_e4m3fn
# The GPU's instruction gives 448 for anything larger. Whether torch does depends on its version.
_OVERFLOWS_TO_NAN = math.isnan(held_as(2 * _LAST_THAT_ROUNDS_DOWN, torch.float8_e4m3fn))


def check(out: TensorSpec, x: TensorSpec) -> str | None:
    if out.dtype == torch.float8_e5m2:
        return "nvFuser's cast to float8_e5m2 stops at 57344 where torch's gives inf; a cast to float8_e4m3fn fuses"
    is_on_a_gpu = out.device.type == "cuda" and (torch.cuda.is_available() or is_pretending())
    if is_on_a_gpu and torch.cuda.get_device_capability(out.device) < _OLDEST_GPU:
        return "this GPU has no float8 casts, which came with sm_89; float16 fuses"
    return None


def narrow_in_torch(out: TensorSpec, x: torch.Tensor) -> torch.Tensor:
    # Spelled out because Inductor's own cast on CUDA saturates.
    return (torch.where(x.abs() > _LAST_THAT_ROUNDS_DOWN, math.nan, x) if _OVERFLOWS_TO_NAN else x).to(out.dtype)


def narrow_in_nvfuser(out: TensorSpec, x: Code) -> Any:
    if not _OVERFLOWS_TO_NAN:
        return ops.cast(_kept_apart(x), data_type(out.dtype))
    overflows = ops.gt(ops.abs(x), operand(_LAST_THAT_ROUNDS_DOWN))
    return ops.cast(ops.where(overflows, operand_as(math.nan, torch.float32), x), data_type(out.dtype))


def widen_in_nvfuser(out: TensorSpec, x: Code) -> Any:
    return _kept_apart(ops.cast(x, data_type(out.dtype)))


def _kept_apart(value: Code) -> Code:
    """The product keeps nvFuser from folding two casts into one, which it may not have."""
    return ops.mul(value, operand(1.0))


def _through_float32(x: torch.Tensor, dtype: torch.dtype, **_: Any) -> Any:
    return x.float().to(dtype) if FLOAT8 & {x.dtype, dtype} else NotImplemented


CASTS: dict[Any, Callable[..., Any]] = dict.fromkeys(
    (TO_COPY, torch.ops.prims.convert_element_type.default), _through_float32
)
