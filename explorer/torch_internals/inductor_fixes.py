"""Corrects the places where Inductor's code gives another value than eager, or does not compile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.codegen.cpp import CppKernel, CppVecOverrides
from torch._inductor.codegen.triton import TritonKernelOverrides, TritonOverrides, triton_compute_type
from torch._inductor.index_propagation import IndexPropagation
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.value_ranges import bound_sympy

from explorer.torch_internals import is_negative_zero

# Inductor's caches know nothing of the corrections, so they are told which ones made a kernel.
_CACHE_TAG = hashlib.sha256(inspect.getsource(sys.modules[__name__]).encode()).hexdigest()


@contextlib.contextmanager
def eager_values() -> Iterator[None]:
    """Applies the corrections. They hold for every thread, so no other compilation may run meanwhile."""
    corrections: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (TritonOverrides, "neg", _negation_that_signs_zero),
        (TritonOverrides, "_shaped_constant", _constant_that_signs_zero),
        (TritonKernelOverrides, "masked", _padding_that_signs_zero),
        (TritonKernelOverrides, "index_expr", _position_at_full_width),
        (IndexPropagation, "propagate_sympy", _folding_only_what_fits),
        (CppVecOverrides, "to_dtype", _cast_with_its_keyword),
        (CppVecOverrides, "expm1", _eagers_vector_function),
        (CppVecOverrides, "atanh", _eagers_vector_function),
        # In torch 2.10, the CPU backend skips every cast to half precision that is followed by one back.
        (CppKernel, "cache_dtype_convert", lambda _: lambda *_: None),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, correct in corrections:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, correct(getattr(owner, name))))
        tag = torch.compiler.config.cache_key_tag + _CACHE_TAG
        stack.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
        # This pass drops the addition of a zero, which turns -0.0 into 0.0, and takes the two for one constant.
        stack.enter_context(config.patch(joint_graph_constant_folding=False))  # type: ignore[attr-defined]
        yield


def _negation_that_signs_zero(original: Any) -> Any:
    """Triton negates by subtracting from zero."""

    def neg(x: Any) -> Any:
        return f"{x} * -1.0" if x.dtype.is_floating_point else original(x)

    return staticmethod(neg)


def _constant_that_signs_zero(original: Any) -> Any:
    """Triton reads the literal -0.0 as 0.0."""

    def constant(value: Any, dtype: torch.dtype, shape: Any) -> Any:
        if dtype.is_floating_point and is_negative_zero(value):
            return f"tl.full({shape}, 0.0, {triton_compute_type(dtype)}) * -1.0"
        return original(value, dtype, shape)

    return staticmethod(constant)


def _padding_that_signs_zero(original: Any) -> Any:
    def masked(mask: Any, body: Any, other: Any) -> Any:
        result = original(mask, body, other)
        if is_negative_zero(other):
            return ops.where(mask, result, ops.constant(other, result.dtype)).value
        return result

    return staticmethod(masked)


def _position_at_full_width(original: Any) -> Any:
    """An int64 arange is the kernel's own index, which is int32 where the tensors are small enough."""

    def index_expr(expr: Any, dtype: torch.dtype) -> Any:
        position = original(expr, dtype)
        if dtype != torch.int64 or position.dtype == dtype or not expr.free_symbols:
            return position
        wide = V.kernel.cse.generate(
            V.kernel.compute, f"{position}.to(tl.int64)", bounds=position.bounds, dtype=dtype, shape=position.shape
        )
        wide.mask_vars = position.mask_vars
        return wide

    return staticmethod(index_expr)


def _folding_only_what_fits(original: Any) -> Any:
    """Arithmetic on an arange is folded into the index, which may be int32 and never wraps round as a dtype does."""

    def propagate_sympy(self: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = original(self, name, args, kwargs)
        if not result.is_symbolic or result.value.is_constant():
            return result
        bounds = bound_sympy(result.value.expr, dict(self.var_to_range))
        low, high = _exact_range(result.value.dtype)
        if name == "index_expr" or low <= bounds.lower <= bounds.upper <= high:
            return result
        return self.fallback(name, args, kwargs)

    return propagate_sympy


def _exact_range(dtype: torch.dtype) -> tuple[int, int]:
    """The whole numbers that both an int32 index and `dtype` hold."""
    if dtype == torch.bool:
        return 0, 1
    if dtype.is_floating_point:
        limit = min(int(2 / torch.finfo(dtype).eps), torch.iinfo(torch.int32).max)
        return -limit, limit
    limits = torch.iinfo(dtype if dtype.itemsize < 4 else torch.int32)
    return limits.min, limits.max


def _eagers_vector_function(original: Any) -> Any:
    """Inductor's own formula goes through a number near 1, which loses a small operand."""
    return staticmethod(functools.wraps(original)(lambda x: f"{x}.{original.__name__}()"))


def _cast_with_its_keyword(original: Any) -> Any:
    """Torch 2.10 misspells the last parameter, which it does not use, so its own callers fail."""

    def to_dtype(x: Any, dtype: torch.dtype, src_dtype: Any = None, use_compute_types: bool = True) -> Any:
        return original(x, dtype, src_dtype, use_compute_types)

    return staticmethod(to_dtype)
