"""What the saved page of a large program holds, and what it says of the rest."""

import json
from unittest import mock

import pytest
import torch
from view.programs import Stack, state_of

import explorer
from explorer.view.data.overview import picture_of
from explorer.view.data.runs import Runs
from explorer.view.export import archive, code, limits, page, predictions
from explorer.view.graph.folding import Folding


def as_json(value):
    return json.loads(json.dumps(value))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A program that counts as large, its archive, its page, and how often the slow parts were worked out."""
    program, path = explorer.capture(Stack(7), torch.randn(2, 3, 8)), tmp_path_factory.mktemp("large") / "page.html"
    with (
        mock.patch.multiple(limits, LARGE_PROGRAM=40, ALL_PAIRS=100),
        mock.patch.object(code, "code_views", wraps=code.code_views) as code_views,
        mock.patch.object(predictions, "budget", wraps=predictions.budget) as budget,
    ):
        stored = archive.archive_of(program.explored, program.partition().grouping, Runs(), None, None)
    with mock.patch.object(page, "archive_of", return_value=stored):
        program.partition().save_html(path)
    return program, as_json(stored), path, {"code": code_views.call_count, "budget": budget.call_count}


def test_each_setting_has_the_picture_the_prediction_and_the_cuts_of_the_widget(saved):
    program, stored, _, _ = saved
    pool, graph = stored["pool"], stored["graphs"]["forward"]
    for setting, rules in enumerate(stored["settings"]):
        state = state_of(program.partition(explorer.Rules(**rules)))
        shown, (parts,) = state.shown(), stored["budgets"][setting].values()
        opened = picture_of(shown, Folding.at_level(shown.outline, 1), False)
        assert pool[graph["plans"][setting]["pictures"][1]] == as_json(opened)
        assert pool[parts["budget"]] | {"eager": pool[parts["eagerGroups"]]} == as_json(state.ask("budget", "forward"))
        assert pool[parts["planMemory"]] == as_json(state.ask("memory", "forward")["plan"])
        assert pool[parts["marks"]] == as_json(state.ask("source", "forward")["marks"])
        for ops in (sorted(cut) for cut in opened["cuts"] if cut and cut[0] != cut[1]):
            found = pool[graph["answers"][" ".join(ops)][setting]]
            assert found == state.ask("why", "forward", ops=ops) | {"remedy": found["remedy"]}


def test_apply_leads_to_an_answer(saved):
    _, stored, _, _ = saved
    pool, applied = stored["pool"], []
    for positions in stored["graphs"]["forward"]["answers"].values():
        for rules in filter(None, (pool[at]["remedy"].get("rules") for at in positions if at is not None)):
            setting = next(at for at, main in enumerate(stored["settings"]) if main.items() <= rules.items())
            applied.append(pool[positions[setting]])
    assert applied and all(each["together"] for each in applied)


def test_what_repeats_is_worked_out_once(saved):
    program, stored, _, calls = saved
    graph, plan = stored["graphs"]["forward"], program.partition()
    count = len(plan.grouping.graphs["forward"].partitions)
    assert len(graph["plans"][0]["code"]) == count
    assert calls["code"] == len({plan.inspect(id_).primitives for id_ in range(count)}) < count / 2
    assert calls["budget"] < len(stored["settings"])
    asked = [ops for ops, positions in graph["answers"].items() if positions[1] is not None]
    assert any("silu" in ops.split() for ops in asked) and not any("silu_5" in ops.split() for ops in asked)


@pytest.mark.browser
@pytest.mark.usefixtures("no_script_errors")
def test_it_says_what_it_lacks_and_gives_a_call_that_works(browser, script_errors, saved):
    from playwright.sync_api import expect
    from view.screen import Screen

    program, _, path, _ = saved
    tab = browser.new_page(offline=True)
    tab.on("pageerror", lambda error: script_errors.append(error))
    tab.goto(path.as_uri())
    screen, budget = Screen(tab.locator("main")), tab.locator(".fx-budget-body")

    def called(where):
        return eval(where.locator("pre").inner_text(), {"program": program, "explorer": explorer})

    screen.search("silu_5")
    screen.panel.locator(".fx-heading .fx-chip").click()
    screen.press("Primitives")
    expect(tab.locator(".fx-drawer")).to_contain_text("This is the code of P1, which has the same primitives as P11.")
    expect(tab.locator(".fx-drawer pre")).to_have_text(program.partition().inspect(11).primitives)
    screen.press("Close")

    budget.get_by_label("Card").select_option("T4")
    expect(budget).to_contain_text("This page does not hold the T4's.")
    assert called(budget).gpu == "T4"
    budget.get_by_label("Card").select_option("H100")
    expect(budget.locator(".fx-warning")).to_have_count(0)

    screen.press("trim")
    plan = program.partition(explorer.Rules(views="trim"))
    screen.press("Advice")
    expect(screen.panel).to_contain_text('views="free"). This page holds none for other rules.')
    assert called(screen.panel).headline == plan.advice().headline
    screen.press("Replay")
    expect(screen.panel).to_contain_text("holds the replay only under")
    assert called(screen.panel) == plan.replay()

    screen.search("addmm_11")
    expect(screen.panel).to_contain_text("This page does not say whether a setting fuses it.")
    assert called(screen.panel) == plan.why("addmm_11")
    screen.panel.locator(".fx-chips .fx-chip").last.click()
    expect(screen.panel).to_contain_text("This page holds no answer for the two together.")
    screen.panel.locator(".fx-link").click()
    expect(screen.panel.locator(".fx-pill")).to_have_text("apart")
    expect(screen.panel).to_contain_text(plan.why(*screen.panel.locator(".fx-heading .fx-chip").all_inner_texts()).text)
    assert screen.panel.locator(".fx-heading .fx-chip").first.inner_text() == "addmm_1"
    tab.close()
