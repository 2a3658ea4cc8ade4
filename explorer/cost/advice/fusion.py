"""Cuts that a setting or an equivalent op would mend."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, Saving, readers_of, source_of
from explorer.cost.pricing import Priced
from explorer.graph.ops import Graph, is_op, kind_name, specs_of
from explorer.partition.grouping import Fuser, Grouping, Search
from explorer.primitives.memory import value_bytes
from explorer.primitives.support import LIBRARY, NONE, UNCOMPILED

CUTS_TRIED = 6
WHAT_IFS_TRIED = 8  # taking each back costs a partitioning for each cut
_COMPLEX = (
    "This product of complex numbers, as in a rotary embedding, cannot fuse. Write it on the two parts: "
    "`a, b = x.unflatten(-1, (-1, 2)).unbind(-1)`, then "
    "`torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)`."
)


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
            text = f"{source.name} and {reader.name} run apart, with {specs_of(source)[0]} through memory between them."
            where = plan.source(graph, [reader, source])
            ops = source.name, reader.name
            yield Advice("setting", f"{text} {remedy.sentence}", where, seconds, ROUNDING, graph=graph.name, ops=ops)


def equivalents(plan: PricedPlan) -> Iterator[Advice]:
    by_line: dict[str, list[Saving]] = defaultdict(list)
    for each, call in plan.calls("eager"):
        if plan.graph_of(each).is_compiled and call.name == "mul" and call.results[0].dtype.is_complex:
            graph, op = plan.graph_of(each), each.ops[-1]
            passes = plan.grouping.fuser.interleaving_passes
            stack = plan.streaming(passes * value_bytes(op)) if passes else 0.0
            by_line[plan.source(graph, [op])].append(Saving(each, _gain_if_fused(plan, graph, each) - stack))
    for savings in by_line.values():
        yield plan.advice("equivalent", savings, _COMPLEX, ROUNDING)


def is_fusible(plan: PricedPlan, graph: Graph, op: fx.Node) -> bool:
    return is_op(op) and plan.grouping.graphs[graph.name].verdicts[op].support not in (NONE, LIBRARY, UNCOMPILED)


def _gain_if_fused(plan: PricedPlan, graph: Graph, own: Priced) -> float:
    """If it became one kernel with the fusible ops on both sides."""
    op = own.ops[-1]
    sources = [source for source in map(source_of, op.all_input_nodes) if is_fusible(plan, graph, source)]
    readers = [reader for reader in readers_of(op) if is_fusible(plan, graph, reader)]
    # Tables that every layer reads stay where they are.
    sources = [source for source in sources if set(readers_of(source)) == {op}]
    fewer = 2 * sum(map(value_bytes, sources)) + value_bytes(op) * (bool(readers) + (readers == readers_of(op)))
    groups = {own, *plan.groups_with(graph, [*sources, *readers], backward=False)}
    left = max(sum(each.group.bytes for each in groups) - fewer, 0)
    shared = sum(each.group.kind == "fused" and len(each.ops) > 8 for each in groups)
    return sum(each.seconds for each in groups) - plan.streaming(left) if not shared else plan.streaming(fewer)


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
                        key = graph.name, *(f"{plan.source(graph, [op])} {kind_name(op)}" for op in (source, reader))
                        sizes[key] += value_bytes(source) * graph.calls
                        examples.setdefault(key, (graph, source, reader))
    return [examples[key] for key, size in sizes.most_common() if size]
