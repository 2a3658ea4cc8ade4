from partition.programs import case, forward

from explorer import Rules
from explorer.explain.replay import groups_after


def test_merges_and_a_refusal_in_order():
    plan = case("diamond_cycle").partition()
    assert [(step.kind, step.ops, step.path) for step in plan.replay()] == [
        ("merge", ("add", "tanh"), ()),
        ("refuse", ("exp", "add"), ("exp", "digamma", "add")),
        ("merge", ("sin", "exp"), ()),
        ("done", (), ()),
    ]
    assert [groups_after(forward(plan), n) for n in range(4)] == [
        [],
        [["add", "tanh"]],
        [["exp"], ["add", "tanh"]],
        [["sin", "exp"], ["add", "tanh"]],
    ]


def test_the_primitives_of_one_op_take_no_steps():
    assert [step.ops for step in case("bf16_chain").partition().replay()] == [("add", "tanh"), ("mul", "add"), ()]


def test_readers_of_one_input_name_it():
    assert "both read from the input a" in case("siblings_of_one_input").partition().replay()[0].sentence


def test_drops_and_trims_undo_merges():
    plan = case("view_one_compute").partition()
    assert [step.kind for step in plan.replay()] == ["merge", "drop", "done"]
    assert [groups_after(forward(plan), n) for n in (1, 2)] == [[["view", "sin"]], []]
    plan = case("view_two_compute").partition(Rules(views="trim"))
    assert [step.kind for step in plan.replay()] == ["merge", "merge", "trim", "done"]
    assert groups_after(forward(plan), 3) == [["sin", "cos"]]
