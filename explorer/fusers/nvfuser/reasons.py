"""The partitioner's records as sentences. Each costs little, however large the graph."""

from __future__ import annotations

from torch import fx

from explorer.fusers.nvfuser import partitioner
from explorer.fusers.nvfuser.decisions import Drop, Merge, Trim
from explorer.fusers.nvfuser.partitioner import MIN_SCORE
from explorer.graph.ops import is_view, label, producer
from explorer.partition.grouping import GroupedGraph
from explorer.partition.padding import MULTIPLE
from explorer.partition.rules import names_for, selects
from explorer.primitives.advice import names_substitutes
from explorer.wording import counted, format_bytes, listed, partition_names, tallied

_TRAIL_SEARCHED = 64  # ops of a cycle among which to look for an eager one


def reason_for(p: GroupedGraph, op: fx.Node) -> str:
    """Why `op` runs where it does."""
    name = label(p.graph, op)
    if op in p.log.barred:
        return f"{name} stays eager: {bar_clause(p, op)}.{_padding_sentence(p, op)}"
    members = p.primitives.members[op]
    ids = p.partitions_with(op)
    left_out = [number for number in members if number not in p.partition_of]
    if not ids:
        return f"{name} stays eager: {removal_clause(p, p.log.removals[left_out[-1]])}."
    if len(ids) == 1 and not left_out:
        return _fused(p, op, ids[0])

    places = [f"P{id_} has {_names(p, [n for n in members if p.partition_of.get(n) == id_])}" for id_ in ids]
    causes = []
    if refusal := _refusal_within(p, op):
        causes.append(f"The parts did not merge: {refusal_clause(p, refusal)}.")
    if left_out:
        clause = removal_clause(p, p.log.removals[left_out[-1]])
        causes.append(f"The rest of it ({_names(p, left_out)}) stays outside: {clause}.")
    verb = "is split over" if len(ids) > 1 else "is partly fused in"
    return " ".join([f"{name} {verb} {partition_names(ids)}. Of its primitives, {'; '.join(places[:4])}.", *causes])


def _padding_sentence(p: GroupedGraph, op: fx.Node) -> str:
    if not (padding := p.padded.get(op)):
        return ""
    return (
        f" It is padded with zeros from {padding}, since the tensor cores' fastest kernels need a multiple of "
        f"{MULTIPLE}. That copies {format_bytes(sum(padding.moved))} here, and pad=False turns it off."
    )


def edge_reason(p: GroupedGraph, source: int, user: int) -> str:
    """Why the value of node `source` goes through memory on its way to node `user`."""
    ops = producer(p.primitives.nodes[source].op), p.primitives.nodes[user].op
    if barred := [op for op in ops if op in p.log.barred]:
        return " ".join(reason_for(p, op) for op in barred)
    if refusal := refusal_on_edge(p, source, user):
        return f"{label(p.graph, ops[0])} and {label(p.graph, ops[1])} did not merge: {refusal_clause(p, refusal)}."
    return reason_for(p, ops[0] if source in p.log.removals else ops[1])


def refusal_on_edge(p: GroupedGraph, source: int, user: int) -> Merge | None:
    node = p.primitives.nodes[source]
    # A getitem followed its producer, so the refusal may be on record there.
    visited = [source, *node.inputs] if node.is_getitem else [source]
    if p.log.group_of[visited[-1]] == p.log.group_of[user]:
        return None
    return next(filter(None, (p.log.refusals.get((at, p.log.group_of[user])) for at in visited)), None)


def bar_clause(p: GroupedGraph, op: fx.Node) -> str:
    """Why `op` was never offered to the partitioner."""
    match p.log.barred[op]:
        case "support":
            reason = p.verdicts[op].reason
            may_lack_them = p.log.rules.ops == "nvprims" and names_substitutes(reason)
            return f'{reason} under ops="nvfuser"' if may_lack_them else reason
        case "ops":
            return f'{p.verdicts[op].reason}, so only ops="nvfuser" takes it'
        case "eager":
            return (
                f'the rules force it with eager=["{next(name for name in names_for(op) if name in p.log.rules.eager)}"]'
            )
        case "supported_by":
            return f"{type(p.log.rules.supported_by).__name__}, given as supported_by, rejects it"
    return f'it {"is" if is_view(op) else "is listed in as_view, so it counts as"} a view, and views="eager" fuses none'


def removal_clause(p: GroupedGraph, removal: Drop | Trim) -> str:
    if isinstance(removal, Trim):
        return 'it counts as a view at the edge of its group, and views="trim" sends those back to eager'
    ops = p.ops_in(removal.nodes[:64])
    group = "its group" if len(ops) == 1 else f"its group ({listed(op.name for op in ops)})"
    scoring = "1 for each compute primitive" if removal.score else "views alone"
    if removal.score and len(removal.nodes) > 1:
        scoring += ", 0 for each view"
    if p.log.rules.views == "compute":
        scoring = "1 for each primitive"
    return f"{group} has a score of {removal.score} ({scoring}), and with single_op off a partition needs {MIN_SCORE}"


def refusal_clause(p: GroupedGraph, refusal: Merge) -> str:
    if refusal.refused == "primitives":
        limit = counted(partitioner.MAX_PRIMITIVES, "primitive")
        return f"one partition would pass the limit of {limit}, which bounds nvFuser's compile time"
    if refusal.refused == "arguments":
        limit = counted(partitioner.MAX_ARGUMENTS, "tensor")
        return f"one partition would pass the limit of {limit} in and out, which is what a kernel's arguments hold"
    if refusal.refused == "checkpoints":
        return "they belong to different checkpoints, which backward runs again one at a time to save memory"
    op = cycle_blocker(p, refusal)
    state = "stays eager" if op in p.log.barred else "was in a third group at that point"
    return f"that would make a cycle, since data goes from one to the other through {label(p.graph, op)}, which {state}"


def cycle_blocker(p: GroupedGraph, refusal: Merge) -> fx.Node:
    """The op on the recorded path that best shows the cycle: an eager one, and not a view, if there is one."""
    sides = p.log.group_of[refusal.into], p.log.group_of[refusal.other]
    ranks: dict[fx.Node, tuple[bool, ...]] = {}
    trail = refusal.trail
    while trail and trail.before and len(ranks) < _TRAIL_SEARCHED:
        op = producer(p.primitives.nodes[trail.edge[0]].op)
        ranks[op] = op not in p.log.barred, p.log.group_of[trail.edge[0]] in sides, is_view(op)
        if not any(ranks[op]):
            return op
        trail = trail.before
    return min(ranks, key=ranks.__getitem__)


def _fused(p: GroupedGraph, op: fx.Node, id_: int) -> str:
    others = len(p.partition_ops[id_]) - 1
    company = f"with {counted(others, 'other op')}" if others else "alone"
    members, primitives = p.primitives.members[op], primitive_names(p, op)
    sentence = f"{label(p.graph, op)} is fused {company} in P{id_}, as {tallied(primitives)}."
    own = sum(p.log.scores[number] for number in members)
    if not own and p.log.rules.views != "compute":
        return f"{sentence} It counts as a view, so it joins a partition but adds nothing to the score."
    if any(p.log.scores[number] for number in p.partitions[id_] if number not in members):
        return sentence
    if selects(p.log.rules.alone, op):
        return f"{sentence} It is listed in alone, so it needs no other compute op."
    if "var_mean" in primitives:
        return f"{sentence} The primitive var_mean may always form a partition alone."
    if own < MIN_SCORE:
        return f"{sentence} Its score of {own} is enough only because single_op is on."
    casts = ", casts included," if "convert_element_type" in primitives else ","
    return (
        f"{sentence} The single-op rule counts primitives{casts} not ops: it scores {own}, and {MIN_SCORE} is enough."
    )


def _refusal_within(p: GroupedGraph, op: fx.Node) -> Merge | None:
    """A refusal between two primitives of `op`: along an edge, or as two readers of one value."""
    members = p.primitives.members[op]
    groups = {p.log.group_of[number] for number in members}
    if len(groups) == 1:
        return None
    nodes = p.primitives.nodes
    for at in dict.fromkeys([*members, *(source for number in members for source in nodes[number].inputs)]):
        offered = {p.log.group_of[number] for number in (at, *nodes[at].users)}
        for group in sorted(groups.intersection(offered)):
            if refusal := p.log.refusals.get((at, group)):
                return refusal
    return None


def _names(p: GroupedGraph, numbers: list[int]) -> str:
    steps = (p.primitives.nodes[number].step for number in numbers)
    return tallied(step.primitive for step in steps if step and step.primitive != "getitem")


def primitive_names(p: GroupedGraph, op: fx.Node) -> list[str]:
    """What `op` decomposes into, whether or not these rules let it."""
    recipe = p.verdicts[op].recipe
    return [step.primitive for step in recipe.steps if step.primitive != "getitem"] if recipe else []
