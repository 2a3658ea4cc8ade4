"""Runs the calibration's programs, each family for its share of the time, and yields raw samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from explorer.calibrate import programs
from explorer.calibrate.programs import Draw, Program
from explorer.calibrate.samples import Sample
from explorer.execute.building.compiled_partition import CompiledPartition, Setting
from explorer.execute.building.executors import choose
from explorer.execute.building.precompile import build_ahead
from explorer.execute.kernel import Options
from explorer.fusers.offered import under_rules
from explorer.graph.spec import TensorSpec
from explorer.measure import kernels
from explorer.measure.hardware import hardware_of
from explorer.measure.op_timer import OpTimer
from explorer.partition.rules import Rules
from explorer.primitives.lowered import Subject
from explorer.step.step import Step
from explorer.torch_internals import pytree

THREADS = 8  # a first call mostly waits for cuDNN to compile, and cuDNN's plans belong to the thread that made them
CACHES = ("cold", "warm") * 2


@contextlib.contextmanager
def _tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@dataclass(frozen=True)
class Family:
    name: str
    share: float  # of the time
    build: Callable[[Draw, int], Program]
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def _attention(share: float, backend: SDPBackend, **settings: Any) -> Family:
    build = functools.partial(programs.attention, **settings)
    return Family("attention", share, build, lambda: sdpa_kernel(backend))


_float_matmul = functools.partial(programs.matmul, dtype=torch.float32)
FAMILIES = (
    _attention(0.6, SDPBackend.FLASH_ATTENTION, masks=False),
    _attention(0.3, SDPBackend.EFFICIENT_ATTENTION),
    _attention(0.4, SDPBackend.EFFICIENT_ATTENTION, dtype=torch.float32),
    _attention(3.5, SDPBackend.CUDNN_ATTENTION),
    Family("matmul", 2.0, programs.matmul),
    Family("matmul", 0.9, _float_matmul),
    Family("tf32", 0.6, _float_matmul, _tf32),
    Family("optimizer", 0.1, programs.optimizer),
    Family("convolution", 5.5, programs.convolution),
    Family("memory", 9.0, programs.memory_bound),
)


def step_of(fn: Callable[..., Any], inputs: Sequence[torch.Tensor], backward: bool = True) -> Callable[[], Any]:
    """It has been called once."""

    def outputs() -> list[torch.Tensor]:
        with torch.set_grad_enabled(backward):
            return [output for output in pytree.tree_leaves(fn(*inputs)) if output.requires_grad]

    def step() -> None:
        if found := outputs():
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(found, leaves, seeds, allow_unused=True)

    leaves, seeds = [tensor for tensor in inputs if tensor.requires_grad], list(map(torch.randn_like, outputs()))
    step()
    return step


def eager_samples(family: Family, draw: Callable[[int], Draw], seconds: float) -> Iterator[Sample]:
    """One for each op. A program that this card cannot run gives its error instead."""
    calls: dict[int, list[Sample]] = {}
    errors: set[str] = set()

    def prepare(number: int) -> Callable[[], Any] | None:
        try:
            return step_of(*family.build(draw(number), number))
        except RuntimeError as error:
            errors.add(f"{error!s:.200}")
            return None

    def run(recorder: kernels.KernelRecorder, number: int, step: Callable[[], Any]) -> None:
        for cache in CACHES:
            with OpTimer(recorder, (number, cache), cold=cache == "cold") as timer:
                step()
            recorder.mark(None)
            calls[number] = timer.calls

    def work(recorder: kernels.KernelRecorder) -> None:
        calls.clear()
        deadline, numbers = time.monotonic() + seconds, itertools.count()
        while time.monotonic() < deadline:
            started = [(thread, n, thread.submit(prepare, n)) for thread, n in zip(threads, numbers, strict=False)]
            for thread, number, step in [(thread, number, future.result()) for thread, number, future in started]:
                if step:
                    thread.submit(run, recorder, number, step).result()

    with contextlib.ExitStack() as stack:
        stack.enter_context(family.context())
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(THREADS)]
        runs = _by_label(kernels.record(work))
    for number, called in calls.items():
        for at, call in enumerate(called):
            yield {"family": family.name, **call, **{cache: _best(runs[(number, cache), at]) for cache in CACHES[:2]}}
    yield from ({"family": "error", "error": error} for error in errors)


def fused_samples(draw: Callable[[int], Draw], count: int, seconds: float) -> Iterator[Sample]:
    """One for each partition of up to `count` programs, captured within `seconds` and then compiled together."""
    device, deadline = torch.device(draw(0).device), time.monotonic() + seconds
    setting = Setting(choose("auto", device), Options.of(), lambda _: None, set())
    partitions: list[CompiledPartition] = []
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, range(count)):
        fn, inputs = programs.memory_bound(draw(number), number, fused=True)
        for p in under_rules(Rules()).group(Step.capture(Subject(fn, inputs, {}, backward=True))).graphs.values():
            partitions += [CompiledPartition(p, id_, setting) for id_ in range(len(p.partitions))]
    build_ahead(partitions, setting, None)

    def work(recorder: kernels.KernelRecorder) -> None:
        for number, partition in enumerate(partitions):
            inputs = list(map(_filled, partition.piece.recipe.inputs))
            partition(*inputs)
            for cache in CACHES:
                if cache == "cold":
                    recorder.flush_cache()
                recorder.mark((number, cache))
                partition(*inputs)
                recorder.mark(None)

    runs = _by_label(kernels.record(work))
    for number, partition in enumerate(partitions):
        if partition.status == "fused":
            times = {cache: _best(runs[number, cache]) for cache in CACHES[:2]}
            yield {"family": "fused", "executor": setting.executor.name, "recipe": partition.piece.recipe, **times}


def hardware_samples() -> Iterator[Sample]:
    device = torch.device("cuda", torch.cuda.current_device())
    found = torch.cuda.get_device_properties(device)
    sizes = {"sms": found.multi_processor_count, "memory": found.total_memory, "l2_bytes": found.L2_cache_size}
    yield {"family": "hardware", **vars(hardware_of(device)), **sizes, "capability": (found.major, found.minor)}


def _filled(spec: TensorSpec) -> torch.Tensor:
    return torch.rand(spec.span, device=spec.device).to(spec.dtype).as_strided(spec.shape, spec.stride)


def _by_label(spans: Iterable[kernels.Span]) -> dict[Hashable, list[Any]]:
    runs = defaultdict(list)
    for label, launched in spans:
        runs[label].append(launched)
    return runs


def _best(runs: Sequence[Any]) -> list[tuple[str, float]]:
    return [(kernel.name, kernel.seconds) for kernel in min(runs, key=kernels.total_seconds, default=())]
