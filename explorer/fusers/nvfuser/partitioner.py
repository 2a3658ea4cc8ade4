"""The nvprims partitioning algorithm, which writes down each decision as it makes it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from torch import fx

from explorer.collector import collector_paused
from explorer.fusers.nvfuser.decisions import Decision, Drop, Log, Merge, Trim
from explorer.fusers.nvfuser.merging import Clusters, Reached
from explorer.graph.ops import Graph, is_view
from explorer.partition.grouping import Fuser, GroupedGraph
from explorer.partition.rules import Rules, counts_as_view, selects
from explorer.primitives.foreach import is_foreach
from explorer.primitives.graph import Node, PrimitiveGraph
from explorer.primitives.support import NONE, Verdict
from explorer.primitives.table import PRIMITIVES
from explorer.torch_internals.checkpoints import checkpoint_of

MIN_SCORE = 2
MAX_PRIMITIVES = 512  # nvFuser's compile time grows faster than a fusion does
MAX_ARGUMENTS = 48  # what fits a kernel's 4 KB of parameters, at rank 4 with 64-bit indices


@collector_paused()
def partition(
    graph: Graph, verdicts: Mapping[fx.Node, Verdict], fuser: Fuser, earlier: Iterable[GroupedGraph] = ()
) -> GroupedGraph:
    """Partition a graph under the fuser's rules. The merges are reused from an `earlier` one that bars the same ops."""
    rules = fuser.rules
    assert rules
    barred = {op: cause for op in graph.ops if (cause := _bar(op, verdicts[op], rules))}
    decisions: list[Decision] = []
    if same := next((p for p in earlier if p.graph is graph and p.log.barred.keys() == barred.keys()), None):
        primitives, group_of = same.primitives, same.log.group_of
        decisions += (decision for decision in same.log.decisions if isinstance(decision, Merge))
    else:
        primitives = PrimitiveGraph(graph, {op: verdict for op, verdict in verdicts.items() if op not in barred})
        group_of = tuple(group.members[0] for group in _merge(primitives, decisions).of)

    members: dict[int, list[int]] = {}
    for number, node in enumerate(primitives.nodes):
        if node.step:
            members.setdefault(group_of[_owner(primitives.nodes, number)], []).append(number)
    scores = _scores(primitives, rules)
    partitions = []
    for group in members.values():
        score = sum(scores[number] for number in group)
        if score < MIN_SCORE and not rules.single_op:
            decisions.append(Drop(tuple(group), score))
            continue
        if rules.views == "trim" and (edge := _views_at_edge(primitives, group, scores)):
            rest = [number for number in group if number not in edge]
            if argument_count(primitives, rest) <= MAX_ARGUMENTS:  # each trimmed slice is one more argument
                decisions.append(Trim(tuple(sorted(edge))))
                group = rest
        if group:
            partitions.append(tuple(group))
    log = Log(rules, barred, tuple(decisions), group_of, tuple(scores))
    return GroupedGraph(primitives, verdicts, fuser, tuple(sorted(partitions)), log)


def argument_count(primitives: PrimitiveGraph, members: Iterable[int]) -> int:
    """How many tensors enter or leave these nodes."""
    inside = set(members)
    nodes = [primitives.nodes[number] for number in inside]
    imports = {source for node in nodes for source in node.inputs} - inside
    return len(imports) + sum(node.is_returned or not inside.issuperset(node.users) for node in nodes)


def _bar(op: fx.Node, verdict: Verdict, rules: Rules) -> str | None:
    if verdict.support == NONE:
        return "support"
    if not verdict.lowered_under(rules.ops):
        return "ops"
    if selects(rules.eager, op):
        return "eager"
    if rules.supported_by is not None and not rules.supported_by.is_node_supported({}, op):
        return "supported_by"
    if rules.views == "eager" and counts_as_view(op, rules):
        return "views"
    return None


def _merge(primitives: PrimitiveGraph, decisions: list[Decision]) -> Clusters:
    """Last node to first: its group, or else that of its first user, absorbs the groups of its users."""
    nodes = primitives.nodes
    groups = Clusters(nodes)
    offered = [node.step is not None or node.is_getitem for node in nodes]
    for at in reversed(range(len(nodes))):
        candidates = {groups.of[number]: number for number in reversed([at, *nodes[at].users]) if offered[number]}
        if len(candidates) < 2:
            continue
        into, *others = sorted(candidates.values())
        reached: Reached = {}
        for other in others:
            a, b = groups.of[into], groups.of[other]
            trail = None
            refused = _of_two_checkpoints(primitives, into, other) or _over_limit(primitives, groups, at, into, other)
            if not refused and (trail := groups.merge(a, b, reached)):
                refused = "cycle"
            decisions.append(Merge(at, into, other, refused, trail))
    return groups


def _of_two_checkpoints(primitives: PrimitiveGraph, *numbers: int) -> str | None:
    """Backward runs one checkpoint again at a time. A kernel for two would have both hold their values at once."""
    if not primitives.graph.is_backward:
        return None
    checkpoints = {checkpoint_of(primitives.nodes[number].op) for number in numbers} - {None}
    return "checkpoints" if len(checkpoints) > 1 else None


def _over_limit(primitives: PrimitiveGraph, groups: Clusters, at: int, into: int, other: int) -> str | None:
    a, b = groups.of[into], groups.of[other]
    size, arguments = MAX_PRIMITIVES, MAX_ARGUMENTS
    op = primitives.nodes[at].op
    # Leave room for the rest of the op being visited, so that the cut falls between ops. The rest of a foreach op
    # is other tensors' work.
    unvisited = at - primitives.members[op][0]
    if unvisited and op is not primitives.nodes[other].op and not is_view(op) and not is_foreach(op):
        size -= unvisited
        arguments -= len(op.all_input_nodes)
    if a.size + b.size > size:
        return "primitives"
    at_most = len(a.imports) + len(a.exports) + len(b.imports) + len(b.exports)
    return "arguments" if at_most > arguments and groups.arguments_if_merged(a, b) > arguments else None


def _scores(primitives: PrimitiveGraph, rules: Rules) -> list[int]:
    """What each node adds to its group's score."""
    scores = [0] * len(primitives.nodes)
    for op in primitives.results:
        alone, as_view = selects(rules.alone, op), selects(rules.as_view, op)
        views_count = rules.views == "compute" or selects(rules.as_compute, op)
        for number in primitives.members[op]:
            name = primitives.nodes[number].step.primitive  # type: ignore[union-attr]
            if name == "getitem":
                continue
            is_compute = views_count or not (as_view or PRIMITIVES[name].is_view)
            is_enough = alone or name == "var_mean"
            scores[number] = MIN_SCORE if is_enough and (is_compute or is_view(op)) else int(is_compute)
    return scores


def _views_at_edge(primitives: PrimitiveGraph, group: list[int], scores: list[int]) -> set[int]:
    """The views that reach the group's inputs, or its outputs, through views alone."""
    nodes, inside = primitives.nodes, set(group)
    views = [number for number in group if not scores[_owner(nodes, number)]]
    leading: set[int] = set()
    trailing: set[int] = set()
    for number in views:
        if all(source in leading or source not in inside for source in nodes[number].inputs):
            leading.add(number)
    for number in reversed(views):
        if all(user in trailing or user not in inside for user in nodes[number].users):
            trailing.add(number)
    edge = leading | trailing
    return {number for number in edge if _owner(nodes, number) in edge}


def _owner(nodes: Sequence[Node], number: int) -> int:
    """A getitem follows its producer, so that no tuple crosses a boundary."""
    return nodes[number].inputs[0] if nodes[number].is_getitem else number
