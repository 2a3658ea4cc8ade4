"""Inductor's plan in the pictures, the widget and a saved page."""

import time

import pytest
import torch
from view.test_widget import control

import explorer

KERNELS = "5 ops → 2 kernels + 1 library call"


def pair(x, y, weight):
    return (x @ weight).sin().exp(), y.cos() + 1


@pytest.fixture
def program():
    return explorer.capture(pair, *(torch.randn(64, 64) for _ in range(3)), gpu="H100")


def test_the_pictures_name_the_fuser_and_mark_recomputed_ops():
    plan = explorer.capture(lambda x: ((y := x.exp()).sum(0), y.amax(1)), torch.randn(48, 96), gpu="A100").inductor()
    for picture in (plan.to_svg(), plan.to_graphviz().source):
        assert picture.count("(recomputed)") == 2 and "for the A100" in picture and "nvprims</text>" not in picture
    assert [part["sizes"] for part in plan.to_dict()["graphs"]["forward"]["partitions"]] == [[96, 48], [48, 96]]


def settled(widget):
    deadline = time.monotonic() + 120
    while widget._runner._job and time.monotonic() < deadline:
        time.sleep(0.05)
    return widget._channel.overview


def test_the_fuser_control_and_the_toggles(program):
    widget = explorer.explore(program, rules=explorer.Rules(views="trim"))
    control(widget, "Fuser").value = "inductor"
    assert settled(widget)["summary"]["counts"] == KERNELS and widget.plan is program.inductor()
    assert "def triton_poi" in widget.plan.inspect(0).source
    assert list(widget._respond("code", "forward", id=0)) == ["Triton"]
    control(widget, "Aggressive").value = True
    assert settled(widget)["expression"] == "program.inductor(aggressive_fusion=True)"
    control(widget, "Fuser").value = "nvprims"
    assert widget.plan.rules == explorer.Rules(ops="nvprims", views="trim")
    widget.close()


def test_the_control_goes_back_where_inductor_has_no_plan():
    widget = explorer.explore(torch.sin, torch.empty(4, device="meta"))
    control(widget, "Fuser").value = "inductor"
    settled(widget)
    time.sleep(0.1)
    assert control(widget, "Fuser").value == "nvfuser" and "Capture with a card" in widget._runner.message.value
    widget.close()


@pytest.mark.browser
def test_a_saved_page_has_both_fusers(program, tmp_path, browser):
    from playwright.sync_api import expect
    from view.screen import Screen

    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.goto(program.inductor().save_html(tmp_path / "pair.html").as_uri())
    screen = Screen(page.locator("main"))
    expect(screen.summary).to_contain_text(KERNELS)
    screen.node("exp").click()
    screen.node("cos").click(modifiers=["Shift"])
    screen.panel.locator(".fx-apply").click()
    expect(screen.panel).to_contain_text("fused together")
    expect(page.get_by_label("Aggressive")).to_be_checked()
    screen.search("P0")
    screen.press("Triton")
    expect(page.locator(".fx-drawer")).to_contain_text("@triton.jit")
    screen.press("nvFuser today")
    screen.press("Compare")
    expect(screen.panel).to_contain_text("kernels 1 → 2")
    page.close()
    assert not errors
