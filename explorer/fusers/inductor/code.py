"""The source of the kernels that Inductor generates."""

from __future__ import annotations

from dataclasses import dataclass

from explorer.fusers.inductor.reasons import log_of
from explorer.partition.fuser import CodeView
from explorer.partition.grouping import GroupedGraph
from explorer.wording import format_bytes, listed, partition_names


@dataclass(frozen=True, repr=False)
class KernelCode:
    """One kernel of Inductor's. `source` is None where it could not be generated.

    kind: "pointwise", "reduction", "scan", "sort", "foreach" or "combo".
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
    launch = log_of(p).launch_of(partition)
    ops, nodes = tuple(op.name for op in p.partition_ops[partition]), (p.primitives.nodes[n] for n in launch.numbers)
    primitives = tuple(node.step.primitive for node in nodes if node.step and not node.is_view)
    lines = tuple(dict.fromkeys(str(p.graph.origins[name]) for name in ops if name in p.graph.origins))
    return KernelCode(
        launch.name, launch.kind, launch.sizes, ops, primitives, lines, launch.bytes, launch.language, launch.source
    )


def kernel_view(p: GroupedGraph, partition: int, made_by: str) -> CodeView:
    """The kernel's source for the canvas's drawer. `made_by` is the grouping's title."""
    kernel, log = kernel_code(p, partition), log_of(p)
    if not kernel.source:
        return CodeView(f"Inductor could not generate its source here: {log.no_source}")
    language, suffix = ("python", "py") if kernel.language == "Triton" else ("cpp", "cpp")
    note = f"Generated {made_by}."
    sharers = [each.partition for each in log.launches if each.name == kernel.name and each.partition is not None]
    if language == "cpp" and len(sharers) > 1:
        note += f" This one function holds the loops of {partition_names(sharers)}."
    head, mark, body = kernel.source.rpartition(f"@triton.jit\ndef {kernel.name}")
    if head:
        note += f" Its imports and launch settings are in plan.inspect({partition}).source."
    return CodeView(note, mark + body, language, f"{kernel.name}.{suffix}")
