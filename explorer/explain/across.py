"""`why` for a whole program, whose ops may lie in different graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from explorer.capture.breaks import Break
from explorer.explain.sequence import breaks_between, place_of, reason_of, running_order
from explorer.explain.why import Answer, why
from explorer.graph.ops import label
from explorer.partition.grouping import GroupedGraph
from explorer.partition.lookup import Found, find_ops, ops_across_graphs
from explorer.wording import counted

_BREAKS_NAMED = 3


def why_in_program(
    partitionings: Mapping[str, GroupedGraph], breaks: Sequence[Break], words: Sequence[object], graph: str | None
) -> Answer:
    """`words` are one or two ops as the user gave them."""
    graphs = {name: p.graph for name, p in partitionings.items()}
    if graph is None and (apart := ops_across_graphs(graphs, words)):
        order = running_order(graphs.values(), breaks)
        return _across(apart, breaks_between(order, *(each.graph.name for each in apart)))
    name, ops = find_ops(graphs, words, graph)
    answer = why(partitionings[name], *ops)
    is_one_of_many = len({each.forward_name for each in graphs.values()}) > 1  # op names start again in each
    return replace(answer, text=f"In {name}: {answer.text}") if is_one_of_many else answer


def _across(ops: Sequence[Found], between: Sequence[Break]) -> Answer:
    places = " and ".join(f"{label(graph, op)} is in {graph.name}" for graph, op in ops)
    sentences = [f"{places}, and ops of different graphs never fuse."]
    causes = list(dict.fromkeys(f"{place_of(each)}: {reason_of(each)}." for each in between))
    if len(between) == 1:
        sentences.append(f"The graph break between them is at {causes[0]}")
    elif between:
        sentences.append(f"{counted(len(between), 'graph break')} lie between them.")
        sentences += [f"At {cause}" for cause in causes[:_BREAKS_NAMED]]
        sentences += ["program.breaks has the rest."] * (len(causes) > _BREAKS_NAMED)
    sentences.append("No change of rules fuses them: the program has to change, so that one graph holds both.")
    return Answer(" ".join(sentences), ops[0].graph.name, tuple(op.name for _, op in ops), False)
