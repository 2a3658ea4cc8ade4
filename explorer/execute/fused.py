"""The callable that stands in for the user's function."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from explorer.capture.call import Call, callable_name, checked_callable
from explorer.errors import ExplorerError, warn
from explorer.execute.backward import Backward
from explorer.execute.building.compiled_partition import CompiledPartition, Setting
from explorer.execute.building.executors import choose
from explorer.execute.building.precompile import build_ahead
from explorer.execute.kernel import Options
from explorer.execute.launching.codegen import WrapOp, graph_function
from explorer.execute.launching.cuda_graph import Replayer
from explorer.execute.launching.host_constants import check_recordable, host_constants
from explorer.execute.nvfuser.native.bridge import why_unused
from explorer.graph.ops import Graph, dtypes_of
from explorer.partition.grouping import Grouping
from explorer.partition.partitioner import carried_to
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.lowered import Lowered, Subject, lower
from explorer.progress import Progress
from explorer.torch_internals import Boxed, is_transformed, is_under_tracer
from explorer.torch_internals.dynamo import compile_lock

MAX_CAPTURES = 32

Wrap = Callable[[CompiledPartition, Callable[..., Any]], Callable[..., Any]]


def must_run_original(options: Options) -> bool:
    """Tracers and transforms must see every op. Only a transform runs them eagerly, which the caller is told."""
    if is_under_tracer():
        return True
    if not is_transformed():
        return False
    cause = "Nothing is fused under forward AD or torch.func."
    if options.strict:
        raise ExplorerError(f"{cause} Call the original, or compile without strict=True.")
    warn(f"{cause} The original runs eagerly.")
    return True


@dataclass(eq=False)
class _Version:
    """The program compiled for one kind of call."""

    backward: bool
    lowered: Lowered
    setting: Setting
    partitions: list[CompiledPartition]
    runners: Mapping[str, Boxed]
    is_new: bool = True  # it has not been called
    is_settled: bool = False  # no partition is waiting for its first call
    is_plain: bool = False  # nothing is fused, so the user's own function is the fastest way

    def fits(self, call: Call, backward: bool) -> bool:
        return backward == self.backward and self.lowered.fits(call)


class Fused:
    """Call it like the original. Inputs or Python state that differ from the captured ones are captured anew."""

    def __init__(
        self,
        subject: Subject,
        lowered: Lowered,
        grouping: Grouping,
        options: Options,
        *,
        wrap: Wrap | None = None,
        wrap_op: WrapOp | None = None,
        progress: Progress | None = None,
        lower: Callable[..., Lowered] = lower,
    ) -> None:
        lowered.capture.check_runnable()
        self._fn, self._backward, self._recompute = subject.fn, subject.backward, subject.recompute
        self._grouping, self._options, self._wrap, self._progress = grouping, options, wrap, progress
        self._lower, self._seen, self._wrap_op = lower, lowered.seen, wrap_op
        self._warned: set[Hashable] = set()
        self._captures = 1
        self._previous: Call | None = None
        self._current = self._version(subject.backward, lowered)
        self._versions = [self._current]  # least recently used first

    @property
    def _explorer_original(self) -> Callable[..., Any]:
        return self._fn

    @property
    def executor(self) -> str:
        return self._current.setting.executor.name

    @property
    def executor_reason(self) -> str:
        return self._current.setting.executor.reason

    @property
    def bridge(self) -> str | None:
        return bridge_line(self)

    @property
    def partitions(self) -> list[CompiledPartition]:
        """Those of the latest call, each with its status, error, tuning and repro()."""
        return list(self._current.partitions)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        version = self._current
        if version.is_plain or must_run_original(self._options):
            return self._fn(*args, **kwargs)
        call = Call(self._fn, args, kwargs, self._seen, self._previous)
        backward = self._backward and torch.is_grad_enabled()
        if not version.fits(call, backward):
            version, call = self._switch(call, backward)
            if not version.fits(call, backward):  # the state has changed again, as another thread can make it
                return self._fn(*args, **kwargs)
        try:
            if version.is_new:
                build_ahead(version.partitions, version.setting, self._progress)
                version.is_new = False
                if version.fits(call, backward):
                    call.adopt(version.lowered.key)
            return version.lowered.capture.run(call, version.runners)
        finally:
            call.forget_arguments()
            self._previous = call
            if not version.is_settled:
                self._settle(version)

    def __repr__(self) -> str:
        return summary(self)

    def _switch(self, call: Call, backward: bool) -> tuple[_Version, Call]:
        """The version for this call, which may be new, and the call with the state that this version knows."""
        version = self._fitting(call, backward)
        if not version:
            with compile_lock:
                if threading.active_count() > 1:  # another thread may have been capturing, perhaps this very call
                    call = Call(self._fn, call.args, call.kwargs, self._seen, call)
                version = self._fitting(call, backward) or self._captured(call, backward)
                call = Call(self._fn, call.args, call.kwargs, version.lowered.seen)
        others = [other for other in self._versions if other is not version]
        self._versions, self._current = [*others[1 - MAX_CAPTURES :], version], version
        return version, call

    def _fitting(self, call: Call, backward: bool) -> _Version | None:
        return next((version for version in self._versions if version.fits(call, backward)), None)

    def _captured(self, call: Call, backward: bool) -> _Version:
        checked_callable(self._fn, call.args, call.kwargs)
        lowered = self._lower(call, backward=backward, recompute=self._recompute)
        lowered.capture.check_runnable()
        self._captures, self._seen = self._captures + 1, lowered.seen
        version = self._version(backward, lowered)
        self._versions = [*self._versions, version]
        if self._captures == MAX_CAPTURES:
            warn(
                f"{callable_name(self._fn)} has been captured {MAX_CAPTURES} times, once for each new shape or "
                "Python value. Pad the inputs to a few shapes, and pass changing numbers as tensors.",
            )
        return version

    def _version(self, backward: bool, lowered: Lowered) -> _Version:
        device = lowered.device
        partitions: list[CompiledPartition] = []

        def announce(partition: CompiledPartition) -> None:
            if self._progress:
                done = sum(other.status != "waiting" for other in partitions)
                self._progress(
                    done, len(partitions), f"Compiling {partition.graph} P{partition.id} with {setting.executor.name}"
                )

        setting = Setting(
            choose(self._options.executor, device, dtypes_of(lowered.graphs.values())),
            self._options,
            announce,
            self._warned,
        )
        runners: dict[str, Boxed] = {}
        grouping = self._grouping
        if not {p.graph for p in grouping.graphs.values()}.issuperset(lowered.graphs.values()):
            grouping = carried_to(lowered, grouping.rules, grouping.content)
        make_runner = partial(_runner, grouping.graphs[lowered.name].graph, self._options, self._wrap, self._wrap_op)
        for grouped in map(grouping.graphs.__getitem__, lowered.graphs):
            own = [CompiledPartition(grouped, number, setting) for number in range(len(grouped.partitions))]
            if grouped.graph.is_backward:
                runners["backward"] = Backward(
                    grouped, own, partitions, setting, partial(make_runner, runners["forward"])
                )
            else:
                runners["forward"] = make_runner(None, grouped.primitives, own)
            partitions += own
        version = _Version(backward, lowered, setting, partitions, runners)
        self._settle(version)
        return version

    def _settle(self, version: _Version) -> None:
        statuses = {partition.status for partition in version.partitions}
        version.is_settled = "waiting" not in statuses
        is_watched = self._wrap_op or (self._wrap and version.partitions)
        is_only = self._captures == 1  # other inputs may well fuse
        version.is_plain = (
            statuses <= {"eager", "fallback"} and is_only and not (is_watched or self._options.cuda_graph)
        )


def _runner(
    forward: Graph,
    options: Options,
    wrap: Wrap | None,
    wrap_op: WrapOp | None,
    forward_runner: Any,
    primitives: PrimitiveGraph,
    partitions: list[CompiledPartition],
) -> Boxed:
    runs = [wrap(partition, partition) if wrap else partition for partition in partitions]
    constants = host_constants(primitives.graph, forward)
    run = graph_function(primitives, [partition.piece for partition in partitions], runs, constants, wrap_op)
    if not options.cuda_graph:
        return run
    check_on_cuda(primitives.graph.device)
    check_recordable(primitives.graph, constants)
    return Replayer(run, forward.device, forward=forward_runner)


def bridge_line(compiled: Any) -> str | None:
    if compiled.executor != "nvfuser":
        return None
    return "bridge used" if any(each.is_bridged for each in compiled.partitions) else f"bridge not used: {why_unused()}"


def summary(compiled: Any) -> str:
    partitions = "".join(f"\n  {partition!r}" for partition in compiled.partitions)
    how = "; ".join(filter(None, (compiled.executor_reason, compiled.bridge)))
    return f"{callable_name(compiled._explorer_original)} on {compiled.executor} ({how}){partitions}"


def check_on_cuda(device: torch.device) -> None:
    if device.type != "cuda":
        raise ExplorerError(f"cuda_graph=True needs tensors on a CUDA GPU, and these are on {device}.")
