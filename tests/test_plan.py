import json

import pytest
import torch
from partition.programs import case
from reference import cases
from torch import nn

import explorer
from explorer import ExplorerError, Rules


def test_to_dict():
    data = case("split_silu_mul").partition(Rules("nvprims")).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert (data["format"], data["rules"]) == (1, {"ops": "nvprims", "single_op": False, "views": "free"})
    assert list(data["graphs"]) == ["forward"]
    graph = data["graphs"]["forward"]
    assert graph["partitions"] == [{"id": 0, "ops": ["silu", "mul"]}]
    assert [(op["name"], op["target"], op["support"], op["partitions"]) for op in graph["ops"]] == [
        ("split", "aten.split.Tensor", "nvfuser", []),
        ("silu", "aten.silu.default", "nvprims", [0]),
        ("mul", "aten.mul.Tensor", "nvprims", [0]),
    ]
    assert graph["ops"][1]["source"] == f"cases.py:{cases.split_silu_mul.__code__.co_firstlineno + 3}"
    assert (graph["ops"][2]["inputs"], graph["ops"][2]["shapes"]) == (["silu", "split"], ["f32[4, 4]"])


def test_a_training_plan_has_both_graphs_and_what_is_saved():
    model = nn.Sequential(nn.Linear(8, 16), nn.SiLU())
    plan = explorer.capture(model, torch.rand(4, 8), backward=True).partition()
    graphs = plan.to_dict()["graphs"]
    assert {op["name"]: op["module"] for op in graphs["forward"]["ops"]}["silu"] == "1"
    assert "silu" in {op["forward_op"] for op in graphs["backward"]["ops"]}
    assert {(saved.spec, saved.bytes, saved.is_input) for saved in plan.saved()} == {
        ("f32[4, 8]", 128, True),
        ("f32[4, 16]", 256, False),
    }
    assert plan.traffic().fused == sum(graph["predicted_bytes"]["fused"] for graph in graphs.values())
    assert plan.replay("backward")[-1].kind == "done"


def test_a_program_with_no_ops():
    plan = explorer.capture(lambda x: x, torch.rand(3)).partition()
    assert (plan.to_dict()["graphs"]["forward"]["ops"], plan.cuts(), plan.traffic().fused) == ([], [], 0)
    with pytest.raises(ExplorerError, match="no op 'sin'"):
        plan.why("sin")


def test_save_json(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    plan = case("relu").partition()
    assert json.loads(plan.save_json(" ~/plan.json").read_text()) == plan.to_dict()
    for path, words in [(tmp_path / "none" / "plan.json", "No such file"), (tmp_path, "folder"), (3, "str or a Path")]:
        with pytest.raises(ExplorerError, match=words):
            plan.save_json(path)
    assert list(tmp_path.iterdir()) == [tmp_path / "plan.json"]


def test_equal_rules_give_the_same_plan():
    assert case("relu").partition() is case("relu").partition({"views": " FREE"})


def test_diff():
    fn, args = cases.CASES["cat_between_groups"]()
    program = explorer.capture(fn, *args)
    before, after = program.partition(Rules("nvprims")), program.partition()
    diff = before.diff(after)
    assert diff.moved == {"forward": ("cos", "mul_1", "cat", "exp", "add")}
    assert (diff.partitions, diff.bytes, diff.seconds) == ((3, 1), (1536, 512), None)
    time, _, rest = str(diff).partition(", ")
    assert time.startswith("predicted kernel time ")
    assert rest == "5 ops moved, partitions 3 → 1, predicted traffic 1.54 kB → 512 B (−1.02 kB)"
    assert str(after.diff(case("cat_between_groups").partition())) == "no op moved"


def test_a_partition_that_is_only_renumbered_has_not_moved():
    program = case("unsupported_in_middle")
    assert program.partition().diff(program.partition(Rules(eager="sin"))).moved == {"forward": ("sin", "cos")}


def test_diff_and_compare_agree_on_plans_of_different_programs():
    before, after = case("relu").partition(), case("gelu").partition()
    diff, comparison = before.diff(after), explorer.compare(before, after)
    assert diff.moved == comparison.moved == {"forward": ("gelu",)}
    assert (diff.bytes, diff.kernels, diff.differences) == (
        comparison.bytes,
        comparison.kernels,
        comparison.differences,
    )


def test_diff_needs_a_plan():
    with pytest.raises(ExplorerError, match="takes a plan"):
        case("relu").partition().diff(Rules())


def test_repr():
    assert repr(case("diamond_cycle").partition()).splitlines() == [
        'Plan for diamond_cycle under Rules(ops="nvfuser", single_op=False, views="free")',
        "forward: 5 ops → 2 partitions + 1 eager",
        "  P0: sin and exp",
        "  P1: add and tanh",
        "  eager: digamma",
        "predicted traffic 1.41 kB → 896 B (floor 256 B)",
    ]
