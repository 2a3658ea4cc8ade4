"""The widget in JupyterLab. One server and one kernel serve all of these tests."""

import contextlib
import inspect
import re
from pathlib import Path

import pytest

pytest.importorskip("playwright.sync_api", reason="needs Playwright, from the extra [test]")

from playwright.sync_api import expect
from view import gate, programs
from view.notebook_driver import Notebook, lab_server
from view.screen import Screen

pytestmark = [pytest.mark.browser, pytest.mark.lengthy, pytest.mark.usefixtures("no_script_errors")]

SETUP = f"{inspect.getsource(programs)}\n{inspect.getsource(gate)}\nhold_at_the_gate()\nimport explorer"
GATED = "explorer.explore(gated, *gated_inputs(), backward=True)"
HALVES = "explorer.explore(halves, torch.randn(64, 64))"
STACK = "explorer.explore(Stack(12), torch.randn(2, 3, 8))"
PAIR = "explorer.capture(pair, *torch.randn(3, 64, 64), gpu='H100')"
TWICE = "explorer.explore(explorer.record(twice, torch.ones(4)))"
OPEN_MODELS = "len(__import__('comm').get_comm_manager().comms)"


@pytest.fixture(scope="module")
def notebook(browser, script_errors, tmp_path_factory):
    with lab_server(tmp_path_factory.mktemp("lab")) as address:
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        notebook = Notebook(page, address)
        notebook.run(SETUP)
        # anywidget loads our script from a blob. JupyterLab's own errors are not ours to test.
        page.on("pageerror", lambda error: "blob:" in (error.stack or "") and script_errors.append(error))
        yield notebook
        page.close()


@pytest.fixture
def show(notebook):
    notebook.clear()
    return lambda call, name="widget": Screen(notebook.run(f"{name} = {call}; {name}"))


@contextlib.contextmanager
def slow_work_held(notebook):
    """Afterwards it waits until the widget has nothing left to do."""
    notebook.run("gate.clear()")
    try:
        yield
    finally:
        notebook.run("gate.set()\nwhile widget._runner._tasks: __import__('time').sleep(0.05)")


def run_here_on_aten(screen):
    screen.root.get_by_label("Executor").select_option("aten")
    screen.root.get_by_label("in this process").check()


def test_the_source_view_shows_a_cell_and_follows_the_rules_and_a_run(show):
    screen = show(HALVES)
    screen.press("Source")
    view = screen.root.get_by_role("region", name="Source")
    expect(view).to_contain_text("return F.silu(gate) * up")
    expect(view.locator(".fx-chip")).to_have_text(["P0", "P0"])
    screen.press("nvprims")
    expect(view.locator(".fx-chip")).to_have_text(["P0", "P1"])
    view.locator(".fx-cuts button").first.click()
    expect(screen.panel).to_contain_text("needs the primitive slice")
    run_here_on_aten(screen)
    screen.press("Run")
    expect(view.locator("thead")).to_contain_text("This plan measured on the CPU")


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


def test_a_small_graph_stays_whole_when_a_toggle_makes_it_taller(show):
    screen = show(HALVES)
    screen.press("nvprims")
    expect(screen.boxes).to_have_count(2)
    assert screen.shows(screen.surface.locator(".fx-picture"))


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

    for typed, found in ((" SILU_9 ", "silu_9"), ("layers.1.up", "addmm_3"), ("softmax(-1)", "addmm_25")):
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


def test_a_long_table_of_partitions_fills_in_and_keeps_its_place_over_a_toggle(show):
    screen = show(STACK.replace("12", "30"))
    rows = screen.panel.locator("tbody tr")
    count = int(re.search(r"(\d+) partitions", screen.summary.inner_text())[1])
    expect(rows).to_have_count(count)
    rows.last.scroll_into_view_if_needed()
    scrolled = screen.panel.evaluate("panel => panel.scrollTop")
    screen.root.get_by_label("Single-op fusion").check()
    expect(screen.summary).to_contain_text("single_op=True")
    assert screen.panel.evaluate("panel => panel.scrollTop") == scrolled > 0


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


def test_a_selected_partition_and_its_code_follow_the_plan_there_and_back(show):
    screen = show(
        "explorer.explore(lambda x: (x.digamma().chunk(2)[0].erfinv() * 2).digamma().sin().cos(), torch.ones(8))"
    )
    drawer = screen.root.locator(".fx-drawer")
    screen.search(" p1 ")
    screen.press("nvFuser")
    expect(drawer).to_contain_text("fd.ops.cos")
    screen.node("sin").click()
    screen.panel.get_by_label("this op").first.check()
    expect(drawer).to_be_hidden()
    screen.panel.get_by_label("this op").first.uncheck()
    expect(drawer).to_contain_text("fd.ops.cos")

    screen = show("explorer.explore(lambda x: torch.cat([x, x]).sin(), torch.ones(8))")
    screen.search("P0")
    screen.press("nvprims")
    expect(screen.panel.locator("h3")).to_have_text("Now eager")
    screen.press("nvFuser today")
    expect(screen.panel.locator("h3")).to_have_text("P0")


def test_a_selected_module_lists_the_partitions_of_the_plan_on_screen(notebook, show):
    screen = show(STACK.replace("8))", "8), rules=explorer.Rules(eager='aten.native_layer_norm', views='eager'))"))
    screen.search("silu_7")
    screen.surface.locator(".fx-box-title .fx-title", has_text="layers.7").click()
    chips = screen.panel.locator(".fx-chip.fx-fused")
    expect(chips).to_have_text(["P7"])
    screen.root.get_by_label("Single-op fusion").check()
    expect(chips).to_have_text(["P14", "P15"])
    chips.first.click()
    expect(screen.panel.locator(".fx-chip", has_text="silu_7")).to_be_visible()


def test_a_selection_stays_on_screen(show):
    screen = show(STACK)
    selected = screen.surface.locator(".fx-selected").first
    app = screen.root.locator(".fx-app")
    screen.search("silu_11")
    screen.expect_marked("selected", ["silu_11"])
    for _ in range(3):
        screen.root.get_by_label("Expand: open").click()
        expect(app).to_have_attribute("aria-busy", "false")
        screen.expect_marked("selected", ["silu_11"])
        assert screen.shows(selected)
    screen.root.get_by_label("Views").select_option("eager")
    expect(screen.summary).to_contain_text('views="eager"')
    expect(app).to_have_attribute("aria-busy", "false")
    assert screen.shows(selected)
    screen.root.get_by_label("Collapse: back").click()
    expect(screen.surface.locator(".fx-series")).to_contain_text("×12")
    screen.surface.locator(".fx-edge.fx-cut").last.dispatch_event("click")
    expect(screen.surface.locator(".fx-op.fx-selected")).to_have_count(2)
    expect(app).to_have_attribute("aria-busy", "false")
    assert screen.shows(selected)


def test_the_cuts_tab_applies_the_change_that_removes_a_cut(show):
    screen = show("explorer.explore(halves, torch.randn(4, 8), rules=explorer.Rules(ops='nvprims'))")
    screen.press("Cuts")
    screen.panel.locator(".fx-entry").first.click()
    screen.press('Apply: set ops="nvfuser"')
    expect(screen.panel).to_contain_text("No tensor passes")


def test_a_widget_that_is_slow_to_start_still_responds(notebook, show):
    notebook.run(
        "from explorer.view.notebook.canvas import Canvas; script = Canvas._esm\n"
        "Canvas._esm = f'await new Promise((go) => setTimeout(go, 2500));{script}'"
    )
    try:
        screen = show(HALVES)
    finally:
        notebook.run("Canvas._esm = script")
    screen.press("nvprims")
    expect(screen.boxes).to_have_count(2)
    screen.node("silu").click()
    expect(screen.panel).to_contain_text("in P1")


def test_settings_are_worked_out_between_cells_and_never_during_one(notebook, show):
    show(HALVES)
    count = "len(widget._state.explored.known())"
    notebook.run(
        f"widget.rules = explorer.Rules(eager='add'); before = {count}; __import__('time').sleep(1); during = {count}"
    )
    assert notebook.value("during - before") == 0
    for _ in range(60):
        notebook.page.wait_for_timeout(1000)
        if notebook.value("sum(bool(g.fuser.rules.eager) for g in widget._state.explored.known())") == 16:
            return
    pytest.fail("the settings were never worked out")


def test_an_interrupt_stops_a_sweep_and_so_does_running_its_cell_again(notebook, show):
    screen = show(HALVES)
    screen.root.get_by_role("tab", name="Size sweep").click()
    screen.press("Sweep sizes")
    expect(screen.root.locator(".fx-results .fx-progress")).to_be_visible()
    notebook.command("notebook:interrupt-kernel")
    expect(screen.root.locator(".fx-message")).to_have_text("Cancelled.")
    screen.press("Sweep sizes")
    expect(screen.root.locator(".fx-progress")).to_be_visible()
    notebook.run("job = widget._runner.shown.job")
    notebook.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex -= 1")
    notebook.command("notebook:run-cell")
    assert notebook.value("type(job._future.exception(30)).__name__") == "Cancelled"


def test_the_last_choice_of_fuser_and_options_wins(notebook, show):
    screen = show(f"explorer.explore({PAIR})")
    fuser, progress = screen.root.locator(".fx-rule-ops .mod-active"), screen.root.locator(".fx-progress")
    with slow_work_held(notebook):
        screen.press("Inductor")
        expect(progress).to_contain_text("Loading Inductor")
        screen.press("nvprims")
        expect(progress).to_be_hidden()
    expect(fuser).to_have_text("nvprims")
    expect(screen.summary).to_contain_text('ops="nvprims"')

    boxes = [screen.root.get_by_label(name) for name in ("Aggressive", "Any saving", "Larger kernels", "No padding")]
    with slow_work_held(notebook):
        screen.press("Inductor")
        for box in boxes:
            box.check()
        boxes[1].uncheck()
    expect(screen.summary).to_contain_text("with aggressive_fusion=True, max_fusion_size=1024, shape_padding=False")
    assert [box.is_checked() for box in boxes] == [True, False, True, True]
    with slow_work_held(notebook):
        boxes[1].check()
        screen.press("Cancel")
    expect(screen.root.locator(".fx-message")).to_have_text("Cancelled.")
    expect(boxes[1]).not_to_be_checked()


def test_a_reason_comes_at_once_and_the_search_for_a_setting_can_be_stopped(notebook, show):
    screen = show(f"explorer.explore({PAIR}.inductor())")
    stopped = screen.panel.get_by_text("The search for a setting was stopped")
    with slow_work_held(notebook):
        screen.node("exp").click()
        screen.node("cos").click(modifiers=["Shift"])
        expect(screen.panel).to_contain_text("share none")
        expect(screen.panel).to_contain_text("Trying aggressive_fusion=True")
        screen.press("Cancel")
        expect(stopped).to_be_visible()
        screen.press("Look again")
        expect(screen.panel.get_by_role("progressbar")).to_be_visible()
        assert notebook.value("widget._search in widget._runner._tasks")
        notebook.command("notebook:interrupt-kernel")
        expect(stopped).to_be_visible()
        screen.press("Look again")
    screen.panel.locator(".fx-apply").click()
    expect(screen.panel).to_contain_text("fused together")
    expect(screen.root.locator(".fx-notice")).to_be_hidden()


def test_the_notice_of_a_busy_kernel_goes_after_an_interrupt_or_a_lost_question(notebook, show):
    screen = show(HALVES)
    notice = screen.root.locator(".fx-notice")
    notebook.run("ask = widget._state.ask; widget._state.ask = lambda *_, **__: __import__('time').sleep(100)")
    screen.press("Replay")
    expect(notice).to_contain_text("busy or gone")
    notebook.command("notebook:interrupt-kernel")
    expect(notice).to_be_hidden()
    notebook.run("widget._state.ask = lambda *_, **__: vars(widget._channel).update(send=lose_one)")
    notebook.run("lose_one = lambda _reply: vars(widget._channel).pop('send')")
    screen.root.get_by_label("Next step").click()
    expect(screen.root.get_by_role("alert")).to_contain_text("did not answer")
    expect(notice).to_be_hidden()
    expect(screen.root.locator(".fx-app")).to_have_attribute("aria-busy", "false")


def test_quick_what_ifs_add_up(show):
    screen = show(HALVES)
    screen.node("silu").click()
    expect(screen.panel.get_by_label("this op")).to_have_count(3)
    screen.panel.get_by_label("this op").evaluate_all("boxes => boxes.forEach((box) => box.click())")
    expect(screen.summary).to_contain_text('eager=["silu"], as_view=["silu"], alone=["silu"]')


def test_saving_a_page_waits_its_turn_and_can_be_cancelled(notebook, show):
    screen = show(HALVES)
    run_here_on_aten(screen)
    with slow_work_held(notebook):
        screen.press("Run")
        expect(screen.root.locator(".fx-progress")).to_be_visible()
        screen.press("HTML")
        assert notebook.value("len(widget._runner._tasks)") == 2
        notebook.command("notebook:interrupt-kernel")
        expect(screen.root.locator(".fx-app")).to_have_attribute("aria-busy", "false")
    with notebook.page.expect_download() as download:
        screen.press("HTML")
    assert download.value.suggested_filename == "halves.html"


def test_a_result_that_ends_after_a_change_shows_under_the_settings_that_ran(notebook, show):
    screen = show(HALVES)
    executor, results = screen.root.get_by_label("Executor"), screen.root.locator(".fx-results")
    run_here_on_aten(screen)
    with slow_work_held(notebook):
        screen.press("Run")
        executor.select_option("inductor")
    expect(screen.summary).to_contain_text("have not been run")
    executor.select_option("aten")
    expect(screen.summary).to_contain_text("(aten, CPU")

    notebook.run("import explorer.measure.experiments as e; sizes, e.default_sizes = e.default_sizes, lambda *_: [8]")
    results.get_by_role("tab", name="Size sweep").click()
    with slow_work_held(notebook):
        screen.press("Sweep sizes")
        screen.press("nvprims")
    notebook.run("e.default_sizes = sizes")
    expect(results).to_contain_text("The last size sweep ran with other settings")
    expect(results.locator("img:visible")).to_have_count(0)
    screen.press("Go back to them")
    expect(screen.summary).to_contain_text('ops="nvfuser"')
    expect(results.locator("img:visible")).to_have_count(1)
    screen.root.get_by_label("fast_math").check()
    expect(results.locator("img:visible")).to_have_count(0)


def test_an_error_goes_when_a_setting_changes(show):
    screen = show(HALVES)
    message = screen.root.locator(".fx-message")
    run_here_on_aten(screen)
    screen.root.get_by_label("cuda_graph").check()
    screen.press("Run")
    expect(message).to_contain_text("cuda_graph")
    screen.root.get_by_label("cuda_graph").uncheck()
    expect(message).to_be_hidden()


def test_this_op_search_and_the_replay_know_their_graph(notebook, show):
    screen = show(TWICE)
    count = screen.root.locator(".fx-count")
    screen.press("Replay")
    screen.root.get_by_label("Next step").click()
    expect(screen.panel).to_contain_text("Step 1 of")
    screen.press("Next graph")
    expect(screen.panel).to_contain_text("Step 0 of")
    screen.press("Previous graph")
    screen.search("erf")
    expect(count).to_have_text("1 of 1, in forward_1")
    screen.expect_marked("selected", ["erf"])
    screen.search("sin")
    expect(count).to_have_text("2 of 2, in forward_1")
    screen.panel.get_by_label("this op").first.check()
    expect(screen.summary).to_contain_text("1 op moved")
    screen.root.get_by_placeholder("Find op").press("Enter")
    expect(count).to_have_text("1 of 2, in forward")
    expect(screen.panel.get_by_label("this op").first).not_to_be_checked()
    screen.surface.press("/")
    notebook.page.keyboard.type("cos")
    expect(screen.root.get_by_placeholder("Find op")).to_have_value("cos")


def test_running_a_cell_again_closes_the_widget_that_it_replaces(notebook, show):
    screen = show(HALVES)
    cell = notebook.cell_count() - 1
    notebook.run("first = widget")
    models = notebook.value(OPEN_MODELS)
    for _ in range(3):
        notebook.run_again(cell)
    expect(screen.boxes).to_have_count(1)
    assert notebook.value(OPEN_MODELS) == models

    notebook.run("first.rules = explorer.Rules(ops='nvprims')")
    again = Screen(notebook.run("first"))  # a variable kept it
    notebook.run_again(cell + 4)
    expect(again.boxes).to_have_count(2)
    again.press("nvFuser today")
    expect(again.boxes).to_have_count(1)

    boxed = Screen(notebook.run("__import__('ipywidgets').VBox([widget])"))
    notebook.run_again(cell)
    boxed.press("nvprims")
    expect(boxed.boxes).to_have_count(2)


@pytest.mark.lengthy
def test_the_saved_picture_follows_the_widget_after_the_page_is_reloaded(notebook, show):
    screen = show(HALVES)
    notebook.command("docmanager:save")
    notebook.reload()
    screen.press("nvprims")
    notebook.page.wait_for_function(
        """() => jupyterapp.shell.currentWidget.content.model.toJSON().cells.at(-1).outputs.some(
            ({ data }) => atob(String(data["text/html"]).match(/base64,([^"]*)/)?.[1] ?? "").includes("P1"))"""
    )


@pytest.mark.parametrize(
    "end", ["restart", pytest.param("shutdown", marks=pytest.mark.slow), pytest.param("death", marks=pytest.mark.slow)]
)
@pytest.mark.lengthy
def test_a_widget_whose_kernel_ended_says_so_and_keeps_its_picture_even_when_reopened(notebook, show, end):
    page = notebook.page
    if not notebook.value("'halves' in dir()"):
        notebook.run(SETUP)
    screen = show(HALVES)
    screen.press("nvprims")
    expect(screen.boxes).to_have_count(2)
    snapshot = page.locator(".fx-snapshot")
    page.wait_for_function("atob(document.querySelector('.fx-snapshot img')?.src.split(',')[1] ?? '').includes('P1')")
    expect(snapshot).to_be_hidden()
    if end == "death":
        notebook.on_kernel("session.kernel.requestExecute({code: 'import os; os._exit(1)'})")
        page.locator(".jp-Dialog .jp-mod-accept").click()
    else:
        notebook.on_kernel("restartKernel()" if end == "restart" else "shutdown()")
    expect(screen.root.locator(".fx-notice")).to_contain_text("kernel has stopped or restarted")
    expect(screen.root.get_by_label("Views")).to_be_disabled()
    icons = "all => all.filter((each) => getComputedStyle(each, '::before').display != 'none').length"
    assert screen.root.locator(".jupyter-widgets-disconnected").evaluate_all(icons) == 0
    expect(screen.boxes).to_have_count(2)
    screen.node("silu").click()
    expect(screen.panel).to_contain_text("This needs the kernel")

    notebook.command("docmanager:save")
    notebook.reload()
    expect(page.get_by_text("model not found")).to_be_attached()
    expect(page.get_by_text("model not found")).to_be_hidden()
    expect(snapshot).to_contain_text("Run the cell to use it")
    expect(snapshot.locator("img")).to_be_visible()
