"""One traced function, compiled once for each kind of call that it meets."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from explorer.capture.call import Call, callable_name, checked_callable
from explorer.errors import ExplorerError, warn
from explorer.execute.backward import Backward
from explorer.execute.building.compiled_partition import CompiledPartition, Setting
from explorer.execute.building.executors import choose
from explorer.execute.building.precompile import build_ahead
from explorer.execute.kernel import Executor, Options
from explorer.execute.launching.codegen import WrapOp, graph_function
from explorer.execute.launching.cuda_graph import Replayer
from explorer.execute.launching.host_constants import check_recordable, host_constants
from explorer.graph.ops import Graph, dtypes_of
from explorer.partition.grouping import GroupedGraph, Grouping, carried
from explorer.partition.padding import Padding
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.lowered import LoweredCapture, Subject, lower
from explorer.primitives.support import Verdict
from explorer.progress import Progress
from explorer.torch_internals import Boxed
from explorer.torch_internals.dynamo import compile_lock

MAX_CAPTURES = 32

Wrap = Callable[[CompiledPartition, Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Observers:
    """What a benchmark puts round each partition and each eager op, and where compiling is reported."""

    wrap: Wrap | None = None
    wrap_op: WrapOp | None = None
    progress: Progress | None = None


@dataclass(eq=False)
class _Version:
    """The program compiled for one kind of call."""

    backward: bool
    lowered: LoweredCapture
    setting: Setting
    partitions: list[CompiledPartition]
    runners: Mapping[str, Boxed]
    pads: bool
    is_new: bool = True  # it has not been called
    is_settled: bool = False  # no partition is waiting for its first call

    def fits(self, call: Call, backward: bool) -> bool:
        return backward == self.backward and self.lowered.fits(call)


class Versions:
    """Runs one traced function. Inputs or Python state that differ from the captured ones are captured anew."""

    def __init__(
        self,
        subject: Subject,
        lowered: LoweredCapture,
        grouping: Grouping,
        options: Options,
        observers: Observers,
        lower: Callable[..., LoweredCapture] = lower,
    ) -> None:
        lowered.capture.check_runnable()
        self._fn, self._backward, self._recompute = subject.fn, subject.backward, subject.recompute
        self._grouping, self._options, self._observers = grouping, options, observers
        self._lower, self._seen = lower, lowered.seen
        self._warned: set[Hashable] = set()
        self._captures = 1
        self._previous: Call | None = None
        self.is_plain = False  # nothing is fused, so the user's own function is the fastest way
        self._current = self._version(subject.backward, lowered)
        self._versions = [self._current]  # least recently used first

    @property
    def executor(self) -> Executor:
        return self._current.setting.executor

    @property
    def partitions(self) -> list[CompiledPartition]:
        """Those of the latest call."""
        return self._current.partitions

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        version = self._current
        call = Call(self._fn, args, kwargs, self._seen, self._previous)
        backward = self._backward and torch.is_grad_enabled()
        if not version.fits(call, backward):
            version, call = self._switch(call, backward)
            if not version.fits(call, backward):  # the state has changed again, as another thread can make it
                return self._fn(*args, **kwargs)
        try:
            if version.is_new:
                build_ahead(version.partitions, version.setting, self._observers.progress)
                version.is_new = False
                if version.fits(call, backward):
                    call.adopt(version.lowered.key)
            return version.lowered.capture.run(call, version.runners)
        finally:
            call.forget_arguments()
            self._previous = call
            if not version.is_settled:
                self._settle(version)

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

    def _version(self, backward: bool, lowered: LoweredCapture) -> _Version:
        device = lowered.device
        partitions: list[CompiledPartition] = []

        def announce(partition: CompiledPartition) -> None:
            if progress := self._observers.progress:
                done = sum(other.status != "waiting" for other in partitions)
                progress(
                    done, len(partitions), f"Compiling {partition.graph} P{partition.id} with {setting.executor.name}"
                )

        setting = Setting(
            choose(self._options.executor, device, dtypes_of(lowered.graphs.values())),
            self._options,
            announce,
            self._warned,
        )
        runners: dict[str, Boxed] = {}
        graphs = {name: self._grouped(graph, lowered.verdicts[name]) for name, graph in lowered.graphs.items()}
        make_runner = partial(_runner, graphs[lowered.name].graph, self._options, self._observers)
        for grouped in graphs.values():
            own = [CompiledPartition(grouped, number, setting) for number in range(len(grouped.partitions))]
            if grouped.graph.is_backward:
                runners["backward"] = Backward(
                    grouped, own, partitions, setting, partial(make_runner, runners["forward"], grouped.padded)
                )
            else:
                runners["forward"] = make_runner(None, grouped.padded, grouped.primitives, own)
            partitions += own
        version = _Version(backward, lowered, setting, partitions, runners, any(p.padded for p in graphs.values()))
        self._settle(version)
        return version

    def _grouped(self, graph: Graph, verdicts: Mapping[fx.Node, Verdict]) -> GroupedGraph:
        own = self._grouping.graphs.get(graph.name)
        if own and own.graph.module is graph.module:
            return own
        return carried(graph, verdicts, self._grouping.fuser, self._grouping.content)

    def _settle(self, version: _Version) -> None:
        statuses = {partition.status for partition in version.partitions}
        version.is_settled = "waiting" not in statuses
        is_watched = self._observers.wrap_op or (self._observers.wrap and version.partitions)
        is_only = self._captures == 1  # other inputs may well fuse
        is_as_eager = statuses <= {"eager", "fallback"} and not version.pads
        self.is_plain = is_as_eager and is_only and not (is_watched or self._options.cuda_graph)


def _runner(
    forward: Graph,
    options: Options,
    observers: Observers,
    forward_runner: Any,
    padded: Mapping[fx.Node, Padding],
    primitives: PrimitiveGraph,
    partitions: list[CompiledPartition],
) -> Boxed:
    wrap = observers.wrap
    runs = [wrap(partition, partition) if wrap else partition for partition in partitions]
    constants = host_constants(primitives.graph, forward)
    pieces = [partition.piece for partition in partitions]
    run = graph_function(primitives, pieces, runs, constants, observers.wrap_op, padded)
    if not options.cuda_graph:
        return run
    check_on_cuda(primitives.graph.device)
    check_recordable(primitives.graph, constants)
    return Replayer(run, forward.device, forward=forward_runner)


def check_on_cuda(device: torch.device) -> None:
    if device.type != "cuda":
        raise ExplorerError(f"cuda_graph=True needs tensors on a CUDA GPU, and these are on {device}.")
