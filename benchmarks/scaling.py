"""How each wait grows with the graph, forward and backward, and how soon too large a program is refused.

    python benchmarks/scaling.py [--layers 12 120] [--positions 20 200]

The models are GPT-2, and a recurrent cell that is called once for each position.
Times are CPU time, so that other work on the machine disturbs them less. Each row runs in a new process.
The weights are meta tensors, so the memory is the explorer's own.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import transformers
from waits import Model, Unrolled

import explorer
from explorer.capture.tracing.tracer import MAX_OPS


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


@contextlib.contextmanager
def timed(row: list[str], name: str) -> Iterator[None]:
    gc.collect()  # or one wait would pay for the garbage of the last
    start = time.process_time()
    yield
    row.append(f"{name} {time.process_time() - start:.2f} s")


def gpt2(layers: int) -> Model:
    transformers.logging.set_verbosity_error()
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, use_cache=False))
        ids = torch.zeros(16, 1024, dtype=torch.int64)
    return model.train(), {"input_ids": ids, "labels": ids}


def rnn(positions: int) -> Model:
    with torch.device("meta"):
        return Unrolled(), {"inputs": torch.empty(positions, 32, 128)}


def waits_of(model: torch.nn.Module, kwargs: dict[str, torch.Tensor]) -> str:
    row: list[str] = []
    baseline = peak_megabytes()
    with timed(row, "capture"):
        program = explorer.capture(model, kwargs=kwargs, backward=True, gpu="H100")
    with timed(row, "partition"):
        plan = program.partition()
    row.append(f"peak memory +{peak_megabytes() - baseline:.0f} MB")
    with timed(row, "picture"):
        widget = explorer.explore(plan)
    with timed(row, "toggle"):
        widget.rules = explorer.Rules(ops="nvprims")
    with timed(row, "predict"):
        plan.predict()
    with timed(row, "advice"):
        plan.advice()
    partitions = plan.grouping.graphs["forward"].partition_ops
    with timed(row, "why, first to last"):
        plan.why(partitions[0][0].name, partitions[-1][-1].name)
    with timed(row, "every reason and cut"):
        graphs = plan.to_dict()["graphs"]
    return f"{sum(len(graph['ops']) for graph in graphs.values()):,} ops: {', '.join(row)}"


def model_row(make: Callable[[int], Model], size: int) -> str:
    waits_of(*make(2))  # torch's lazy imports are no cost of size
    return f"{make.__name__} of {size}, {waits_of(*make(size))}"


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
    parser.add_argument("--positions", type=int, nargs="*", default=[20, 200])
    options = parser.parse_args()
    models = [*((gpt2, size) for size in options.layers), *((rnn, size) for size in options.positions)]
    print(f"torch {torch.__version__}, CPU time")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for make, size in models:
            print(pool.submit(model_row, make, size).result(), flush=True)
        print(pool.submit(refusal_row, 10 * MAX_OPS).result())


if __name__ == "__main__":
    main()
