"""Why an op, a line or a module runs where it does, or why two do not share a partition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.explain.boundary import are_fused, links, meetings, working_ops
from explorer.explain.reason import reason_for
from explorer.explain.remedy import remedy_for
from explorer.explain.sequence import breaks_between, place_of, position_of, reason_of, running_order
from explorer.graph.ops import is_op, label
from explorer.partition.fuser import Payoffs
from explorer.partition.grouping import Fuser, GroupedGraph, Grouping, Search
from explorer.partition.lookup import Found, find_ops, names_repeat
from explorer.partition.rules import Rules
from explorer.wording import counted, listed, partition_names

_BREAKS_NAMED = 3


@dataclass(frozen=True, repr=False)
class Answer:
    """Prints as its `text`.

    together: whether the ops share a partition, or whether the one op is in any.
    path: the ops that keep them apart, in order.
    rules, change: rules under which they were seen to fuse in a faster step, and the difference in words.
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


def why(
    grouping: Grouping,
    words: Sequence[object],
    graph: str | None,
    regroup: Callable[[Fuser], Grouping],
    payoffs: Payoffs,
) -> Answer:
    """Explain one or two ops, lines or modules. If they are apart, search for a setting that fuses them."""
    graphs = {name: p.graph for name, p in grouping.graphs.items()}
    found = find_ops(graphs, words, graph)
    name, last = found[0].graph.name, found[-1].graph.name
    if name != last:
        order = running_order(graphs.values(), grouping.breaks)
        is_in_order = position_of(order, name) < position_of(order, last)
        return _across(found, breaks_between(order, name, last), is_in_order=is_in_order)
    p = grouping.graphs[name]
    is_one = set(found[0].ops) == set(found[-1].ops)
    answer = _about_one(p, found[0]) if is_one else _about_two(p, *found)
    if not answer.together:
        ops = [op for op in p.graph.ops if op.name in answer.ops]
        remedies = p.fuser.remedies(p, Search(lambda fuser: regroup(fuser).graphs[name]))
        fix = remedy_for(grouping, p, ops, remedies, payoffs)
        answer = replace(answer, text=f"{answer.text} {fix.sentence}".rstrip(), change=fix.change)
        if fix.fuser:
            answer = replace(answer, rules=fix.fuser.rules, options=fix.fuser.options or None)
    return replace(answer, text=f"In {name}: {answer.text}") if names_repeat(graphs) else answer


def explanation(p: GroupedGraph, a: fx.Node, b: fx.Node | None = None, *, both: str = "") -> Answer:
    """Why ops are together or apart, from the fuser's records alone. `both` names the two in other words."""
    asked = [a] if b is None or b is a else [a, b]
    names, ops = tuple(op.name for op in asked), sorted(asked)
    both = both or " and ".join(label(p.graph, op) for op in ops)
    if shared := sorted(set(p.fused_in(ops[0])).intersection(p.fused_in(ops[-1]))):
        return Answer(_together(p, ops, shared, both), p.graph.name, names, True)
    if p.fuser.shares_call(p, ops[0], ops[-1]):
        return Answer(reason_for(p, ops[0]), p.graph.name, names, True)

    causes, path = p.fuser.why_apart(p, *ops) if len(ops) == 2 else ([], [])
    text = " ".join(dict.fromkeys([*_apart(p, ops, both), *causes]))
    return Answer(text, p.graph.name, names, False, tuple(op.name for op in path if is_op(op)))


def _about_one(p: GroupedGraph, found: Found) -> Answer:
    """Where a line or a module runs, and the reason for its first op that is not fused, or for its first cut."""
    if not found.place:
        return explanation(p, found.ops[0])
    ops = working_ops(found.ops)
    unfused = ([op] for op in ops if not p.fused_in(op))
    cut = (pair for pair in links(ops, ops) if not are_fused(p, *pair))
    answer = explanation(p, *next(chain(unfused, cut), ops[:1]))
    groups = dict.fromkeys(name for op in ops for name in [f"P{id_}" for id_ in p.fused_in(op)] or [op.name])
    return replace(answer, text=f"{found.place} runs as {listed(groups)}. {answer.text}")


def _about_two(p: GroupedGraph, first: Found, second: Found) -> Answer:
    """Where two meet more than once, as in every layer, it explains the first meeting that is cut."""
    pairs = meetings(first.ops, second.ops)
    cut = [pair for pair in pairs if not are_fused(p, *pair)]
    a, b = (cut or pairs)[0]
    if not (first.place or second.place):
        return explanation(p, a, b)
    answer = explanation(p, a, b, both=f"{_named(first, a)} and {_named(second, b)}")
    if len(pairs) == 1:
        return answer
    fused = "none" if len(cut) == len(pairs) else f"{len(pairs) - len(cut):,}" if cut else "all"
    names = " and ".join(each.place or each.ops[0].name for each in (first, second))
    return replace(
        answer, text=f"{names} meet in {len(pairs):,} places, and are fused in {fused} of them. {answer.text}"
    )


def _named(found: Found, op: fx.Node) -> str:
    """`layers.0.mlp (mm_4, model.py:12)`, which starts as the user named it."""
    if not found.place:
        return label(found.graph, op)
    origin = found.graph.origins[op.name]
    inside = [each for each in (origin.module, str(origin)) if each and not each.endswith(found.place)]
    return f"{found.place} ({', '.join([*inside, op.name])})"


def _together(p: GroupedGraph, ops: Sequence[fx.Node], shared: list[int], both: str) -> str:
    if len(ops) == 1:
        return reason_for(p, ops[0])
    if beside := p.fuser.side_by_side(p, *ops):
        return beside
    sentence = f"{both} are fused together in {partition_names(shared)}."
    return " ".join([sentence, *(reason_for(p, op) for op in ops if len(p.partitions_with(op)) > 1)])


def _apart(p: GroupedGraph, ops: Sequence[fx.Node], both: str) -> list[str]:
    reasons = [reason_for(p, op) for op in ops if not p.fused_in(op)]
    if len(ops) == 1:
        return reasons
    places = (f"{op.name} is in {partition_names(p.partitions_with(op))}" for op in ops)
    return [f"{both} are not fused.", *reasons] if reasons else [f"{both} are not fused: {' and '.join(places)}."]


def _across(found: Sequence[Found], between: Sequence[Break], *, is_in_order: bool) -> Answer:
    """Of a line or a module, it takes the op that is nearest the other graph."""
    ends = (-1, 0) if is_in_order else (0, -1)
    ops = [working_ops(each.ops)[end] for each, end in zip(found, ends, strict=True)]
    places = " and ".join(f"{_named(each, op)} is in {each.graph.name}" for each, op in zip(found, ops, strict=True))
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
    return Answer(" ".join(sentences), found[0].graph.name, tuple(op.name for op in ops), False)
