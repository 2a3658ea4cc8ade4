"""Why an op runs where Inductor put it, and why a value goes through memory."""

from __future__ import annotations

from itertools import pairwise

from torch import fx

from explorer.fusers.inductor.log import InductorLaunch, InductorLog
from explorer.fusers.inductor.phrases import COMBO, REMOVALS, STORES, refusal_clause
from explorer.graph.ops import FLEX_ATTENTION, is_view, kind_name, label, producer, triton_kernel_of
from explorer.partition.grouping import GroupedGraph
from explorer.wording import counted, listed, partition_names


def log_of(p: GroupedGraph) -> InductorLog:
    assert isinstance(p.log, InductorLog)
    return p.log


def launch_at(p: GroupedGraph, place: int) -> InductorLaunch:
    return log_of(p).launches[place]


def places_of(p: GroupedGraph, op: fx.Node) -> list[int]:
    places = (log_of(p).places[number] for number in p.primitives.members[op])
    return sorted({place for place in places if place is not None})


def launch_name(p: GroupedGraph, place: int) -> str:
    """`P0`, or `the call of aten.mm`."""
    launch = launch_at(p, place)
    return f"the call of {_called(launch)}" if launch.partition is None else f"P{launch.partition}"


def described(p: GroupedGraph, place: int) -> str:
    return f"{launch_name(p, place)} ({launch_at(p, place).shape})"


def reason_for(p: GroupedGraph, op: fx.Node) -> str:
    name, log = label(p.graph, op), log_of(p)
    if log.removed.get(op) == "forward":
        return f"{name} has no kernel in backward: Inductor computes it in forward, and saves the result."
    if op in log.removed:
        return f"{name} is removed: {REMOVALS[log.removed[op]]}."
    launches = [launch_at(p, place) for place in places_of(p, op)]
    if not launches:
        does = "is a view, which moves no data" if is_view(op) else "needs no work of its own from Inductor"
        return f"{name} has no kernel: it {does}."
    calls, ids = [each for each in launches if each.partition is None], p.partitions_with(op)
    sentences = [_library(p, op, calls, ids) if calls else _generated(p, op, ids)]
    if p.graph.forward_ops.get(op.name) == op.name:
        sentences.append("It is a forward op, which Inductor computes again here in place of saving its result.")
    if op.name in log.guessed_padding:
        sentences.append("On a card, Inductor times it with and without padding; here that choice is predicted.")
    return " ".join(sentences)


def _generated(p: GroupedGraph, op: fx.Node, ids: tuple[int, ...]) -> str:
    name, log = label(p.graph, op), log_of(p)
    if len(ids) == 1:
        pieces = [piece for piece in log.launch_of(ids[0]).pieces if op in piece.ops]
        others = len(pieces[0].ops if pieces else p.partition_ops[ids[0]]) - 1
        company = f"fused with {counted(others, 'other op')}" if others else "alone"
        where = described(p, places_of(p, op)[0])
        if len(pieces) > 1:
            return f"{name} is worked out in {len(pieces)} pieces of {where}. {COMBO}"
        return f"{name} is {company} in one piece of {where}. {COMBO}" if pieces else f"{name} is {company} in {where}."
    if is_view(op):
        return f"{name} is a view, so it is only indexing in each kernel that reads through it: {partition_names(ids)}."
    again = sorted({p.partition_of[n] for n in p.primitives.members[op] if n in p.recomputed and n in p.partition_of})
    if tuple(again) == ids:
        return f"{name} is recomputed in {partition_names(ids)}: each works it out again, in place of reading it."
    sentences = [f"{name} is split over {partition_names(ids)}."]
    places = places_of(p, op)
    if pair := next((pair for pair in pairwise(places) if pair in log.refusals), None):
        sentences.append(refusal(p, *pair))
    if again:
        sentences.append(f"Part of it is recomputed in {partition_names(again)}.")
    return " ".join(sentences)


def _library(p: GroupedGraph, op: fx.Node, calls: list[InductorLaunch], ids: tuple[int, ...]) -> str:
    name, call = label(p.graph, op), min(calls, key=lambda each: each.role)
    others = [other.name for other in p.ops_in(call.numbers) if other is not op]
    if call.role:
        return f"{name} is computed in {partition_names(ids)}, and a call of {_called(call)} {call.role}."
    if kernel := triton_kernel_of(kind_name(op)):
        sentence = f"{name} is the Triton kernel {kernel}, which Inductor launches as it was written."
    elif kind_name(op) in FLEX_ATTENTION:
        sentence = f"{name} is flex attention, for which Inductor fills in a template with its score and mask."
    elif others:
        sentence = f"Inductor rewrote {name} and {listed(others)} as one library call, {_called(call)}."
    elif call.has_lowering or "convolution" in call.name or "attention" in call.name:
        sentence = f"{name} is a library call, {_called(call)}, and Inductor fuses nothing into a library's kernel."
    else:
        sentence = f"{name} is a call of {_called(call)}: Inductor has no lowering for that, so it runs as in eager."
    if ids:
        sentence += f" The work around that call, such as a copy or a bias, is in {partition_names(ids)}."
    return sentence


def _called(launch: InductorLaunch) -> str:
    return ".".join(launch.name.split(".")[:2])


def refusal(p: GroupedGraph, first: int, second: int) -> str:
    pair, raw = f"{described(p, first)} and {described(p, second)}", log_of(p).refusals.get((first, second))
    if raw is None:
        return f"Inductor's scheduler did not try to fuse {pair} as they ended up, and gives no reason."
    return f"{pair[0].upper()}{pair[1:]} stay apart: {refusal_clause(raw)}."


def store(p: GroupedGraph, number: int) -> list[str]:
    """Why a pointwise value was not simply computed by its reader. The scheduler had no say in that."""
    check = log_of(p).stored.get(number)
    if check not in STORES:
        return []
    op = label(p.graph, p.primitives.nodes[number].op)
    return [f"Before scheduling, Inductor chose to store the result of {op}: {STORES[check]} (its {check})."]


def edge_reason(p: GroupedGraph, source: int, user: int) -> str:
    nodes, places = p.primitives.nodes, log_of(p).places
    while places[source] is None and nodes[source].inputs:  # through views
        source = nodes[source].inputs[0]
    while places[user] is None and nodes[user].users:
        user = nodes[user].users[0]
    first, second = places[source], places[user]
    if first is None or second is None:
        return reason_for(p, nodes[source if first is None and nodes[source].step else user].op)
    ends = (source, first), (user, second)
    if calls := [producer(nodes[n].op) for n, place in ends if launch_at(p, place).partition is None]:
        return " ".join(dict.fromkeys(reason_for(p, op) for op in calls))
    return " ".join([refusal(p, first, second), *store(p, source)])
