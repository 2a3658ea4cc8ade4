"""Programs in several graphs: why, the exports, the widget's state and the saved page."""

import json
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from view.programs import branching, branching_inputs, in_pieces, state_of, twice

import explorer
from explorer import ExplorerError
from explorer.cost.saved import saved_tensors
from explorer.explain.outline import program_outline
from explorer.explain.remedy import remedy_for
from explorer.fusers.offered import under_rules
from explorer.partition.fuser import Payoff, Remedy

LINE = branching.__code__.co_firstlineno
BRANCH, PRINT = f"programs.py:{LINE + 2}", f"programs.py:{LINE + 4}"


@pytest.fixture(scope="module")
def plan():
    return explorer.record(branching, *branching_inputs()).partition()


def why(plan, *words, graph=None):
    return plan.why(*words, graph=graph)


def texts_down(svg):
    """The texts of a picture that Graphviz drew, from top to bottom."""
    texts = ElementTree.fromstring(svg).findall(".//{*}text")
    return [text.text for text in sorted(texts, key=lambda text: float(text.get("y")))]


def test_why_names_the_breaks_between_two_ops(plan):
    for words in [("sin", "tanh"), ("tanh", "sin"), ("forward:mul", " Forward_1: aten.add")]:
        answer = why(plan, *words)
        assert not answer.together and answer.rules is None
        assert f"{BRANCH} (`if h.sum() > 0:`)" in answer.text and PRINT not in answer.text
        assert plan.program.breaks[0].reason.split()[0] in answer.text
    assert why(plan, "tanh", "sin").ops == ("tanh", "sin")
    assert re.search(f"2 graph breaks.*{BRANCH}.*{PRINT}", why(plan, "sin", "exp").text)
    assert why(plan, "exp", "cos").text.startswith("In forward_2: ")
    assert why(plan, "backward_1:tanh_backward").graph == "backward_1"


@pytest.mark.parametrize(
    ("word", "graph", "message"),
    [
        ("exp", "backward_2", "nothing in forward_2 needs a gradient"),
        ("exp", "forward2", "Did you mean 'forward_2'"),
        ("forward:exp", None, "no op 'forward:exp' in the forward graph"),
        ("forward_2:exp", "forward", "Leave one of them out"),
        ("qqq", None, "in any graph"),
    ],
)
def test_a_slip_in_naming_a_graph_is_explained(plan, word, graph, message):
    with pytest.raises(ExplorerError, match=message):
        why(plan, word, graph=graph)


def test_a_rule_can_name_the_op_of_one_graph():
    program = explorer.record(twice, torch.ones(4))

    def eager_graphs(word):
        plan = program.partition(explorer.Rules(eager=[word]))
        return [name for name in ("forward", "forward_1") if not plan.why("sin", graph=name).together]

    assert eager_graphs("sin") == ["forward", "forward_1"]
    assert (eager_graphs("forward:sin"), eager_graphs(" Forward_1 : SIN")) == (["forward"], ["forward_1"])
    answer = program.partition(explorer.Rules(eager=["forward_1:sin"])).why("forward_1:sin")
    assert 'eager=["forward_1:sin"]' in answer.text and answer.rules == explorer.Rules()
    with pytest.raises(ExplorerError, match="Did you mean 'forward_1:erf'"):
        eager_graphs("forward:erf")


def test_a_remedy_that_keeps_ops_eager_names_their_graph(plan):
    change = 'set views="trim" and add "mul", "views" to eager'
    remedy = Remedy(
        f"To fuse them, {change}.", under_rules(explorer.Rules(views="trim", eager=["mul", "views"])), change
    )
    found = remedy_for(
        plan.grouping,
        plan.grouping.graphs["forward_1"],
        [],
        SimpleNamespace(find=lambda ops, pays: remedy),
        lambda fuser: Payoff(True, False, "by far"),
    )
    assert found.fuser.rules == explorer.Rules(views="trim", eager=["forward_1:mul", "forward_1:views"])
    assert found.sentence.startswith(
        'To fuse them, set views="trim" and add "forward_1:mul", "forward_1:views" to eager.'
    )


def test_saved_tensors_say_which_graph_keeps_them(plan):
    (tensor,) = saved_tensors(plan.grouping.graphs["forward_1"].graph)
    assert tensor.graph == "forward_1" and " in forward_1: " in str(tensor)


def test_text_svg_and_dot_have_the_breaks_between_the_graphs(plan):
    svg = [text.text or "" for text in ElementTree.fromstring(plan.to_svg()).findall(".//{*}text")]
    dot = texts_down(plan.to_graphviz()._repr_image_svg_xml())
    for lines in (program_outline(plan.grouping), svg, dot):
        found = re.findall(r"^(forward\w*(?=:)|graph break at \S+\d)", "\n".join(lines), re.MULTILINE)
        assert found == ["forward", f"graph break at {BRANCH}", "forward_1", f"graph break at {PRINT}", "forward_2"]
    assert all(r'print("<b>&amp; \\N", end="")' in lines for lines in (svg, dot))
    alone = plan.to_svg(graph="forward_2")
    assert PRINT in alone and f"at {BRANCH}" not in alone


def test_each_graph_has_its_own_frame_and_cards(plan):
    state = state_of(plan)
    assert state.overview()["summary"]["breaks"] == "2 graph breaks"
    state.set_grouping(state.explored.grouping(under_rules(explorer.Rules(single_op=True))))
    for name, p in plan.grouping.graphs.items():
        state.act("graph", name=name)
        overview = json.loads(json.dumps(state.overview()))
        assert overview["summary"]["counts"].startswith(f"{name}: ") and "all 5 graphs" in overview["change"]
        assert bool(overview["saved"]) == (name != "forward_2")
        assert all(state.ask("op", name, name=op.name) for op in p.graph.ops)
    assert state.ask("op", "backward_1", name="tanh_backward")["forward"]["exists"]


def test_one_graph_has_no_map():
    overview = state_of(
        explorer.capture(torch.sin, torch.ones(2, requires_grad=True), backward=True).partition()
    ).overview()
    assert overview["sequence"] is None and "breaks" not in overview["summary"]


def test_a_graph_with_no_ops_is_drawn(tmp_path):
    for fn, args in [(lambda: None, ()), (lambda x: x, (torch.ones(2),))]:
        plan = explorer.capture(fn, *args).partition()
        assert state_of(plan).overview()["picture"]["items"]
        assert "0 ops" in plan.to_svg() and "0 ops" in plan.to_graphviz()._repr_image_svg_xml()
        assert plan.save_html(tmp_path / "empty.html").exists()


def test_equal_graphs_whose_lines_dynamo_drops_are_one_graph_run_again():
    plan = explorer.record(in_pieces(3, "<string>"), torch.ones(4)).partition()
    assert [each.graph.calls for each in plan.grouping.graphs.values()] == [3]
    assert "sin (<unknown>:0)" in plan.why("sin").text


@pytest.mark.slow
def test_thirty_graphs_stack_downwards(tmp_path):
    plan = explorer.record(in_pieces(30), torch.ones(4)).partition()
    assert len(plan.grouping.graphs) == 30
    assert float(ElementTree.fromstring(plan.to_svg()).get("width")) < 1000
    names = re.findall(r"forward\w*(?=:)", " ".join(texts_down(plan.to_graphviz()._repr_image_svg_xml())))
    assert names == list(plan.grouping.graphs)
    assert "29 graph breaks" in why(plan, "forward:sin", "forward_29:sin").text
