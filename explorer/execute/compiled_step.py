"""The callable that stands in for the user's function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from explorer.capture.call import Call, callable_name
from explorer.capture.dry.run import check_outside_dry_run
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.stand_in import StandsIn
from explorer.errors import ExplorerError, warn
from explorer.execute.building.compiled_partition import CompiledPartition
from explorer.execute.building.executors import choose
from explorer.execute.kernel import Options
from explorer.execute.nvfuser.native.bridge import why_unused
from explorer.execute.versions import Observers, Versions, check_on_cuda
from explorer.graph.ops import dtypes_of
from explorer.partition.grouping import Grouping
from explorer.primitives.lowered import Subject
from explorer.torch_internals import is_transformed, is_under_tracer


class CompiledStep(StandsIn):
    """Call it like the original. Another branch, shape or state gives new graphs, under the same rules.

    A captured step is one trace, which takes the whole call. For a recorded one, Dynamo runs the Python and hands each
    graph to `_run_graph`.
    """

    def __init__(self, grouping: Grouping, options: Options, observers: Observers | None = None) -> None:
        step = self._step = grouping.step
        step.check_not_pretended()
        self.original = step.subject.fn
        self._grouping, self._options, self._observers = grouping, options, observers or Observers()
        self._executor = choose(options.executor, step.device, dtypes_of(step.graphs.values()))
        if options.cuda_graph:
            check_on_cuda(step.device)
        self._whole = step.whole and Versions(step.subject, step.whole, grouping, options, self._observers)
        self._by_graph: dict[DynamoGraph, Callable[..., Any]] = {}
        self._latest = dict.fromkeys([self._whole] if self._whole else [])  # what the latest call ran, in order

    @property
    def executor(self) -> str:
        return next((each.executor for each in self._latest), self._executor).name

    @property
    def executor_reason(self) -> str:
        return next((each.executor for each in self._latest), self._executor).reason

    @property
    def bridge(self) -> str | None:
        """On nvFuser, whether kernels were compiled through the bridge, or why not."""
        if self.executor != "nvfuser":
            return None
        return "bridge used" if any(each.is_bridged for each in self.partitions) else f"bridge not used: {why_unused()}"

    @property
    def partitions(self) -> list[CompiledPartition]:
        """Those of the latest call, each with its status, error, tuning and repro()."""
        return [partition for each in self._latest for partition in each.partitions]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        check_outside_dry_run()
        whole = self._whole
        if (whole and whole.is_plain) or self._must_run_original():
            return self.original(*args, **kwargs)
        if whole:
            return whole.run(args, kwargs)
        assert self._step.recording
        self._latest = {}
        return self._step.recording.splitter.call(args, kwargs, self._run_graph)

    def __repr__(self) -> str:
        partitions = "".join(f"\n  {partition!r}" for partition in self.partitions)
        how = "; ".join(filter(None, (self.executor_reason, self.bridge)))
        return f"{callable_name(self.original)} on {self.executor} ({how}){partitions}"

    def _run_graph(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> Any:
        if graph not in self._by_graph:
            self._by_graph[graph] = self._compiled(graph, inputs)
        return self._by_graph[graph](*inputs)

    def _compiled(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        recording = self._step.recording
        assert recording
        try:
            lowered = recording.lower(Call(graph, inputs, {}), backward=graph.needs_backward)
        except ExplorerError as error:
            return graph.in_eager(error, strict=self._options.strict)
        if lowered.device.type != self._step.device.type:  # such as a counter that a step keeps on the CPU
            return graph
        subject = Subject(graph, (), {}, graph.needs_backward)
        versions = Versions(subject, lowered, self._grouping, self._options, self._observers, recording.lower)

        def run(*inputs: Any) -> Any:
            self._latest[versions] = None
            return graph(*inputs) if versions.is_plain or self._must_run_original() else versions.run(inputs, {})

        return run

    def _must_run_original(self) -> bool:
        """Tracers and transforms must see every op. Only a transform runs them eagerly, which the caller is told."""
        if is_under_tracer():
            return True
        if not is_transformed():
            return False
        cause = "Nothing is fused under forward AD or torch.func."
        if self._options.strict:
            raise ExplorerError(f"{cause} Call the original, or compile without strict=True.")
        warn(f"{cause} The original runs eagerly.")
        return True
