"""A step's memory over time, and what follows from it: the peak, what is alive then, and the largest batch."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy
from torch import fx

from explorer.cost.dependence import Batch
from explorer.graph.ops import Graph, kind_name, producer, specs_of
from explorer.graph.origin import Origin
from explorer.graph.runs import MEMORY_KINDS
from explorer.graph.spec import TensorSpec
from explorer.wording import counted, format_bytes, listed

PHASES = FORWARD, BACKWARD, UPDATE = "forward", "backward", "optimizer"


@dataclass(eq=False, slots=True)
class Block:
    """One allocation, which lives from the moment `first` to `last`. If it `grows`, it does so with the batch."""

    nbytes: int
    kind: str
    grows: bool
    first: int
    last: int
    name: str = ""
    spec: TensorSpec | None = None
    origin: Origin | None = None
    op: tuple[str, str] | None = None  # the names of a graph and of an op in it
    is_input: bool = False  # the op only reads it

    def made_by(self, graph: Graph, value: fx.Node) -> None:
        """Name it after the op behind `value`. An input keeps its name, and takes the line that first reads it."""
        op = producer(value)
        if op.op == "call_function":
            self.name = kind_name(op).rpartition(".")[2]
        else:
            self.name, op = graph.input_labels.get(op.name, op.name), next(iter(op.users), op)
            self.is_input = True
        self.spec, self.origin = next(iter(specs_of(value)), None), graph.origins.get(op.name)
        self.op = graph.name, op.name


class Memory(dict[str, int]):
    """Bytes by kind: weights, gradients, optimizer, activations and other. Each is an attribute too."""

    def __getattr__(self, kind: str) -> int:
        if kind not in self:
            raise AttributeError(f"{kind!r} is not a kind of memory. They are {', '.join(MEMORY_KINDS)}.")
        return self[kind]


@dataclass(frozen=True, repr=False)
class Alive:
    """Tensors of one `kind` that are alive at the peak: those that a line made, or those that are kept under a name.

    name: the ops that made them, or the module or the optimizer's state that they belong to.
    source: the line, if they are grouped by one.
    largest: the dtype and shape of the largest.
    """

    kind: str
    name: str
    source: str
    count: int
    bytes: int
    largest: str

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> Alive:
        """`blocks` has the largest first."""
        first, names = blocks[0], dict.fromkeys(_folded(block.name) for block in blocks)
        name = first.name if len(blocks) == 1 else listed(names)
        total = sum(block.nbytes for block in blocks)
        return cls(first.kind, name, str(first.origin or ""), len(blocks), total, str(first.spec or ""))

    def __repr__(self) -> str:
        place = f" at {self.source}" if self.source else ""
        return f"<{format_bytes(self.bytes)} of {self.kind}: {self.name}{place}, {counted(self.count, 'tensor')}>"


@dataclass(frozen=True, eq=False)
class MemoryUse:
    """`phases` has an entry for each moment of the step, which is one kernel."""

    blocks: Sequence[Block]
    phases: Sequence[str]
    batch: Batch | None

    @cached_property
    def by_kind(self) -> numpy.ndarray:
        """Bytes, with a row for each of `MEMORY_KINDS` and a column for each moment."""
        return numpy.stack([self._over_time(each for each in self.blocks if each.kind == k) for k in MEMORY_KINDS])

    @cached_property
    def peak_moment(self) -> int:
        return int(self.by_kind.sum(0).argmax())

    @property
    def peak_bytes(self) -> int:
        return sum(self.at_peak.values())

    @property
    def at_peak(self) -> Memory:
        return Memory(zip(MEMORY_KINDS, self.by_kind[:, self.peak_moment].tolist(), strict=True))

    @cached_property
    def alive(self) -> list[tuple[Alive, Block]]:
        """What is alive at the peak, largest first, each with its largest block."""
        groups = defaultdict(list)
        blocks = (block for block in self.blocks if block.nbytes and block.first <= self.peak_moment <= block.last)
        for block in sorted(blocks, key=lambda block: -block.nbytes):
            place = (block.origin.file, block.origin.line) if block.origin else _folded(block.name)
            groups[block.kind, place, block.is_input].append(block)
        return sorted(((Alive.of(group), group[0]) for group in groups.values()), key=lambda pair: -pair[0].bytes)

    def largest_batch(self, room: int) -> int | None:
        """The largest that needs at most `room` bytes at every moment, or None if the step has no batch."""
        growing = self._growing
        if self.batch is None or not growing.any():
            return None
        spare = room - (self.by_kind.sum(0) - growing)
        if (spare < 0).any():
            return 0
        return int((spare[growing > 0] / growing[growing > 0]).min() * self.batch.samples)

    @cached_property
    def _growing(self) -> numpy.ndarray:
        return self._over_time(block for block in self.blocks if block.grows)

    def _over_time(self, blocks: Iterable[Block]) -> numpy.ndarray:
        changes = [0] * (len(self.phases) + 1)
        for block in blocks:
            changes[block.first] += block.nbytes
            changes[block.last + 1] -= block.nbytes
        return numpy.cumsum(changes[:-1], dtype=numpy.int64)


def _folded(name: str) -> str:
    """`layers.*.up` for `layers.3.up.weight`"""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", re.sub(r"(?<=.)\.(weight|bias)$", "", name))
