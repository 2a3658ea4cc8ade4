import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from explorer.fusers.nvfuser.merging import Clusters, edges_of
from explorer.fusers.nvfuser.partitioner import argument_count


def random_nodes(rng):
    nodes = []
    for number in range(rng.randint(2, 40)):
        earlier = range(max(number - rng.choice((3, 8, 40)), 0), number)
        inputs = tuple(rng.sample(earlier, min(len(earlier), rng.randint(0, 3))))
        is_returned = rng.random() < 0.2
        nodes.append(SimpleNamespace(step=True, is_getitem=False, inputs=inputs, users=[], is_returned=is_returned))
        for source in inputs:
            nodes[source].users.append(number)
    return nodes


def leads_through_others(nodes, groups, start, goal):
    def after(group):
        return {groups.of[user] for number in group.members for user in nodes[number].users} - {group}

    seen, waiting = set(), after(start) - {goal}
    while waiting:
        seen |= waiting
        waiting = set().union(*map(after, waiting)) - seen
    return goal in seen


@pytest.mark.parametrize("batch", range(5))
def test_any_order_of_merges_refuses_exactly_the_cycles(batch):
    refused = 0
    for seed in range(100 * batch, 100 * batch + 100):
        rng = random.Random(seed)
        nodes = random_nodes(rng)
        groups = Clusters(nodes)
        for _ in nodes:
            into, reached = rng.randrange(len(nodes)), {}
            for other in rng.choices(range(len(nodes)), k=3):
                a, b = groups.of[into], groups.of[other]
                if a is b:
                    continue
                is_cycle = leads_through_others(nodes, groups, a, b) or leads_through_others(nodes, groups, b, a)
                arguments = argument_count(SimpleNamespace(nodes=nodes), a.members + b.members)
                assert groups.arguments_if_merged(a, b) == arguments
                edges = edges_of(groups.merge(a, b, reached))
                assert bool(edges) == is_cycle, seed
                if edges:
                    refused += 1
                    assert {groups.of[edges[0][0]], groups.of[edges[-1][1]]} == {a, b}
                    assert all(groups.of[left[1]] is groups.of[right[0]] for left, right in pairwise(edges))
                for number, node in enumerate(nodes):
                    here = groups.of[number]
                    assert all(groups.of[s] is here or groups.of[s].position < here.position for s in node.inputs)
    assert refused > 100
