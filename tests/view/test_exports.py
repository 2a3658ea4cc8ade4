import base64
import gzip
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from reference import hazards
from view.programs import Stack, gated, gated_inputs, halves, state_of

import explorer
from explorer import ExplorerError, Rules
from explorer.cost.calibration import calibration_for
from explorer.view.graph import layout
from explorer.view.graph.layout import run_graphviz

QUICK_HAZARDS = {"awkward_labels", "many_inputs", "no_ops"}  # test_folding.py draws long_chain
NAMES = ["<b>&amp;", 'say "hi"', "a|{b}:c", "back\\l", "größe", "</script>", "digraph", "ends\\", "<x>", "$a_b$"]


def texts_of(svg):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def archive_in(path):
    data = re.search(r'data-format="1">(.*?)</script>', path.read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(data)))


@pytest.fixture(scope="module")
def plan():
    return explorer.capture(gated, *gated_inputs(), backward=True).partition()


@pytest.mark.parametrize(
    "name", [name if name in QUICK_HAZARDS else pytest.param(name, marks=pytest.mark.slow) for name in hazards.CASES]
)
def test_every_hazard_draws(name, capfd):
    fn, args = hazards.CASES[name]("cpu")
    plan = explorer.capture(fn, *args, backward=name in hazards.BACKWARD).partition()
    state = state_of(plan)
    for graph, ops in ((graph, entry["ops"]) for graph, entry in plan.to_dict()["graphs"].items()):
        state.act("graph", name=graph)
        picture = json.loads(json.dumps(state.overview()))["picture"]
        assert {op for item in picture["items"] for op in item["ops"]} == {op["name"] for op in ops}
        assert ElementTree.fromstring(f"<svg>{picture['svg']}</svg>") is not None
    assert "unsupported" in texts_of(plan.to_svg())
    assert texts_of(run_graphviz(plan.to_graphviz().source, "svg"))
    assert "Error" not in capfd.readouterr().err


def test_svg_has_a_legend_a_summary_and_both_graphs(plan):
    texts = texts_of(plan.to_svg())
    assert {"nvprims", "nvFuser only", "unsupported", "view", "partition"} <= set(texts)
    assert "forward: 12 ops → 3 partitions + 3 eager" in texts
    assert any(text.startswith("silu_backward") for text in texts)
    assert not any(text.startswith("silu_backward") for text in texts_of(plan.to_svg(graph=" Forward ")))


def test_svg_stands_alone(plan):
    svg = plan.to_svg()
    assert not re.search(r" id=|var\(|href|<script", svg)
    assert svg == plan.to_svg()


def test_a_graph_that_was_not_captured_is_refused():
    with pytest.raises(ExplorerError, match="backward"):
        explorer.capture(halves, torch.randn(2, 4)).partition().to_svg(graph="backward")


def test_expand_draws_every_op_that_fits():
    plan = explorer.capture(Stack(6), torch.randn(2, 3, 8)).partition()
    assert "silu_5" in plan.to_svg() and "silu_5" in plan.to_graphviz().source
    assert "silu_5" not in plan.to_svg(expand=False)


def test_dot_has_a_cluster_for_each_partition_and_shows_without_the_dot_program(plan, monkeypatch):
    monkeypatch.setenv("PATH", "")
    dot = plan.to_graphviz(graph="forward")
    assert re.findall(r'label="(P\d) · ', dot.source) == ["P0", "P1", "P2"]
    assert "✕ digamma" in texts_of(dot._repr_mimebundle_()["image/svg+xml"])


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_svg_and_dot(name):
    def fn(inputs):
        return inputs[name].sin().cos()

    fn.__name__ = name
    plan = explorer.capture(fn, {name: torch.randn(2)}).partition()
    for svg in (plan.to_svg(), run_graphviz(plan.to_graphviz().source, "svg")):
        texts = texts_of(svg)
        assert any(text.startswith(f"{name} under") for text in texts)
        assert any(text.startswith(f"inputs[{name!r}]") for text in texts)


def test_control_characters_do_not_break_the_xml():
    def fn(x):
        return x.sin()

    fn.__name__ = "bell\a\0"
    assert any("bell\\x07\\x00" in text for text in texts_of(explorer.capture(fn, torch.randn(2)).partition().to_svg()))


def test_a_saved_page_has_every_setting_and_keeps_the_what_ifs(tmp_path):
    program = explorer.capture(halves, torch.randn(2, 4))
    path = program.partition(Rules(views="trim", eager=["silu"])).save_html(f" {tmp_path}/page.html ")
    archive = archive_in(path)
    assert archive["settings"][archive["start"]] == {"ops": "nvfuser", "views": "trim", "single_op": False}
    stored = archive["graphs"]["forward"]
    assert len(stored["plans"]) == 16
    for setting, entry in enumerate(stored["plans"]):
        overview = entry["overview"]
        assert overview["settings"]["eager"] == ["silu"]
        expected = program.partition(Rules(**overview["settings"])).to_dict()["graphs"]["forward"]
        assert [row["ops"] for row in overview["partitions"]] == [each["ops"] for each in expected["partitions"]]
        reasons = [archive["pool"][positions[setting]]["text"] for positions in stored["placements"].values()]
        assert reasons == [op["reason"] for op in expected["ops"]]
    assert not re.search(r"(src|href)=[\"']?http", path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("eager", [[], ["silu"]])
def test_a_small_graphs_page_holds_every_answer_as_python_gives_it(tmp_path, eager):
    program = explorer.capture(gated, *gated_inputs())
    archive = archive_in(program.partition(Rules(eager=eager)).save_html(tmp_path / "page.html"))
    answers = archive["graphs"]["forward"]["answers"]
    assert sum(" " in ops for ops in answers) == 11 * 10 // 2
    assert {"mm", "split"} <= answers.keys()
    for setting in (0, 7, 13):
        plan = program.partition(Rules(**archive["settings"][setting], eager=eager))
        for ops, positions in answers.items():
            if positions[setting] is None:  # the page asks about one op only where it is eager
                assert " " not in ops and plan.why(ops).together
                continue
            stored, asked = archive["pool"][positions[setting]], plan.why(*ops.split())
            remedy = stored["remedy"]
            text = f"{stored['text']} {remedy.get('text', '')}".rstrip()
            assert (text, stored["together"], stored["path"]) == (asked.text, asked.together, [*asked.path])
            can_apply = asked.rules and asked.rules.eager == plan.rules.eager
            assert (Rules(**remedy["rules"]) == asked.rules) if can_apply else "rules" not in remedy


@pytest.mark.slow
def test_the_commands_page_predicts_with_the_calibration_that_the_terminal_used(tmp_path):
    calibration = json.loads(calibration_for("H100").to_json())
    calibration["rates"] = {name: [3 * each for each in rates] for name, rates in calibration["rates"].items()}
    (tmp_path / "card.json").write_text(json.dumps(calibration))
    (tmp_path / "run.py").write_text("import torch\ntorch.nn.Linear(512, 512)(torch.ones(512, 512))")
    command = [sys.executable, "-m", "explorer", "--gpu", "card.json", "-o", "out.html", "run.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    times = re.search(r"\nkernel time +(\S+ \S+) +(\S+ \S+)", printed).groups()
    archive = archive_in(tmp_path / "out.html")
    budget = archive["pool"][next(iter(archive["budgets"][archive["start"]].values()))["budget"]]
    assert budget["headline"].endswith(" → ".join(times))


def test_a_saved_page_has_the_timings_of_every_benchmarked_plan(tmp_path):
    program = explorer.capture(halves, torch.randn(2, 4))
    for rules in (Rules(ops="nvprims"), Rules()):
        program.partition(rules).benchmark(executor="aten", in_process=True)
    archive = archive_in(program.partition().save_html(tmp_path / "page.html"))
    overviews = [entry["overview"] for entry in archive["graphs"]["forward"]["plans"]]
    times = {(overview["digest"], overview["summary"]["time"]) for overview in overviews}
    assert len(times) == len(dict(times)) == 2  # every setting gives the partitions of one of the two
    results = archive["results"]
    assert base64.b64decode(archive["pool"][results[0]["Timings"]]["dark"]).startswith(b"\x89PNG")
    assert ["Per partition" in each for each in results] == ["time" in overview["summary"] for overview in overviews]
    assert len({each["Per partition"] for each in results if "Per partition" in each}) == 2


def test_a_page_that_cannot_be_written_names_the_cause(tmp_path):
    with pytest.raises(ExplorerError, match="No such file"):
        explorer.capture(torch.sin, torch.randn(2)).partition().save_html(tmp_path / "missing" / "page.html")


def test_a_failed_pygraphviz_import_names_the_system_packages(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    layout._placed.cache_clear()
    with pytest.raises(ExplorerError, match=r"apt-get install libglib2\.0-0 libx11-6"):
        plan.to_svg()


def test_importing_the_package_loads_no_drawing_library():
    heavy = {"matplotlib", "ipywidgets", "anywidget", "pygraphviz", "graphviz"}
    code = f"import sys, explorer; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
