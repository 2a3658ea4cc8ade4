"""The partitions that one set of rules gives a program, and all that can be asked of them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from explorer.comparison import Comparison
from explorer.cost.advice.item import Ranked
from explorer.cost.advice.ranking import advice_for
from explorer.cost.groups import Groups, all_groups
from explorer.cost.payoff import payoffs_for
from explorer.cost.prediction import Prediction, predict
from explorer.cost.pricing import Pricing
from explorer.cost.saved import Saved, all_saved
from explorer.cost.traffic import Traffic, total
from explorer.errors import ExplorerError, flag
from explorer.execute.kernel import Executor, Options
from explorer.explain.cuts import Cut, cuts
from explorer.explain.outline import program_outline
from explorer.explain.why import Answer, why
from explorer.explored import Explored
from explorer.files import PathLike, write_text
from explorer.measure.jobs import benchmark_job, sweep_job
from explorer.measure.resize import Inputs
from explorer.partition.grouping import Grouping
from explorer.partition.lookup import graph_named
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.trace.measured import Measured
from explorer.trace.trace import Trace, load_trace
from explorer.view.data.runs import Runs
from explorer.view.export.plain import grouping_dict

if TYPE_CHECKING:
    import graphviz


AnyProgram = TypeVar("AnyProgram")  # program.py's `Program`, which imports this file


class Plan(Generic[AnyProgram]):
    """Made by `Program.partition` or `Program.inductor`."""

    def __init__(self, program: AnyProgram, explored: Explored, grouping: Grouping) -> None:
        self.program, self.grouping, self.rules = program, grouping, grouping.fuser.rules
        self._explored = explored

    def compile(
        self,
        executor: str | Executor = "auto",
        fast_math: bool = False,
        tune: bool = False,
        cuda_graph: bool = False,
        *,
        strict: bool = False,
        **unknown: Any,
    ) -> Callable[..., Any]:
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
        return self.grouping.fuser.compile(self.grouping, options)

    def inspect(self, partition: int | str, *, graph: str = "forward") -> Any:
        """A partition's ops, primitives, nvFuser definition and repro, or Inductor's kernel. It needs no GPU."""
        p = self.grouping.graphs[graph_named(self.grouping.graphs, graph)]
        return p.fuser.inspect(self.grouping, p.graph.name, p.partition_named(partition))

    def why(self, op: str, other: str | None = None, *, graph: str | None = None) -> Answer:
        """Why `op` runs where it does, or why it does not share a partition with `other`, and what would change that.

        An op is given by its name, or by a kind ("aten.silu") that only one op has. A line ("model.py:12") or a
        module ("layers.0.mlp") stands for its ops that meet the other's.
        graph: such as "forward" or "backward". By default, the first that has the ops.
        """
        words, regroup = [op] if other is None else [op, other], self._explored.grouping
        return why(self.grouping, words, graph, regroup, payoffs_for(self.grouping, regroup))

    def cuts(self) -> list[Cut]:
        """Every edge that enters or leaves a partition from or to another op, costliest first."""
        return sorted((cut for p in self.grouping.graphs.values() for cut in cuts(p)), key=lambda cut: -cut.bytes)

    def groups(self) -> Groups:
        """What runs, in order: each partition or generated kernel, and each other op that launches one."""
        return all_groups(self.grouping)

    def traffic(self) -> Traffic:
        """Bytes to and from memory in eager and under this plan, predicted from shapes."""
        return total(self.grouping)

    def predict(self, gpu: PathLike | None = None) -> Prediction:
        """Time, launches and peak memory for one call, in eager and under this plan. It needs no GPU.

        gpu: a card's name, or a file from `python -m explorer.calibrate`. By default the program's card, or an H100.
        """
        return predict(self.grouping, Pricing.of(self.grouping, gpu))

    def advice(self, gpu: PathLike | None = None, *, running: str | None = None) -> Ranked:
        """What to change, largest predicted gain first. `gpu` is as in `predict`.

        running: "eager" or "plan", the way that the gains are priced for. By default it is "eager", unless this is
        Inductor's plan or the program calls torch.compile.
        """
        pricing, explored = Pricing.of(self.grouping, gpu), self._explored
        return advice_for(self.grouping, pricing, explored.grouping, explored.known(), running)

    def measured(self, trace: Trace | PathLike, *, gpu: PathLike | None = None) -> Measured:
        """A trace's kernel times on this plan's groups and lines. The widget and the saved page then show them too.

        trace: from `explorer.load_trace`, or its path. It is of the program in eager, or of Inductor's plan.
        gpu: the card of the predictions beside them. By default the program's, or else the trace's.
        """
        loaded = trace if isinstance(trace, Trace) else load_trace(trace)
        return self._explored.remember_trace(Measured(self.grouping, loaded, gpu))

    def diff(self, other: Plan[Any]) -> Comparison:
        """What changes from this plan to `other`. It is `compare(self, other)`, printed on one line."""
        if not isinstance(other, Plan):
            raise ExplorerError(f"diff takes a plan, such as program.partition(rules), not {type(other).__name__}.")
        return Comparison(self.grouping, other.grouping, (self.timings, other.timings), is_brief=True)

    def replay(self, graph: str = "forward") -> list[Any]:
        """The partitioner's merges and refusals, in the order that it made them."""
        p = self.grouping.graphs[graph_named(self.grouping.graphs, graph)]
        return p.fuser.replay(p)

    def saved(self) -> list[Saved]:
        """The tensors that forward keeps for backward."""
        return all_saved(self.grouping)

    def benchmark(self, **options: Any) -> Timings:
        """Check this plan against eager, then time both. It takes the options of `compile`, and these:

        torch_compile: time `torch.compile` too.
        in_process: run here instead of in the worker process, for a program that cannot be pickled.
        progress: a function of (done, total, text).
        """
        return self._explored.remember(self.grouping, benchmark_job(self.grouping, **options).run())

    def sweep(self, inputs: Inputs | None = None, sizes: Iterable[int] | None = None, **options: Any) -> Sweep:
        """`benchmark` at several sizes. `inputs(size)` makes the inputs; by default their leading dimension changes."""
        return sweep_job(self.grouping, inputs, sizes, **options).run()

    def to_dict(self) -> dict[str, Any]:
        """The ops, partitions, reasons, cuts and predicted bytes, ready for JSON."""
        return grouping_dict(self.grouping)

    def save_json(self, path: PathLike) -> Path:
        """Write `to_dict()` to a file."""
        return write_text(path, json.dumps(self.to_dict(), indent=1) + "\n")

    def to_graphviz(self, *, graph: str | None = None, expand: bool = True) -> graphviz.Digraph:
        """The picture of `to_svg` as DOT. Its `.source` is the text."""
        from explorer.view.export import dot, pictures

        return dot.to_dot(pictures.pictures_of(self.grouping, graph, expand))

    def to_svg(self, *, graph: str | None = None, expand: bool = True) -> str:
        """A standalone picture with a legend.

        graph: "forward" or "backward". By default, all that were captured.
        expand: draw every op, as far as the bound on a picture's size allows. If False, fold as the widget opens.
        """
        from explorer.view.export import pictures, svg

        return svg.to_svg(pictures.pictures_of(self.grouping, graph, expand))

    def save_html(self, path: PathLike, *, gpu: PathLike | None = None) -> Path:
        """Write one page that works offline, with the timings of this program's plans that were benchmarked.

        gpu: the card that its predictions are for, as in `predict`.
        """
        from explorer.view.export import page

        runs = Runs.of(self._explored.timings_beside(self.grouping))
        return write_text(path, page.page(self._explored, self.grouping, runs, gpu))

    @property
    def timings(self) -> Timings | None:
        """The latest benchmark of this plan, or None."""
        return self._explored.timings_of(self.grouping)

    def __repr__(self) -> str:
        title = f"Plan for {self.grouping.name} {self.grouping.title}"
        return "\n".join([title, *program_outline(self.grouping), str(self.traffic())])


def compare(a: Plan[Any], b: Plan[Any], *, gpu: PathLike | None = None, ops: bool = False) -> Comparison:
    """How time and memory change from one plan to another, at which lines, and where they cut differently.

    gpu: the card to predict both for, as in `predict`. ops: also show the ops' names.
    """
    for plan in (a, b):
        if not isinstance(plan, Plan):
            raise ExplorerError(
                f"compare takes two plans, from program.partition() or program.inductor(), not {type(plan).__name__}."
            )
    traced = [plan.program.explored.measurements_of(plan.grouping) for plan in (a, b)]
    return Comparison(
        a.grouping, b.grouping, (a.timings, b.timings), traced=traced, gpu=gpu, names_ops=flag("ops", ops)
    )
