"""What the suite runs. A case is one program, measured once for all the parts that share it."""

from __future__ import annotations

import contextlib
import gc
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.execute.kernel import Executor, Options
from explorer.fusers.offered import under_rules
from explorer.gallery.models import CONVOLUTIONAL, DECODERS, MODELS
from explorer.gallery.modules import Loss
from explorer.gallery.workloads import MAX_SCALE, WORKLOADS
from explorer.measure.benchmark import Benchmark, benchmark_for
from explorer.measure.recapture import CaptureFacts
from explorer.partition.rules import Rules
from explorer.primitives.lowered import Subject
from explorer.progress import Progress
from explorer.results.timings import Timings
from explorer.step.step import Step
from explorer.suite.report import MODEL_PARTS, Entry
from explorer.suite.turns import Turns


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("this executor fails on purpose")


_OPTIONS: dict[str, dict[str, Any]] = {
    "tuned": {"fast_math": True, "tune": True},
    "cuda_graph": {"cuda_graph": True},
    "graphed": {"cuda_graph": True},
    "fallback": {"executor": Executor("failing", _refuse)},
}
_AGAINST_EAGER = ("unfused", "fallback")
_BY_KERNEL_TIME = ("workloads", "tuned")
ALL_MODELS = MODELS | DECODERS


@dataclass(frozen=True)
class Setup:
    device: str
    executor: str
    torch_compile: bool
    details: bool  # profile the models too
    jobs: int
    turns: Turns


@dataclass(frozen=True)
class Case:
    parts: tuple[str, ...]
    name: str
    backward: bool
    dtype: str | None  # None for the gallery's own
    scale: int

    @property
    def is_model(self) -> bool:
        return self.name in ALL_MODELS

    @property
    def size(self) -> str:
        return "full size" if self.scale == 1 else "small" if self.is_model else f"1/{self.scale} size"

    def entry(self, part: str, setup: Setup, **found: Any) -> Entry:
        dtype = self.dtype or ("float32" if self.is_model and self.scale > 1 else "bfloat16")
        return Entry(part, self.name, self.backward, dtype, self.size, setup.jobs, **found)

    def __call__(self, setup: Setup, progress: Progress) -> list[Entry]:
        """Runs in a worker process."""
        warnings.simplefilter("ignore", ExplorerWarning)  # the entries show every fallback
        with contextlib.ExitStack() as stack:
            with _tidily(setup.turns.together()):
                progress(0, 1, "Making the inputs")
                subject = self._subject(setup.device)
                start = time.perf_counter()
                step = Step.capture(subject)
                capture_seconds = time.perf_counter() - start
                benchmark = stack.enter_context(benchmark_for(subject, CaptureFacts.of(step), step.whole, progress))
                benchmark.warm_up()
                failures = {part: failure for part in self.parts if (failure := self._add(benchmark, part, setup))}
                if setup.torch_compile and self.parts[0] not in _AGAINST_EAGER:
                    for is_graphed in dict.fromkeys(part == "graphed" for part in self.parts):
                        _release_memory()
                        benchmark.add_torch_compile(options=Options(cuda_graph=is_graphed))
                if benchmark.sandbox.is_random:
                    with _without_dropout(subject, progress) as steady:
                        steady.add_plan(under_rules(Rules()).group(steady.step), Options.of(executor=setup.executor))
            progress(0, 1, "Waiting for the GPU")
            with _tidily(setup.turns.alone()):
                deterministic = None
                if benchmark.sandbox.is_random:
                    with _without_dropout(subject, progress, steady) as again:
                        again.add_plan(under_rules(Rules()).group(again.step), Options.of(executor=setup.executor))
                        (deterministic,) = again.check()
                profiled = self.parts[0] in _BY_KERNEL_TIME or (self.is_model and setup.details)
                measure = partial(benchmark.measure, kernel_time=profiled, partition_time=profiled)
                measured = [part for part in self.parts if part not in failures]
                if self.is_model:  # a card may not hold both sides' CUDA graphs and a plain step as well
                    timings = [_only(measure(cuda_graph=part == "graphed"), 0, self.name) for part in measured]
                else:
                    together = measure()
                    timings = [_only(together, at, self.name) for at in range(len(measured))]
        found = {"capture_seconds": capture_seconds, "without_dropout": deterministic}
        return [
            *(self.entry(part, setup, timings=each, **found) for part, each in zip(measured, timings, strict=True)),
            *(self.entry(part, setup, failure=failure) for part, failure in failures.items()),
        ]

    def _subject(self, device: str) -> Subject:
        torch.manual_seed(0)
        if self.is_model:
            with torch.device(device):  # a CPU takes many seconds to draw the weights
                model, kwargs = ALL_MODELS[self.name](device, self.scale > 1)
            model = model.to(getattr(torch, self.dtype)) if self.dtype else model
            kwargs = {name: self._cast(value) for name, value in kwargs.items()}
            if self.name in CONVOLUTIONAL:
                last = torch.channels_last
                model = model.to(memory_format=last)  # type: ignore[call-overload]
                kwargs = {name: t.contiguous(memory_format=last) if t.ndim == 4 else t for name, t in kwargs.items()}
            with torch.no_grad():
                model(**kwargs)  # Swin changes its own settings in its first call, which no plan could repeat
            return Subject(Loss(model) if self.backward else model, (), kwargs, self.backward)
        fn, args = WORKLOADS[self.name](device, self.scale)
        # Batch norm's float32 weights suit every dtype.
        cast = (self._cast(arg) if arg.dtype == torch.bfloat16 else arg for arg in args)
        return Subject(fn, tuple(cast), {}, self.backward)

    def _cast(self, tensor: Tensor) -> Tensor:
        if not (self.dtype and tensor.is_floating_point()):
            return tensor
        return tensor.detach().to(getattr(torch, self.dtype)).requires_grad_(tensor.requires_grad)

    def _add(self, benchmark: Benchmark, part: str, setup: Setup) -> str | None:
        """Why the part cannot run, if it cannot."""
        _release_memory()
        every_op = [op.name for graph in benchmark.step.graphs.values() for op in graph.ops]
        rules = Rules(eager=every_op) if part == "unfused" else Rules()
        try:
            benchmark.add_plan(
                under_rules(rules).group(benchmark.step),
                Options.of(**{"executor": setup.executor, **_OPTIONS.get(part, {})}),
            )
        except (ExplorerError, RuntimeError) as error:
            if len(self.parts) == 1:
                raise
            benchmark.sandbox.synchronize()
            return str(error)
        return None


def cases_for(
    parts: Sequence[str], names: Sequence[str], modes: Sequence[bool], dtype: str | None, scale: int
) -> list[Case]:
    """The longest first. Then wall time before kernel time, since a process that has profiled launches more slowly."""
    own = tuple(part for part in MODEL_PARTS if part in parts)
    cases = [Case(own, name, name in MODELS, dtype, scale) for name in names if name in ALL_MODELS and own]
    groups = [
        (("tiny", "cuda_graph"), MAX_SCALE),
        (_AGAINST_EAGER, MAX_SCALE),
        (_AGAINST_EAGER, scale),
        (_BY_KERNEL_TIME, scale),
    ]
    for group, size in dict.fromkeys(groups):
        if wanted := tuple(part for part in group if part in parts):
            cases += [Case(wanted, name, mode, dtype, size) for name in names if name in WORKLOADS for mode in modes]
    return cases


@contextlib.contextmanager
def _tidily(turn: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    with turn:
        yield
        _release_memory()


def _release_memory() -> None:
    """Other processes share the card."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _without_dropout(subject: Subject, progress: Progress, earlier: Benchmark | None = None) -> Iterator[Benchmark]:
    """The model in eval mode, where its loss and gradients can be compared with eager's."""
    model = subject.fn
    assert isinstance(model, nn.Module)
    model.eval()
    try:
        step = earlier.step if earlier else Step.capture(subject)
        with benchmark_for(subject, CaptureFacts.of(step), step.whole, progress) as benchmark:
            yield benchmark
    finally:
        model.train()


def _only(timings: Timings, position: int, name: str) -> Timings:
    """With one of the fused rows. The CUDA sources are left out, being most of a file's size."""
    ours = timings.rows[1 + position]
    ours = replace(ours, partitions=tuple(replace(partition, cuda_source=None) for partition in ours.partitions))
    peers = [row for row in timings.rows if row.kind == "torch.compile"]
    return replace(timings, rows=(timings.eager, ours, *peers), program=name)
