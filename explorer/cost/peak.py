"""The memory that a call holds as it goes: its inputs, and each tensor from its making to its last use."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import fx

from explorer.cost.dependence import Bases, Basis, dependence_of, reads_update
from explorer.cost.library_work import scratch_bytes
from explorer.cost.memory_use import BACKWARD, FORWARD, UPDATE, Block, MemoryUse
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.cost.traffic import as_eager
from explorer.graph.ops import Graph, is_getitem, is_op, is_view, kind_name, producer, specs_of
from explorer.graph.origin import Origin
from explorer.graph.runs import ACTIVATIONS, GRADIENTS, OTHER, WEIGHTS, Held, Run
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.primitives.memory import regions_of, value_bytes
from explorer.step.step import Step
from explorer.torch_internals.storages import allocated_bytes

Launches = tuple[GroupedGraph, Sequence[Priced]]

_USES: WeakKeyDictionary[Step | Grouping, MemoryUse] = WeakKeyDictionary()


def memory_use(grouping: Grouping, pricing: Pricing, *, eager: bool) -> MemoryUse:
    """The plan's, or eager's. It is the same on every card."""
    key = grouping.step if eager else grouping
    if key not in _USES:
        launches = {
            name: (as_eager(p), priced_eager(p, pricing)) if eager else (p, priced(p, pricing))
            for name, p in grouping.graphs.items()
        }
        _USES[key] = _Walk(grouping.step, launches, eager).use
    return _USES[key]


class _Walk:
    """Goes through a step's kernels, each of which is a moment. A compiled run's own tensors follow its launches."""

    def __init__(self, step: Step, launches: Mapping[str, Launches], eager: bool) -> None:
        self._step, self._launches, self._eager = step, launches, eager
        self._dependence = dependence_of(step, {name: p.graph for name, (p, _) in launches.items()})
        self._ticks: list[int] = []  # by moment, as are the phases
        self._phases: list[str] = []
        self._blocks: list[Block] = []
        self._saved: dict[int, list[Block | None]] = {}  # by the place of the forward run
        self._makers: dict[Held, tuple[Graph, fx.Node]] = {}  # or else the input that it was first read as
        self._assumed_gradients: dict[object, Block] = {}
        self._assumed_ends: dict[Origin | None, int] = {}  # the last moment of each uncompiled line's assumed gradient
        for place, run in enumerate(step.runs):
            p, groups = launches[run.graph]
            bases = self._dependence.bases_at(place)
            if p.graph.is_compiled or run.is_assumed:
                self._follow_launches(place, run, p, groups, bases)
            else:
                self._follow_ops(run, p.graph, groups, bases)
            self._note_makers(run, p.graph)
        for block in self._assumed_gradients.values():
            block.last = self._now
        self._blocks += (self._block_of(held) for run in step.runs for held in run.held)
        blocks = [block for block in self._blocks if block.first <= block.last]
        self.use = MemoryUse(blocks, self._phases, self._dependence.batch)

    @property
    def _now(self) -> int:
        return len(self._ticks) - 1

    def _move_on(self, tick: int, phase: str | None) -> None:
        """Start the next moment. With no `phase`, the last one goes on."""
        self._ticks.append(max(tick, self._ticks[-1]) if self._ticks else tick)
        self._phases.append(phase or (self._phases[-1] if self._phases else FORWARD))

    def _add(self, nbytes: int, graph: Graph, op: fx.Node, basis: Basis) -> Block:
        kind = ACTIVATIONS if basis >= Basis.DATA else OTHER
        block = Block(allocated_bytes(nbytes), kind, basis == Basis.BATCH, self._now, self._now)
        block.made_by(graph, op)
        self._blocks.append(block)
        return block

    def _add_scratch(self, launch: Priced, graph: Graph, bases: Bases) -> None:
        nbytes = launch.padding.held_bytes if launch.padding else scratch_bytes(launch.subject)
        if launch.ops and launch.kernels and nbytes:
            block = self._add(nbytes, graph, launch.ops[0], bases[launch.ops[0]])
            block.kind, block.name = OTHER, f"workspace of {block.name}"

    def _follow_ops(self, run: Run, graph: Graph, groups: Sequence[Priced], bases: Bases) -> None:
        """Ops that really ran have all their memory in `run.held`, but what a kernel takes for itself."""
        launches = {launch.ops[0]: launch for launch in groups if launch.ops}
        for op, tick in zip(graph.ops, run.ticks, strict=True):
            if not is_view(op):
                self._move_on(tick, BACKWARD if tick in run.backward_ticks else _phase(op.all_input_nodes, run, bases))
                if op in launches:
                    self._add_scratch(launches[op], graph, bases)

    def _follow_launches(self, place: int, run: Run, p: GroupedGraph, groups: Sequence[Priced], bases: Bases) -> None:
        graph = p.graph
        self._move_on(
            run.ticks[0], BACKWARD if graph.is_backward or run.is_assumed else _phase(graph.inputs, run, bases)
        )
        outputs = self._run_kernels(run, p, groups, bases)
        if run.forward is not None:
            self._note_gradients(run, self._step.runs[run.forward], outputs)
        elif run.is_assumed:
            gradients = self._dependence.gradients[place]
            for value, block in zip(graph.outputs, outputs, strict=True):
                if block and value in gradients:
                    block.kind, self._assumed_gradients[block] = GRADIENTS, block
        else:
            returned = len(outputs) - len(graph.saved)
            results = outputs[graph.written : returned]
            for block, held in zip(results, run.results, strict=False):
                if block and held and held.kind:
                    block.kind = held.kind
            # A result is among what the step holds, even if it is saved too.
            self._saved[place] = [None if block in results else block for block in outputs[returned:]]

    def _run_kernels(self, run: Run, p: GroupedGraph, groups: Sequence[Priced], bases: Bases) -> list[Block | None]:
        """Returns the block behind each output, or None where the run did not allocate it."""
        graph, values, nodes, regions = p.graph, p.primitives.value, p.primitives.nodes, regions_of(p.primitives)
        kept = [] if run.forward is None else self._saved[run.forward]
        blocks = {values[node]: block for node, block in zip(graph.inputs, kept, strict=False)}
        in_place = set(_updates(graph, self._eager))
        is_given_gradients = run.is_assumed and graph.is_backward

        def use(number: int) -> Block | None:
            base = regions[number].base
            if base not in blocks:
                op, nbytes = nodes[base].op, regions[base].nbytes
                is_tuple = is_op(op) and not nodes[base].step and any(map(is_getitem, op.users))  # its items count
                is_held = op.op != "call_function" and not is_given_gradients
                is_new = nbytes and not (is_tuple or is_held or producer(op) in in_place or self._is_on_host(op))
                blocks[base] = self._add(nbytes, graph, op, bases[op]) if is_new else None
            if block := blocks[base]:
                block.last = self._now
            return block

        given = [values[node] for node in graph.inputs]
        for number in given:
            use(number)
        for launch in groups:
            self._move_on(run.ticks[0], None)
            self._add_scratch(launch, graph, bases)
            if run.is_assumed and not graph.is_compiled:
                self._assumed_ends |= {graph.origins.get(op.name): self._now for op in launch.ops}
            inside = set(launch.group.numbers)
            for number in launch.group.numbers:
                node = nodes[number]
                for source in node.inputs:
                    if regions[source].base not in inside:
                        use(source)
                if p.primitives.is_written(number, inside):
                    for result in (number, *(user for user in node.users if not node.step and nodes[user].is_getitem)):
                        if (block := use(result)) and result in p.primitives.takes_over and block.first == self._now:
                            block.first += 1  # until then its memory is counted as the operand's
        for number in given[len(kept) :]:  # whoever passed them still holds them
            use(number)
        for cast in _cached_casts(run, graph) if self._eager else ():
            use(values[cast])
        return [use(values[out]) if isinstance(out, fx.Node) else None for out in graph.outputs]

    def _is_on_host(self, op: fx.Node) -> bool:
        return self._step.device.type != "cpu" and any(spec.device.type == "cpu" for spec in specs_of(op))

    def _note_gradients(self, run: Run, forward: Run, outputs: Sequence[Block | None]) -> None:
        """Those of what the step did not make itself are left in `.grad`."""
        for node, block in zip(self._launches[forward.graph][0].graph.inputs, outputs, strict=False):
            held = forward.memory.get(node.name)
            if block and held and (held.kind == WEIGHTS or not held.made):
                block.kind, block.name, block.origin = GRADIENTS, held.name or "an input", None
                if run.is_assumed:
                    self._assumed_gradients.setdefault(held, block)

    def _note_makers(self, run: Run, graph: Graph) -> None:
        for value, held in zip(graph.outputs[graph.written :], run.results, strict=False):
            if held and isinstance(value, fx.Node):
                self._makers.setdefault(held, (graph, value))
        for node in graph.nodes:
            if held := run.memory.get(node.name):
                self._makers.setdefault(held, (graph, node))

    def _block_of(self, held: Held) -> Block:
        first = bisect.bisect_left(self._ticks, held.made)
        last = bisect.bisect_right(self._ticks, math.inf if held.freed is None else held.freed) - 1
        is_activation = held.made and self._dependence.of_held(held) >= Basis.DATA
        kind = held.kind or (ACTIVATIONS if is_activation else OTHER)
        block = Block(allocated_bytes(held.nbytes), kind, self._dependence.grows(held), first, last, held.name)
        if not held.name and held in self._makers:
            graph, node = self._makers[held]
            block.made_by(graph, node)
            if kind == ACTIVATIONS and not graph.is_compiled and node.users:  # an assumed backward pass frees it
                block.last = min(last, self._assumed_ends.get(block.origin, last))
        block.spec = held.spec
        return block


def _phase(operands: Sequence[fx.Node], run: Run, bases: Bases) -> str | None:
    """The phase that starts when these are read outside a backward pass, if any does."""
    if reads_update(operands, run):
        return UPDATE
    found = {bases[node] for node in operands}
    return FORWARD if Basis.WEIGHTS in found and max(found) >= Basis.DATA else None


def _cached_casts(run: Run, graph: Graph) -> Iterable[fx.Node]:
    """Autocast keeps its 16-bit copy of each trained weight until the forward pass ends."""
    for node in graph.inputs:
        held = run.memory.get(node.name)
        if held and held.is_trained and held.spec and held.spec.dtype == torch.float32:
            casts = (user for user in node.users if kind_name(user) == "aten._to_copy")
            yield from (cast for cast in casts if specs_of(cast)[0].dtype in (torch.float16, torch.bfloat16))


def _updates(graph: Graph, in_place: bool) -> Iterable[fx.Node]:
    """The ops that stand for writes to an input's own memory."""
    for op in graph.ops:
        if op.meta.get("in_place"):
            yield op
    for updated in graph.outputs[: graph.written] if in_place else ():
        chain = [producer(updated)]
        while is_op(chain[-1]) and chain[-1].all_input_nodes:
            chain.append(producer(chain[-1].all_input_nodes[0]))
        if value_bytes(chain[-1]) == value_bytes(updated):
            yield from chain
