import pytest
import torch
import torch.nn.functional as F

import explorer
from explorer import Rules


def block(x, w, image, filters):
    early = x.sin()
    y = (x @ w).relu() * early
    attended = F.scaled_dot_product_attention(*[y.view(1, 1, 8, 8)] * 3)
    return attended.cumsum(-1), F.conv2d(image, filters), torch.empty(3)


def program(**settings):
    shapes = (8, 8), (8, 8), (1, 2, 4, 4), (2, 2, 1, 1)
    return explorer.capture(block, *(torch.randn(shape, requires_grad=True) for shape in shapes), **settings)


def test_groups_come_in_running_order_and_views_have_none():
    groups = program().partition().groups()
    assert [group.kind for group in groups] == ["matmul", "fused", "attention", "eager", "convolution"]
    assert groups[0].ops == ("mm",) and groups[0].bytes == 3 * 8 * 8 * 4
    assert {"sin", "relu", "mul"} <= set(groups[1].ops)
    assert repr(groups).splitlines()[0] == "[<forward matmul: mm; 768 B>,"


@pytest.mark.parametrize("rules", [Rules(), Rules(ops="nvprims", views="eager"), Rules(single_op=True)])
def test_their_bytes_are_the_traffic(rules):
    plan = program(backward=True).partition(rules)
    assert {group.graph for group in plan.groups()} == {"forward", "backward"}
    assert sum(group.bytes for group in plan.groups()) == plan.traffic().fused
