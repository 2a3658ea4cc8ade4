import pytest
import torch
from partition.programs import case, partitions
from torch.fx.passes.operator_support import OperatorSupportBase

from explorer import ExplorerError, Rules


class Rejects(OperatorSupportBase):
    def __init__(self, target):
        self.target = target

    def is_node_supported(self, submodules, node):
        return node.target != self.target


def test_case_padding_and_order_do_not_matter():
    typed = Rules(" NVPrims ", views="Trim", eager=(name for name in [" Sin", "aten.EXP", "sin"]))
    assert typed == Rules("nvprims", views="trim", eager=["aten.exp", "sin"])


@pytest.mark.parametrize("rules", [Rules(), Rules("nvprims", True, "trim", eager="a", as_view=["b", "c"], alone="d")])
def test_the_repr_can_be_pasted(rules):
    assert eval(repr(rules)) == rules


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"views": "trimm"}, "Did you mean 'trim'"),
        ({"single_op": "false"}, "True or False"),
        ({"singleop": True}, "Did you mean 'single_op'"),
        ({"supported_by": Rejects}, "an instance"),
        ({"as_view": "sin", "as_compute": "sin"}, "both"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(ExplorerError, match=words):
        Rules(**settings)


@pytest.mark.parametrize(
    "selector",
    ["add", "aten.add", "aten.add.Tensor", "aten::add", torch.add, torch.ops.aten.add, torch.ops.aten.add.Tensor],
    ids=lambda given: getattr(given, "__name__", None),
)
def test_ways_to_force_an_op_to_stay_eager(selector):
    for given in (selector, [selector]):
        plan = case("pointwise_chain").partition(Rules(single_op=True, eager=given))
        assert partitions(plan) == [["mul"], ["tanh", "exp"]]
        assert "the rules force it with eager=" in plan.why("add").text


def test_a_name_picks_one_op_and_a_kind_picks_all():
    program = case("independent_branches")
    assert partitions(program.partition(Rules(eager="exp"))) == [["cos", "exp_1"]]
    assert partitions(program.partition(Rules(eager="aten.exp"))) == []


@pytest.mark.parametrize("setting", ["eager", "as_view", "as_compute", "alone"])
def test_a_selector_that_names_no_op_is_refused(setting):
    with pytest.raises(ExplorerError, match=rf"{setting}=.*names no op.*Did you mean 'aten._softmax'"):
        case("softmax").partition(Rules(**{setting: "aten.softmx"}))


def test_alone_adds_to_var_mean():
    plan = case("getitem_of_var_mean").partition(Rules(eager=["sub", "mul"], alone="aten.rsqrt", views="trim"))
    assert partitions(plan) == [["var_mean", "rsqrt"]]
    plan = case("lone_var_mean_after_unsupported").partition(Rules(alone="aten.digamma"))
    assert partitions(plan) == [["var_mean"]]
    plan = case("lone_op").partition(Rules(alone="aten.sin"))
    assert partitions(plan) == [["sin"]]
    assert "listed in alone" in plan.why("sin").text


def test_editing_what_counts_as_a_view():
    assert partitions(case("view_one_compute").partition(Rules(as_compute="aten.view"))) == [["view", "sin"]]
    assert partitions(case("two_ops_then_unsupported").partition(Rules(as_view="cos"))) == []
    assert partitions(case("pointwise_chain").partition(Rules(views="trim", as_view="exp"))) == [["mul", "add", "tanh"]]


def test_supported_by_narrows_the_op_set_and_is_asked_again():
    program, support = case("pointwise_chain"), Rejects(torch.ops.aten.exp.default)
    plan = program.partition(Rules(supported_by=support))
    assert partitions(plan) == [["mul", "add", "tanh"]]
    answer = plan.why("exp")
    assert "Rejects, given as supported_by, rejects it" in answer.text
    assert (answer.change, answer.rules) == ("remove supported_by", Rules())
    support.target = torch.ops.aten.mul.Tensor
    assert partitions(program.partition(Rules(supported_by=support))) == [["add", "tanh", "exp"]]


def test_supported_by_cannot_widen_the_op_set():
    assert partitions(case("lone_unsupported").partition(Rules(single_op=True, supported_by=Rejects(None)))) == []
