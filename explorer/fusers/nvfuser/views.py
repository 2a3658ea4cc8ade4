"""A partition from its primitives down to CUDA, as the views of the canvas's drawer."""

from __future__ import annotations

from explorer.fusers.nvfuser.code import code_of
from explorer.partition.fuser import CodeView
from explorer.partition.grouping import Grouping
from explorer.results import tables
from explorer.results.timings import Timings

NAMES = ("Primitives", "nvFuser", "Kernels", "CUDA", "Repro")


def code_views(grouping: Grouping, graph: str, partition: int, timings: Timings | None) -> dict[str, CodeView]:
    code, stem = code_of(grouping.graphs[graph], partition), f"{graph}_p{partition}"
    timing, ran = None, ""
    if timings:
        timing = next((each for each in timings.fused.partitions if (each.graph, each.id) == (graph, partition)), None)
        ran = f"This partition ran with the {timings.fused.executor} executor on {timings.hardware}. "

    kernels = CodeView(f"{ran}Kernels are listed after a Run on a GPU.")
    if timing and timing.kernels:
        lines = (f"{tables.duration(k.seconds):>9}  {k.scheduler or '':<18}{k.name}" for k in timing.kernels)
        kernels = CodeView(f"{ran}It became these kernels.", "\n".join(lines), "text")
    cuda = CodeView(f"{ran}CUDA source is shown after a Run in which nvFuser compiled the partition.")
    if timing and timing.cuda_source:
        cuda = CodeView(text=timing.cuda_source, language="cuda", file=f"{stem}.cu")
    how_to_save = f'plan.inspect({partition}, graph="{graph}").save("kernel.py") writes it as a module to import.'
    repro = (timing and timing.repro) or code.repro
    views = (
        CodeView(text=code.primitives, recipe=code.recipe),
        CodeView(how_to_save, code.definition),
        kernels,
        cuda,
        CodeView("A script that runs this partition alone.", repro, file=f"repro_{stem}.py"),
    )
    return dict(zip(NAMES, views, strict=True))
