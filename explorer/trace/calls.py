"""Gathers a step's kernels into calls, each of which should be one of a plan's groups."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass

from explorer.trace.events import Kernel, Span
from explorer.trace.names import dispatched, is_inductors, kind_by_name, plain_name

# A library's helpers, which come before or after the kernel that does its work.
_BEFORE = re.compile(r"^Memset|nchwToNhwc|nhwcAddPadding|init_device_workspace|dot_do_o|prepare_grouped|scal_kernel")
_AFTER = re.compile(r"nhwcToNchw|splitKreduce|split_k_kernel|reduce_wgrad|convert_dq|lpnorm_cleanup|splitkv_combine")


@dataclass(eq=False)
class Call:
    """The kernels of one `op`. Where the trace shows none, as in a CUDA graph, it is one kernel with its helpers."""

    kernels: list[Kernel]
    main: Kernel
    op: Span | None

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def kind(self) -> str:
        """As far as its kernel's name tells."""
        return kind_by_name(self.main.name)


def calls_of(kernels: Iterable[Kernel], planned: Container[str]) -> list[Call]:
    """`planned` has the `plain_name` of each op that is looked for. A kernel's op is the outermost of those."""
    calls: list[Call] = []
    by_op: dict[Span, Call] = {}
    helpers: list[Kernel] = []
    for kernel in kernels:
        if kernel.is_transfer:
            continue
        if op := _op_of(kernel, planned):
            if op not in by_op:
                calls.append(by_op.setdefault(op, Call([], kernel, op)))
            by_op[op].kernels.append(kernel)
        elif _BEFORE.search(kernel.name):
            helpers.append(kernel)
        elif calls and _AFTER.search(kernel.name):
            calls[-1].kernels += [*helpers, kernel]
            helpers = []
        else:
            calls.append(Call([*helpers, kernel], kernel, None))
            helpers = []
    return [*calls, Call(helpers, helpers[0], None)] if helpers else calls


def _op_of(kernel: Kernel, planned: Container[str]) -> Span | None:
    if is_inductors(kernel.name) or (kernel.call and "GraphLaunch" in kernel.call.name):
        return None
    ops = dispatched(kernel)
    return next((op for op in ops if plain_name(op.name) in planned), ops[-1] if ops else None)
