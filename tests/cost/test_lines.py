from dataclasses import replace

import pytest
import torch
from torch import nn

import explorer
from explorer.cost.lines import lines_of
from explorer.cost.pricing import Pricing
from explorer.graph.modules import merged_modules


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        y = self.fc(x).sin()
        return y * x


def lines_by_text(grouping):
    lines = lines_of(grouping, Pricing.of(grouping))
    return {line.origin.text() if line.origin else None: line for line in lines}


def check_totals(plan):
    lines, predicted = lines_of(plan.grouping, Pricing.of(plan.grouping)), plan.predict()
    assert sum(line.plan.total for line in lines) == pytest.approx(predicted.fused, rel=1e-9)
    assert sum(line.eager.total for line in lines) == pytest.approx(predicted.eager, rel=1e-9)


@pytest.fixture(scope="module")
def layers():
    return explorer.capture(nn.Sequential(Layer(), Layer(), Layer()), torch.randn(4, 8), backward=True).partition()


def test_repeated_layers_share_their_lines_and_a_kernel_is_shared_by_eager_time(layers):
    check_totals(layers)
    first, second = (lines_by_text(layers.grouping)[text] for text in ("y = self.fc(x).sin()", "return y * x"))
    assert (first.modules, second.modules) == (["0–2.fc ×3", "0–2 ×3"], ["0–2 ×3"])
    assert second.path == f"{__file__}:{Layer.forward.__code__.co_firstlineno + 2}"
    sin, mul = first.eager_shares[1], second.eager_shares[0]
    assert (sin.ops, mul.ops) == (("sin",), ("mul",))
    assert second.shares[0].fraction == pytest.approx(mul.seconds / (sin.seconds + mul.seconds))
    assert min(*first.plan, *first.eager, *second.plan, *second.eager) > 0


def test_a_recorded_step_counts_every_run_of_a_graph_and_the_optimizer():
    model = Layer()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @torch.compiler.disable
    def uncompiled(x):
        return x.tanh()

    def step(x):
        for _ in range(2):
            uncompiled(model(x)).sum().backward()
        optimizer.step()

    plan = explorer.record(step, torch.randn(4, 8)).partition()
    assert max(p.graph.calls for p in plan.grouping.graphs.values()) == 2
    check_totals(plan)
    lines = lines_by_text(plan.grouping)
    assert min(lines["return x.tanh()"].plan) > 0
    update = lines["optimizer.step()"]
    assert min(update.eager.forward, update.plan.forward) > 0 and update.eager.backward == 0


def test_a_write_back_has_no_line_and_eager_is_the_plain_twin(layers):
    plan = explorer.capture(lambda x: x.add_(1).sin_(), torch.randn(4, 8)).partition()
    check_totals(plan)
    assert [share.group.role for share in lines_by_text(plan.grouping)[None].shares] == ["write-back"]

    step = replace(plan.grouping.step, plain=layers.grouping.step)
    lines = lines_by_text(replace(plan.grouping, step=step))
    assert sum(line.eager.total for line in lines.values()) == pytest.approx(layers.predict().eager)
    assert lines["return y * x"].plan.total == 0


@pytest.mark.parametrize(
    ("modules", "names"),
    [
        (["h.0.mlp", "h.1.mlp", "h.2.mlp", "h.5.mlp", "norm", ""], ["h.0–2,5.mlp ×4", "norm"]),
        (["s.0.b.0", "s.0.b.1", "s.1.b.0", "s.1.b.1", "s.2.b.0"], ["s.0–1.b.0–1 ×4", "s.2.b.0"]),
    ],
)
def test_modules_merge_only_where_every_combination_is_there(modules, names):
    assert list(merged_modules(modules)) == names
