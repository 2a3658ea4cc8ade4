"""Our partitioner against torch's CapabilityBasedPartitioner, and against itself on ten times the ops.

    python benchmarks/partitioner.py

Times are CPU time, so that other work on the machine disturbs them less. Exits with 1 if a bar is missed.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import explorer
from explorer.fusers.nvfuser.partitioner import partition
from explorer.graph.ops import producer
from explorer.partition.grouping import GroupedGraph

MIN_SPEED_UP = 50
MAX_GROWTH = 20


def block(x: Tensor, mask: Tensor, qkv: Tensor, out: Tensor, up: Tensor, down: Tensor) -> Tensor:
    q, k, v = (part.view(16, 4, 16).transpose(0, 1) for part in (F.layer_norm(x, (64,)) @ qkv).chunk(3, -1))
    weights = torch.softmax(q.bmm(k.transpose(1, 2)) * 0.25 + mask, -1)
    x = x + weights.bmm(v).transpose(0, 1).reshape(16, 64) @ out
    return x + F.gelu(F.layer_norm(x, (64,)) @ up) @ down


def transformer(layers: int) -> GroupedGraph:
    """Every layer reads one mask, as in real models. That tensor is what makes cycle checks costly."""

    def stack(x: Tensor, keep: Tensor, *weights: Tensor) -> Tensor:
        mask = (keep - 1) * 1e9
        for _ in range(layers):
            x = block(x, mask, *weights)
        return x

    shapes = (16, 64), (16, 16), (64, 192), (64, 64), (64, 256), (256, 64)
    return explorer.capture(stack, *map(torch.empty, shapes)).partition().grouping.graphs["forward"]


def cpu_seconds(work: Callable[[], object], repeats: int) -> float:
    """The mean, so that garbage collection counts wherever it falls."""
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats


def ours(p: GroupedGraph) -> float:
    seconds = cpu_seconds(lambda: partition(p.graph, p.verdicts, p.fuser), repeats=10)
    print(f"ours, {len(p.graph.ops):,} ops ({len(p.primitives.nodes):,} nodes once lowered): {seconds:.3f} s")
    return seconds


def torchs(p: GroupedGraph) -> float:
    """It gets the same verdicts, and the aten graph, which is smaller than the one that we partition."""

    def is_supported(_: object, node: fx.Node) -> bool:
        return producer(node) in p.verdicts and producer(node) not in p.log.barred

    partitioner = CapabilityBasedPartitioner(p.graph.module, create_op_support(is_supported))
    seconds = cpu_seconds(partitioner.propose_partitions, repeats=1)
    print(f"CapabilityBasedPartitioner, {len(p.graph.ops):,} ops: {seconds:.2f} s")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", type=int, default=2000, help="about how many ops the smaller graph has")
    per_layer = len(transformer(2).graph.ops) - len(transformer(1).graph.ops)
    layers = max(round(parser.parse_args().ops / per_layer), 1)

    print(f"torch {torch.__version__}, CPU time")
    small = transformer(layers)
    seconds = ours(small)
    speed_up = torchs(small) / seconds
    growth = ours(transformer(10 * layers)) / seconds
    print(f"{speed_up:.0f} times as fast as torch's (bar: at least {MIN_SPEED_UP})")
    print(f"ten times the ops take {growth:.1f} times as long (bar: at most {MAX_GROWTH})")
    return int(speed_up < MIN_SPEED_UP or growth > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
