"""The widget in JupyterLab. One server and one kernel serve all of these tests."""

import inspect
import re
from pathlib import Path

import pytest

pytest.importorskip("playwright.sync_api", reason="needs Playwright, from the extra [test]")

from playwright.sync_api import expect
from view import programs
from view.notebook_driver import Notebook, lab_server
from view.screen import Screen

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("no_script_errors")]

GATED = "explorer.explore(gated, *gated_inputs(), backward=True)"
HALVES = "explorer.explore(halves, torch.randn(64, 64))"
STACK = "explorer.explore(Stack(12), torch.randn(2, 3, 8))"


@pytest.fixture(scope="module")
def notebook(browser, script_errors, tmp_path_factory):
    with lab_server(tmp_path_factory.mktemp("lab")) as address:
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        notebook = Notebook(page, address)
        notebook.run(f"{inspect.getsource(programs)}\nimport explorer")
        # anywidget loads our script from a blob. JupyterLab's own errors are not ours to test.
        page.on("pageerror", lambda error: "blob:" in (error.stack or "") and script_errors.append(error))
        yield notebook
        page.close()


@pytest.fixture
def show(notebook):
    notebook.clear()
    return lambda call, name="widget": Screen(notebook.run(f"{name} = {call}; {name}"))


def test_a_toggle_changes_the_partitions_and_keeps_viewport_and_selection(notebook, show):
    screen = show(HALVES)
    expect(screen.boxes).to_have_count(1)
    screen.node("silu").click()
    screen.root.get_by_label("Zoom out").click()
    viewport = screen.viewport()
    screen.press("nvprims")
    expect(screen.boxes).to_have_count(2)
    expect(screen.summary).to_contain_text("3 ops moved, partitions 1 → 2")
    screen.expect_marked("moved", ["split", "silu", "mul_1"])
    screen.expect_marked("selected", ["silu"])
    expect(screen.panel).to_contain_text("in P1")
    assert screen.viewport() == viewport
    assert notebook.value("widget.rules.ops") == "nvprims"


def test_cancel_and_then_run_shows_the_plot(notebook, show):
    screen = show(HALVES)
    screen.root.get_by_label("Executor").select_option("aten")
    screen.press("Run")
    screen.press("Cancel")
    expect(screen.root.locator(".fx-message").first).to_have_text("Cancelled.")
    screen.press("Run")
    screen.node("silu").click()  # the canvas answers while the worker is busy
    expect(screen.panel).to_contain_text("aten.silu.default")
    plot = screen.root.locator(".fx-results img").first
    expect(plot).to_be_visible(timeout=180_000)
    expect(plot).not_to_have_js_property("naturalWidth", 0)
    expect(screen.summary).to_contain_text(re.compile(r"measured wall time .+ \(aten, CPU"))
    shape = screen.boxes.locator(".fx-shape")
    plain = shape.evaluate("shape => getComputedStyle(shape).fill")
    screen.root.get_by_label("Shade by time").check()
    expect(shape).not_to_have_css("fill", plain)
    assert notebook.value("[row.kind for row in widget.timings.rows]") == ["eager", "fused"]


def test_select_an_op_then_its_line_then_its_partitions_code(show):
    screen = show(GATED)
    screen.node("silu").click()
    expect(screen.panel.locator(".fx-code-line[aria-current]")).to_contain_text("y = F.silu(gate) * up")
    screen.panel.get_by_text("h = F.gelu(x + bias)").click()
    screen.expect_marked("selected", ["add", "gelu"])
    screen.surface.locator(".fx-box-title .fx-title", has_text="P1").click()
    screen.press("Primitives")
    drawer = screen.root.locator(".fx-drawer")
    expect(drawer.locator("svg")).to_contain_text("exp")
    drawer.get_by_role("button", name="nvFuser").click()
    expect(drawer).to_contain_text("fd.ops.exp")


def test_a_backward_op_leads_to_its_forward_op(show):
    screen = show(GATED)
    screen.press("Backward")
    screen.node("silu_backward").click()
    screen.panel.locator(".fx-facts").get_by_role("button", name="silu").click()
    expect(screen.summary).to_contain_text("forward: 12 ops")
    screen.expect_marked("selected", ["silu"])
    expect(screen.root.locator(".fx-graphs .mod-active")).to_have_text("Forward")
    screen.press("Saved")
    expect(screen.panel).to_contain_text("f32[64, 16]")


def test_why_highlights_the_path_and_one_click_applies_the_change(show):
    screen = show("explorer.explore(halves, torch.randn(4, 8), rules=explorer.Rules(ops='nvprims'))")
    screen.node("add").click()
    screen.node("silu").click(modifiers=["Shift"])
    expect(screen.panel).to_contain_text("through split")
    screen.expect_marked("path", ["add", "split", "silu"])
    expect(screen.surface.locator(".fx-edge.fx-path")).to_have_count(2)
    screen.press('Apply: set ops="nvfuser"')
    expect(screen.panel).to_contain_text("are fused together in P0")
    screen.expect_marked("path", [])
    expect(screen.root.locator(".fx-rule-ops .mod-active")).to_have_text("nvFuser today")


def test_the_costliest_cut_leads_to_its_ops(show):
    screen = show(GATED)
    screen.press("Cuts")
    screen.panel.locator(".fx-entry").first.click()
    screen.expect_marked("selected", ["mm", "split"])


def test_replay_steps_from_no_group_to_the_partitions(show):
    screen = show(HALVES)
    screen.press("Replay")
    expect(screen.panel).to_contain_text("Step 0 of")
    screen.root.get_by_label("Next step").click()
    screen.expect_marked("grouped", ["silu", "mul_1"])
    screen.root.get_by_role("slider").press("End")
    expect(screen.panel).to_contain_text("The result is 1 partition")
    expect(screen.surface.locator(".fx-node.fx-grouped")).to_have_count(5)


def test_what_if_edits_the_rules_and_shows_a_slip(show):
    screen = show(HALVES)
    screen.node("silu").click()
    screen.panel.get_by_label("every silu").first.check()
    expect(screen.summary).to_contain_text("eager=")
    screen.press("What if")
    expect(screen.panel.locator("pre")).to_contain_text('eager=["aten.silu"]')
    box = screen.panel.get_by_label("May fuse alone")
    box.fill("silo")
    box.press("Enter")
    expect(screen.root.get_by_role("alert")).to_contain_text("Did you mean 'silu'")
    screen.root.get_by_label("Remove aten.silu").click()
    expect(screen.summary).to_contain_text("1 partition + 0 eager")


def test_expand_search_and_sort_in_a_model(show):
    screen = show(STACK)
    folds = screen.surface.locator(".fx-series > .fx-title")
    folds.click()
    expect(folds).to_contain_text("layers.1–11 ×11")
    screen.surface.locator(".fx-box-title .fx-close").click()
    expect(folds).to_contain_text("layers.0–11 ×12")

    for typed, found in ((" SILU_9 ", "silu_9"), ("layers.1.norm", "native_layer_norm_1"), ("softmax(-1)", "view_")):
        screen.search(typed)
        screen.expect_marked("selected", [found])
        expect(screen.root.locator(".fx-app")).to_have_attribute("aria-busy", "false")
        assert screen.shows(screen.surface.locator(".fx-selected"))
    screen.search("nothing like it")
    expect(screen.root.locator(".fx-count")).to_have_text("no match")

    screen.press("Partitions")
    screen.press("Saves")
    screen.press("Id")
    screen.press("Id")
    expect(screen.panel.locator("tbody tr").last).to_contain_text("P0")


def test_two_widgets_keep_their_own_rules_and_selection(show):
    first, second = show(HALVES, "first"), show(HALVES, "second")
    second.press("nvprims")
    second.node("silu").click()
    first.node("add").click()
    expect(second.boxes).to_have_count(2)
    expect(first.boxes).to_have_count(1)
    expect(first.panel.locator("h3")).to_have_text("add")
    expect(second.panel.locator("h3")).to_have_text("silu")


def test_the_keyboard_moves_selects_and_asks_why(notebook, show):
    screen = show(HALVES)
    cells = notebook.page.locator(".jp-Cell").count()
    screen.surface.focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "Enter"):  # the input, the partition, its first op
        notebook.page.keyboard.press(key)
    expect(screen.panel.locator("h3")).to_have_text("mul")
    viewport = screen.viewport()
    for key in ("ArrowDown", "Shift+Enter", "-", "a"):
        notebook.page.keyboard.press(key)
    expect(screen.panel).to_contain_text("are fused together")
    assert screen.viewport() != viewport
    notebook.page.keyboard.press("/")
    expect(screen.root.get_by_placeholder("Find op")).to_be_focused()
    assert notebook.page.locator(".jp-Cell").count() == cells


def test_markup_in_names_stays_text(show):
    name = "<img src=x onerror=alert(1)>"
    screen = show(
        f"explorer.explore(nn.Sequential(__import__('collections').OrderedDict({{{name!r}: Layer()}})), torch.ones(8))"
    )
    screen.node("silu").click()
    expect(screen.panel).to_contain_text(name)
    screen.press("Partitions")
    expect(screen.panel).to_contain_text(name)
    expect(screen.root.locator(".fx-app img")).to_have_count(0)


def test_save_as_downloads_the_picture(notebook, show):
    screen = show(HALVES)
    with notebook.page.expect_download() as download:
        screen.press("SVG")
    assert download.value.suggested_filename == "halves.svg"
    assert "5 ops → 1 partition" in Path(download.value.path()).read_text(encoding="utf-8")


def test_the_dark_theme_reaches_the_canvas_and_the_kernel(notebook, show):
    screen = show(HALVES)
    title = screen.node("silu").locator(".fx-title")
    expect(title).to_have_css("fill", "rgb(28, 33, 40)")
    notebook.set_theme("JupyterLab Dark")
    try:
        expect(title).to_have_css("fill", "rgb(232, 235, 239)")
        assert notebook.value("widget._results._dark")
    finally:
        notebook.set_theme("JupyterLab Light")


def test_a_recorded_program_steps_from_graph_to_graph(show):
    screen = show("explorer.explore(explorer.record(branching, *branching_inputs()))")
    expect(screen.summary).to_contain_text("2 graph breaks")
    screen.root.locator(".fx-ending").get_by_role("button", name="forward_1").click()
    expect(screen.node("tanh")).to_be_visible()
    screen.root.locator(".fx-marker").first.click()
    expect(screen.panel.locator("[aria-current]")).to_contain_text("if h.sum() > 0:")
    expect(show(HALVES).root.locator(".fx-sequence")).to_be_hidden()
