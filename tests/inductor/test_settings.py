"""What Inductor's settings do to the predicted time, and which of them `why` suggests."""

import pytest
import torch

import explorer
from explorer.view.data.remedies import remedy
from explorer.view.data.runs import Runs
from explorer.view.export.archive import archive_of
from explorer.view.graph.shown import ShownGraph


def on_card(fn, *shapes):
    return explorer.capture(fn, *(torch.empty(shape, device="meta") for shape in shapes), gpu="H100")


def test_one_block_takes_what_it_did_on_an_h100():
    program = on_card(lambda x: (x.abs().amax(), x * 2), (4099, 6143))
    assert program.inductor(split_reductions=False).predict().fused == pytest.approx(5453e-6, rel=0.05)
    assert program.inductor().predict().fused == pytest.approx(121e-6, rel=0.2)


@pytest.fixture(scope="module")
def columns():
    return on_card(lambda x: (x.sum(0), x * 2), (65536, 512))


def test_a_setting_that_fuses_and_is_slower_is_not_suggested(columns):
    answer = columns.inductor().why("sum_1", "mul")
    assert (answer.options, answer.change) == (None, None)
    assert "split_reductions=False, but the step would be slower" in answer.text
    assert "share none" not in answer.text  # the first half of the sum reads x, and the second does not


@pytest.fixture(scope="module")
def independent():
    def fn(x, y, z):
        return x.sin() + 1, y.cos(), z.sum(-1), z[:100].amax(-1)

    program = on_card(fn, (64, 64), (1000,), (512, 64))
    return program.inductor(), program.inductor(combo_kernels=True)


def test_a_combo_saves_launches_and_no_bytes(independent):
    apart, combined = independent
    assert sorted(group.ops for group in combined.groups()) == [("sin", "add", "cos"), ("sum_1", "slice_1", "amax")]
    assert combined.traffic().fused == apart.traffic().fused
    assert (apart.predict().launches, combined.predict().launches) == (4, 2)
    assert apart.predict().fused / 3 < combined.predict().fused < apart.predict().fused
    kernels = [combined.inspect(number) for number in (0, 1)]
    assert all(kernel.kind == "combo" and f"def {kernel.name}(" in kernel.source for kernel in kernels)
    assert kernels[0].name != kernels[1].name


def test_a_combo_is_not_called_fusion(independent):
    _, combined = independent
    assert "side by side" in combined.why("sin", "cos").text
    assert "fused together" in combined.why("sin", "add").text
    assert "alone in one piece" in combined.why("cos").text
    assert "same kind of loop" in combined.why("cos", "sum_1").text


def test_the_widget_and_the_page_offer_only_what_pays(columns):
    plan = columns.inductor()
    live = remedy(columns.explored, ShownGraph(plan.grouping, "forward"), ["sum_1", "mul"], lambda *_: None)
    archive = archive_of(columns.explored, plan.grouping, Runs(), None, None)
    saved = archive["pool"][archive["graphs"]["forward"]["answers"]["mul sum_1"][0]]["remedy"]
    assert live == saved and "the step would be slower" in live["text"] and "options" not in live
