"""What must hold for any graph, checked on seeded random programs."""

import graphlib
import json
import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from partition.programs import SETTINGS, forward, random_function, random_program, random_what_if

import explorer
from explorer.fusers.nvfuser import partitioner
from explorer.fusers.nvfuser.decisions import Merge
from explorer.fusers.nvfuser.merging import edges_of
from explorer.fusers.nvfuser.partitioner import argument_count, partition

FACTS = json.loads((Path(__file__).parents[1] / "reference" / "ops.json").read_text())
VIEWS = {op["name"] for op in FACTS["ops"] if op["is_view"]} | {"slice"}


@pytest.fixture(params=range(30))
def seed(request):
    return request.param


def plans(seed):
    return [random_program(seed).partition(rules) for rules in [*SETTINGS, random_what_if(seed)]]


def has_cycle(nodes, group_of):
    sorter = graphlib.TopologicalSorter()
    for number, node in enumerate(nodes):
        sorter.add(group_of(number), *{group_of(source) for source in node.inputs} - {group_of(number)})
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return True
    return False


def naive_partitions(nodes, rules):
    """`facts.partitioning` of ops.json, line by line, with a whole-graph search for cycles."""
    group = {}
    for at in reversed(range(len(nodes))):
        if nodes[at].step or nodes[at].is_getitem:
            group[at] = at
        candidates = list(dict.fromkeys(group[n] for n in [at, *nodes[at].users] if n in group))
        for other in candidates[1:]:
            merged = {n: candidates[0] if g == other else g for n, g in group.items()}
            if not has_cycle(nodes, lambda n, merged=merged: merged.get(n, ("eager", n))):
                group = merged
    for number, node in enumerate(nodes):
        if node.is_getitem:
            group[number] = group.get(node.inputs[0])

    def is_view(n):
        return nodes[n].step.primitive in VIEWS and rules.views != "compute"

    def reaches_edge(n, members, side):
        return is_view(n) and all(m not in members or reaches_edge(m, members, side) for m in getattr(nodes[n], side))

    found = []
    for name in set(group.values()) - {None}:
        members = sorted(n for n in group if group[n] == name)
        score = sum({"var_mean": 2, "getitem": 0}.get(nodes[n].step.primitive, not is_view(n)) for n in members)
        if score < 2 and not rules.single_op:
            continue
        if rules.views == "trim":
            members = [n for n in members if not any(reaches_edge(n, members, side) for side in ("inputs", "users"))]
        if members:
            found.append(tuple(members))
    return tuple(sorted(found))


def check_boundaries(p):
    nodes = p.primitives.nodes
    assert not has_cycle(nodes, lambda n: p.partition_of.get(n, ("eager", n)))
    assert sum(map(len, p.partitions)) == len(p.partition_of)
    for number, node in enumerate(nodes):
        if node.is_getitem:
            assert p.partition_of.get(number) == p.partition_of.get(node.inputs[0])


def test_no_cycle_and_no_tuple_across_a_boundary(seed):
    for plan in plans(seed):
        check_boundaries(forward(plan))


def test_equals_the_naive_model(seed):
    for rules in SETTINGS:
        p = forward(random_program(seed).partition(rules))
        assert p.partitions == naive_partitions(p.primitives.nodes, rules), rules


def test_the_answer_is_the_same_whatever_was_asked_before(seed):
    fn, args = random_function(seed)
    again = explorer.capture(fn, *args)
    for plan in reversed(plans(seed)):
        p = forward(plan)
        assert partition(p.graph, p.verdicts, p.fuser).log.decisions == p.log.decisions
        assert again.partition(plan.rules).to_dict() == plan.to_dict()


def test_a_recorded_cycle_is_a_path_of_the_graph(seed):
    for p in map(forward, plans(seed)):
        for merge in (d for d in p.log.decisions if isinstance(d, Merge) and d.refused):
            edges = edges_of(merge.trail)
            assert len(edges) >= 2
            assert all(source in p.primitives.nodes[user].inputs for source, user in edges)
            assert all(p.log.group_of[left[1]] == p.log.group_of[right[0]] for left, right in pairwise(edges))
            ends = {p.log.group_of[edges[0][0]], p.log.group_of[edges[-1][1]]}
            assert ends == {p.log.group_of[merge.into], p.log.group_of[merge.other]}


def changes_place(p, a, b):
    """Whether data changes place on its way from a primitive of op `a` to one of op `b`."""
    nodes = p.primitives.nodes
    for start, node in enumerate(nodes):
        reached = [start] if node.op.name == a else []
        for number in reached:
            reached += [user for user in nodes[number].users if nodes[user].op.name in (a, b)]
        ends = [number for number in reached if nodes[number].op.name == b]
        if any(p.partition_of.get(end) != p.partition_of.get(start) for end in ends):
            return True
    return False


def check_reasons(plan):
    graph = plan.to_dict()["graphs"]["forward"]
    for op in graph["ops"]:
        assert op["reason"].startswith(f"{op['name']} (programs.py:")
        assert ("stays eager: " in op["reason"]) == (not op["partitions"])
        assert len(op["partitions"]) < 2 or "The parts did not merge" in op["reason"]
    places = {op["name"]: op["partitions"] for op in graph["ops"]}
    crossing = {
        (source, op["name"])
        for op in graph["ops"]
        for source in op["inputs"]
        if source in places and set(places[source]).isdisjoint(op["partitions"]) and places[source] + op["partitions"]
    }
    p = forward(plan)
    whole = {op.name for op in p.graph.ops if len({p.partition_of.get(n) for n in p.primitives.members[op]}) == 1}
    listed = {(c.producer, c.consumer) for c in plan.cuts()}
    assert {pair for pair in crossing if whole.issuperset(pair)} <= listed
    for a, b in crossing - listed:  # or else the cut runs through one of the two
        assert (a, a) in listed or (b, b) in listed or not changes_place(p, a, b), (a, b)
    for cut in plan.cuts():
        assert any(words in cut.reason for words in ("stays eager: ", "not merge: ", "stays outside: ")), cut


def test_every_op_and_every_cut_has_a_reason(seed):
    for plan in plans(seed):
        check_reasons(plan)


def test_small_caps_hold_and_are_explained(seed, monkeypatch):
    monkeypatch.setattr(partitioner, "MAX_PRIMITIVES", 12)
    monkeypatch.setattr(partitioner, "MAX_ARGUMENTS", 5)
    fn, args = random_function(seed)
    program = explorer.capture(fn, *args)
    for rules in SETTINGS:
        p = forward(program.partition(rules))
        check_boundaries(p)
        check_reasons(program.partition(rules))
        for members in p.partitions:
            assert sum(not p.primitives.nodes[n].is_getitem for n in members) <= 12
            assert argument_count(p.primitives, members) <= 5


def is_faster(program, rules, than):
    new, old = (program.partition(each).predict() for each in (rules, than))
    gains = [round(getattr(old, clock) - getattr(new, clock), 13) for clock in ("fused", "wall")]
    return min(gains) >= 0 < max(gains)


def test_why_agrees_with_trying_every_setting(seed):
    rng, program = random.Random(seed), random_program(seed)
    places = {
        rules: {
            op["name"]: set(op["partitions"]) for op in program.partition(rules).to_dict()["graphs"]["forward"]["ops"]
        }
        for rules in SETTINGS
    }
    for _ in range(12):
        rules = rng.choice(SETTINGS)
        a, b = rng.choices(list(places[rules]), k=2)
        answer = program.partition(rules).why(a, b)

        def distance(other, rules=rules):
            return sum(getattr(rules, name) != getattr(other, name) for name in ("ops", "single_op", "views"))

        fusing = [other for other in SETTINGS if places[other][a] & places[other][b]]
        assert answer.together == (rules in fusing)
        if answer.together:
            assert answer.rules is None
        elif not fusing:
            assert answer.rules is None or (answer.rules.eager and program.partition(answer.rules).why(a, b).together)
        elif faster := [other for other in fusing if is_faster(program, other, rules)]:
            assert answer.rules in faster, answer
            assert distance(answer.rules) == min(map(distance, faster))
        else:
            assert (answer.rules, answer.change) == (None, None) and "but the step would be" in answer.text
        assert not answer.path or {a, b} <= set(answer.path)
        assert answer.together or any(words in answer.text for words in ("stays eager: ", "refused", "joins only"))


def test_a_suggestion_that_takes_back_what_ifs_works(seed):
    rng, plan = random.Random(seed), random_program(seed).partition(random_what_if(seed))
    names = [op.name for op in forward(plan).graph.ops]
    for a, b in [rng.choices(names, k=2) for _ in range(4)]:
        answer = plan.why(a, b)
        is_found = answer.rules or "but the step would be" in answer.text
        assert answer.together or is_found or not plan.program.partition().why(a, b).together
        assert answer.rules is None or is_faster(plan.program, answer.rules, plan.rules)
        assert answer.rules is None or plan.program.partition(answer.rules).why(a, b).together


def test_no_plan_moves_less_than_the_floor(seed):
    predictions = [plan.traffic() for plan in plans(seed)]
    assert len({(traffic.eager, traffic.floor) for traffic in predictions}) == 1
    assert all(traffic.floor <= min(traffic.fused, traffic.eager) for traffic in predictions)


def test_outputs_equal_eager(seed):
    fn, args = random_function(seed)
    for rules in [*random.Random(seed).sample(SETTINGS, 4), random_what_if(seed)]:
        fused = random_program(seed).partition(rules).compile(executor="aten", strict=True)
        torch.testing.assert_close(fused(*args), fn(*args))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(30, 400, 37))
def test_more_seeds(first, monkeypatch):
    for seed in range(first, first + 37):
        test_no_cycle_and_no_tuple_across_a_boundary(seed)
        test_equals_the_naive_model(seed)
        test_every_op_and_every_cut_has_a_reason(seed)
        test_why_agrees_with_trying_every_setting(seed)
        test_outputs_equal_eager(seed)
        with monkeypatch.context() as patch:
            test_small_caps_hold_and_are_explained(seed, patch)
