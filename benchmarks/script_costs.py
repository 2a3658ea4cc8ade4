"""Measures what a step of each script in scripts/ costs on this GPU, with nothing of the package's involved.

    python benchmarks/script_costs.py OUT_FOLDER [NAME ...]

Every script warms up in a process of its own, and then they are timed one at a time. The folder gets costs.json, and
a profiler trace of each script.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import runpy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

SCRIPTS = Path(__file__).with_name("scripts")
TUNED_ON = (
    *("gpt", "gpt --compile", "llama_checkpointed", "resnet_amp", "small_policy"),
    *("vision mobilenet_v2", "vision efficientnet_b0"),
    *("vision mobilenet_v2 --batch 32 --channels-last", "vision efficientnet_b0 --batch 32 --channels-last"),
    *("vision resnet18 --batch 256 --channels-last --compile",),
    *("bert_trainer", "unet_lightning", "llama_generate", "llama_generate --new 1", "lstm", "dcgan", "recommender"),
    *("language roberta --batch 32", "language mixtral"),
)
KEPT_ASIDE = (
    *("vit_accelerate", "language t5 --batch 32", "language whisper --batch 32", "language lora"),
    *("vision convnext_tiny --batch 128 --channels-last", "vision vgg16 --float32", "vision densenet121 --batch 16"),
    "language roberta --batch 32 --compile",
)
WARM_UP, TIMED, PROFILED = 4, 10, 2  # steps
AT_ONCE = 2  # scripts that warm up together, and so share the card's memory
PATIENCE = 130  # seconds for all to warm up


class Meter:
    """`step` is called at the end of each of the script's steps."""

    def __init__(self, name: str, folder: Path, turns: Any) -> None:
        self._name, self._file, self._turns = name, folder / name.replace(" ", "_"), turns
        self._ends: list[float] = []
        self._costs: dict[str, float] = {}
        self._profiler = torch.profiler.profile(record_shapes=True)

    def step(self) -> None:
        self._ends.append(time.perf_counter())
        count = len(self._ends)
        if count == WARM_UP - 2:
            self._wait_for_turn()
        elif count == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.synchronize()
            self._ends[-1] = time.perf_counter()
        elif count == WARM_UP + TIMED:
            torch.cuda.synchronize()
            queued = (end - start for start, end in zip(self._ends[WARM_UP - 1 :], self._ends[WARM_UP:], strict=False))
            self._costs["wall_ms"] = 1e3 * (time.perf_counter() - self._ends[WARM_UP - 1]) / TIMED
            self._costs["queued_ms"] = 1e3 * statistics.median(queued)
            self._costs["peak_bytes"] = torch.cuda.max_memory_allocated()
            self._profiler.start()
        elif count == WARM_UP + TIMED + PROFILED:
            torch.cuda.synchronize()
            self._profiler.stop()
            torch.cuda.empty_cache()
            self._turns.leave()
            self._save()
            os._exit(0)

    def _wait_for_turn(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._turns.wait_for_card()

    def _save(self) -> None:
        trace = f"{self._file}.trace.json"
        self._profiler.export_chrome_trace(trace)
        events = json.loads(Path(trace).read_bytes())["traceEvents"]
        on_card = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
        kernels = [event for event in on_card if "HtoD" not in event["name"] and "DtoH" not in event["name"]]
        busy, all_busy = (sum(event["dur"] for event in each) / 1e3 / PROFILED for each in (kernels, on_card))
        self._costs |= {"kernel_ms": busy, "upload_ms": all_busy - busy, "launches": len(kernels) / PROFILED}
        Path(f"{self._file}.cost").write_text(json.dumps({key: round(v, 2) for key, v in self._costs.items()}))


class Turns:
    def __init__(self, context: Any) -> None:
        self.card, self.room, self.warm = context.Lock(), context.Semaphore(AT_ONCE), context.Semaphore(0)
        self.all_warm = context.Event()
        self._has_room = self._is_warm = self._has_card = False

    def enter_warm_up(self) -> None:
        if not (self._has_room or self._is_warm):
            self._has_room = self.room.acquire(timeout=PATIENCE)

    def wait_for_card(self) -> None:
        self.leave()
        self.all_warm.wait()
        self._has_card = self.card.acquire()

    def leave(self) -> None:
        if self._has_card:
            self.card.release()
        if self._has_room:
            self.room.release()
        if not self._is_warm:
            self.warm.release()
        self._has_room, self._has_card, self._is_warm = False, False, True


def run(name: str, folder: Path, turns: Turns) -> None:
    """A step ends with the first optimizer's update, or in generate() with the model's call."""
    script, *arguments = name.split()
    meter, optimizers = Meter(name, folder, turns), list[torch.optim.Optimizer]()

    def on_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        optimizers.append(optimizer)
        if optimizer is optimizers[0]:
            meter.step()

    def on_call(module: torch.nn.Module, *_: Any) -> None:
        turns.enter_warm_up()
        if "generate" not in script:
            calls.remove()
        elif hasattr(module, "generate"):
            meter.step()

    register_optimizer_step_post_hook(on_update)
    calls = torch.nn.modules.module.register_module_forward_pre_hook(on_call)
    if "--compile" in arguments:  # compiling takes long, and little memory
        calls.remove()
    sys.argv, sys.stdout = [script, *arguments], sys.stderr
    try:
        runpy.run_path(str(SCRIPTS / f"{script}.py"), run_name="__main__")
    finally:
        turns.leave()


def main() -> None:
    folder, names = Path(sys.argv[1]), sys.argv[2:] or [*TUNED_ON, *KEPT_ASIDE]
    context = multiprocessing.get_context("fork")
    turns = Turns(context)
    processes = [context.Process(target=run, args=(name, folder, turns)) for name in names]
    for process in processes:
        process.start()
    deadline = time.monotonic() + PATIENCE
    for _ in names:
        turns.warm.acquire(timeout=max(deadline - time.monotonic(), 0))
    turns.all_warm.set()
    for process in processes:
        process.join()
    files = {name: folder / f"{name.replace(' ', '_')}.cost" for name in names}
    costs = {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}
    versions = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    (folder / "costs.json").write_text(json.dumps({**versions, "scripts": costs}, indent=1) + "\n")


if __name__ == "__main__":
    main()
