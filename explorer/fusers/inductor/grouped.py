"""One of Inductor's compilations as grouped graphs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import fx

from explorer.fusers.inductor.graphs import OpGraphs
from explorer.fusers.inductor.log import InductorLaunch, InductorLog, Piece, shape_in_words
from explorer.fusers.inductor.parts import Parts
from explorer.fusers.inductor.trace import Traced
from explorer.partition.grouping import Fuser, GroupedGraph
from explorer.primitives.memory import value_bytes
from explorer.primitives.support import GENERATED, LIBRARY, NO_KERNEL, Verdict
from explorer.torch_internals.scheduler.schedule import Schedule, ScheduledCall, stamps_in


def grouped_graphs(traced: Traced, unfused: Mapping[str, GroupedGraph], fuser: Fuser) -> dict[str, GroupedGraph]:
    """Group the graphs of one compilation. `unfused` has the captured "forward" and "backward"."""
    found, compilation = OpGraphs(traced, [p.graph for p in unfused.values()]), traced.compilation
    early = {found.names.get(name) for name in stamps_in(compilation.schedules["forward"].graph)}
    lost = {found.names[name]: stage for name, stage in compilation.lost.items() if name in found.names}
    guessed = frozenset(found.names[name] for name in compilation.guessed_padding if name in found.names)
    grouped = {}
    for side, schedule in compilation.schedules.items():
        captured = unfused.get(side, unfused["forward"])
        name = unfused["forward"].graph.name.replace("forward", side)
        graph = replace(found.graphs[side], name=name, calls=captured.graph.calls, has_gpu=captured.graph.has_gpu)
        parts = Parts(graph, schedule, found.owners[side])
        launches, partitions = _launches(parts, schedule)
        log = InductorLog(
            launches,
            tuple(parts.place),
            schedule.refusals,
            tuple(launch.buffers for launch in schedule.launches),
            {n: check for node, check in schedule.stored.items() if (n := parts.stored_at(node)) is not None},
            {
                op: lost.get(op.name, "forward" if op.name in early else "rewrite")
                for op in graph.ops
                if parts.is_removed(op)
            },
            guessed,
            schedule.no_source,
        )
        verdicts = {op: _verdict(op, parts, launches) for op in graph.ops}
        removed = {op: "in forward" if stage == "forward" else "removed" for op, stage in log.removed.items()}
        recomputed = frozenset(parts.recomputed)
        grouped[name] = GroupedGraph(parts, verdicts, fuser, partitions, log, captured, removed, recomputed)
    return grouped


def _launches(parts: Parts, schedule: Schedule) -> tuple[tuple[InductorLaunch, ...], tuple[tuple[int, ...], ...]]:
    members: list[list[int]] = [[] for _ in schedule.launches]
    for number, place in enumerate(parts.place):
        if place is not None:
            members[place].append(number)
    launches, partitions = list[InductorLaunch](), list[tuple[int, ...]]()
    for theirs, numbers in zip(schedule.launches, members, strict=True):
        nbytes, partition = theirs.bytes, None
        if theirs.language:
            partition = len(partitions)
            partitions.append(tuple(numbers))
        elif theirs.results:
            nbytes = sum(map(value_bytes, {*theirs.nodes, *theirs.nodes[0].all_input_nodes}))
        else:  # it adds up a kernel's partial sums
            summed = (
                parts.buffers_between(given, number) for number in numbers for given in parts.nodes[number].inputs
            )
            nbytes = value_bytes(theirs.nodes[0]) + sum(spec.nbytes for specs in summed for spec in specs.values())
        launch = InductorLaunch(
            tuple(numbers),
            partition,
            nbytes,
            theirs.name,
            call=None if theirs.language or theirs.role else theirs.nodes[0],
            role=theirs.role,
            loop_size=max(math.prod(each.sizes) for each in theirs.pieces or [theirs]),
            turns=theirs.turns,
            is_channels_last=theirs.is_channels_last,
            kind=theirs.kind,
            sizes=theirs.sizes,
            has_lowering=theirs.has_lowering,
            language=theirs.language,
            source=theirs.source,
            pieces=tuple(_piece(each, parts, numbers) for each in theirs.pieces),
        )
        launches.append(launch)
    return tuple(launches), tuple(partitions)


def _piece(theirs: ScheduledCall, parts: Parts, numbers: list[int]) -> Piece:
    own = frozenset(parts.nodes[number].op for number in numbers if parts.sources[number] in theirs.nodes)
    return Piece(shape_in_words(theirs.kind, theirs.sizes), own)


def _verdict(op: fx.Node, parts: Parts, launches: tuple[InductorLaunch, ...]) -> Verdict:
    own = [launches[place] for number in parts.members[op] if (place := parts.place[number]) is not None]
    if any(launch.partition is None and not launch.role for launch in own):
        return Verdict(LIBRARY, "")
    return Verdict(GENERATED if own else NO_KERNEL, "")
