"""Under `combo_kernels`, independent kernels share a launch. Only the code generator settles which."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._inductor import scheduler
from torch._inductor.codegen.simd import SIMDScheduling

from explorer.torch_internals.scheduler.schedule import ScheduledCall


def pieces_of(node: Any) -> list[Any]:
    """The kernels that the scheduler has gathered in a combo, or else the node itself."""
    return list(node.snodes) if _is_combo(node) else [node]


def _is_combo(node: Any) -> bool:
    return isinstance(node, scheduler.ForeachKernelSchedulerNode) and node.use_custom_partition_algo


class Combos:
    """The code generator deals each of the scheduler's combos out into kernels, and then calls them in order."""

    def __init__(self) -> None:
        self._kernels: list[list[Any]] = []  # the pieces of each
        self._called = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        generate = SIMDScheduling.generate_combo_kernel_code

        def generated(backend: Any, *args: Any, **kwargs: Any) -> Any:
            kernels = generate(backend, *args, **kwargs)
            if _is_combo(backend.scheduler.current_node):
                self._kernels += [list(pieces) for _, _, pieces in kernels]
            return kernels

        with mock.patch.object(SIMDScheduling, "generate_combo_kernel_code", generated):
            yield

    def next_called(self, node: Any) -> list[Any]:
        """The pieces in the kernel that is now called for a node of the scheduler's."""
        if not _is_combo(node):
            return [node]
        self._called += 1
        return self._kernels[self._called - 1]

    def launched(self, nodes: list[Any]) -> Iterator[list[Any]]:
        """The pieces of each launch, in order. Those that the code generator did not reach stand alone."""
        for node in nodes:
            pieces = pieces_of(node)
            kernels = [kernel for kernel in self._kernels if kernel[0] in pieces]
            yield from kernels or ([piece] for piece in pieces)


def as_one(pieces: list[ScheduledCall]) -> ScheduledCall:
    """One launch for them all. Each piece has its own blocks of threads, so what two of them read is read twice."""
    return ScheduledCall(
        "combo",
        pieces[0].name,
        bytes=sum(piece.bytes for piece in pieces),
        nodes=list(dict.fromkeys(node for piece in pieces for node in piece.nodes)),
        results=[node for piece in pieces for node in piece.results],
        buffers=frozenset().union(*(piece.buffers for piece in pieces)),
        stores=[buffer for piece in pieces for buffer in piece.stores],
        language=pieces[0].language,
        source=pieces[0].source,
        turns=max(piece.turns for piece in pieces),
        pieces=pieces,
    )
