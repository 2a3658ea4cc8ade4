import json
from pathlib import Path

import pytest
import torch
from partition.programs import case, forward, partitions, plan_of

from explorer import Rules
from explorer.fusers.nvfuser.partitioner import MAX_ARGUMENTS, MAX_PRIMITIVES, argument_count

EXPECTED = json.loads((Path(__file__).parents[1] / "reference" / "expected.json").read_text())
X = torch.rand(4, 8)


@pytest.mark.parametrize("name", EXPECTED)
def test_partitions_equal_those_of_pytorch_2_0(name):
    assert len(EXPECTED[name]["partitions"]) == 6
    for setting, expected in EXPECTED[name]["partitions"].items():
        views, _, single_op = setting.partition("+")
        plan = case(name).partition(Rules("nvprims", bool(single_op), views))
        names = [op.name for op in forward(plan).graph.ops]
        assert sorted([names.index(op) for op in ops] for ops in partitions(plan)) == sorted(expected), setting


@pytest.mark.parametrize("ops", ["nvprims", "nvfuser"])
def test_two_views_and_digamma_form_no_partition_by_default(ops):
    program = case("view_view_digamma")
    assert partitions(program.partition(Rules(ops))) == []
    assert partitions(program.partition(Rules(ops, single_op=True))) == [["view", "view_1"]]
    assert partitions(program.partition(Rules(ops, views="compute"))) == [["view", "view_1"]]
    assert partitions(program.partition(Rules(ops, single_op=True, views="trim"))) == []


@pytest.mark.parametrize("name", ["split_silu_mul", "chunk_silu_mul_bf16"])
def test_only_nvprims_cuts_at_a_split(name):
    assert partitions(case(name).partition()) == [["split", "silu", "mul"]]
    assert partitions(case(name).partition(Rules("nvprims"))) == [["silu", "mul"]]


def test_eager_views_cut_a_chain():
    plan = case("transpose_between_two_compute").partition(Rules(single_op=True, views="eager"))
    assert partitions(plan) == [["sin"], ["cos"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_chain_is_cut_between_ops_at_the_size_cap(dtype):
    def chain(x):
        for _ in range(MAX_PRIMITIVES + 10 if dtype == torch.float32 else MAX_PRIMITIVES // 2):
            x = x.sin()
        return x

    plan = plan_of(chain, X.to(dtype))
    p = forward(plan)
    assert len(p.partitions) == 2
    assert MAX_PRIMITIVES - 3 <= max(map(len, p.partitions)) <= MAX_PRIMITIVES
    assert all(len(p.partitions_with(op)) == 1 for op in p.graph.ops)
    (cut,) = plan.cuts()
    assert f"limit of {MAX_PRIMITIVES} primitives" in cut.reason
    assert f"limit of {MAX_PRIMITIVES} primitives" in plan.why("sin", p.graph.ops[-1].name).text


MANY = 2 * MAX_ARGUMENTS


@pytest.mark.parametrize(
    ("fn", "args", "rules"),
    [
        pytest.param(lambda *xs: sum(xs), torch.rand(MANY, 4).clone().unbind(), {}, id="inputs"),
        pytest.param(lambda x: [x.sin() * n for n in range(MANY)], [X], {}, id="outputs"),
        pytest.param(lambda x: sum(x.unbind()), [torch.rand(MANY, 4)], {"ops": "nvprims"}, id="an eager tuple"),
        pytest.param(lambda x: [row.relu() for row in x.unbind()], [torch.rand(MANY, 4)], {}, id="a lowered tuple"),
    ],
)
def test_many_tensors_are_cut_at_the_argument_cap(fn, args, rules):
    plan = plan_of(fn, *(arg.clone() for arg in args), **rules)
    p = forward(plan)
    assert MAX_ARGUMENTS - 2 <= max(argument_count(p.primitives, members) for members in p.partitions) <= MAX_ARGUMENTS
    answer = plan.why(p.graph.ops[1].name, p.graph.ops[-1].name)
    assert not answer.together
    assert f"limit of {MAX_ARGUMENTS} tensors" in answer.text


def test_views_stay_in_where_trimming_would_pass_the_argument_cap():
    p = forward(plan_of(lambda x: sum(x.unbind()), torch.rand(MANY, 4), views="trim"))
    assert [argument_count(p.primitives, members) for members in p.partitions] == [2]
