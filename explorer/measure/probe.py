"""Watches each partition where it runs in the program."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.execute.compiled_partition import CompiledPartition
from explorer.measure import kernels
from explorer.measure.trial import Step, Trial
from explorer.progress import Progress
from explorer.results.tables import op_list
from explorer.results.values import Kernel, PartitionTiming, ratio

Run = Callable[..., Sequence[torch.Tensor]]
Observer = Callable[[CompiledPartition, Run, tuple[torch.Tensor, ...]], Sequence[torch.Tensor]]


class Probe:
    """Its `wrap` goes to a `Fused`, which is then called through the other methods."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._observer: Observer | None = None
        # By graph, partition and whether its ops ran in eager instead.
        self._seconds: dict[Any, list[float]] = defaultdict(list)
        self._kernels: dict[Any, list[tuple[Kernel, ...]]] = defaultdict(list)

    def wrap(self, site: CompiledPartition, run: Run) -> Run:
        def watched(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            return run(*tensors) if self._observer is None else self._observer(site, run, tensors)

        return watched

    def announcing(
        self, sites: Sequence[CompiledPartition], progress: Progress
    ) -> contextlib.AbstractContextManager[None]:
        """Say which partition runs, and wait for it, so that a crash or a CUDA fault is laid at the right door."""
        positions = {(site.graph, site.id): position for position, site in enumerate(sites)}

        def announce(site: CompiledPartition, run: Run, tensors: tuple[torch.Tensor, ...]) -> Sequence[torch.Tensor]:
            name, done = f"{site.graph} P{site.id}", positions.get((site.graph, site.id), 0)
            self._trial.synchronize()
            progress(done, len(sites), f"Running {name} ({op_list(site.ops)})")
            outputs = run(*tensors)
            self._trial.synchronize()
            progress(done + 1, len(sites), f"Running the eager ops after {name}")
            return outputs

        return self._observing(announce)

    def time_by_clock(self, step: Step, repeats: int) -> None:
        def timed(site: CompiledPartition, run: Run, tensors: tuple[torch.Tensor, ...]) -> Sequence[torch.Tensor]:
            start = time.perf_counter()
            outputs = (site.eager if in_eager else run)(*tensors)
            self._seconds[site.graph, site.id, in_eager].append(time.perf_counter() - start)
            return outputs

        with self._observing(timed):
            for in_eager in (True, False) * repeats:  # noqa: B007
                self._trial.reset()
                step()

    def time_by_kernels(self, step: Step, repeats: int) -> None:
        def work(recorder: kernels.Recorder) -> None:
            def marked(site: CompiledPartition, run: Run, tensors: tuple[torch.Tensor, ...]) -> Sequence[torch.Tensor]:
                recorder.mark((site.graph, site.id, in_eager))
                outputs = (site.eager if in_eager else run)(*tensors)
                recorder.mark(None)
                return outputs

            with self._observing(marked):
                for in_eager in (True, False) * repeats:  # noqa: B007
                    self._trial.reset()
                    recorder.flush_cache()
                    step()

        for key, launched in kernels.record(work):
            self._kernels[key].append(launched)
            self._seconds[key].append(kernels.total_seconds(launched))

    def report(self, first: CompiledPartition, site: CompiledPartition, bandwidth: float | None) -> PartitionTiming:
        """`first` is the site that compiled the kernel, and `site` its twin in the callable that was timed."""
        ours, eager = ((site.graph, site.id, in_eager) for in_eager in (False, True))
        seconds, eager_seconds = (
            statistics.median(self._seconds[key]) if key in self._seconds else None for key in (ours, eager)
        )
        timing = PartitionTiming(
            site.graph,
            site.id,
            tuple(site.ops),
            site.status,
            site.nbytes,
            seconds,
            eager_seconds,
            bandwidth_share=ratio(ratio(site.nbytes, seconds), bandwidth),
            compile_seconds=first.compile_seconds,
            error=site.error,
            repro=site.repro() if site.status == "fallback" else None,
            tuning=site.tuning,
        )
        if ours not in self._kernels:
            return timing
        return replace(
            timing,
            kernels=kernels.typical(self._kernels[ours]),
            eager_kernel_count=len(kernels.typical(self._kernels[eager])),
            cuda_source=site.cuda_source(),
        )

    @contextlib.contextmanager
    def _observing(self, observer: Observer) -> Iterator[None]:
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None
