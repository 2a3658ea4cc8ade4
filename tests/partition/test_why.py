import pytest
import torch
from partition.programs import case, plan_of

import explorer
from explorer import ExplorerError, Rules

X = torch.rand(4, 8)


def test_a_cycle_names_its_path_in_the_users_lines():
    def diamond(x):
        top = x.sin().exp()
        side = top.digamma()
        return (top + side).tanh()

    line = diamond.__code__.co_firstlineno
    for ops in [("sin", "tanh"), ("tanh", "sin")]:
        answer = plan_of(diamond, X).why(*ops)
        assert (answer.ops, answer.together, answer.rules) == (ops, False, None)
        assert answer.path == ("sin", "exp", "digamma", "add", "tanh")
        assert f"cycle, since data goes from one to the other through digamma (test_why.py:{line + 2})" in answer.text
        assert "exp → digamma → add" in answer.text
        assert str(answer) == repr(answer) == answer.text


@pytest.mark.parametrize(
    ("name", "rules", "ops", "words", "change"),
    [
        ("lone_op", {}, ["sin"], "score of 1", "set single_op=True"),
        ("view_view_digamma", {}, ["view", "view_1"], "score of 0", "set single_op=True"),
        ("view_two_compute", {"views": "trim"}, ["view", "sin"], "at the edge", 'set views="free"'),
        ("transpose_between_two_compute", {"views": "eager"}, ["sin", "cos"], "through t", 'set views="free"'),
        ("split_silu_mul", {"ops": "nvprims"}, ["split", "mul"], "primitive slice", 'set ops="nvfuser"'),
        ("cat_between_groups", {"ops": "nvprims"}, ["sin", "cos"], "link between them is cat", 'set ops="nvfuser"'),
        ("matmul_between_groups", {}, ["sin", "tanh"], "sin → mul → mm → tanh", None),
        ("independent_branches", {}, ["sin", "cos"], "nothing connects", None),
        ("lone_unsupported", {}, ["digamma"], "No change of rules", None),
        ("pointwise_chain", {"eager": ["add", "exp"]}, ["mul", "tanh"], "through add", 'remove "add" from eager'),
        ("lone_op", {"eager": "sin"}, ["sin"], "force", 'set single_op=True and remove "sin" from eager'),
    ],
)
def test_the_cause_and_the_smallest_change(name, rules, ops, words, change):
    answer = case(name).partition(Rules(**rules)).why(*ops)
    assert not answer.together
    assert words in answer.text
    assert answer.change == change
    assert answer.rules is None if change is None else case(name).partition(answer.rules).why(*ops).together


@pytest.mark.parametrize(
    ("name", "rules", "op", "words"),
    [
        ("relu", {}, "relu", "counts primitives, not ops: it scores 2"),
        ("lone_bf16_add_then_unsupported", {}, "add", "casts included, not ops: it scores 4"),
        ("lone_var_mean", {}, "var_mean", "may always form a partition alone"),
        ("lone_op", {"single_op": True}, "sin", "only because single_op is on"),
        ("view_two_compute", {}, "view", "adds nothing to the score"),
        ("bias_gelu", {"views": "trim"}, "add", "(broadcast_in_dim) stays outside"),
    ],
)
def test_a_surprising_fusion_is_explained(name, rules, op, words):
    answer = case(name).partition(Rules(**rules)).why(op)
    assert answer.together
    assert words in answer.text


def test_an_op_split_over_partitions():
    def fn(x):
        var, mean = torch.var_mean(x.sin(), 1, keepdim=True)
        near = var.exp()
        return near, (near.digamma() * mean).cos()

    text = plan_of(fn, X).why("var_mean").text
    assert "split over P0 and P1" in text
    assert "through digamma" in text


def layers(x):
    y = torch.softmax(x, 0)
    return y.sin().digamma().sin()


LINE = layers.__code__.co_firstlineno


@pytest.mark.parametrize(
    "word",
    ["_softmax", " SoftMax ", "aten.softmax", "aten._softmax.default", "torch.softmax", torch.softmax]
    + [f"{folder}test_why.py:{LINE + 1}" for folder in ("", "tests/partition/")],
    ids=lambda given: getattr(given, "__name__", None),
)
def test_ways_to_name_an_op(word):
    assert plan_of(layers, X).why(word).ops == ("_softmax",)


@pytest.mark.parametrize(
    ("word", "graph", "message"),
    [
        ("digama", None, "Did you mean 'digamma'"),
        ("qqq", None, "It has _softmax, sin"),
        ("aten.sin", None, "fits 2 ops: sin .* and sin_1"),
        (f"test_why.py:{LINE + 3}", None, r"nearest with ops: .*`return y.sin"),
        ("x", None, "an input, not an op. It is read by _softmax"),
        ("sin", "backward", "backward=True"),
        ("sin", "forwards", "Did you mean 'forward'"),
    ],
)
def test_names_that_mean_no_single_op(word, graph, message):
    with pytest.raises(ExplorerError, match=message):
        plan_of(layers, X).why(word, graph=graph)


def test_ops_are_found_in_the_graph_that_has_them_both():
    plan = explorer.capture(lambda x: x.sin().sin(), X.clone().requires_grad_(), backward=True).partition()
    assert plan.why("sin").graph == "forward"
    assert plan.why("sin", graph=" Backward").graph == plan.why("sin", "cos").graph == "backward"
    with pytest.raises(ExplorerError, match="'sin_1' is in forward and 'cos' is in backward"):
        plan.why("sin_1", "cos")


def test_keeping_a_neighbour_eager_is_suggested_where_it_makes_the_cycle():
    def fn(x, y):
        centred = x - x.sum(0, keepdim=True)
        return (y @ centred) - x.sum(0, keepdim=True)

    plan = plan_of(fn, torch.ones(4, 4), torch.ones(4, 4))
    answer = plan.why("sub", "sum_2")
    assert (answer.change, answer.rules) == ('add "sub_1" to eager', Rules(eager=["sub_1"]))
    assert plan.program.partition(answer.rules).why("sub", "sum_2").together


@pytest.mark.parametrize(
    ("name", "ops", "claim"),
    [
        ("lone_unsupported", ["digamma"], "No change of rules fuses it."),
        ("matmul_between_groups", ["sin", "tanh"], "No change of rules puts the whole of both in one partition."),
        ("independent_branches", ["sin", "cos"], "Nothing that was tried fuses them: the other settings of ops,"),
    ],
)
def test_only_a_proof_says_that_no_rules_would_do(name, ops, claim):
    assert claim in case(name).partition().why(*ops).text


def test_a_substitute_is_not_promised_to_fuse_under_nvprims():
    x, nvprims = torch.ones(8), Rules(ops="nvprims")
    assert not explorer.capture(lambda x: torch.maximum(x, -x), x).partition(nvprims).traffic().partitions
    program = explorer.capture(lambda x: torch.fmax(x, -x), x)
    assert 'maximum and minimum fuse under ops="nvfuser".' in str(program.partition(nvprims).why("fmax"))
    assert "maximum and minimum fuse." in str(program.partition().why("fmax"))
