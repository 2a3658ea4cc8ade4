"""What a kernel has to do, and the classes of kernel whose measured efficiency applies to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from explorer.graph.spec import TensorSpec

CLOCK = 1.7e9  # about every card's


class Work(NamedTuple):
    """`classes` go from the general to the particular. The rest are seconds at the data sheet's rates.

    blocks: a cycle for each block of threads, shared among the multiprocessors.
    serial: a cycle for each step that one block takes, which no larger card would shorten.
    """

    classes: tuple[str, ...]
    memory: float
    compute: float = 0.0
    blocks: float = 0.0
    serial: float = 0.0

    @classmethod
    def of(cls, words: list[str], *seconds: float) -> Work:
        """Each word narrows the class before it."""
        return cls(tuple(" ".join(words[: n + 1]) for n in range(len(words))), *seconds)


def inner_dim(spec: TensorSpec) -> int | None:
    """The dimension whose neighbours are nearest in memory, counted from the last."""
    steps = [(step, -dim) for dim, (size, step) in enumerate(zip(spec.shape, spec.stride, strict=True)) if size > 1]
    return -min(moving)[1] - len(spec.shape) if (moving := [each for each in steps if each[0]]) else None


def reduces_inner(spec: TensorSpec, dims: int | Sequence[int] | None) -> bool:
    listed = [dims] if isinstance(dims, int) else dims or range(len(spec.shape))
    return inner_dim(spec) in {dim if dim < 0 else dim - len(spec.shape) for dim in listed}


def is_channels_last(spec: TensorSpec) -> bool:
    return len(spec.shape) in (4, 5) and max(spec.shape[2:]) > 1 and inner_dim(spec) == 1 - len(spec.shape)


def channels_last(spec: TensorSpec) -> TensorSpec:
    if len(spec.shape) != 4:
        return spec
    _, channels, height, width = spec.shape
    return replace(spec, stride=(height * width * channels, 1, width * channels, channels))


def is_dense(spec: TensorSpec) -> bool:
    return spec.span == spec.numel == spec.nbytes // spec.dtype.itemsize


def rounded_up(size: float, multiple: int) -> int:
    return int(-(-size // multiple) * multiple)
