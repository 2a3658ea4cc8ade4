"""The callable that stands in for a recorded program: Dynamo runs its Python, and each graph runs as a plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from explorer.capture.call import Call
from explorer.capture.dynamo.breaks import Break
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.errors import ExplorerError
from explorer.execute.building.compiled_partition import CompiledPartition
from explorer.execute.building.executors import choose
from explorer.execute.fused import Fused, Wrap, bridge_line, check_on_cuda, must_run_original, summary
from explorer.execute.kernel import Options
from explorer.execute.launching.codegen import WrapOp
from explorer.graph.ops import dtypes_of
from explorer.partition.grouping import Grouping
from explorer.primitives.lowered import Lowered, Subject
from explorer.primitives.recorded import Recorded
from explorer.progress import Progress


class Stepwise:
    """Call it like the original. Another branch, shape or state gives new graphs, under the same rules."""

    def __init__(
        self,
        subject: Subject,
        recorded: Recorded,
        grouping: Grouping,
        options: Options,
        *,
        wrap: Wrap | None = None,
        wrap_op: WrapOp | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._explorer_original, self._recorded = subject.fn, recorded
        self._grouping, self._options = grouping, options
        self._watching: dict[str, Any] = {"wrap": wrap, "wrap_op": wrap_op, "progress": progress}
        executor = choose(options.executor, recorded.device, dtypes_of(recorded.graphs.values()))
        self.executor, self.executor_reason = executor.name, executor.reason
        if options.cuda_graph:
            check_on_cuda(recorded.device)
        self._runs: dict[DynamoGraph, Callable[..., Any]] = {}
        self._latest: dict[Callable[..., Any], None] = {}

    @property
    def bridge(self) -> str | None:
        return bridge_line(self)

    @property
    def partitions(self) -> list[CompiledPartition]:
        """Those of the latest call, each with its status, error, tuning and repro()."""
        return [partition for run in self._latest if isinstance(run, Fused) for partition in run.partitions]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if must_run_original(self._options):
            return self._explorer_original(*args, **kwargs)
        self._latest = {}
        return self._recorded.splitter.call(self, args, kwargs)

    def __repr__(self) -> str:
        return summary(self)

    def run_graph(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> Any:
        run = self._runs.get(graph) or self._runs.setdefault(graph, self._compiled(graph, inputs))
        self._latest[run] = None
        return run(*inputs)

    def note_break(self, found: Break) -> None:
        """The program's breaks are those of the recorded call."""

    def _compiled(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        try:
            part = self._recorded.lower(Call(graph, inputs, {}), backward=graph.needs_backward)
        except ExplorerError as error:
            return graph.in_eager(error, strict=self._options.strict)
        if part.device.type != self._recorded.device.type:  # such as a counter that a step keeps on the CPU
            return graph
        subject = Subject(graph, (), {}, graph.needs_backward)
        return Fused(subject, part, self._grouping, self._options, lower=self._recorded.lower, **self._watching)


Compiled = Fused | Stepwise


def check_not_pretended(lowered: Lowered | Recorded) -> None:
    if isinstance(lowered, Lowered) and lowered.pretended:
        raise ExplorerError(
            f'This program was traced as on a GPU (gpu="{lowered.pretended}"), and its inputs are not on one, so it '
            "cannot run. Capture it with inputs on CUDA, or without gpu= to run it on the CPU."
        )


def compiled(
    subject: Subject, lowered: Lowered | Recorded, grouping: Grouping, options: Options, **watching: Any
) -> Compiled:
    check_not_pretended(lowered)
    if isinstance(lowered, Recorded):
        return Stepwise(subject, lowered, grouping, options, **watching)
    return Fused(subject, lowered, grouping, options, **watching)
