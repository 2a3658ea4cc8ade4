"""The Source view: its data, and a saved page of it in a browser."""

import base64
import gzip
import html
import re

import pytest
import torch
from torch import nn

pytest.importorskip("playwright.sync_api", reason="needs Playwright, from the extra [test]")

from view.programs import Stack, branching, branching_inputs, state_of
from view.screen import Screen

import explorer
from explorer.view.data.runs import Runs
from explorer.view.data.source.rows import Rows

MODEL = '''import torch
TOKEN = "above-the-function"
def model(x, w):
    """In-the-docstring."""
    h = (x * 2 + 1).sin()  # </script><b>bold</b>
    gate, up = (h @ w).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up
def other():
    return "below-the-function"
'''


def listings_of(plan):
    """Each listing by its name, with the text, marks and times of each of its rows."""
    data = state_of(plan).ask("source", next(iter(plan.grouping.graphs)))
    for listing in data["text"]["listings"]:
        for row in listing["rows"]:
            id_ = row.get("id", row.get("of"))
            row["text"] = row.get("text") or html.unescape(re.sub("<.*?>", "", row.get("html", ""))).strip()
            row["groups"], row["cuts"] = (data["marks"][0][name].get(id_, []) for name in ("groups", "cuts"))
            row["times"] = [sum(column["times"].get(id_, ())) for column in data["columns"]]
    return {listing["name"]: listing for listing in data["text"]["listings"]}, data["columns"]


def check_totals(plan):
    """Lines and bare layers have all the time, once. A line's layers and calls only spell it out."""
    listings, columns = listings_of(plan)
    rows = [row for listing in listings.values() for row in listing["rows"]]
    own = [row for row in rows if row["kind"] in ("line", "layer") and "line" not in row]
    for at, total in enumerate((plan.predict().eager, plan.predict().fused)):
        no_line = sum(columns[at]["times"].get(Rows.NO_LINE, ()))
        assert sum(row["times"][at] for row in own) + no_line == pytest.approx(total, rel=1e-4)
    return listings


def test_repeated_layers_are_one_listing_and_a_call_has_their_time():
    listings = check_totals(explorer.capture(Stack(3), torch.randn(2, 3, 8), backward=True).partition())
    assert list(listings) == ["Stack.forward", "Layer.forward"]
    assert listings["Layer.forward"]["modules"] == ["layers.0–2 ×3"]
    _, line, _, *parts = listings["Layer.forward"]["rows"]
    assert [(row["text"], row["layer"]) for row in parts if row["kind"] == "layer"] == [
        ("norm", "LayerNorm"),
        ("up", "Linear"),
        ("down", "Linear"),
    ]
    assert [(mark["name"], len(mark["members"])) for mark in parts[2]["groups"]] == [("mm", 3)]
    assert [(cut["size"], cut["to"]) for cut in parts[1]["cuts"]] == [("192 B", ["up"])]
    (call,) = (row for row in listings["Stack.forward"]["rows"] if row["kind"] == "call")
    assert (call["text"], call["times"]) == ("Layer.forward", line["times"])


@pytest.mark.parametrize("see", [explorer.capture, explorer.record])
def test_a_sequential_is_listed_by_its_layers(see):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    (listing,) = check_totals(see(model, torch.randn(2, 4)).partition()).values()
    layers = [(row["text"], row["layer"]) for row in listing["rows"] if row["kind"] == "layer"]
    assert layers == [("0", "Linear"), ("1", "ReLU"), ("2", "Linear")]


def test_a_recorded_program_has_all_its_graphs_and_breaks_in_one_listing():
    (listing,) = check_totals(explorer.record(branching, *branching_inputs()).partition()).values()
    rows = [row for row in listing["rows"] if row["kind"] != "cuts"]
    at = [row["text"] for row in rows].index("if h.sum() > 0:")
    assert [row["kind"] for row in rows[at : at + 3]] == ["line", "break", "line"]
    assert [rows[each]["groups"][0]["graph"] for each in (at, at + 2)] == ["forward", "forward_1"]


def test_a_dry_runs_ops_are_at_the_users_lines_and_not_at_ours():
    def positions(x):
        return x + torch.arange(4, device=x.device)

    with explorer.dry_run("H100"):
        program = explorer.record(positions, torch.ones(4, device="cuda"))
    assert list(check_totals(program.partition())) == ["positions"]


def test_code_that_cannot_be_read_keeps_its_times_and_a_lambda_brings_only_itself():
    unreadable = eval("lambda x: x.sin()")
    plan = explorer.capture(lambda x: unreadable(x).cos(), torch.randn(4)).partition()
    listings = check_totals(plan)
    assert "cannot be read" in listings["<string>"]["note"]
    assert [row["text"][:6] for row in listings["test_source.py"]["rows"] if row["kind"] == "line"] == ["plan ="]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A plan whose file was overwritten after its capture, and its page."""
    path, scope = tmp_path_factory.mktemp("source") / "model.py", {}
    path.write_text(MODEL)
    exec(compile(MODEL, str(path), "exec"), scope)
    plan = explorer.capture(scope["model"], torch.randn(2048, 1024), torch.randn(1024, 1024)).partition()
    path.write_text("written_later = 1\n" * 20)
    return plan, plan.save_html(path.with_name("page.html"))


def test_a_page_holds_only_the_functions_that_ran_and_as_they_ran(saved):
    archive = re.search(r'<script id="archive".*?>(.*?)<', saved[1].read_text())[1]
    text = gzip.decompress(base64.b64decode(archive)).decode()
    assert "(h @ w).chunk(2, -1)" in text and "has changed since" in text
    assert not re.search("the-function|the-docstring|written_later", text)


def test_a_run_is_shared_among_the_lines_and_says_where_it_ran():
    plan = explorer.capture(lambda x: (x.sin() + 1).digamma(), torch.randn(8)).partition()
    state, timings = state_of(plan), plan.benchmark(executor="aten", in_process=True)
    state.set_runs(Runs.of([timings]))
    row, column = timings.fused, state.ask("source", "forward")["columns"][2]
    assert (column["title"], column["provenance"]) == ("This plan", "measured on the CPU")
    measured = sum(each.seconds for each in (*row.partitions, *row.ops))
    assert sum(column["times"][Rows.WHOLE]) == pytest.approx(measured, rel=1e-4)


@pytest.mark.browser
@pytest.mark.usefixtures("no_script_errors")
def test_it_follows_the_toggles_and_shares_the_selection_and_advice_leads_to_it(browser, script_errors, saved):
    from playwright.sync_api import expect

    page = browser.new_page(offline=True)
    page.on("pageerror", lambda error: script_errors.append(error))
    page.goto(saved[1].as_uri())
    screen = Screen(page.locator("main"))
    view = page.get_by_role("region", name="Source")
    current = view.locator("tr[aria-current] .fx-number")
    screen.node("silu").click()
    screen.press("Source")
    expect(current).to_have_text(["7"])
    expect(view).to_contain_text("# </script><b>bold</b>")
    expect(view.locator(".fx-cuts").first).to_have_text("cut8.39 MB to line 6")
    expect(view.locator(".fx-chip")).to_have_text(["P0", "mm", "P1"])
    view.get_by_role("button", name="h = ").click()
    expect(screen.panel).to_contain_text(f"{saved[1].with_name('model.py')}:5")
    view.get_by_role("button", name="gate, up = ").click(modifiers=["Shift"])
    expect(screen.panel).to_contain_text("sin (model.py:5) and mm (model.py:6) are not fused")
    view.get_by_role("button", name="to line 7").first.click()
    expect(screen.panel).to_contain_text("mm (model.py:6) and silu (model.py:7) are not fused")
    screen.press("Graph")
    screen.expect_marked("selected", ["mm", "silu"])

    screen.press("Advice")
    screen.panel.get_by_role("button", name="set_float32_matmul_precision").click()
    expect(view.locator(".fx-pointed .fx-number")).to_have_text("6")
    page.close()
