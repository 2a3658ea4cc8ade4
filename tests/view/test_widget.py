"""The widget as Python sees it. test_browser.py has what needs a browser."""

import gc
import json
import linecache
import re
import threading
import weakref
from dataclasses import replace
from html import escape

import ipywidgets
import pytest
import torch
from torch.fx.passes.operator_support import OperatorSupportBase
from view.programs import gated, gated_inputs, halves

import explorer
from explorer import ExplorerError, ExplorerWarning, Rules
from explorer.execute.kernel import Executor
from explorer.results.values import NOISY_NOTE, Stat, TimedKernel
from explorer.view.notebook.controls import in_words_of_controls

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
    widget._channel.send = replies.append
    widget._channel._reply(None, {"id": 1, "question": question, "details": {"graph": graph, **details}}, [])
    [reply] = json.loads(json.dumps(replies))
    return reply.get("error") or reply["answer"]


def press(widget, description):
    """Click, and wait until the buttons are back."""
    button, finished = control(widget, description), threading.Event()
    button.observe(lambda change: change.new or finished.set(), "disabled")
    button.click()
    assert finished.wait(300)


def record(widget, timings):
    """As if a run of the plan on screen had given these."""
    widget._record(widget._state.grouping, timings)


def taking(timings, eager, fused, notes=()):
    """The same run, with these seconds."""
    walls = (Stat(seconds, seconds, seconds, 9) for seconds in (eager, fused))
    rows = (replace(row, wall=wall, baseline=None) for row, wall in zip(timings.rows, walls, strict=True))
    return replace(timings, rows=tuple(rows), notes=notes)


@pytest.fixture
def widget():
    return explorer.explore(halves, torch.randn(4, 8))


@pytest.fixture(scope="module")
def training():
    return explorer.capture(gated, *gated_inputs(), backward=True)


def test_controls_and_the_rules_property_follow_each_other(widget):
    control(widget, "Fuser").value = "nvprims"
    assert widget.rules == widget.plan.rules == Rules(ops="nvprims")
    assert widget._channel.overview["summary"]["counts"] == "5 ops → 2 partitions + 1 eager"
    assert "split" in widget._channel.overview["moved"]
    widget.rules = Rules(views="trim", single_op=True)
    assert [control(widget, name).value for name in ("Fuser", "Views", "Single-op fusion")] == ["nvfuser", "trim", True]
    assert widget._channel.overview["serial"] == 2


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
    ask(widget, "rules", settings=widget._channel.overview["settings"] | {"eager": []})
    assert widget.rules == replace(rules, views="trim", eager=())
    ask(widget, "rules", settings=ask(widget, "remedy", ops=["silu"])["rules"])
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
    assert widget._channel.overview["partitions"][0]["ops"] == ["add", "cos"]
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
    saved = widget._channel.overview["saved"]["tensors"]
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
    assert "time" not in widget._channel.overview["summary"]
    timings = widget.run(**QUICKLY)
    assert timings is widget.timings
    assert [row.rules and row.rules["ops"] for row in timings.rows] == [None, "nvfuser", "nvprims"]
    overview = widget._channel.overview
    assert "measured speed-up" in overview["change"] and "aten, CPU" in overview["summary"]["time"]
    assert all(row["seconds"] > 0 for row in overview["partitions"])
    assert next(each for each in descendants(widget) if isinstance(each, ipywidgets.Image)).value[:4] == b"\x89PNG"
    assert explorer.explore(widget.plan).timings.fused == timings.fused


def partition_tab(widget):
    widget._results.open("Per partition")
    return widget._results._texts["Per partition"].value


def test_per_partition_shows_the_setting_on_screen(widget):
    widget.run(**QUICKLY)
    widget.rules = Rules(ops="nvprims")
    assert partition_tab(widget).startswith("Press Run")
    widget.run(**QUICKLY)
    assert "P1" in partition_tab(widget)
    widget.rules = Rules()
    assert "P0" in partition_tab(widget) and "P1" not in partition_tab(widget)


def test_a_time_belongs_to_the_partitions_that_ran_whatever_rules_gave_them(widget):
    widget.run(**QUICKLY)
    time = widget._channel.overview["summary"]["time"]
    widget.rules = Rules(single_op=True)
    assert widget._channel.overview["summary"]["time"] == time
    assert widget._channel.overview["change"] == "Since the last change: no op moved"


def test_times_of_other_executors_options_and_widgets_are_not_compared(widget):
    def overview():
        return widget._channel.overview

    other = explorer.explore(widget.plan.program, rules=Rules(ops="nvprims"))
    other.run(**QUICKLY)
    widget.run(**QUICKLY)
    widget.rules = other.rules
    assert "measured" not in overview()["change"] and "time" not in overview()["summary"]
    assert explorer.explore(widget.plan.program).timings is None
    widget.run(**QUICKLY, fast_math=True)
    assert "measured" not in overview()["change"] and "(aten, fast_math, CPU" in overview()["summary"]["time"]
    widget.rules = Rules()
    assert "time" not in overview()["summary"]
    control(widget, "fast_math").value = False
    assert "(aten, CPU" in overview()["summary"]["time"]
    control(widget, "Executor").value = "inductor"
    assert "time" not in overview()["summary"] and not overview()["measured"]


def test_a_run_after_the_thread_count_changed_starts_new_timings_and_they_can_be_cleared(widget):
    threads = torch.get_num_threads()
    widget.run(**QUICKLY)
    widget.rules = Rules(ops="nvprims")
    torch.set_num_threads(threads + 1)
    try:
        assert len(widget.run(**QUICKLY).rows) == 2
    finally:
        torch.set_num_threads(threads)
    assert "new set of timings" in widget._runner.message.value
    control(widget, "Clear timings").click()
    assert widget.timings is None and not widget._channel.overview["hasTimings"]
    assert partition_tab(widget).startswith("Press Run")


def test_a_sweeps_error_shows_once_beside_its_button_and_names_the_controls():
    lock = threading.Lock()
    widget = explorer.explore(lambda x: x.sin() if lock else x, torch.ones(4))
    press(widget, "Sweep sizes")
    message = widget._runner.message
    assert "Tick &quot;in this process&quot;" in message.value and "=True" not in message.value
    assert list(descendants(widget)).count(message) == list(descendants(widget._results.tabs)).count(message) == 1


def test_a_sweep_that_cannot_resize_the_inputs_gives_the_call_to_make():
    widget = explorer.explore(lambda x: x.view(2, 2).sin(), torch.ones(4))
    control(widget, "in this process").value = True
    press(widget, "Sweep sizes")
    assert re.search(r"leading dimension.*widget\.plan in a cell.*plan\.sweep\(lambda", widget._runner.message.value)


@pytest.mark.parametrize(("name", "value"), [("cuda_graph", True), ("Executor", "nvfuser")])
def test_an_option_that_cannot_run_here_is_named_as_its_control(widget, name, value):
    control(widget, "in this process").value = True
    control(widget, "Executor").value = "aten"
    control(widget, name).value = value
    press(widget, "Run")
    message = widget._runner.message.value
    assert name.lower() in message.lower() and not re.search(r"executor=|=True", message)


def test_the_rules_to_copy_need_only_import_explorer(widget):
    widget.rules = Rules(views="trim", eager=["aten.silu"])
    assert eval(widget._channel.overview["expression"], {"explorer": explorer}) == widget.rules


def test_a_kind_is_suggested_only_if_it_is_close(widget):
    program = explorer.capture(lambda x: x.sum().tanh(), torch.ones(2))
    for word, hint in [("aten.gelu", "It has sum"), ("aten.tan", "mean 'aten.tanh'"), ("tahn", "mean 'tanh'")]:
        with pytest.raises(ExplorerError, match=hint):
            program.partition(Rules(eager=[word]))


def test_the_svg_and_dot_downloads_hold_the_same_graphs(training):
    widget = explorer.explore(training)
    for format in ("svg", "dot"):
        text = ask(widget, "download", format=format)
        assert "forward: 12 ops" in text and "silu_backward" in text


def test_after_working_ahead_a_toggle_works_nothing_out(widget, monkeypatch):
    list(widget._state.ahead())
    for name in ("picture_of", "plan_part", "Change", "ShownGraph"):
        monkeypatch.delattr(f"explorer.view.data.state.{name}")
    widget.rules = Rules(ops="nvprims")
    assert "3 ops moved" in widget._channel.overview["change"]


def test_the_buttons_use_the_options_on_the_screen(widget):
    control(widget, "Executor").value = "aten"
    control(widget, "in this process").value = True
    press(widget, "Rank all plans")
    tabs = widget._results.tabs
    assert tabs.titles[tabs.selected_index] == "Ranking"
    assert {row.executor for row in widget.timings.rows[1:]} == {"aten"} and len(widget.timings.rows) > 2
    assert "P0" in partition_tab(widget) and "P1" not in partition_tab(widget)
    widget.rules = Rules(ops="nvprims")
    overview = widget._channel.overview
    after = re.search(r"measured time .* → (\S+ \S+)", overview["change"])[1]
    assert f"→ {after} (aten" in overview["summary"]["time"] and "P1" in partition_tab(widget)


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

    with pytest.warns(ExplorerWarning) as warned:
        widget.run(executor=Executor("broken", build), in_process=True)
    assert "Click the partition" in in_words_of_controls(str(warned[0].message))
    overview = widget._channel.overview
    assert "fx-fallback" in overview["picture"]["svg"] and "fell back" in overview["summary"]["warning"]
    assert "no <kernel> today" in ask(widget, "partition", id=0)["error"]
    assert "import" in ask(widget, "code", id=0)["Repro"]["html"]


def test_a_doubt_stays_with_its_own_run_and_goes_with_it(widget):
    first = taking(widget.run(**QUICKLY), 2e-3, 1e-3)
    record(widget, replace(first, notes=(NOISY_NOTE,)))
    assert widget._channel.overview["summary"]["warning"] == "⚠ unreliable times"
    widget.rules = Rules(ops="nvprims")
    widget.run(**QUICKLY)
    record(widget, taking(widget.plan.timings, 2e-3, 1e-3))
    assert widget._channel.overview["summary"]["warning"] == "" and widget.timings.notes == (NOISY_NOTE,)
    assert widget._channel.overview["change"].endswith("(unreliable)")
    widget.rules = Rules()
    record(widget, first)
    assert widget._channel.overview["summary"]["warning"] == "" and widget.timings.notes == ()
    assert "UNRELIABLE" not in widget._results._texts["Timings"].value


def test_a_doubt_goes_with_the_noisy_row_though_the_rest_of_its_run_stays(widget):
    clean = taking(widget.run(**QUICKLY), 2e-3, 1e-3)
    noisy = replace(clean.fused, wall=Stat(1e-3, 1e-4, 9e-3, 9))
    peer = replace(clean.fused, label="torch.compile", kind="torch.compile", grouping=None, options=None)
    record(widget, replace(clean, rows=(clean.eager, noisy, peer), notes=(NOISY_NOTE,)))
    record(widget, clean)
    assert len(widget.timings.rows) == 3 and widget.timings.notes == ()


def test_two_runs_are_compared_by_their_speed_ups(widget):
    record(widget, taking(widget.run(**QUICKLY), 8e-3, 2e-3))
    widget.rules = Rules(ops="nvprims")
    widget.run(**QUICKLY)
    record(widget, taking(widget.plan.timings, 2e-3, 1e-3))
    assert widget._channel.overview["change"].endswith("measured speed-up 4.00× → 2.00×")


def test_a_call_of_run_shows_its_options_in_the_controls_and_the_next_call_does_not_inherit_them(widget):
    widget.run(executor=" ATEN", in_process=True, fast_math=True)
    assert (control(widget, "Executor").value, control(widget, "fast_math").value) == ("aten", True)
    assert control(explorer.explore(widget.plan), "fast_math").value
    assert not widget.run(**QUICKLY).fused.options["fast_math"] and not control(widget, "fast_math").value


def test_the_budget_has_one_row_for_the_checks_of_values_and_adds_up_to_the_prediction():
    def loss(table, ids):
        return torch.nn.functional.cross_entropy(torch.nn.functional.embedding(ids, table).sin(), ids)

    widget = explorer.explore(loss, torch.randn(8, 8), torch.arange(8), gpu="H100")
    budget, predicted = ask(widget, "budget"), widget.plan.predict()
    [row] = [row for row in budget["plan"] if row["name"] == "check of values"]
    assert row["ops"] == ["embedding", "nll_loss_forward"] and row["holds"].startswith("4 kernels")
    totals = [sum(row["predicted"] for row in budget[side]) for side in ("eager", "plan")]
    assert totals == pytest.approx([predicted.eager, predicted.fused], rel=1e-12)


def test_an_interrupted_question_gets_a_reply_and_an_interrupted_toggle_goes_back(widget, monkeypatch):
    def interrupted(*_args, **_kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(widget._state, "ask", interrupted)
    assert "interrupted" in ask(widget, "why", ops=["silu"])
    monkeypatch.setattr("explorer.view.data.state.plan_part", interrupted)
    control(widget, "Fuser").value = "nvprims"
    assert (
        control(widget, "Fuser").value == widget.rules.ops == widget._channel.overview["settings"]["ops"] == "nvfuser"
    )


def test_a_widget_that_is_collected_at_exit_asks_ipython_nothing(widget, monkeypatch):
    asked = []
    monkeypatch.setattr("explorer.view.notebook.kernel.get_ipython", lambda: asked.append("the shell"))
    widget.__del__()
    assert not asked


def test_closing_the_widget_closes_every_model_that_it_opened():
    opened = []
    ipywidgets.Widget.on_widget_constructed(opened.append)
    try:
        widget = explorer.explore(halves, torch.randn(4, 8))
    finally:
        ipywidgets.Widget.on_widget_constructed(None)
    widget.close()
    assert len(opened) > 100 and [each for each in opened if each.comm] == []


def test_kernels_and_cuda_source_are_shown_once_a_run_has_them(widget):
    assert "html" not in ask(widget, "code", id=0)["CUDA"]
    timings = widget.run(**QUICKLY)
    kernels = (TimedKernel("nvfuser_pointwise_f0_c1_r0_g0", 0, 2e-6),)
    partition = replace(timings.fused.partitions[0], kernels=kernels, cuda_source="__global__ void k(Tensor<int> t);")
    record(widget, replace(timings, rows=(timings.eager, replace(timings.fused, partitions=(partition,)))))
    views = ask(widget, "code", id=0)
    assert "pointwise" in views["Kernels"]["html"]
    assert '<span class="fx-kt">void</span>' in views["CUDA"]["html"] and "<int>" not in views["CUDA"]["html"]


def plot_in(widget, name):
    widget._results.open(name)
    assert widget._results._images[name].value[:4] == b"\x89PNG"
    return widget._results._results[name].plot(dark=False)


@pytest.mark.gpu
def test_run_on_nvfuser_times_the_picture_and_shows_each_partitions_cuda():
    inputs = torch.randn(512, 64, requires_grad=True), torch.randn(64, 128), torch.randn(64)
    widget = explorer.explore(
        gated, *(t.detach().cuda().requires_grad_(t.requires_grad) for t in inputs), backward=True
    )
    press(widget, "Run")
    assert widget.timings, widget._runner.message.value
    row = widget.timings.fused
    assert (row.executor, row.agreement.verdict, row.fallbacks) == ("nvfuser", "match", ())
    overview = widget._channel.overview
    assert f"(nvfuser, {torch.cuda.get_device_name()})" in overview["summary"]["time"]
    assert "kernel time" in overview["measured"] and all(each["seconds"] > 0 for each in overview["partitions"])
    assert {partition.graph for partition in row.partitions} == {"forward", "backward"}
    for partition in row.partitions:
        views = ask(widget, "code", partition.graph, id=partition.id)
        assert (
            "__global__" in views["CUDA"]["html"] and views["CUDA"]["file"] == f"{partition.graph}_p{partition.id}.cu"
        )
        assert partition.kernels and all(escape(k.name) in views["Kernels"]["html"] for k in partition.kernels)


@pytest.mark.gpu
def test_the_cuda_source_and_the_kernel_timeline_follow_the_settings_that_ran():
    widget = explorer.explore(halves, torch.randn(1024, 1024, device="cuda"))
    widget.run()
    fused = ask(widget, "code", id=0)["CUDA"]["html"]
    widget.rules = Rules(ops="nvprims")
    assert "html" not in ask(widget, "code", id=0)["CUDA"]
    timings = widget.run()
    assert ask(widget, "code", id=0)["CUDA"]["html"] != fused and "P1" in partition_tab(widget)
    widget.rules = Rules()
    assert ask(widget, "code", id=0)["CUDA"]["html"] == fused
    (axes,) = plot_in(widget, "Kernel timeline").axes
    assert [len(bars.get_paths()) for bars in axes.collections] == [row.kernel_count for row in timings.rows]
    assert timings.eager.kernel_count > timings[2].kernel_count > timings[1].kernel_count
    assert all(kernel.scheduler for kernel in timings[1].timeline)
    assert len(plot_in(widget, "Timings").axes) == 2  # wall time and kernel time
