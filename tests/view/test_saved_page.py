"""The file that save_html writes, in a browser with the network off."""

import io
import json
import re
from collections import OrderedDict

import pytest
import torch

pytest.importorskip("playwright.sync_api", reason="needs Playwright, from the extra [test]")

from PIL import Image
from playwright.sync_api import expect
from view.programs import Stack, branching, branching_inputs, halves
from view.screen import Screen

import explorer
from explorer.cost.calibration import calibration_for
from explorer.view.export import archive, limits
from explorer.wording import format_bytes, format_seconds

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("no_script_errors")]


@pytest.fixture(scope="module")
def small_page(tmp_path_factory):
    plan = explorer.capture(halves, torch.randn(4, 8, requires_grad=True), backward=True).partition()
    plan.benchmark(executor="aten", in_process=True)
    return plan.save_html(tmp_path_factory.mktemp("pages") / "halves.html")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    plan = explorer.capture(Stack(6), torch.randn(2, 3, 8)).partition()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "ALL_PAIRS", 300)
        return plan, plan.save_html(tmp_path_factory.mktemp("pages") / "stack.html")


@pytest.fixture
def visit(browser, script_errors):
    context = browser.new_context(offline=True)
    page, requests = context.new_page(), []
    page.on("pageerror", lambda error: script_errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def visit(path):
        page.goto(path.as_uri())
        return page.locator("main")

    yield visit
    context.close()
    assert all(url.startswith(("file:", "data:")) for url in requests)


def ask_against(screen, op):
    other = screen.panel.get_by_label("Why not fused with")
    other.fill(op)
    other.press("Enter")


def test_toggles_selection_reasons_and_timings_work(visit, small_page):
    screen = Screen(visit(small_page))
    expect(screen.summary).to_contain_text("(aten, CPU")
    expect(screen.root.get_by_alt_text("Plot: Timings")).not_to_have_js_property("naturalWidth", 0)
    screen.node("split").click()
    screen.press("Per partition")
    screen.press("nvprims")
    expect(screen.root.get_by_alt_text("Plot: Per partition")).to_have_count(0)
    expect(screen.boxes).to_have_count(2)
    expect(screen.summary).to_contain_text("These rules have not been run")
    screen.expect_marked("moved", ["split", "silu", "mul_1"])
    expect(screen.panel).to_contain_text("needs the primitive slice")

    screen.node("add").click()
    screen.node("silu").click(modifiers=["Shift"])
    screen.expect_marked("path", ["add", "split", "silu"])
    screen.press('Apply: set ops="nvfuser"')
    expect(screen.panel).to_contain_text("are fused together")
    screen.press("Backward")
    expect(screen.node("silu_backward")).to_be_visible()
    screen.press("Replay")
    screen.root.get_by_role("slider").press("End")
    expect(screen.panel).to_contain_text("The result is")


def test_it_follows_the_systems_dark_theme(visit, small_page):
    screen = Screen(visit(small_page))
    screen.root.page.emulate_media(color_scheme="dark")
    expect(screen.node("silu").locator(".fx-title")).to_have_css("fill", "rgb(232, 235, 239)")
    screen.root.page.set_viewport_size({"width": 1800, "height": 2000})
    window = Image.open(io.BytesIO(screen.root.page.screenshot())).convert("RGB")
    assert {window.getpixel((x, y)) for x in (0, 1799) for y in (0, 1999)} == {(21, 24, 28)}


def test_a_plot_stays_readable_on_a_phone_and_only_it_scrolls(visit, small_page):
    root = visit(small_page)
    root.page.set_viewport_size({"width": 390, "height": 800})
    plot = root.get_by_alt_text("Plot: Timings")
    expect(root.get_by_text("scroll sideways")).to_be_visible()
    assert plot.bounding_box()["width"] >= 0.8 * int(plot.get_attribute("width"))
    assert root.page.evaluate("document.documentElement.scrollWidth") == 390


def test_an_apply_that_changes_two_rules_marks_what_moved(visit, tmp_path):
    plan = explorer.capture(lambda x: x.t().digamma(), torch.rand(4, 4)).partition(explorer.Rules(views="eager"))
    screen = Screen(visit(plan.save_html(tmp_path / "page.html")))
    screen.node("t").click()
    screen.press('Apply: set single_op=True and views="free"')
    screen.expect_marked("moved", ["t"])
    expect(screen.summary).to_contain_text("1 op moved")


def test_a_pair_with_no_stored_answer_gets_the_call_and_no_verdict(visit, stack):
    plan, path = stack
    screen = Screen(visit(path))
    screen.search("silu_5")
    ask_against(screen, "native_layer_norm_1")
    expect(screen.panel).to_contain_text("This page holds no answer")
    expect(screen.panel.locator(".fx-pill")).to_have_count(0)
    answer = eval(screen.panel.locator("pre").inner_text(), {"program": plan.program, "explorer": explorer})
    assert answer == plan.why("silu_5", "native_layer_norm_1")


def test_every_plus_and_minus_sign_changes_the_picture(visit, stack):
    screen = Screen(visit(stack[1]))
    nodes = screen.surface.locator(".fx-node > .fx-title")
    signs = screen.surface.locator(".fx-glyph:text-is('+'):visible, .fx-close:visible")

    def expanded(times):
        screen.root.get_by_label("Collapse").click()
        for _ in range(times):
            screen.root.get_by_label("Expand").click()
        return nodes.all_text_contents()

    for times in range(3):
        before = expanded(times)
        assert signs.count()
        for index in sorted({0, signs.count() // 2, signs.count() - 1}):
            signs.nth(index).dispatch_event("click")
            expect(nodes).not_to_have_text(before)
            expanded(times)
    expect(screen.surface.locator(".fx-series > .fx-glyph")).to_be_hidden()
    expect(screen.root.get_by_text("opens only in the notebook")).to_be_visible()


def test_the_replay_draws_the_tags_that_python_gave(visit, tmp_path):
    def fn(x):
        var, mean = torch.var_mean(x.sin(), 1, keepdim=True)
        near = var.exp()
        return near, (near.digamma() * mean).cos(), x.cumsum(0).tanh()

    plan = explorer.capture(fn, torch.rand(4, 8)).partition()
    screen, tags = Screen(visit(plan.save_html(tmp_path / "page.html"))), {}
    screen.press("Replay")
    for step in plan.replay():
        screen.root.get_by_label("Next step").click()
        expect(screen.panel).to_contain_text(step.sentence)
        tags |= step.tags
        for op, each in tags.items():
            expect(screen.node(op).last.locator(".fx-tag-group")).to_have_text(" ".join(each))
    assert (tags["var_mean"], tags["tanh"]) == (("G1", "G2"), ("eager",))
    expect(screen.boxes.first).to_be_visible()


def test_a_replay_that_is_not_stored_says_so_and_has_no_steps(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_OPS_WITH_REPLAY", 2)
    plan = explorer.capture(halves, torch.randn(2, 4)).partition()
    screen = Screen(visit(plan.save_html(tmp_path / "page.html")))
    screen.press("Replay")
    expect(screen.panel.locator("pre")).to_contain_text('.replay(graph="forward")')
    expect(screen.panel).not_to_contain_text("Step")
    expect(screen.root.get_by_role("slider")).to_be_hidden()


def test_a_model_opens_and_has_reasons_for_the_layers_that_stay_folded(visit, stack):
    plan, path = stack
    screen = Screen(visit(path))
    screen.surface.locator(".fx-series").click()
    expect(screen.surface.locator(".fx-series")).to_contain_text("layers.1–5 ×5")
    screen.search("silu_3")
    expect(screen.panel).to_contain_text(plan.why("silu_3").text)
    ask_against(screen, "native_layer_norm_3")
    answer = plan.why("native_layer_norm_3", "silu_3")
    expect(screen.panel).to_contain_text(answer.text)
    expect(screen.panel.locator(".fx-chips .fx-chip")).to_have_text(answer.path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('data-format="1"', 'data-format="2"'), "format 2"),
        (lambda text: text.replace('data-format="1">H4sI', 'data-format="1">AAAA'), "is damaged"),
        (lambda text: text[: len(text) // 2], "is damaged"),
    ],
    ids=["newer", "altered", "cut short"],
)
def test_a_damaged_or_newer_file_says_so(visit, small_page, tmp_path, damage, message):
    path = tmp_path / "damaged.html"
    path.write_text(damage(small_page.read_text(encoding="utf-8")), encoding="utf-8")
    expect(visit(path).get_by_role("alert")).to_contain_text(message)


def test_it_survives_windows_line_endings(visit, small_page, tmp_path):
    path = tmp_path / "windows.html"
    path.write_bytes(small_page.read_bytes().replace(b"\n", b"\r\n"))
    expect(Screen(visit(path)).boxes).to_have_count(1)


def test_a_recorded_program_is_walked_graph_by_graph(visit, tmp_path):
    plan = explorer.record(branching, *branching_inputs()).partition()
    screen = Screen(visit(plan.save_html(tmp_path / "branching.html")))
    expect(screen.root.locator(".fx-ending")).to_contain_text("if h.sum() > 0:")
    assert screen.root.locator(".fx-side .fx-tabs").evaluate("tabs => tabs.scrollWidth <= tabs.clientWidth")
    screen.press("2 graph breaks")
    expect(screen.panel.locator("pre")).to_have_text(["if h.sum() > 0:", r'print("<b>&amp; \\N", end="")'])
    screen.press("backward_1")
    screen.node("tanh_backward").click()
    screen.panel.locator(".fx-facts").get_by_role("button", name="tanh").click()
    expect(screen.summary).to_contain_text("forward_1: 2 ops")
    screen.press("Saved")
    expect(screen.panel).to_contain_text("Forward_1 keeps 1 tensor")
    screen.press("Next graph")
    expect(screen.node("exp")).to_be_visible()
    expect(screen.panel).to_contain_text("Ask the graph")
    expect(screen.root.locator(".fx-ending")).to_be_hidden()
    screen.press("nvprims")
    expect(screen.summary).to_contain_text("all 5 graphs")


def test_the_time_budget_names_the_module_of_an_eager_op(visit, tmp_path):
    model = torch.nn.Sequential(OrderedDict(norm=torch.nn.LayerNorm(512), head=torch.nn.Linear(512, 4096)))
    plan = explorer.capture(model, torch.randn(512, 512)).partition()
    screen = Screen(visit(plan.save_html(tmp_path / "modules.html")))
    screen.press("Time budget")
    expect(screen.root.locator(".fx-budget tbody td").first).to_have_text("addmm head")


def test_the_time_budget_leads_to_the_ops_and_sets_measured_beside_predicted(visit, tmp_path):
    plan = explorer.capture(lambda x, w: ((x @ w).relu() + 1).cumsum(0), *torch.randn(2, 512, 512)).partition()
    plan.benchmark(executor="aten", in_process=True)
    screen = Screen(visit(plan.save_html(tmp_path / "budget.html")))
    budget = screen.root.locator(".fx-budget")
    expect(budget.get_by_label("Card")).to_be_hidden()  # a small graph's first screen stays plain
    screen.press("Time budget")
    expect(budget).to_contain_text(f"{plan.predict().label}: {format_seconds(plan.predict().eager)} →")
    expect(budget.locator("th").nth(2)).to_have_text("Measured on the CPU")
    expect(budget.locator("td:nth-child(3)")).to_have_text([re.compile(r"\d [µm]s")] * 3)
    budget.get_by_label("This plan, matmul").click()
    screen.expect_marked("found", ["mm"])
    budget.locator("tbody tr").click()
    screen.expect_marked("selected", ["mm"])
    screen.root.get_by_label("Shade by time").check()
    expect(screen.node("mm")).to_have_class(re.compile("fx-timed"))
    screen.press("Advice")
    expect(screen.panel).to_contain_text("set_float32_matmul_precision")
    budget.get_by_label("Card").select_option("T4")
    expect(budget).to_contain_text("T4 (uncalibrated")
    expect(screen.panel).to_contain_text("torch.float16")


def test_the_bars_show_the_headlines_figures_and_the_page_keeps_its_calibration(visit, tmp_path):
    calibration = json.loads(calibration_for("H100").to_json())
    calibration["rates"] = {name: [3 * each for each in rates] for name, rates in calibration["rates"].items()}
    (card := tmp_path / "card.json").write_text(json.dumps(calibration))
    program = explorer.capture(halves, torch.randn(4096, 1024))
    screen = Screen(visit(program.partition().save_html(tmp_path / "page.html", gpu=card)))
    screen.press("Time budget")
    for ops, button in [("nvprims", "nvprims"), ("nvfuser", "nvFuser today")]:
        screen.press(button)
        found = program.partition(explorer.Rules(ops=ops)).predict(card)
        times = [format_seconds(found.eager), format_seconds(found.fused)]
        expect(screen.root.locator(".fx-budget-head")).to_contain_text(" → ".join(times))
        expect(screen.root.locator(".fx-bars > b")).to_have_text(times)
    assert found.fused > 2 * program.partition().predict().fused


def test_a_toggle_keeps_the_card_or_says_that_it_cannot(visit, small_page, stack):
    for path, words in [(small_page, "predicted for the T4"), (stack[1], "This page has the T4's only for the plan")]:
        screen = Screen(visit(path))
        budget = screen.root.locator(".fx-budget")
        if path == small_page:
            screen.press("Time budget")
        budget.get_by_label("Card").select_option("T4")
        screen.press("nvprims")
        expect(budget.locator(".fx-budget-body:not([inert])")).to_contain_text(words)
        screen.press("nvFuser today")
        expect(budget.locator(".fx-budget-head")).to_contain_text("T4")


def test_the_memory_tab_follows_the_plan_and_the_card_and_leads_to_an_op(visit, tmp_path):
    with torch.device("meta"):
        layer, x = torch.nn.Linear(1024, 1024), torch.empty(2**20, 1024)
    program = explorer.capture(lambda x: (layer(x).sin() + 1).cumsum(1), x, gpu="H100")
    screen = Screen(visit(program.partition().save_html(tmp_path / "memory.html")))
    expect(screen.root.get_by_role("button", name="Memory")).to_be_hidden()  # the first screen stays plain
    screen.press("Time budget")
    screen.press("Memory")
    memory = screen.root.locator(".fx-memory")
    expect(screen.root.locator(".fx-budget-body")).to_be_hidden()
    expect(memory.locator(".fx-capacity")).to_have_count(0)
    memory.get_by_label("Card").select_option("T4")
    expect(memory.locator(".fx-capacity")).to_have_text(["T4, 17.2 GB"] * 2)
    for ops, button in [("nvprims", "nvprims"), ("nvfuser", "nvFuser today")]:
        screen.press(button)
        found = program.partition(explorer.Rules(ops=ops)).predict("T4")
        peaks = [format_bytes(found.eager_peak_bytes), format_bytes(found.peak_bytes)]
        expect(screen.root.locator(".fx-budget-head")).to_contain_text(f"for the T4: {peaks[0]} → {peaks[1]}")
        expect(memory.locator(".fx-chart p span")).to_have_text([f"peak {peak} in forward" for peak in peaks])
    expect(memory).to_contain_text(f"Largest batch that fits {found.eager_largest_batch:,}")
    memory.locator("tbody tr", has_text="activations").click()
    screen.expect_marked("selected", ["addmm"])
    screen.press("Time budget")
    expect(screen.root.locator(".fx-budget-head")).to_contain_text("kernel time predicted for the T4")


def test_a_refusal_of_the_replay_shows_all_of_its_ops(visit, tmp_path):
    def long_way_round(x):
        near = far = x.sin().cos()
        for _ in range(25):
            far = far.digamma()
        return (near + far).exp()

    plan = explorer.capture(long_way_round, torch.rand(4)).partition()
    screen = Screen(visit(plan.save_html(tmp_path / "page.html")))
    screen.press("Replay")
    step = next(number for number, step in enumerate(plan.replay(), 1) if step.kind == "refuse")
    screen.root.get_by_role("slider").fill(str(step))
    expect(screen.panel.locator(".fx-pill")).to_have_text("refuse")
    marked = screen.surface.locator(".fx-node:is(.fx-selected, .fx-path)").all()
    assert len(marked) > 25 and all(map(screen.shows, marked))


def test_ops_outside_dynamos_graphs_are_marked_as_not_compiled_under_every_fuser(visit, tmp_path):
    skipped = torch.compiler.disable(lambda x: x.exp().erf())
    program = explorer.record(lambda x: skipped(x.sin().cos()), torch.ones(8))
    program.inductor()
    screen = Screen(visit(program.partition().save_html(tmp_path / "step.html")))
    screen.root.get_by_role("button", name="uncompiled", exact=True).click()
    for fuser in ("nvprims", "Inductor"):
        screen.press(fuser)
        expect(screen.summary).to_contain_text("uncompiled: 2 ops → not compiled")
        expect(screen.surface.locator(".fx-node.fx-uncompiled")).to_have_count(2)
        screen.node("erf").click()
        expect(screen.panel).to_contain_text("Dynamo leaves the code around it to Python")
