"""Sets predictions beside what prediction_measure.py measured. It captures each program again, and needs no GPU."""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from prediction_cases import SHARES

import explorer
from explorer.calibrate import samples
from explorer.calibrate.subjects import body_of, op_calls
from explorer.cost.calibration import calibration_for
from explorer.cost.pricing import Pricing
from explorer.primitives.memory import value_bytes
from explorer.wording import format_seconds

BUILDERS = {name: builder for share in SHARES for name, builder in share.items()}
CURES = [
    ("setting", "views eager", "views free"),
    ("graph break", "break", "no break"),
    ("host read", "host read", "no host read"),
    ("attention", "attention by hand", "attention fused"),
    ("float32 attention", "attention float32", "attention fused"),
    ("channels_last", "convnet", "convnet last"),
    ("channels_last", "separable", "separable last"),
    ("alignment", "gpt2", "gpt2 padded"),
    ("tf32", "mlp", "mlp tf32"),
    ("autocast", "mlp", "mlp autocast"),
    ("upcast", "upcast", "no upcast"),
    ("equivalent", "rotary complex", "rotary real"),
    ("launches", "launches", "cuda_graph"),
]


def plan_of(name: str, gpu: str) -> Any:
    with torch.device("meta"):
        case = BUILDERS[name](int)
    torch.set_float32_matmul_precision(case.precision)
    if not case.is_recorded:
        program = explorer.capture(case.fn, *case.inputs, backward=case.backward, gpu=gpu)
        return program.partition(explorer.Rules(pad=False, **case.rules))  # as it was measured
    case = BUILDERS[name](int)  # a recording runs, so it needs the CPU
    library = torch.library.Library("aten", "IMPL")  # where only the products' shapes matter, and they take minutes
    library.impl("mm", lambda a, b: a.new_zeros(len(a), b.shape[1]), "CPU")
    library.impl("addmm", lambda _, a, b, **scales: a.new_zeros(len(a), b.shape[1]), "CPU")
    return explorer.record(case.fn, *case.inputs).partition()


def summary(title: str, ratios: Sequence[float]) -> str:
    """Of predicted over measured."""
    median, beyond = statistics.median(abs(r - 1) for r in ratios), sum(not 0.5 <= r <= 2 for r in ratios)
    spread = f"from {min(ratios):.2f}× to {max(ratios):.2f}×, {beyond} beyond a factor of two"
    return f"{title:<24}{len(ratios):>5}  median error {median:4.0%}, {spread}"


def kernel_ratios(runs: Sequence[samples.Sample], gpu: str) -> dict[str, list[float]]:
    """By kind. Calls that are alike count once, at their median."""
    times: dict[Any, list[float]] = defaultdict(list)
    for run in runs:
        pricing = Pricing(calibration_for(gpu), run["name"].endswith("tf32"), convolution_tf32=True)
        calls, fused = ([each for each in run[key] if each.get("kernels")] for key in ("calls", "partitions"))
        subjects: list[Any] = [*op_calls(calls), *(body_of(each["recipe"]) for each in fused)]
        for sample, subject in zip([*calls, *fused], subjects, strict=True):
            times[tuple(pricing.work(subject))].append(sum(seconds for _, seconds in sample["kernels"]))
    ratios = defaultdict(list)
    for works, seconds in times.items():
        ratios[works[0].classes[0]].append(sum(map(pricing.calibration.seconds, works)) / statistics.median(seconds))
    return ratios


def measured(run: samples.Sample, side: str, clock: str) -> float:
    """The least, since other processes were at work and could only add to it."""
    return min(run[side]["totals" if clock == "kernel" else "wall"])  # type: ignore[no-any-return]


def held(run: samples.Sample, plan: Any) -> int:
    """With what the first step allocated for good: the output's gradient, or the optimizer's state."""
    graphs = [p.graph for p in plan.grouping.graphs.values()]
    if plan.grouping.step.recording:
        return sum(each.nbytes for each in plan.grouping.runs[0].held if not each.made)
    seeds = (node for graph in graphs for node in graph.inputs if node.name.startswith("tangents"))
    return run["held"] + sum(map(value_bytes, seeds))  # type: ignore[no-any-return]


def main(path: Path) -> None:
    runs = {run["name"]: run for run in samples.load(path) if "calls" in run}
    gpu = next(iter(runs.values()))["card"]
    by_kind = kernel_ratios(list(runs.values()), gpu)
    by_kind["all"] = [ratio for ratios in by_kind.values() for ratio in ratios]
    print("\n".join(summary(f"kernels, {kind}", ratios) for kind, ratios in by_kind.items()))
    ratios, advice = defaultdict(list), {}
    for name, run in runs.items():
        plan = plan_of(name, gpu)
        found, advice[name] = plan.predict(gpu), plan.advice(gpu, running="plan" if "fused" in run else "eager")
        own = {}
        for side, prefix in (("eager", "eager_"), ("fused", ""))[: 1 + ("fused" in run)]:
            own[f"{side} time"] = getattr(found, side) / measured(run, side, "kernel")
            own[f"{side} launches"] = getattr(found, f"{prefix}launches") / len(run[side]["kernels"])
            own[f"{side} memory"] = getattr(found, f"{prefix}peak_bytes") / (held(run, plan) + run[side]["rise"])
        print(f"{name:<20}", "  ".join(f"{key} {ratio:.2f}" for key, ratio in own.items()), flush=True)
        for key, ratio in own.items() if name != "cuda_graph" else ():  # the same program, with its memory in a pool
            ratios[key].append(ratio)
    print("\n".join(summary(key, each) for key, each in ratios.items()))
    for pattern, before, after in CURES:
        if before in runs and after in runs:
            item = next((item for item in advice[before] if item.pattern == pattern), None)
            clock, predicted = (item.clock, format_seconds(item.seconds)) if item else ("kernel", "no advice")
            side = "fused" if "fused" in runs[before] and "fused" in runs[after] else "eager"
            old, new = (measured(runs[name], side, clock) for name in (before, after))
            gain = f"measured {format_seconds(old - new)} of {format_seconds(old)}, {side}"
            print(f"{pattern:<18}{before:<20}{clock:<7}predicted {predicted:<10} {gain}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    main(parser.parse_args().path)
