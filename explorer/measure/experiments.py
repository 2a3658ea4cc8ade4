"""What a job can measure: one plan, every plan, or one plan at several sizes."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import replace

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.execute.kernel import Options
from explorer.measure.benchmark import Benchmark, PeerPlan, benchmark_for
from explorer.measure.recapture import CaptureFacts, capture_again
from explorer.measure.resize import Inputs, default_sizes, leading_dimension, with_inputs
from explorer.measure.worker import Cancelled
from explorer.partition.grouping import Content, Grouping
from explorer.partition.partitioner import carried_to, partition_all
from explorer.partition.rules import OP_SETS, VIEW_RULES, Rules
from explorer.results.sweep import Sweep, SweepPoint
from explorer.results.timings import Timings
from explorer.step.step import Step


def time_plan(rules: Rules, content: Content, benchmark: Benchmark, options: Options, torch_compile: bool) -> Timings:
    benchmark.add_plan(carried_to(benchmark.step, rules, content), options)
    if torch_compile:
        benchmark.add_torch_compile()
    return benchmark.measure()


def time_peer(plan: PeerPlan, benchmark: Benchmark, options: Options, torch_compile: bool) -> Timings:
    benchmark.add_torch_compile(plan, options)
    if torch_compile and (plan.settings or options.cuda_graph):
        benchmark.add_torch_compile()
    return benchmark.measure()


def rank_plans(benchmark: Benchmark, options: Options, torch_compile: bool) -> Timings:
    benchmark.progress(0, 1, "Finding the distinct plans")
    for grouping, *others in distinct_plans(benchmark.step):
        benchmark.add_plan(grouping, options, [other.rules for other in others])
    if torch_compile:
        benchmark.add_torch_compile()
    return replace(benchmark.measure(), is_ranking=True)


def sweep_sizes(
    rules: Rules,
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
                at_this_size.add_plan(partition_all(at_this_size.step, rules), options)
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


def distinct_plans(step: Step) -> list[list[Grouping]]:
    """Every setting of the three rules, grouped by the partitions it gives. The plainest setting leads its group."""
    settings = [Rules(*setting) for setting in itertools.product(OP_SETS, (False, True), VIEW_RULES)]
    default = Rules()
    settings.sort(key=lambda rules: (rules.ops != default.ops) + rules.single_op + (rules.views != default.views))
    by_digest: dict[str, list[Grouping]] = {}
    for rules in settings:
        grouping = partition_all(step, rules)
        by_digest.setdefault(grouping.digest, []).append(grouping)
    return list(by_digest.values())
