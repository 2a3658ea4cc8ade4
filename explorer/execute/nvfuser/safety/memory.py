"""What a launch is given: its threads, and the memory that each of its tensors owns."""

from __future__ import annotations

import ctypes
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

ITEM_BYTES = {
    **dict.fromkeys(["bool", "int8_t", "uint8_t", "__e4m3", "__e5m2"], 1),
    **dict.fromkeys(["int16_t", "uint16_t", "__half", "__bfloat"], 2),
    **dict.fromkeys(["int", "uint32_t", "float"], 4),
    **dict.fromkeys(["int64_t", "uint64_t", "double", "std::complex<float>"], 8),
    "std::complex<double>": 16,
}
_PARAMETER = re.compile(r"Tensor<(.+?), (\d+), (\d+)> (\w+)|[^,\s][^,]*")


class UnsafeKernel(RuntimeError):
    """A kernel was not launched, because it was not shown to keep to its own memory."""


@dataclass(frozen=True)
class Buffer:
    """Memory that a kernel knows by one name, with the bytes that it may read and write, counted from `address`."""

    name: str
    item_bytes: int
    address: int
    readable: range
    writable: range


@dataclass(frozen=True)
class Operand:
    """A tensor that is handed to a fusion."""

    addresses: range
    shape: tuple[int, ...]
    is_destination: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, *, is_destination: bool) -> Operand:
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        addresses = range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
        return cls(addresses, tuple(tensor.shape), is_destination)


@dataclass(frozen=True)
class TensorArgument:
    """A kernel's tensor. Its sizes are in the order of its dimensions, and its strides may be in that of memory."""

    name: str
    item_bytes: int
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """One launch of a kernel."""

    source: str
    index_bytes: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    tensors: tuple[TensorArgument, ...]
    buffers: tuple[Buffer, ...]


def item_bytes(item: str, index_bytes: int) -> int:
    """The size of a type in a kernel whose indexes have `index_bytes`."""
    if item != "nvfuser_index_t" and item not in ITEM_BYTES:
        raise UnsafeKernel(f"its kernel cannot be checked, since the size of {item} is not known")
    return ITEM_BYTES.get(item, index_bytes)


def tensor_arguments(source: str, index_bytes: int, arguments: Any) -> list[TensorArgument]:
    """Reads the tensors among the arguments that are about to go to the driver."""
    signature, index = source.partition("\n")[0], ctypes.c_int32 if index_bytes == 4 else ctypes.c_int64
    tensors = []
    for at, found in enumerate(_PARAMETER.finditer(signature, signature.rindex("(") + 1, signature.rindex(")"))):
        if found[4]:
            rank = int(found[2])
            numbers = tuple((index * (rank + int(found[3]))).from_address(arguments[at] + 8))
            address = ctypes.c_uint64.from_address(arguments[at]).value
            size = item_bytes(found[1], index_bytes)
            tensors.append(TensorArgument(found[4], size, address, numbers[:rank], numbers[rank:]))
    return tensors


class Owners:
    """Says what memory each tensor owns, through the launches of one call of a fusion."""

    def __init__(self, operands: Sequence[Operand]) -> None:
        self._operands = operands
        self._made: list[range] = []  # the addresses of nvFuser's own tensors so far

    def buffer(self, tensor: TensorArgument) -> Buffer:
        """A view that nvFuser took between two kernels may read all of its base."""
        start = tensor.address

        def covering(owned: list[range]) -> range:
            return range(min(r.start for r in owned) - start, max(r.stop for r in owned) - start) if owned else range(0)

        around = [operand for operand in self._operands if start in operand.addresses]
        same = [operand for operand in around if (operand.addresses.start, operand.shape) == (start, tensor.sizes)]
        if operands := same or around:
            readable = covering([operand.addresses for operand in operands])
            writable = covering([operand.addresses for operand in operands if operand.is_destination])
        else:
            writable = range(_stored_elements(tensor) * tensor.item_bytes)
            self._made.append(range(start, start + writable.stop))
            readable = covering([made for made in self._made if start in made])
        return Buffer(tensor.name, tensor.item_bytes, start, readable, writable)


def _stored_elements(tensor: TensorArgument) -> int:
    """How many elements nvFuser allocated for a tensor of its own, which has no gaps and may be expanded."""
    if all(tensor.strides):
        return math.prod(tensor.sizes)

    def stored_if_ordered(sizes: Sequence[int]) -> int | None:
        stored = 1
        for size, stride in zip(reversed(sizes), reversed(tensor.strides), strict=False):
            if stride not in (0, stored):
                return None
            stored *= size if stride else 1
        return stored

    fitting = set(filter(None, map(stored_if_ordered, itertools.permutations(tensor.sizes))))
    # Its strides may fit several orders of its dimensions. Then torch's allocator may know which one it has.
    if len(fitting) > 1 and (allocated := _bytes_allocated_at(tensor.address) // tensor.item_bytes) in fitting:
        return allocated
    return stored_if_ordered(tensor.sizes) or min(fitting, default=1)


def _bytes_allocated_at(address: int) -> int:
    """0 if no block of torch's caching allocator starts there."""
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    live = (block for block in blocks if block["address"] == address and block["state"] == "active_allocated")
    return next((block["requested_size"] for block in live), 0)
