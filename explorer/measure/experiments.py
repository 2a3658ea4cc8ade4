"""What a job can measure: one plan, every plan, or one plan at several sizes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.execute.kernel import Options
from explorer.measure.benchmark import Benchmark, PeerPlan, benchmark_for
from explorer.measure.recapture import CaptureFacts, capture_again
from explorer.measure.resize import Inputs, default_sizes, leading_dimension, with_inputs
from explorer.measure.worker import Cancelled
from explorer.partition.grouping import Content, Fuser, Grouping, carried
from explorer.results.sweep import Sweep, SweepPoint
from explorer.results.timings import Timings
from explorer.step.step import Step

Experiment = Callable[..., Timings]  # takes a `Benchmark`, `options` and `torch_compile`


def time_plan(fuser: Fuser, content: Content, benchmark: Benchmark, options: Options, torch_compile: bool) -> Timings:
    step = benchmark.step
    graphs = {name: carried(graph, step.verdicts[name], fuser, content) for name, graph in step.graphs.items()}
    benchmark.add_plan(Grouping(step, fuser, graphs), options)
    if torch_compile:
        benchmark.add_torch_compile()
    return benchmark.measure()


def time_peer(plan: PeerPlan, benchmark: Benchmark, options: Options, torch_compile: bool) -> Timings:
    benchmark.add_torch_compile(plan, options)
    if torch_compile and (plan.settings or options.cuda_graph):
        benchmark.add_torch_compile()
    return benchmark.measure()


def rank_plans(fusers: Sequence[Fuser], benchmark: Benchmark, options: Options, torch_compile: bool) -> Timings:
    benchmark.progress(0, 1, "Finding the distinct plans")
    for grouping, *others in _distinct_plans(benchmark.step, fusers):
        benchmark.add_plan(grouping, options, others)
    if torch_compile:
        benchmark.add_torch_compile()
    return replace(benchmark.measure(), is_ranking=True)


def sweep_sizes(
    fuser: Fuser,
    inputs: Inputs | None,
    sizes: Sequence[int],
    benchmark: Benchmark,
    options: Options,
    torch_compile: bool,
) -> Sweep:
    subject, autocast = benchmark.sandbox.fresh_subject(), benchmark.sandbox.facts.autocast
    benchmark.progress(0, 1, "Choosing the sizes")
    resized = with_inputs(subject, inputs) if inputs else leading_dimension(subject, autocast)
    sizes = sizes or default_sizes(resized, autocast)
    points, skipped = [], []
    for done, size in enumerate(sizes):

        def progress(_done: int, _total: int, text: str, done: int = done, size: int = size) -> None:
            benchmark.progress(done, len(sizes), f"{text} at size {size}")

        try:
            progress(0, 1, "Capturing the program")
            sized = resized(size)
            step = capture_again(sized, autocast)
            with benchmark_for(sized, CaptureFacts.of(step), step.whole, progress) as at_this_size:
                at_this_size.add_plan(fuser.group(at_this_size.step), options)
                if torch_compile:
                    at_this_size.add_torch_compile()
                points.append(SweepPoint(size, at_this_size.measure(partition_time=False)))
        except ExplorerError as error:
            if isinstance(error, Cancelled) or options.strict:
                raise
            benchmark.sandbox.synchronize()  # after a CUDA fault, no later size could run
            skipped.append(f"Size {size} was skipped: {error}")
    if not points:
        raise ExplorerError(f"No size could be measured. {skipped[-1]}")
    for text in skipped:
        warnings.warn(text, ExplorerWarning, stacklevel=2)
    axis = "size: the number given to the function that makes the inputs" if inputs else "size: the leading dimension"
    return Sweep(tuple(points), tuple(skipped), axis)


def _distinct_plans(step: Step, fusers: Sequence[Fuser]) -> list[list[Grouping]]:
    """The fusers' groupings, with those that have the same partitions together, and otherwise in order."""
    by_digest: dict[str, list[Grouping]] = {}
    for fuser in fusers:
        grouping = fuser.group(step)
        by_digest.setdefault(grouping.digest, []).append(grouping)
    return list(by_digest.values())
