"""What a table row needs in order to add its primitive to an nvFuser `FusionDefinition`."""

from __future__ import annotations

from typing import Any

import torch

NVFUSER_DTYPES = {
    torch.bool: "Bool",
    torch.int32: "Int32",
    torch.int64: "Int",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}
# nvFuser's Python API has no types for these. They are computed in int32 and wrapped around after each step.
NARROW_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16})
HALVES = frozenset({torch.float16, torch.bfloat16})
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Definition:
    def __init__(self, nvfuser: Any, fd: Any) -> None:
        self._nvfuser, self.fd, self.ops = nvfuser, fd, fd.ops

    def dtype(self, dtype: torch.dtype) -> Any:
        return getattr(self._nvfuser.DataType, NVFUSER_DTYPES[torch.int32 if dtype in NARROW_INTEGERS else dtype])

    def operand(self, value: Any) -> Any:
        """A tensor as it is, or a Python number at full width."""
        if type(value) not in _SCALAR_DTYPES:
            return value
        return self.fd.define_scalar(value, dtype=self.dtype(_SCALAR_DTYPES[type(value)]))

    def operand_as(self, value: Any, dtype: torch.dtype) -> Any:
        """Like `operand`, where no tensor beside it would keep a number from making the result double."""
        if type(value) not in _SCALAR_DTYPES:
            return value
        rounded = torch.tensor(value, dtype=_SCALAR_DTYPES[type(value)]).to(dtype).item()
        return self.fd.define_scalar(rounded, dtype=self.dtype(torch.float32 if dtype in HALVES else dtype))

    def as_dtype(self, value: Any, dtype: torch.dtype) -> Any:
        """nvFuser has promotion rules of its own, so each result is brought to the dtype that torch gives it."""
        if value.dtype() != self.dtype(dtype):
            value = self.ops.cast(value, self.dtype(dtype))
        if dtype in NARROW_INTEGERS:
            limits = torch.iinfo(dtype)
            shifted = self.ops.sub(value, self.operand(limits.min))
            masked = self.ops.bitwise_and(shifted, self.operand(limits.max - limits.min))
            value = self.ops.add(masked, self.operand(limits.min))
        return value
