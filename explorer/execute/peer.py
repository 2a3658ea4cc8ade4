"""The callable and the source of a plan that Inductor made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.execute.kernel import Options
from explorer.partition import inductor_options
from explorer.partition.grouping import GroupedGraph
from explorer.wording import format_bytes, listed


@dataclass(frozen=True, repr=False)
class KernelCode:
    """One kernel of Inductor's. `source` is None where it could not be generated.

    kind: "pointwise", "reduction", "scan", "sort" or "foreach".
    sizes: how many results it loops over, and for a reduction how many values go into each.
    primitives: the aten ops that it computes, after Inductor's decompositions.
    """

    name: str
    kind: str
    sizes: tuple[int, ...]
    ops: tuple[str, ...]
    primitives: tuple[str, ...]
    lines: tuple[str, ...]
    bytes: int
    language: str
    source: str | None

    def __repr__(self) -> str:
        sizes = " × ".join(f"{size:,}" for size in self.sizes)
        head = f"# {self.kind} {sizes}, {format_bytes(self.bytes)}: {listed(self.ops)}, from {listed(self.lines)}"
        return f"{head}\n{self.source or f'# No {self.language} source could be generated here.'}"


def kernel_code(p: GroupedGraph, partition: int) -> KernelCode:
    launch = next(launch for launch in p.launches or () if launch.partition == partition)
    ops, nodes = tuple(op.name for op in p.partition_ops[partition]), (p.primitives.nodes[n] for n in launch.numbers)
    primitives = tuple(node.step.primitive for node in nodes if node.step and not node.is_view)
    lines = tuple(dict.fromkeys(str(p.graph.origins[name]) for name in ops if name in p.graph.origins))
    return KernelCode(
        launch.name, launch.kind, launch.sizes, ops, primitives, lines, launch.bytes, launch.language, launch.source
    )


def check_options(options: Options) -> None:
    """Of the options of `compile`, torch.compile has a counterpart to `cuda_graph` alone."""
    if options.executor not in ("auto", "inductor") or options.fast_math or options.tune:
        raise ExplorerError(
            "Inductor's plan runs as torch.compile, so executor, fast_math and tune do not apply. "
            "They are for a plan from program.partition()."
        )


def torch_compiled(fn: Callable[..., Any], settings: inductor_options.Options, options: Options) -> Callable[..., Any]:
    check_options(options)
    config: dict[str, Any] = dict(settings) | ({"triton.cudagraphs": True} if options.cuda_graph else {})
    return torch.compile(fn, dynamic=False, options=config or None)
