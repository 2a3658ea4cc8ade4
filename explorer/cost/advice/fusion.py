"""Cuts that a setting would mend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan
from explorer.cost.dataflow import name_of, source_of
from explorer.graph.ops import Graph, is_op, kind_name, specs_of
from explorer.partition.grouping import Fuser, Grouping, Search
from explorer.primitives.memory import value_bytes
from explorer.primitives.support import LIBRARY, NONE, UNCOMPILED

CUTS_TRIED = 6
WHAT_IFS_TRIED = 8  # taking each back costs a partitioning for each cut


def settings(plan: PricedPlan, regroup: Callable[[Fuser], Grouping], known: Sequence[Grouping]) -> Iterator[Advice]:
    """Each is offered only after it was seen to fuse the two ops, and is priced on the whole program."""
    rules = plan.grouping.fuser.rules
    if not rules or len(rules.eager + rules.as_view) > WHAT_IFS_TRIED:  # only rules have been measured to gain time
        return

    def search_in(graph: str) -> Search:
        others = {each.fuser: each.graphs[graph] for each in known}
        return Search(lambda fuser: regroup(fuser).graphs[graph], others, is_thorough=False)

    remedies = {name: p.fuser.remedies(p, search_in(name)) for name, p in plan.grouping.graphs.items()}
    tried = set()
    for graph, source, reader in _costliest_cuts(plan)[:CUTS_TRIED]:
        remedy = remedies[graph.name].find([source, reader])
        if remedy.fuser and (other := regroup(remedy.fuser)).digest not in tried:
            tried.add(other.digest)
            seconds = plan.seconds - replace(plan, grouping=other).seconds
            text = (
                f"The {name_of(source)} at {plan.origin(graph, [source])} and the {name_of(reader)} here run apart, "
                f"with {specs_of(source)[0]} through memory between them."
            )
            at, place = plan.origin(graph, [reader, source]), {"graph": graph.name, "ops": (source.name, reader.name)}
            yield plan.advice_at(at, "setting", f"{text} {remedy.sentence}", seconds, numbers=ROUNDING, **place)


def is_fusible(plan: PricedPlan, graph: Graph, op: fx.Node) -> bool:
    return is_op(op) and plan.grouping.graphs[graph.name].verdicts[op].support not in (NONE, LIBRARY, UNCOMPILED)


def _costliest_cuts(plan: PricedPlan) -> list[tuple[Graph, fx.Node, fx.Node]]:
    """Between ops that could fuse: one for each pair of lines, by the bytes of all such."""
    sizes: Counter[tuple[str, ...]] = Counter()
    examples: dict[tuple[str, ...], tuple[Graph, fx.Node, fx.Node]] = {}
    for p in plan.grouping.graphs.values():
        graph = p.graph
        for each in plan.groups_with(graph, graph.ops, backward=False):
            for reader in each.ops:
                for source in map(source_of, reader.all_input_nodes):
                    if source not in each.ops and is_fusible(plan, graph, source) and is_fusible(plan, graph, reader):
                        key = graph.name, *(f"{plan.line(graph, [op])} {kind_name(op)}" for op in (source, reader))
                        sizes[key] += value_bytes(source) * graph.calls
                        examples.setdefault(key, (graph, source, reader))
    return [examples[key] for key, size in sizes.most_common() if size]
