"""Why one op runs where it does, or why two ops do not share a partition, in one graph or across several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.explain.remedy import remedy_for
from explorer.explain.sequence import breaks_between, place_of, reason_of, running_order
from explorer.graph.ops import is_op, label
from explorer.partition.grouping import Fuser, GroupedGraph, Grouping, Search
from explorer.partition.lookup import Found, find_ops, names_repeat, ops_across_graphs
from explorer.partition.rules import Rules
from explorer.wording import counted, partition_names

_BREAKS_NAMED = 3


@dataclass(frozen=True, repr=False)
class Answer:
    """Prints as its `text`.

    together: whether the ops share a partition, or whether the one op is in any.
    path: the ops that keep them apart, in order.
    rules, change: rules under which they were seen to fuse, and the difference in words.
    options: in place of `rules` for Inductor's plan, the keywords of `program.inductor`.
    """

    text: str
    graph: str
    ops: tuple[str, ...]
    together: bool
    path: tuple[str, ...] = ()
    rules: Rules | None = None
    change: str | None = None
    options: Mapping[str, bool | int] | None = None

    def __repr__(self) -> str:
        return self.text


def why(grouping: Grouping, words: Sequence[object], graph: str | None, regroup: Callable[[Fuser], Grouping]) -> Answer:
    """Explain one or two ops as the user named them. If they are apart, search for a setting that fuses them."""
    graphs = {name: p.graph for name, p in grouping.graphs.items()}
    if graph is None and (apart := ops_across_graphs(graphs, words)):
        order = running_order(graphs.values(), grouping.breaks)
        return _across(apart, breaks_between(order, *(each.graph.name for each in apart)))
    name, ops = find_ops(graphs, words, graph)
    p = grouping.graphs[name]
    answer = explanation(p, *ops)
    if not answer.together:
        fix = remedy_for(grouping, p, ops, p.fuser.remedies(p, Search(lambda fuser: regroup(fuser).graphs[name])))
        answer = replace(answer, text=f"{answer.text} {fix.sentence}".rstrip(), change=fix.change)
        if fix.fuser:
            answer = replace(answer, rules=fix.fuser.rules, options=fix.fuser.options or None)
    return replace(answer, text=f"In {name}: {answer.text}") if names_repeat(graphs) else answer


def explanation(p: GroupedGraph, a: fx.Node, b: fx.Node | None = None) -> Answer:
    """Why ops are together or apart, from the fuser's records alone."""
    asked = [a] if b is None or b is a else [a, b]
    names, ops = tuple(op.name for op in asked), sorted(asked)
    if shared := sorted(set(p.fused_in(ops[0])).intersection(p.fused_in(ops[-1]))):
        return Answer(_together(p, ops, shared), p.graph.name, names, True)
    if p.fuser.shares_call(p, ops[0], ops[-1]):
        return Answer(p.fuser.reason_for(p, ops[0]), p.graph.name, names, True)

    causes, path = p.fuser.why_apart(p, *ops) if len(ops) == 2 else ([], [])
    text = " ".join(dict.fromkeys([*_apart(p, ops), *causes]))
    return Answer(text, p.graph.name, names, False, tuple(op.name for op in path if is_op(op)))


def _together(p: GroupedGraph, ops: Sequence[fx.Node], shared: list[int]) -> str:
    if len(ops) == 1:
        return p.fuser.reason_for(p, ops[0])
    sentence = f"{label(p.graph, ops[0])} and {label(p.graph, ops[1])} are fused together in {partition_names(shared)}."
    return " ".join([sentence, *(p.fuser.reason_for(p, op) for op in ops if len(p.partitions_with(op)) > 1)])


def _apart(p: GroupedGraph, ops: Sequence[fx.Node]) -> list[str]:
    reasons = [p.fuser.reason_for(p, op) for op in ops if not p.fused_in(op)]
    if len(ops) == 1:
        return reasons
    both = f"{label(p.graph, ops[0])} and {label(p.graph, ops[1])} are not fused"
    places = (f"{op.name} is in {partition_names(p.partitions_with(op))}" for op in ops)
    return [f"{both}.", *reasons] if reasons else [f"{both}: {' and '.join(places)}."]


def _across(ops: Sequence[Found], between: Sequence[Break]) -> Answer:
    places = " and ".join(f"{label(graph, op)} is in {graph.name}" for graph, op in ops)
    sentences = [f"{places}, and ops of different graphs never fuse."]
    causes = list(dict.fromkeys(f"{place_of(each)}: {reason_of(each)}." for each in between))
    if len(between) == 1:
        sentences.append(f"The graph break between them is at {causes[0]}")
    elif between:
        sentences.append(f"{counted(len(between), 'graph break')} lie between them.")
        sentences += [f"At {cause}" for cause in causes[:_BREAKS_NAMED]]
        if len(causes) > _BREAKS_NAMED:
            sentences.append("program.breaks has the rest.")
    sentences.append("No change of rules fuses them: the program has to change, so that one graph holds both.")
    return Answer(" ".join(sentences), ops[0].graph.name, tuple(op.name for _, op in ops), False)
