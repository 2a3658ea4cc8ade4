"""The things that can be measured. Each runs in whichever process it is handed to."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.execute.options import Options
from explorer.measure.bench import Bench, bench_for
from explorer.measure.identity import Identity, capture_again
from explorer.measure.process import Cancelled
from explorer.measure.resize import Inputs, default_sizes, leading_dimension, with_inputs
from explorer.measure.sweep import Sweep, SweepPoint
from explorer.measure.timings import Timings
from explorer.partition.partitioner import Partitioning, partition_all
from explorer.partition.rules import OP_SETS, VIEW_RULES, Rules
from explorer.primitives.lowered import Lowered
from explorer.primitives.recorded import Recorded
from explorer.progress import Progress


@dataclass(frozen=True)
class Benchmark:
    rules: Rules
    options: Options
    torch_compile: bool

    def __call__(self, bench: Bench, progress: Progress) -> Timings:
        bench.add_plan(self.rules, self.options)
        if self.torch_compile:
            bench.add_torch_compile()
        return bench.measure()


@dataclass(frozen=True)
class Rank:
    options: Options
    torch_compile: bool

    def __call__(self, bench: Bench, progress: Progress) -> Timings:
        progress(0, 1, "Finding the distinct plans")
        for rules, *others in distinct_plans(bench.lowered):
            bench.add_plan(rules, self.options, others)
        if self.torch_compile:
            bench.add_torch_compile()
        return replace(bench.measure(), is_ranking=True)


@dataclass(frozen=True)
class SizeSweep:
    rules: Rules
    options: Options
    torch_compile: bool
    inputs: Inputs | None
    sizes: tuple[int, ...] | None

    def __call__(self, bench: Bench, progress: Progress) -> Sweep:
        subject, autocast = bench.trial.fresh_subject(), bench.trial.identity.autocast
        progress(0, 1, "Choosing the sizes")
        resized = with_inputs(subject, self.inputs) if self.inputs else leading_dimension(subject, autocast)
        sizes = self.sizes or default_sizes(resized, autocast)
        points, skipped = [], []
        for done, size in enumerate(sizes):

            def at_size(_done: int, _total: int, text: str, done: int = done, size: int = size) -> None:
                progress(done, len(sizes), f"{text} at size {size}")

            try:
                at_size(0, 1, "Capturing the program")
                sized = resized(size)
                lowered = capture_again(sized, autocast)
                with bench_for(sized, Identity.of(lowered), lowered, at_size) as at_this_size:
                    at_this_size.add_plan(self.rules, self.options)
                    if self.torch_compile:
                        at_this_size.add_torch_compile()
                    points.append(SweepPoint(size, at_this_size.measure(partition_time=False)))
            except ExplorerError as error:
                if isinstance(error, Cancelled) or self.options.strict:
                    raise
                bench.trial.synchronize()  # after a CUDA fault, no later size could run
                skipped.append(f"Size {size} was skipped: {error}")
        if not points:
            raise ExplorerError(f"No size could be measured. {skipped[-1]}")
        for text in skipped:
            warnings.warn(text, ExplorerWarning, stacklevel=2)
        return Sweep(tuple(points), tuple(skipped))


Task = Callable[[Bench, Progress], Timings | Sweep]


def distinct_plans(lowered: Lowered | Recorded) -> list[list[Rules]]:
    """Every setting of the three rules, grouped by the partitions it gives. The plainest setting leads its group."""
    settings = [Rules(*setting) for setting in itertools.product(OP_SETS, (False, True), VIEW_RULES)]
    default = Rules()
    settings.sort(key=lambda rules: (rules.ops != default.ops) + rules.single_op + (rules.views != default.views))
    groups: dict[Hashable, list[Rules]] = {}
    for rules in settings:
        groups.setdefault(tuple(map(_contents, partition_all(lowered, rules).values())), []).append(rules)
    return list(groups.values())


def _contents(partitioning: Partitioning) -> Hashable:
    """The partitions, in terms that do not depend on which other ops were lowered."""
    primitives = partitioning.primitives

    def members(numbers: Sequence[int]) -> Hashable:
        ops = [primitives.nodes[number].op for number in numbers]
        return frozenset(
            (op.name, number - primitives.members[op].start) for op, number in zip(ops, numbers, strict=True)
        )

    return frozenset(map(members, partitioning.partitions))
