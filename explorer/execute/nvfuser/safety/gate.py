"""Lets a fusion's kernels be launched only once they are shown to be safe."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.execute.nvfuser.safety.accesses import with_registers_aligned
from explorer.execute.nvfuser.safety.binaries import Binary, cubin_at, loaded_binaries
from explorer.execute.nvfuser.safety.hooks import hooks
from explorer.execute.nvfuser.safety.memory import ITEM_BYTES, Call, Operand, Owners, UnsafeKernel, tensor_arguments
from explorer.execute.nvfuser.safety.proof import prove_safe

WIDEST_VECTOR_BYTES = 32  # on any card
OWN_THREADS = ["parallel_compile"]  # nvFuser's option to turn off, since only the calling thread is heard
_Kernels = dict[int, Binary]  # by handle


class Gate:
    """Guards one fusion, whose first `reads` operands are inputs and whose others are destinations.

    nvFuser chooses kernels and their arguments by its operands' shapes, strides and alignment. So a call that is
    like an earlier one in those is as safe as that was, and goes unchecked.
    """

    def __init__(self, reads: int) -> None:
        self._reads = reads
        self._kernels = _Kernels()
        self._passed: dict[Hashable, list[str]] = {}  # for each layout of the operands, the source of each launch

    def guarding(self, operands: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
        """Inside, nvFuser may run the fusion on these operands. An unsafe launch raises `UnsafeKernel` instead."""
        return contextlib.nullcontext() if _layout(operands) in self._passed else self._checking(operands)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """Inside, nvFuser may compile the fusion ahead of a call."""
        return hooks().listening(_Inspector(self._kernels, Owners([])))

    def cuda_source(self, operands: Sequence[torch.Tensor]) -> str:
        """The kernels that ran for operands like these."""
        return "\n".join(self._passed[_layout(operands)])

    @contextlib.contextmanager
    def _checking(self, operands: Sequence[torch.Tensor]) -> Iterator[None]:
        owners = Owners([Operand.of(each, is_destination=at >= self._reads) for at, each in enumerate(operands)])
        inspector = _Inspector(self._kernels, owners)
        with hooks().listening(inspector):
            yield
        self._passed[_layout(operands)] = inspector.launched


class _Inspector:
    """Listens to one call into nvFuser, and adds what it compiles to `kernels`."""

    def __init__(self, kernels: _Kernels, owners: Owners) -> None:
        self._kernels, self._owners = kernels, owners
        self._unloaded: list[Binary] = []
        self.launched: list[str] = []

    def compiling(self, program: str) -> str:
        start, end = program.rindex("__global__"), program.rindex("} // namespace")
        source = with_registers_aligned(program[start:end])
        (index_type,) = re.findall(r"typedef (\w+) nvfuser_index_t;", program)
        self._unloaded.append(Binary(source, ITEM_BYTES[index_type], b""))
        return program[:start] + source + program[end:]

    def loading(self, image: int) -> None:
        self._unloaded[-1] = replace(self._unloaded[-1], image=cubin_at(image))

    def compiled(self, kernel: int) -> None:
        self._kernels[kernel] = loaded_binaries[kernel] = self._unloaded.pop()

    def launching(self, kernel: int, sizes: tuple[int, ...], arguments: Any) -> None:
        if kernel not in self._kernels:
            raise UnsafeKernel("its kernel's source was not seen, so it cannot be checked")
        source, index_bytes = self._kernels[kernel].source, self._kernels[kernel].index_bytes
        tensors = tuple(tensor_arguments(source, index_bytes, arguments))
        buffers = tuple(map(self._owners.buffer, tensors))
        prove_safe(Call(source, index_bytes, sizes[:3], sizes[3:6], sizes[6], tensors, buffers))
        self.launched.append(source)


def _layout(operands: Sequence[torch.Tensor]) -> Hashable:
    return tuple([(each.shape, each.stride(), each.data_ptr() % WIDEST_VECTOR_BYTES) for each in operands])
