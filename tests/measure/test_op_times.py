import pytest
import torch

import explorer


def two_products(x, w):
    hidden = (x @ w).relu() + 1
    print(end="")
    return (hidden.t() @ x).cumsum(0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rules", [explorer.Rules(), explorer.Rules(eager=["aten.relu", "aten.add"])])
def test_every_group_has_a_measured_time(device, rules, tmp_path):
    x, w = (torch.randn(16, 16, device=device) for _ in "xw")
    plan = explorer.record(two_products, x, w).partition(rules)
    timings = plan.benchmark(executor="aten", in_process=True)
    row = explorer.Timings.load(timings.save(tmp_path / "timings.json")).fused
    alone = {(group.graph, group.ops[0]) for group in plan.groups() if group.kind != "fused"}
    assert {(op.graph, op.name) for op in row.ops if op.seconds > 0} == alone >= {("forward_1", "mm")}
