"""The partitions that one set of rules gives a program, and all that can be asked of them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.cost.advice.item import Ranked
from explorer.cost.advice.ranking import advice_for
from explorer.cost.groups import Groups, all_groups
from explorer.cost.prediction import Prediction, predict
from explorer.cost.pricing import Pricing
from explorer.cost.saved import Saved, all_saved
from explorer.cost.traffic import Traffic, diff_of, total
from explorer.errors import ExplorerError
from explorer.execute.code import PartitionCode, code_of, partition_number
from explorer.execute.compiled_step import CompiledStep
from explorer.execute.kernel import Executor, Options
from explorer.execute.peer import KernelCode, kernel_code, torch_compiled
from explorer.explain.cuts import Cut, cuts
from explorer.explain.diff import Diff
from explorer.explain.outline import program_outline
from explorer.explain.reasons import ReplayStep, replay
from explorer.explain.why import Answer, why_in_program
from explorer.files import PathLike, write_text
from explorer.measure.batches import at_other_batches
from explorer.measure.jobs import benchmark_job, sweep_job
from explorer.measure.resize import Inputs
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.partition.lookup import graph_named
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.view.data.runs import Runs, how_it_ran
from explorer.view.export.plain import grouping_dict

if TYPE_CHECKING:
    import graphviz


class Plan:
    """Made by `Program.partition` or `Program.inductor`."""

    def __init__(self, program: Any, grouping: Grouping) -> None:
        self.program = program  # the `Program` that made it
        self.rules = grouping.rules if grouping.inductor is None else None
        self._captured: Captured = program._captured
        self._grouping = grouping
        self._batches = cache(partial(at_other_batches, self._captured, grouping))

    def compile(
        self,
        executor: str | Executor = "auto",
        fast_math: bool = False,
        tune: bool = False,
        cuda_graph: bool = False,
        *,
        strict: bool = False,
        **unknown: Any,
    ) -> CompiledStep | Callable[..., Any]:
        """A callable that stands in for the original. Each partition compiles when it is first reached.

        executor: "nvfuser", "inductor", "aten", or "auto" for the first of those that can run here.
        fast_math: allow approximate division and transcendentals, and flush denormals to zero.
        tune: time several schedules and eager for each partition, and keep the fastest correct one.
        cuda_graph: replay all kernels with one launch.
        strict: raise when a partition fails, instead of running it eagerly.

        Inductor's plan gives `torch.compile`, and takes only cuda_graph.
        """
        options = Options.of(
            executor=executor, fast_math=fast_math, tune=tune, cuda_graph=cuda_graph, strict=strict, **unknown
        )
        if self._grouping.inductor is not None:
            self._grouping.step.check_not_pretended()
            return torch_compiled(self._captured.subject.fn, self._grouping.inductor, options)
        return CompiledStep(self._grouping, options)

    def inspect(self, partition: int | str, *, graph: str = "forward") -> PartitionCode | KernelCode:
        """A partition's ops, primitives, nvFuser definition and repro, or Inductor's kernel. It needs no GPU."""
        p = self._grouping.graphs[graph_named(self._grouping.graphs, graph)]
        if p.launches is None:
            return code_of(p, partition, self._batches)
        return kernel_code(p, partition_number(p, partition))

    def why(self, op: str, other: str | None = None, *, graph: str | None = None) -> Answer:
        """Why `op` runs where it does, or why it does not share a partition with `other`, and what would change that.

        An op is given by its name, or by a kind ("aten.silu") or a line ("model.py:12") that only one op has.
        graph: such as "forward" or "backward". By default, the first that has the ops.
        """
        return why_in_program(self._grouping.graphs, self.program.breaks, [op] if other is None else [op, other], graph)

    def cuts(self) -> list[Cut]:
        """Every edge that enters or leaves a partition from or to another op, costliest first."""
        return sorted((cut for p in self._grouping.graphs.values() for cut in cuts(p)), key=lambda cut: -cut.bytes)

    def groups(self) -> Groups:
        """What runs, in order: each partition or generated kernel, and each other op that launches one."""
        return all_groups(self._grouping)

    def traffic(self) -> Traffic:
        """Bytes to and from memory in eager and under this plan, predicted from shapes."""
        return total(self._grouping)

    def predict(self, gpu: PathLike | None = None) -> Prediction:
        """Time, launches and peak memory for one call, in eager and under this plan. It needs no GPU.

        gpu: a card's name, or a file from `python -m explorer.calibrate`. By default the program's card, or an H100.
        """
        return predict(self._grouping, Pricing.of(self._grouping, gpu))

    def advice(self, gpu: PathLike | None = None) -> Ranked:
        """What to change, largest predicted gain first. `gpu` is as in `predict`."""
        return advice_for(self._grouping, Pricing.of(self._grouping, gpu), self._captured.grouping)

    def diff(self, other: Plan) -> Diff:
        """What changes from this plan to `other`."""
        if not isinstance(other, Plan):
            raise ExplorerError(f"diff takes a plan, such as program.partition(rules), not {type(other).__name__}.")
        if other._op_names() != self._op_names():
            raise ExplorerError(
                "These plans have graphs with different ops, so no op can be said to have moved. "
                "Use explorer.compare(a, b), which matches ops by module and source line."
            )
        return diff_of(self._grouping, other._grouping, _comparable_seconds(self._timings, other._timings))

    def replay(self, graph: str = "forward") -> list[ReplayStep]:
        """The partitioner's merges and refusals, in the order that it made them."""
        return replay(self._grouping.graphs[graph_named(self._grouping.graphs, graph)])

    def saved(self) -> list[Saved]:
        """The tensors that forward keeps for backward."""
        return all_saved(self._grouping)

    def benchmark(self, **options: Any) -> Timings:
        """Check this plan against eager, then time both. It takes the options of `compile`, and these:

        torch_compile: time `torch.compile` too.
        in_process: run here instead of in the worker process, for a program that cannot be pickled.
        progress: a function of (done, total, text).
        """
        return self._remember(benchmark_job(self._captured, self._grouping, **options).run())

    def sweep(self, inputs: Inputs | None = None, sizes: Iterable[int] | None = None, **options: Any) -> Sweep:
        """`benchmark` at several sizes. `inputs(size)` makes the inputs; by default their leading dimension changes."""
        return sweep_job(self._captured, self._grouping, inputs, sizes, **options).run()

    def to_dict(self) -> dict[str, Any]:
        """The ops, partitions, reasons, cuts and predicted bytes, ready for JSON."""
        return grouping_dict(self._grouping)

    def save_json(self, path: PathLike) -> Path:
        """Write `to_dict()` to a file."""
        return write_text(path, json.dumps(self.to_dict(), indent=1) + "\n")

    def to_graphviz(self, *, graph: str | None = None, expand: bool = True) -> graphviz.Digraph:
        """The picture of `to_svg` as DOT. Its `.source` is the text."""
        from explorer.view.export import dot, pictures

        return dot.to_dot(pictures.pictures_of(self._grouping, graph, expand))

    def to_svg(self, *, graph: str | None = None, expand: bool = True) -> str:
        """A standalone picture with a legend.

        graph: "forward" or "backward". By default, all that were captured.
        expand: draw every op, as far as the bound on a picture's size allows. If False, fold as the widget opens.
        """
        from explorer.view.export import pictures, svg

        return svg.to_svg(pictures.pictures_of(self._grouping, graph, expand))

    def save_html(self, path: PathLike, *, gpu: PathLike | None = None) -> Path:
        """Write one page that works offline, with the timings of this program's plans that were benchmarked.

        gpu: the card that its predictions are for, as in `predict`.
        """
        from explorer.view.export import page

        return write_text(path, page.page(self._captured, self._grouping, self._runs(), gpu))

    def __repr__(self) -> str:
        title = f"Plan for {self.program.name} {self._grouping.title}"
        return "\n".join([title, *program_outline(self._grouping.graphs, self.program.breaks), str(self.traffic())])

    @property
    def _timings(self) -> Timings | None:
        return self.program._timings.get((self._grouping.rules, self._grouping.digest))  # type: ignore[no-any-return]

    def _remember(self, timings: Timings) -> Timings:
        self.program._timings.pop((self._grouping.rules, self._grouping.digest), None)  # so that the latest comes last
        self.program._timings[self._grouping.rules, self._grouping.digest] = timings
        return timings

    def _runs(self) -> Runs:
        """Those of every benchmarked plan of the program, as far as they can share a table with the latest."""
        runs = sorted(self.program._timings.values(), key=lambda run: run is self._timings)
        return Runs.of(
            run for run in runs if (run.fingerprint, run.hardware) == (runs[-1].fingerprint, runs[-1].hardware)
        )

    def _all_timings(self) -> Timings | None:
        return self._runs().timings

    def _op_names(self) -> dict[str, list[str]]:
        return {name: [op.name for op in p.graph.ops] for name, p in self._grouping.graphs.items()}


def _comparable_seconds(before: Timings | None, after: Timings | None) -> tuple[float, float] | None:
    """With another executor, lever or thread count, the difference would not be the plans'."""
    if before and after and (before.hardware, how_it_ran(before.fused)) == (after.hardware, how_it_ran(after.fused)):
        return before.fused.wall.median, after.fused.wall.median
    return None
