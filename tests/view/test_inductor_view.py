"""Inductor's plan in the pictures, the widget and a saved page."""

import time
from dataclasses import replace

import pytest
import torch
from view.programs import pair
from view.test_widget import control, record

import explorer
from explorer.results.values import Row, Stat
from explorer.wording import counted

KERNELS = "5 ops → 2 kernels + 1 library call"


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
    while widget._runner._tasks and time.monotonic() < deadline:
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


def test_the_torch_compile_beside_another_plan_is_a_run_of_inductors_plan():
    program = explorer.capture(pair, *(torch.randn(8, 8) for _ in range(3)))
    widget = explorer.explore(program)
    ours = widget.run(executor="aten", in_process=True)
    peer = Row("torch.compile", "torch.compile", "torch.compile", Stat(1e-3, 1e-3, 1e-3, 9))
    record(widget, replace(ours, rows=(ours.eager, replace(peer, grouping=program.inductor().grouping.digest))))
    record(widget, replace(ours, rows=(*ours.rows, replace(peer, wall=Stat(2e-3, 2e-3, 2e-3, 9)))))
    control(widget, "Fuser").value = "inductor"
    assert "→ 2 ms (torch.compile, CPU" in widget._channel.overview["summary"]["time"]
    control(widget, "cuda_graph").value = True
    assert "time" not in widget._channel.overview["summary"]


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
    expect(screen.panel.locator("b").first).to_contain_text("memory, predicted for the H100")
    expect(screen.panel.locator(".fx-totals")).to_contain_text("kernel time")
    expect(screen.panel.locator(".fx-entry").first).to_contain_text("programs.py:")
    page.close()
    assert not errors


@pytest.mark.browser
def test_the_strip_and_the_compare_tab_follow_a_change_of_fuser(tmp_path, browser):
    from playwright.sync_api import expect
    from view.screen import Screen

    def step(x):
        x = torch.nn.functional.gelu(x).softmax(-1)
        torch._dynamo.graph_break()
        return x.cumsum(0).sin().sum(0).cos()

    program = explorer.record(step, torch.randn(8, 8, requires_grad=True))
    sizes = [
        [len(graph["ops"]) for graph in plan.to_dict()["graphs"].values()]
        for plan in (program.partition(), program.inductor())
    ]
    assert sizes[0] != sizes[1]
    page = browser.new_page()
    page.goto(program.partition().save_html(tmp_path / "step.html").as_uri())
    screen = Screen(page.locator("main"))
    screen.press("Inductor")
    expect(page.locator(".fx-size")).to_have_text([counted(size, "op") for size in sizes[1]])
    screen.press("Compare")
    screen.panel.locator(".fx-entry > b").first.evaluate("heading => heading.append('layers.0.mlp, '.repeat(30))")
    assert screen.panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    page.close()
