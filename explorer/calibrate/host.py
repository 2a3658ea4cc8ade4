"""Times the host on whole steps, and fits what each thing in a step costs it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch
import torch.nn.functional as F

from explorer.calibrate.samples import Sample
from explorer.calibrate.steps import host_steps
from explorer.capture.call import whole_state
from explorer.cost.calibration import DEFAULT_CARD, Host, calibration_for
from explorer.cost.pricing import Pricing
from explorer.cost.timeline import events_of
from explorer.fusers.uncompiled import NoFuser
from explorer.primitives.lowered import Subject
from explorer.program import capture
from explorer.step.recording import RecordedCall, Recording
from explorer.step.step import Step

REPEATS = 9
FITTED = ("op", "view", "matmul", "library", "autograd", "listed", "backward")  # of `Host`'s fields
_OPS_IN_A_GRAPH_CALL = 4  # about what checking the inputs and entering a compiled graph costs


def host_samples(device: str) -> Iterator[Sample]:
    """The host's time to queue each step. They come first, since the profiler slows later launches down."""
    for step in host_steps(device):
        yield {"family": "host", "seconds": _host_time(step), "counts": counts_in(step)}
    inputs = [torch.ones(shape, device=device, dtype=torch.float16) for shape in ((128, 64), (64, 64), (64,))]
    plan = capture(_layers, *inputs).partition()
    compiled = plan.compile()
    groups = [group.kind for group in plan.groups()]
    yield {"family": "host", "groups": groups, "seconds": _host_time(lambda: compiled(*inputs))}


def counts_in(step: Callable[[], Any]) -> dict[str, float]:
    """How often a prediction would charge an eager step each of the host's costs."""
    recording = Recording(Subject(step, (), {}))
    with RecordedCall(recording, whole_state(step, (), {})) as call:
        step()
    grouping = NoFuser().group(Step.heard_by(recording, call.heard()))
    calibration, free = calibration_for(DEFAULT_CARD), Host._make([0.0] * len(Host._fields))

    def count(name: str) -> float:
        pricing = Pricing(replace(calibration, host=free._replace(**{name: 1.0})), False, True)
        return round(sum(event.host for event in events_of(grouping, pricing, eager=True)), 1)

    return {name: count(name) for name in FITTED}


def fitted_host(samples: Sequence[Sample]) -> Host:
    """What the compiled program has left over is its partitions'. Samples of no whole steps keep the default's rest."""
    steps = [sample for sample in samples if "counts" in sample]
    host = calibration_for(DEFAULT_CARD).host
    if steps:
        shares = numpy.array([[sample["counts"][name] / sample["seconds"] for name in FITTED] for sample in steps])
        host = host._replace(**dict(zip(FITTED, _costs(shares), strict=True)))
    compiled = next(sample for sample in samples if "groups" in sample)
    kinds, graph = Counter[str](compiled["groups"]), _OPS_IN_A_GRAPH_CALL * host.op
    left = compiled["seconds"] - graph - kinds["matmul"] * (host.op + host.matmul + host.view)
    host = host._replace(graph=graph, partition=max(left / kinds["fused"], host.op))
    return Host._make(float(f"{cost:.3g}") for cost in host)


def _costs(shares: numpy.ndarray) -> numpy.ndarray:
    """Least squares on the relative errors. A cost that comes out negative is 0, and the rest are fitted again."""
    costs = numpy.linalg.lstsq(shares, numpy.ones(len(shares)))[0]
    if costs.min() < -1e-12:
        return _costs(shares * (numpy.arange(len(costs)) != costs.argmin()))
    return costs.round(12).clip(0)


def _layers(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    for _ in range(12):
        x = F.layer_norm(F.gelu(F.linear(x, weight, bias)) + x, bias.shape, bias, bias)
    return x


def _host_time(step: Callable[[], Any]) -> float:
    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return sorted(once() for _ in range(REPEATS))[REPEATS // 2]
