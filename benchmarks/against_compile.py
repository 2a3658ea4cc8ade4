"""Our plan beside torch.compile on whole models: the first step, cold and with a cache, and then a step's wall time.

    python benchmarks/against_compile.py [NAME ...] [--limit SECONDS]

It needs a GPU. A model's two sides take their first steps at the same moment, in new processes, and all models share
the cores. Then one model is timed at a time, with its runners taking turns. Each result is a line of JSON.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import other_models
import torch

import explorer
from explorer.gallery.models import DECODERS, MODELS
from explorer.gallery.modules import Loss
from explorer.scratch.caches import caches_moved_into

SIDES = ("ours", "torch.compile")
ROUNDS, STEPS = 7, 3


def built(name: str) -> tuple[Any, dict[str, Any], bool]:
    """Gives the model, its inputs, and whether a step trains it."""
    others = other_models.TUNED_ON | other_models.KEPT_ASIDE
    with torch.device("cuda"):
        model, inputs = others[name]() if name in others else (MODELS | DECODERS)[name]("cuda")
    return (model, inputs, False) if name in DECODERS else (Loss(model), inputs, True)


class Model:
    def __init__(self, name: str) -> None:
        self.module, self.inputs, self.trains = built(name)
        self.weights = list(self.module.parameters())
        self.plan: Any = None

    def runner(self, side: str, *, graphed: bool = False) -> Any:
        if side == "torch.compile":
            return torch.compile(self.module, dynamic=False, mode="reduce-overhead" if graphed else None)
        self.plan = self.plan or explorer.capture(self.module, kwargs=self.inputs, backward=self.trains).partition()
        return self.plan.compile("nvfuser", cuda_graph=graphed)

    def seconds(self, runner: Callable[..., Any], steps: int = 1) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            result = runner(**self.inputs)
            if self.trains:
                result.backward()
            del result
            for weight in self.weights:
                weight.grad = None
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    def milliseconds(self, runners: Mapping[str, Any]) -> dict[str, float]:
        rounds = [[self.seconds(runner, STEPS) for runner in runners.values()] for _ in range(1 + ROUNDS)]
        return {
            name: round(1e3 * statistics.median(row[at] for row in rounds[1:]), 2) for at, name in enumerate(runners)
        }


def work(name: str, side: str, *, stays: bool) -> None:
    """Prints its first step's time. If it `stays`, it makes every runner, and times them when a line arrives."""
    model = Model(name)
    start = time.perf_counter()
    model.seconds(first := model.runner(side))
    seconds = time.perf_counter() - start
    if stays:
        runners = {"ours": model.runner("ours"), "torch.compile": first}
        runners |= {f"{side}, graphed": model.runner(side, graphed=True) for side in SIDES}
        for runner in runners.values():
            torch.cuda.empty_cache()  # the other models share the card
            model.seconds(runner)
        torch.cuda.empty_cache()
        runners["eager"] = model.module
    print(round(seconds, 1), flush=True)
    if stays and sys.stdin.readline():
        statuses = [partition.status for partition in runners["ours"].partitions]
        print(json.dumps({"ms": model.milliseconds(runners), "fell back": statuses.count("fallback")}), flush=True)
    os._exit(0)  # Inductor's workers take seconds to shut down


def prepared(name: str, stack: contextlib.ExitStack) -> subprocess.Popen[str]:
    """Prints both first steps of both sides, and gives the process that stays."""
    environment = os.environ | caches_moved_into(stack.enter_context(tempfile.TemporaryDirectory()))
    for is_warm in (False, True):
        processes = {}
        for side in SIDES:
            command = [sys.executable, __file__, name, "--side", side]
            if is_warm and side == SIDES[-1]:
                command.append("--stays")
            pipe = subprocess.PIPE
            processes[side] = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
            stack.callback(processes[side].kill)
        seconds = {side: json.loads(line_from(process)) for side, process in processes.items()}
        print(json.dumps({"model": name, "second process" if is_warm else "cold": seconds}), flush=True)
        if None in seconds.values():
            break
    return processes[SIDES[-1]]


def line_from(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    return process.stdout.readline() or "null"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", help="from other_models.py or explorer.gallery")
    parser.add_argument("--limit", type=float, help="seconds after which a model that is still compiling is given up")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--stays", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        work(options.names[0], options.side, stays=options.stays)
    with ThreadPoolExecutor(len(options.names)) as pool, contextlib.ExitStack() as stack:
        stacks = {name: stack.enter_context(contextlib.ExitStack()) for name in options.names}
        futures = {name: pool.submit(prepared, name, stacks[name]) for name in options.names}
        _, late = wait(futures.values(), options.limit)
        for name in [name for name, future in futures.items() if future in late]:
            print(json.dumps({"model": name, "given up": True}), flush=True)
            stacks.pop(name).close()
        for name in stacks:
            with contextlib.suppress(BrokenPipeError):
                print(file=futures[name].result().stdin, flush=True)
            print(json.dumps({"model": name, "timed": json.loads(line_from(futures[name].result()))}), flush=True)


if __name__ == "__main__":
    main()
