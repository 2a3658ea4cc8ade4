import torch
from partition.programs import case, plan_of

from explorer import Rules


def test_cuts_come_costliest_first():
    plan = plan_of(lambda x: x.sin().sum(0).digamma().expand(16, 8).exp().cumsum(0), torch.rand(4, 8), single_op=True)
    assert [(cut.producer, cut.consumer, cut.tensor, cut.bytes) for cut in plan.cuts()] == [
        ("exp", "cumsum", "f32[16, 8]", 512),
        ("sum_1", "digamma", "f32[8]", 32),
        ("digamma", "expand", "f32[8]", 32),
    ]
    assert "it is a scan" in str(plan.cuts()[0])


def test_an_edge_between_two_partitions_has_the_refusal():
    (cut,) = (cut for cut in case("diamond_cycle").partition().cuts() if (cut.producer, cut.consumer) == ("exp", "add"))
    assert "would make a cycle" in cut.reason


def test_a_view_of_an_input_costs_nothing():
    cuts = case("split_silu_mul").partition(Rules("nvprims")).cuts()
    assert [(cut.producer, cut.consumer, cut.bytes) for cut in cuts] == [("split", "silu", 0), ("split", "mul", 0)]
    assert "costs nothing" in cuts[0].reason


def test_inputs_and_outputs_are_not_cuts():
    assert case("pointwise_chain").partition().cuts() == []


def ends_of_cuts(fn, *args, **rules):
    return [(cut.producer, cut.consumer, cut.bytes) for cut in plan_of(fn, *args, **rules).cuts()]


def test_a_trimmed_view_inside_an_op_hides_no_cut():
    def leaving(x):
        return (x * 2).sum(0, keepdim=True).cumsum(1)

    def entering(x, bias):
        return (x + bias.digamma()).sin()

    for views in ("free", "trim"):
        assert ends_of_cuts(leaving, torch.ones(4, 4), views=views) == [("sum_1", "cumsum", 16)]
        assert ends_of_cuts(entering, torch.ones(4, 4), torch.ones(4), views=views) == [("digamma", "add", 16)]
        assert ends_of_cuts(lambda x, bias: (x + bias).sin(), torch.ones(4, 4), torch.ones(4), views=views) == []


def test_a_cut_through_one_op_is_listed():
    def fn(x):
        var, mean = torch.var_mean(x.sin(), 1, keepdim=True)
        near = var.exp()
        return near, (near.digamma() * mean).cos()

    (cut,) = (cut for cut in plan_of(fn, torch.rand(4, 8)).cuts() if cut.producer == cut.consumer)
    assert (cut.producer, cut.bytes) == ("var_mean", 16)
    assert "split over P0 and P1" in cut.reason
