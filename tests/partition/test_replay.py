import re

import pytest
import torch
from partition.programs import SETTINGS, case, plan_of, random_program, random_what_if

import explorer
from explorer import Rules


def tags_after_each(steps):
    tags = {}
    for step in steps:
        tags = tags | step.tags
        yield tags


def shown(plan):
    return [{op: " ".join(each) for op, each in tags.items()} for tags in tags_after_each(plan.replay())]


def test_merges_and_a_refusal_in_order():
    plan = case("diamond_cycle").partition()
    assert [(step.kind, step.ops, step.path, step.effect) for step in plan.replay()] == [
        ("merge", ("add", "tanh"), (), "add and tanh form G1."),
        ("refuse", ("exp", "add"), ("exp", "digamma", "add"), "G2 and G1 stay apart."),
        ("merge", ("sin", "exp"), (), "sin joins G2."),
        ("done", (), (), "G2 is P0 and G1 is P1."),
    ]
    assert shown(plan)[-1] == {"sin": "G2", "exp": "G2", "add": "G1", "tanh": "G1"}


def test_the_primitives_of_one_op_take_no_steps():
    assert [step.ops for step in case("bf16_chain").partition().replay()] == [("add", "tanh"), ("mul", "add"), ()]


def test_readers_of_one_input_name_it():
    assert "both read from the input a" in case("siblings_of_one_input").partition().replay()[0].sentence


def test_drops_and_trims_undo_merges():
    plan = case("view_one_compute").partition()
    assert [step.kind for step in plan.replay()] == ["merge", "drop", "done"]
    assert shown(plan)[:2] == [{"view": "G1", "sin": "G1"}, {"view": "eager", "sin": "eager"}]
    plan = case("view_two_compute").partition(Rules(views="trim"))
    assert [step.kind for step in plan.replay()] == ["merge", "merge", "trim", "done"]
    assert shown(plan)[2] == {"view": "eager", "sin": "G1", "cos": "G1"}


def test_an_op_in_two_groups_bears_both_tags():
    def fn(x):
        var, mean = torch.var_mean(x.sin(), 1, keepdim=True)
        near = var.exp()
        return near, (near.digamma() * mean).cos()

    assert shown(plan_of(fn, torch.rand(4, 8)))[-1]["var_mean"] == "G1 G2"


def holders(tags, tag):
    return {op for op, each in tags.items() if tag in each}


def check_step(step, before, after, used):
    named = re.findall(r"\bG\d+\b", step.effect)
    old, new = (set().union(*tags.values()) - {"eager"} for tags in (before, after))
    assert (new - old).isdisjoint(used), "a tag is given once"
    assert step.kind in ("refuse", "done") or after != before
    if step.kind == "merge":
        *gone, kept = named
        joined = set(step.ops).union(*(holders(before, tag) for tag in named))
        assert holders(after, kept) == joined
        assert old - new == set(gone) and new - old <= {kept}
        assert all(set(named) & set(before[op]) for op in step.ops if gone)
    elif step.kind == "refuse":
        assert named[0] != named[1] and old <= new
        assert {step.ops[0], step.ops[-1]} <= holders(after, named[0]) | holders(after, named[1])
        assert all(holders(after, tag) & set(step.ops) for tag in named)
    elif step.kind != "done":
        assert set(step.ops) <= holders(after, "eager")
        assert old - new == set(named if "is gone" in step.effect else ())
    for tag in old - set(named):
        assert holders(after, tag) == holders(before, tag), "a group that the step does not name stays as it is"


def check_replay(plan, graph):
    steps, before, used = plan.replay(graph), {}, set()
    assert len({step.sentence for step in steps}) == len(steps)
    for step, after in zip(steps, tags_after_each(steps), strict=True):
        assert all(op in step.sentence for op in step.ops if step.kind in ("merge", "refuse"))
        check_step(step, before, after, used)
        before, used = after, used.union(*after.values())
    partitions = plan.grouping.graphs[graph].partition_ops
    final = [{op.name for op in ops} for ops in partitions]
    groups = {tag: holders(before, tag) for tag in set().union(*before.values()) - {"eager"}}
    assert sorted(map(sorted, groups.values())) == sorted(map(sorted, final))
    assert all(groups[tag] == final[int(id_)] for tag, id_ in re.findall(r"(G\d+) is P(\d+)", steps[-1].effect))


@pytest.mark.parametrize("seed", range(30))
def test_the_tags_show_what_each_step_says(seed):
    for rules in [*SETTINGS, random_what_if(seed)]:
        check_replay(random_program(seed).partition(rules), "forward")


def test_the_tags_show_what_each_step_says_in_gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2, use_cache=False)
    tokens = torch.zeros(2, 4, dtype=torch.long)
    program = explorer.capture(transformers.GPT2LMHeadModel(config), tokens, labels=tokens, backward=True)
    for rules in SETTINGS:
        for graph in ("forward", "backward"):
            check_replay(program.partition(rules), graph)
