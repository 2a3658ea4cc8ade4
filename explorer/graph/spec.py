"""What is known of a tensor without its values."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """Everything about a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, tensor.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes in memory: an expanded dimension counts once."""
        stored = math.prod(size if step else min(size, 1) for size, step in zip(self.shape, self.stride, strict=True))
        return stored * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Elements from its first to its last in memory, gaps included."""
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    def packed(self) -> TensorSpec:
        """This spec with no gaps or overlap, in the same dimension order."""
        like = torch.empty_like(torch.empty_strided(self.shape, self.stride, device="meta"))
        return replace(self, stride=like.stride())

    def changed(self, *, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None) -> TensorSpec:
        """With another shape, it is contiguous."""
        stride = self.stride if shape is None else tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return TensorSpec(self.shape if shape is None else shape, stride, dtype or self.dtype, self.device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def zeros(self) -> torch.Tensor:
        return torch.zeros(max(self.span, 0), dtype=self.dtype, device=self.device).as_strided(self.shape, self.stride)

    def __str__(self) -> str:
        name = dtype_name(self.dtype)
        for long, short in _SHORT_DTYPES.items():
            name = name.replace(long, short)
        return f"{name}[{', '.join(map(str, self.shape))}]"
