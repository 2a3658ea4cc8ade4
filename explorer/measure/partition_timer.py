"""Times each partition, and each op between them, where it runs in the program."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from explorer.execute.building.compiled_partition import CompiledPartition
from explorer.graph.ops import is_op, is_view
from explorer.measure import kernels
from explorer.measure.sandbox import Repeatable, Sandbox
from explorer.progress import Progress
from explorer.results.tables import op_list
from explorer.results.values import OpTiming, PartitionTiming, TimedKernel, ratio

Tensors = Sequence[torch.Tensor]
Run = Callable[..., Tensors]
Observer = Callable[[CompiledPartition, Run, Tensors], Tensors]
Timing = Callable[[Hashable], contextlib.AbstractContextManager[None]]


class PartitionTimer:
    """Its `wrap` and `wrap_op` go to a `CompiledStep`, which is then called through the other methods."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._observer: Observer | None = None
        self._timing: Timing | None = None
        self._calls: list[tuple[str, str]] = []  # the graph and op of each wrapped call: a split op has several
        # By graph, partition and whether its ops ran in eager instead, or by a position in `_calls`.
        self._seconds: dict[Any, list[float]] = defaultdict(list)
        self._kernels: dict[Any, list[tuple[TimedKernel, ...]]] = defaultdict(list)

    def wrap(self, partition: CompiledPartition, run: Run) -> Run:
        def watched(*tensors: torch.Tensor) -> Tensors:
            return run(*tensors) if self._observer is None else self._observer(partition, run, tensors)

        return watched

    def wrap_op(self, graph: str, op: fx.Node, run: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self._timing(key) if self._timing else contextlib.nullcontext():
                return run(*args, **kwargs)

        key = len(self._calls)
        self._calls.append((graph, op.name))
        return watched if is_op(op) and not is_view(op) else run

    def announcing(
        self, partitions: Sequence[CompiledPartition], progress: Progress
    ) -> contextlib.AbstractContextManager[None]:
        """Say which partition runs, and wait for it, so that a crash or a CUDA fault is laid at the right door."""
        positions = {(partition.graph, partition.id): at for at, partition in enumerate(partitions)}

        def announce(partition: CompiledPartition, run: Run, tensors: Tensors) -> Tensors:
            name, done = f"{partition.graph} P{partition.id}", positions.get((partition.graph, partition.id), 0)
            self._sandbox.synchronize()
            progress(done, len(partitions), f"Running {name} ({op_list(partition.ops)})")
            outputs = run(*tensors)
            self._sandbox.synchronize()
            progress(done + 1, len(partitions), f"Running the eager ops after {name}")
            return outputs

        return self._observing(announce)

    def time_by_clock(self, step: Repeatable, repeats: int) -> None:
        @contextlib.contextmanager
        def timed(key: Hashable) -> Iterator[None]:
            start = time.perf_counter()
            yield
            self._seconds[key].append(time.perf_counter() - start)

        self._time(step, repeats, timed, lambda: None)

    def time_by_kernels(self, step: Repeatable, repeats: int) -> None:
        def work(recorder: kernels.KernelRecorder) -> None:
            @contextlib.contextmanager
            def marked(key: Hashable) -> Iterator[None]:
                recorder.mark(key)
                yield
                recorder.mark(None)

            self._time(step, repeats, marked, recorder.flush_cache)

        for key, launched in kernels.record(work):
            self._kernels[key].append(launched)
            self._seconds[key].append(kernels.total_seconds(launched))

    def ops(self) -> tuple[OpTiming, ...]:
        seconds: dict[tuple[str, str], float] = defaultdict(float)
        for key, op in enumerate(self._calls):
            if key in self._seconds:
                seconds[op] += statistics.median(self._seconds[key])
        return tuple(OpTiming(*op, total) for op, total in seconds.items())

    def report(
        self, first: CompiledPartition, partition: CompiledPartition, bandwidth: float | None
    ) -> PartitionTiming:
        """`first` compiled the kernel, and `partition` is its twin in the callable that was timed."""
        ours, eager = ((partition.graph, partition.id, in_eager) for in_eager in (False, True))
        seconds, eager_seconds = (
            statistics.median(self._seconds[key]) if key in self._seconds else None for key in (ours, eager)
        )
        timing = PartitionTiming(
            partition.graph,
            partition.id,
            tuple(partition.ops),
            partition.status,
            partition.nbytes,
            seconds,
            eager_seconds,
            bandwidth_share=ratio(ratio(partition.nbytes, seconds), bandwidth),
            compile_seconds=first.compile_seconds,
            error=partition.error,
            repro=partition.repro() if partition.status == "fallback" else None,
            tuning=partition.tuning,
        )
        if ours not in self._kernels:
            return timing
        return replace(
            timing,
            kernels=kernels.typical(self._kernels[ours]),
            eager_kernel_count=len(kernels.typical(self._kernels[eager])),
            cuda_source=partition.cuda_source(),
        )

    def _time(self, step: Repeatable, repeats: int, timing: Timing, prepare: Callable[[], None]) -> None:
        def timed(partition: CompiledPartition, run: Run, tensors: Tensors) -> Tensors:
            with timing((partition.graph, partition.id, in_eager)):
                return (partition.eager if in_eager else run)(*tensors)

        with self._observing(timed):
            for in_eager in (True, False) * repeats:
                self._timing = None if in_eager else timing
                self._sandbox.reset()
                prepare()
                step()

    @contextlib.contextmanager
    def _observing(self, observer: Observer) -> Iterator[None]:
        self._observer = observer
        try:
            yield
        finally:
            self._observer = self._timing = None
