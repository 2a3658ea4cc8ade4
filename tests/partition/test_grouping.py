import pytest
import torch
from torch.fx.passes.operator_support import OperatorSupportBase

import explorer
from explorer import Rules


def chain(x):
    return (x.sin() + 1).cos() * 2


def digest(program, rules=None):
    return program.partition(rules).to_dict()["grouping"]


class Fickle(OperatorSupportBase):
    accepts = True

    def is_node_supported(self, submodules, node):
        return self.accepts or node.name != "cos"


def test_the_digest_follows_the_partitions_and_not_the_rules():
    program = explorer.capture(chain, torch.randn(4))
    assert digest(program) == digest(program, Rules(views="trim")) == digest(explorer.capture(chain, torch.ones(4)))
    assert digest(program) != digest(program, Rules(eager="cos"))
    assert digest(program) != digest(explorer.capture(chain, torch.randn(5)))


@pytest.mark.parametrize("make", [explorer.capture, explorer.record])
def test_what_is_compiled_and_timed_is_what_was_drawn(make):
    x, support = torch.randn(4), Fickle()
    plan = make(chain, x).partition(Rules(supported_by=support))
    support.accepts = False
    fused = plan.compile("aten")
    fused(x)
    row = plan.benchmark(executor="aten", in_process=True).fused
    assert [p.ops for p in fused.partitions] == [p.ops for p in row.partitions] == [("sin", "add", "cos", "mul")]
    assert row.grouping == plan.to_dict()["grouping"]
