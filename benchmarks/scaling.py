"""Time and memory of GPT-2 at 12 and 120 layers, forward and backward, and how soon too large a program is refused.

    python benchmarks/scaling.py

Times are CPU time, so that other work on the machine disturbs them less. Each row runs in a new process.
The weights are meta tensors, so the memory is the explorer's own.
"""

from __future__ import annotations

import argparse
import contextlib
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import transformers

import explorer
from explorer.capture.tracing.tracer import MAX_OPS


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


@contextlib.contextmanager
def timed(row: list[str], name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    row.append(f"{name} {time.process_time() - start:.2f} s")


def gpt2(layers: int) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    transformers.logging.set_verbosity_error()
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, use_cache=False))
        ids = torch.zeros(16, 1024, dtype=torch.int64)
    return model.train(), {"input_ids": ids, "labels": ids}


def model_row(layers: int) -> str:
    model, kwargs = gpt2(1)
    explorer.capture(model, kwargs=kwargs, backward=True)  # torch's lazy imports are no cost of size
    model, kwargs = gpt2(layers)
    row: list[str] = []
    baseline = peak_megabytes()
    with timed(row, "capture"):
        program = explorer.capture(model, kwargs=kwargs, backward=True)
    with timed(row, "partition"):
        plan = program.partition()
    row.append(f"peak memory +{peak_megabytes() - baseline:.0f} MB")
    with timed(row, "every reason and cut"):
        graphs = plan.to_dict()["graphs"]
    with timed(row, "toggle with diff"):
        plan.diff(program.partition(explorer.Rules(ops="nvprims")))
    return f"{layers} layers, {sum(len(graph['ops']) for graph in graphs.values()):,} ops: {', '.join(row)}"


def refusal_row(ops: int) -> str:
    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(ops):
            x = x.sin()
        return x

    explorer.capture(torch.sin, torch.zeros(4))
    start = time.process_time()
    try:
        explorer.capture(chain, torch.zeros(4))
    except explorer.ExplorerError as error:
        return f"{ops:,} ops: refused after {time.process_time() - start:.1f} s. {error}"
    raise AssertionError(f"A program of {ops:,} ops was not refused.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="*", default=[12, 120])
    rows = [(model_row, layers) for layers in parser.parse_args().layers]
    print(f"torch {torch.__version__}, CPU time")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for measure, size in [*rows, (refusal_row, 10 * MAX_OPS)]:
            print(pool.submit(measure, size).result(), flush=True)


if __name__ == "__main__":
    main()
