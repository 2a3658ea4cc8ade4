"""Holds the gain that each piece of advice predicts against the gain on a GPU, for the steps in advice_cases.py.

python benchmarks/advice_gains.py measure OUT.json [NAME ...]   # on a GPU, with nothing of the package's involved
python benchmarks/advice_gains.py predict OUT.json [NAME ...]   # anywhere
"""

from __future__ import annotations

import gc
import json
import multiprocessing
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch
from advice_cases import CASES, Step
from script_costs import PATIENCE, Turns

WARM_UP, TIMED, PROFILED = 4, 30, 2  # steps
NEED_A_SCRIPT = ("slow_loader", "varying_lengths")  # only the command line sees a loader, or several steps


def warmed(name: str, cured: bool) -> Step:
    step = CASES[name].build(cured)
    for _ in range(WARM_UP):
        step()
    return step


def wall_and_peak(step: Step) -> dict[str, float]:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(TIMED):
        step()
    torch.cuda.synchronize()
    return {"wall": (time.perf_counter() - start) / TIMED, "peak": torch.cuda.max_memory_allocated()}


def kernel_seconds(step: Step) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED):
            step()
        torch.cuda.synchronize()
    events = (event for event in profiler.key_averages() if "HtoD" not in event.key)
    return float(sum(event.self_device_time_total for event in events)) / 1e6 / PROFILED


def measure_in_turn(sides: list[tuple[str, bool]], turns: Turns, found: Any) -> None:
    """What compiles does so before its turn. The profiler slows every later launch, so it comes last."""
    try:
        ready = {side: warmed(*side) for side in sides if CASES[side[0]].compiles}
        torch.cuda.empty_cache()
        turns.wait_for_card()
        for measure in (wall_and_peak, lambda step: {"kernel": kernel_seconds(step)}):
            for side in sides:
                try:
                    found.put((side, measure(ready.get(side) or warmed(*side))))
                except RuntimeError:
                    traceback.print_exc()
        torch.cuda.empty_cache()
    finally:
        turns.leave()


def measure(file: Path, names: list[str]) -> None:
    sides = [(name, cured) for name in names for cured in (False, True)]
    batches = [[side] for side in sides if CASES[side[0]].compiles]
    batches.append([side for side in sides if not CASES[side[0]].compiles])
    context = multiprocessing.get_context("fork")
    turns, found = Turns(context), context.SimpleQueue()
    processes = [context.Process(target=measure_in_turn, args=(batch, turns, found)) for batch in batches]
    for process in processes:
        process.start()
    for _ in processes:
        turns.warm.acquire(timeout=PATIENCE)
    turns.all_warm.set()
    for process in processes:
        process.join()
    cases = json.loads(file.read_bytes())["cases"] if file.exists() else {}
    cases |= {name: {"before": {}, "after": {}} for name in names}
    while not found.empty():
        (name, cured), figures = found.get()
        cases[name]["after" if cured else "before"] |= {key: float(f"{value:.4g}") for key, value in figures.items()}
    versions = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    file.write_text(json.dumps({**versions, "cases": cases}, indent=1) + "\n")


def predict(file: Path, names: list[str]) -> None:
    import explorer

    measured = json.loads(file.read_bytes())
    for name in (name for name in names if name in measured["cases"] and name not in NEED_A_SCRIPT):
        with explorer.dry_run(measured["card"]):
            step = CASES[name].build(False)
            step()
            program = explorer.record(step)
        plan = program.inductor() if program.explored.step.usage.compiles else program.partition()
        gpu = "H100" if name == "checkpointed" else None  # it is advised only once half of the card is used
        advice = next((each for each in plan.advice(gpu) if each.pattern == CASES[name].pattern), None)
        before, after = (measured["cases"][name][side] for side in ("before", "after"))
        clock = advice.clock if advice else "wall"
        predicted = f"{advice.seconds * 1e3:.3g} ms, {advice.bytes / 1e9:.3g} GB" if advice else "not advised"
        gain = f"{(before[clock] - after[clock]) * 1e3:.3g} ms, {(before['peak'] - after['peak']) / 1e9:.3g} GB"
        print(f"{name}: {before[clock] * 1e3:.3g} ms of {clock} time. Predicted: {predicted}. Measured: {gain}.")


if __name__ == "__main__":
    {"measure": measure, "predict": predict}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3:] or list(CASES))
