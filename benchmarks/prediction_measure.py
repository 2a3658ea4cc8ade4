"""Measures the programs of prediction_cases.py on a GPU, eager and fused. Start one process for each share:

for n in $(seq 0 12); do python benchmarks/prediction_measure.py measured.jsonl.gz /tmp/locks $n & done; wait
"""

from __future__ import annotations

import argparse
import gc
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from prediction_cases import SHARES, Case

import explorer
from explorer.calibrate import samples
from explorer.execute.building.compiled_partition import CompiledPartition
from explorer.execute.compiled_step import CompiledStep
from explorer.execute.kernel import Options
from explorer.execute.versions import Observers
from explorer.measure import kernels
from explorer.measure.op_timer import OpTimer
from explorer.suite.turns import Turns

QUIET_WAIT = 22  # seconds that the last share waits, at most, for the others to compile


class Run:
    def __init__(
        self, name: str, builder: Callable[..., Case], device: str, batch: Callable[[int], int], fuses: bool
    ) -> None:
        gc.collect()
        before = torch.cuda.memory_allocated()
        with torch.device(device):
            self.case = case = builder(batch)
        self.found: dict[str, Any] = {"name": name, "held": torch.cuda.memory_allocated() - before}
        self.recorder: kernels.KernelRecorder | None = None
        self.seed: torch.Tensor | None = None
        self.step(case.fn)
        self.sides, self.found["partitions"] = {"eager": case.fn}, []
        if fuses:
            self._compile(case, device)

    def _compile(self, case: Case, device: str) -> None:
        if case.is_recorded:
            program = explorer.record(case.fn, *case.inputs)
        else:
            program = explorer.capture(case.fn, *case.inputs, backward=case.backward)
        plan = program.partition(explorer.Rules(pad=False, **case.rules))
        options = Options.of(executor="auto" if device == "cuda" else "aten", **case.options)
        self.fused = CompiledStep(plan.grouping, options)
        self.watched = self.sides["fused"] = self.fused
        if not case.options:
            self.watched = CompiledStep(plan.grouping, options, Observers(self._wrap))
        for fn in [self.fused] * (5 if case.options else 2) + [self.watched]:
            self.step(fn)
        self.found["partitions"] = [
            {"graph": p.graph, "id": p.id, "status": p.status, "recipe": p.piece.recipe} for p in self.fused.partitions
        ]
        self.found["executor"] = self.fused.executor

    def step(self, fn: Callable[..., torch.Tensor]) -> None:
        case = self.case
        torch.set_float32_matmul_precision(case.precision)
        with torch.set_grad_enabled(case.backward or case.is_recorded):
            output = fn(*case.inputs)
        if case.backward:
            self.seed = torch.ones_like(output) if self.seed is None else self.seed
            output.backward(self.seed)
            for leaf in (*case.inputs, *(case.fn.parameters() if isinstance(case.fn, torch.nn.Module) else ())):
                leaf.grad = None

    def time_by_clock(self, steps: int) -> None:
        """Several steps to one wait, as in a training loop."""
        for side, fn in self.sides.items():
            before, seconds = torch.cuda.memory_allocated(), []
            torch.cuda.reset_peak_memory_stats()
            for _ in range(2 if steps == 1 else 5):
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(steps):
                    self.step(fn)
                torch.cuda.synchronize()
                seconds.append((time.perf_counter() - start) / steps)
            self.found[side] = {"wall": seconds, "before": before, "rise": torch.cuda.max_memory_allocated() - before}

    def time_by_kernels(self) -> None:
        def work(recorder: kernels.KernelRecorder) -> None:
            for side, fn in [*self.sides.items()] * 3:
                recorder.flush_cache()
                recorder.mark(side)
                self.step(fn)
                recorder.mark(None)
            if "fused" in self.sides:
                self.recorder = recorder
                self.step(self.watched)
                self.recorder = None
            with OpTimer(recorder, "op") as timer:
                self.step(self.case.fn)
            self.found["calls"] = timer.calls

        spans: Any = kernels.record(work)
        for side in self.sides:
            runs = [launched for label, launched in spans if label == side]
            self.found[side] |= {
                "kernels": _listed(kernels.typical(runs)),
                "totals": list(map(kernels.total_seconds, runs)),
            }
        by_label = dict(spans)
        for at, call in enumerate(self.found["calls"]):
            call["kernels"] = _listed(by_label["op", at])
        for partition in self.found["partitions"]:
            partition["kernels"] = _listed(by_label.get((partition["graph"], partition["id"]), ()))

    def _wrap(self, partition: CompiledPartition, run: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*tensors: torch.Tensor) -> Any:
            if not self.recorder:
                return run(*tensors)
            self.recorder.mark((partition.graph, partition.id))
            outputs = run(*tensors)
            self.recorder.mark(None)
            return outputs

        return marked


def _listed(launched: Any) -> list[tuple[str, float]]:
    return [(kernel.name, kernel.seconds) for kernel in launched]


def measure(
    path: Path, locks: Path, share: int, eager: bool, device: str = "cuda", batch: Callable[[int], int] = int
) -> None:
    locks.mkdir(exist_ok=True)
    turns, start, runs, is_last = Turns(locks), time.monotonic(), list[Run](), share == len(SHARES) - 1

    def attempt(what: str, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception:
            traceback.print_exc()
        finally:
            torch.cuda.empty_cache()
            print(f"{time.strftime('%X')} {what}", flush=True)

    for name, builder in SHARES[share].items():
        runs += filter(None, [attempt(f"prepared {name}", Run, name, builder, device, batch, not eager)])
    (locks / f"ready{share}").touch()
    while is_last and len(list(locks.glob("ready*"))) < len(SHARES) and time.monotonic() < start + QUIET_WAIT:
        time.sleep(0.2)
    with turns.alone():
        for run in runs:
            run.found["compiling"] = len(SHARES) - len(list(locks.glob("ready*")))
            attempt(f"clocked {run.found['name']}", run.time_by_clock, 8 if is_last else 1)
    with torch.profiler.profile():  # its first use is slow, and need not keep the others waiting
        torch.ones(1, device=device)
    with turns.alone():
        for run in runs:
            attempt(f"profiled {run.found['name']}", run.time_by_kernels)
            card = torch.cuda.get_device_name() if device == "cuda" else device
            samples.append(path, [run.found | {"card": card, "torch": str(torch.__version__)}])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument, kind in (("path", Path), ("locks", Path), ("share", int)):
        parser.add_argument(argument, type=kind)
    parser.add_argument("--eager", action="store_true", help="compile nothing, which takes far less time")
    print(f"{time.strftime('%X')} imported", flush=True)
    torch.set_num_threads(1)
    measure(**vars(parser.parse_args()))
