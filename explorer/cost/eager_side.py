"""Which graphs stand for eager."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.step.step import Step

_SIDES: WeakKeyDictionary[Step, Grouping] = WeakKeyDictionary()


def eager_side(grouping: Grouping) -> Grouping:
    """The step as it was heard with no Dynamo, if it was. If not, eager runs the ops of `grouping`'s own graphs."""
    step, plain = grouping.step, grouping.step.plain
    if plain is None:
        return grouping
    if step not in _SIDES:
        graphs = {
            name: GroupedGraph.without_partitions(graph, plain.verdicts[name], grouping.fuser)
            for name, graph in plain.graphs.items()
        }
        _SIDES[step] = Grouping(plain, grouping.fuser, graphs)
    return _SIDES[step]
