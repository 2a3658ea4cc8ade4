"""A branch or a shape that rests on a made-up value is named, at the line that is marked here."""

import inspect
import re

import pytest
import torch

import explorer
from explorer.capture.dry import contents
from explorer.capture.dry.run import DryRun


def implicit(x):
    if x.sum() > 3:  # branch
        x = x + 1
    return x


def through_numpy(x):
    values = x.detach().cpu().numpy()
    worst = values.max()
    if len(values) > 1 and values.shape[0] > 1:
        print(worst)
    if worst > 3:  # branch
        x = x + 1
    return x


def printed(x):
    if x.ndim:
        print(x, f"{x.sum():.2f}", x.sum().item())
    print(x.mean().item() if float(x.ndim) else "")
    return x + 1


def sized(x):
    count = int(x.sum())
    y = x[:count]  # shape
    z = x[x > 0]  # shape
    return y, z, x[: x.argmax()]  # shape


def _evaluate(x):
    return x.mean().item()


def returned(x):
    losses = []
    losses.append(_evaluate(x))
    if losses[-1] < 0:  # branch
        x = x + 1
    return x


def looped(x):
    for value in x.tolist():
        if value < 0:  # branch
            x = x + 1
    return x


def known(x):
    if torch.arange(3, device="cuda").sum() > 1:
        x = x + 1
    return x


PROGRAMS = [implicit, through_numpy, printed, sized, returned, looped, known]


def marked(program):
    lines, first = inspect.getsourcelines(program)
    return {(at, found[1]) for at, line in enumerate(lines, first) if (found := re.search(r"# (branch|shape)", line))}


def named(stand_ins):
    return {(int(re.search(r"\.py:(\d+)", each.source)[1]), each.use) for each in stand_ins if each.use != "value"}


@pytest.fixture(scope="module", autouse=True)
def card():
    with explorer.dry_run("H100"):
        yield


@pytest.mark.parametrize("program", PROGRAMS)
def test_in_eager(program):
    earlier = len(DryRun.current.stand_ins)
    program(torch.randn(4, device="cuda"))
    assert named(DryRun.current.stand_ins[earlier:]) == marked(program)


@pytest.mark.parametrize("program", PROGRAMS)
def test_in_a_recording(program):
    assert named(explorer.record(program, torch.randn(4, device="cuda")).stand_ins) == marked(program)


def test_a_little_data_from_the_host_keeps_its_values():
    earlier = len(DryRun.current.stand_ins)
    boxes = torch.tensor([[10.0, 20, 200, 300], [50, 60, 150, 170]]).cuda()
    boxes = torch.stack([side * 0.5 for side in boxes.unbind(1)], 1)
    boxes[1] += 1
    assert boxes.tolist() == [[5, 10, 100, 150], [26, 31, 76, 86]]
    assert not (boxes[:, 2:] <= boxes[:, :2]).any() and len(DryRun.current.stand_ins) == earlier


def test_what_has_met_a_weight_or_a_stand_in_is_made_up():
    data, norm = torch.full((2, 4), 3.0).cuda(), torch.nn.BatchNorm1d(4, affine=False).cuda()
    norm(data)
    results = [
        torch.nn.Linear(4, 4).cuda()(data),
        data.clone().add_(torch.randn(4, device="cuda")),
        torch.rand_like(data),
        norm.running_mean,
        torch.full((4097,), 3.0).cuda(),
    ]
    assert [contents.is_made_up(each) for each in (data, *results)] == [False] + [True] * 5
