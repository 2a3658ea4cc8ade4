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
