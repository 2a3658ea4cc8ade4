"""The widget as Python sees it. test_browser.py has what needs a browser."""

import gc
import json
import linecache
import threading
import weakref
from dataclasses import replace

import ipywidgets
import pytest
import torch
from torch.fx.passes.operator_support import OperatorSupportBase
from view.programs import gated, gated_inputs, halves

import explorer
from explorer import ExplorerError, ExplorerWarning, Rules
from explorer.execute.kernel import Executor
from explorer.results.values import Kernel

QUICKLY = {"executor": "aten", "in_process": True}


def descendants(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from descendants(child)


def control(widget, description):
    return next(each for each in descendants(widget) if getattr(each, "description", None) == description)


def ask(widget, question, graph="forward", **details):
    """As the canvas does."""
    replies = []
    widget._canvas.send = replies.append
    widget._canvas._reply(None, {"id": 1, "question": question, "details": {"graph": graph, **details}}, [])
    [reply] = json.loads(json.dumps(replies))
    return reply.get("error") or reply["answer"]


def press(widget, description):
    """Click, and wait until the buttons are back."""
    button, finished = control(widget, description), threading.Event()
    button.observe(lambda change: change.new or finished.set(), "disabled")
    button.click()
    assert finished.wait(300)


@pytest.fixture
def widget():
    return explorer.explore(halves, torch.randn(4, 8))


@pytest.fixture(scope="module")
def training():
    return explorer.capture(gated, *gated_inputs(), backward=True)


def test_controls_and_the_rules_property_follow_each_other(widget):
    control(widget, "Ops").value = "nvprims"
    assert widget.rules == widget.plan.rules == Rules(ops="nvprims")
    assert widget._canvas.overview["summary"]["counts"] == "5 ops → 2 partitions + 1 eager"
    assert "split" in widget._canvas.overview["moved"]
    widget.rules = Rules(views="trim", single_op=True)
    assert [control(widget, name).value for name in ("Ops", "Views", "Single-op fusion")] == ["nvfuser", "trim", True]
    assert widget._canvas.overview["serial"] == 2


def test_bad_rules_change_nothing(widget):
    for bad in ("trim", Rules(eager=["silo"])):
        with pytest.raises(ExplorerError):
            widget.rules = bad
    assert "silu" in ask(widget, "rules", settings={"eager": ["silo"]})
    assert widget.rules == Rules()


def test_a_toggle_keeps_the_what_ifs_and_supported_by():
    class NoSilu(OperatorSupportBase):
        def is_node_supported(self, submodules, node):
            return node.name != "silu"

    rules = Rules(eager=["add"], supported_by=NoSilu())
    widget = explorer.explore(halves, torch.randn(4, 8), rules=rules)
    control(widget, "Views").value = "trim"
    assert widget.rules == replace(rules, views="trim")
    ask(widget, "rules", settings=widget._canvas.overview["settings"] | {"eager": []})
    assert widget.rules == replace(rules, views="trim", eager=())
    ask(widget, "rules", settings=ask(widget, "why", ops=["silu"])["rules"])
    assert widget.rules.supported_by is None


def test_programs_and_plans_open_as_they_are(training):
    plan = training.partition(Rules(views="trim"))
    assert explorer.explore(plan).plan is plan
    assert explorer.explore(training).rules == Rules()
    assert explorer.explore(plan, rules=Rules(ops="nvprims")).rules == Rules(ops="nvprims")
    with pytest.raises(ExplorerError, match="already captured"):
        explorer.explore(plan, torch.randn(2))
    with pytest.raises(ExplorerError, match=r"plans\[0\]"):
        explorer.explore([plan])


def test_each_graph_of_torch_compile_opens_and_runs():
    def branching(x):
        y = (x * 2).sin()
        return (y + 1).cos() if y.sum() > -100 else y

    torch.compile(branching, backend="nvprims_aten")(torch.randn(8))
    widget = explorer.explore(explorer.compiled_plans()[-1])
    assert widget._canvas.overview["partitions"][0]["ops"] == ["add", "cos"]
    assert "y + 1" in str(ask(widget, "op", name="cos")["source"])
    assert widget.run(**QUICKLY).fused.agreement.verdict == "match"


def test_the_output_carries_a_small_picture_for_static_viewers(widget):
    bundle, _ = widget._repr_mimebundle_()
    assert bundle["application/vnd.jupyter.widget-view+json"]["model_id"] == widget.model_id
    assert "5 ops → 1 partition + 0 eager" in bundle["image/svg+xml"]
    assert len(bundle["image/svg+xml"]) < 12_000
    assert bundle["text/plain"] == repr(widget.plan)


def test_closing_the_widget_frees_the_inputs():
    x = torch.randn(4, 8)
    widget, alive = explorer.explore(halves, x), weakref.ref(x)
    widget.close()
    del widget, x
    gc.collect()
    assert alive() is None


def test_an_op_shows_its_line_and_the_ops_of_the_lines_round_it(training):
    widget = explorer.explore(training)
    source, index = ask(widget, "op", name="silu")["source"], ask(widget, "index")
    ops_by_line = {text.strip(): [op[0] for op in index["ops"] if op[3] == place] for _, text, place in source["lines"]}
    assert ops_by_line["y = F.silu(gate) * up"] == ["silu", "mul"]
    assert index["places"][source["place"]][1] == "y = F.silu(gate) * up"


def test_code_made_by_eval_has_a_card_and_is_given_no_other_codes_source(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<string>", (10, None, ["unrelated\n"], "<string>"))
    widget = explorer.explore(eval("lambda x: x.sin()"), torch.randn(2))
    assert ask(widget, "op", name="sin")["source"]["lines"] == [[1, "", 0]]
    assert ask(widget, "index")["places"] == [["<string>:1", ""]]
    with pytest.raises(ExplorerError, match="at <string>:1") as failure:
        explorer.capture(eval("lambda x: x.view(3)"), torch.randn(2))
    assert "unrelated" not in str(failure.value)


def test_a_backward_op_names_its_forward_op(training):
    widget = explorer.explore(training)
    forward = {name: ask(widget, "op", "backward", name=name)["forward"] for name in ("silu_backward", "silu")}
    assert forward["silu_backward"] == {"role": "Gradient of", "name": "silu", "exists": True}
    assert forward["silu"]["role"] == "Recomputes"
    saved = widget._canvas.overview["saved"]["tensors"]
    assert {tensor["name"] for tensor in saved} == {tensor.name for tensor in widget.plan.saved()}


def test_the_last_replay_step_shows_the_partitions(widget):
    assert ask(widget, "replay", count=0)["tags"] == {}
    last = ask(widget, "replay", count=1000)
    assert last["kind"] == "done"
    assert last["tags"] == {op: ["G1"] for op in ["mul", "add", "split", "silu", "mul_1"]}


def test_run_adds_each_setting_to_the_timings(widget):
    assert widget.timings is None
    widget.run(**QUICKLY)
    widget.rules = Rules(ops="nvprims")
    assert "time" not in widget._canvas.overview["summary"]
    timings = widget.run(**QUICKLY)
    assert timings is widget.timings
    assert [row.rules and row.rules["ops"] for row in timings.rows] == [None, "nvfuser", "nvprims"]
    overview = widget._canvas.overview
    assert "measured time" in overview["change"] and "aten, CPU" in overview["summary"]["time"]
    assert all(row["seconds"] > 0 for row in overview["partitions"])
    assert next(each for each in descendants(widget) if isinstance(each, ipywidgets.Image)).value[:4] == b"\x89PNG"
    assert explorer.explore(widget.plan).timings.fused == timings.fused


def test_the_buttons_use_the_options_on_the_screen(widget):
    control(widget, "Executor").value = "aten"
    control(widget, "in this process").value = True
    press(widget, "Rank all plans")
    tabs = widget._results.tabs
    assert tabs.titles[tabs.selected_index] == "Ranking"
    assert {row.executor for row in widget.timings.rows[1:]} == {"aten"} and len(widget.timings.rows) > 2


def test_a_run_that_cannot_start_says_why_inside_the_widget():
    widget = explorer.explore(halves, torch.randn(4, 8, device="meta"))
    control(widget, "Run").click()
    assert "Meta tensors" in widget._runner.message.value
    assert not control(widget, "Run").disabled
    with pytest.raises(ExplorerError, match="Meta tensors"):
        widget.run()


def test_a_fallback_is_marked_with_its_error_and_repro(widget):
    def build(*_args, **_kwargs):
        raise RuntimeError("no <kernel> today")

    with pytest.warns(ExplorerWarning):
        widget.run(executor=Executor("broken", build), in_process=True)
    overview = widget._canvas.overview
    assert "fx-fallback" in overview["picture"]["svg"] and "fell back" in overview["summary"]["warning"]
    assert "no <kernel> today" in ask(widget, "partition", id=0)["error"]
    assert "import" in ask(widget, "code", id=0)["Repro"]["html"]


def test_kernels_and_cuda_source_are_shown_once_a_run_has_them(widget):
    assert "html" not in ask(widget, "code", id=0)["CUDA"]
    timings = widget.run(**QUICKLY)
    kernels = (Kernel("nvfuser_pointwise_f0_c1_r0_g0", 0, 2e-6),)
    partition = replace(timings.fused.partitions[0], kernels=kernels, cuda_source="__global__ void k(Tensor<int> t);")
    widget._record(replace(timings, rows=(timings.eager, replace(timings.fused, partitions=(partition,)))))
    views = ask(widget, "code", id=0)
    assert "pointwise" in views["Kernels"]["html"]
    assert '<span class="fx-kt">void</span>' in views["CUDA"]["html"] and "<int>" not in views["CUDA"]["html"]


@pytest.mark.gpu
def test_a_gpu_run_fills_every_tab_and_shows_cuda():
    widget = explorer.explore(halves, torch.randn(1024, 1024, device="cuda"))
    assert widget.run().fused.executor == "nvfuser"
    views = ask(widget, "code", id=0)
    assert "nvfuser_" in views["Kernels"]["html"] and "__global__" in views["CUDA"]["html"]
    for position, name in enumerate(widget._results.tabs.titles[:3]):
        widget._results.tabs.selected_index = position
        assert widget._results._images[name].value[:4] == b"\x89PNG"
