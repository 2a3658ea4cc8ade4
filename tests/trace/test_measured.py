"""Recorded kernels on a plan's groups and lines."""

import copy
import json
import pickle
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from measure import samples
from torch import nn
from trace_files import RECORDED, cuda_only, launches, loaded, recorded, without_shapes

import explorer
from explorer.cost.pricing import Pricing
from explorer.measure.peer_kernels import with_kernel_times
from explorer.results.values import Row, Stat, TimedKernel
from explorer.trace.expected import expected_of
from explorer.trace.names import short_name
from explorer.view.data.source.rows import Rows

EAGER = recorded("eager")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(512), nn.Linear(512, 2048), nn.Linear(2048, 512)

    def forward(self, x):
        h = self.up(self.norm(x))
        h = F.silu(h) * h.sigmoid() + 1
        return x + F.dropout(self.down(h), 0.1)


def captured(layers=3, batch=8, backward=True, gpu="H100"):
    with explorer.dry_run(gpu), torch.autocast("cuda", torch.bfloat16):
        with torch.device("cuda"):
            model, x = nn.Sequential(*(Block() for _ in range(layers))), torch.empty(batch, 512, 512)
        return explorer.capture(model, x, backward=backward)


@pytest.fixture(scope="module")
def model():
    return captured()


def recorded_step():
    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            loss = net(x.cuda()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with explorer.dry_run("H100"):
        net = nn.Sequential(*(Block() for _ in range(3))).cuda()
        optimizer, batch = torch.optim.AdamW(net.parameters()), torch.empty(8, 512, 512)
        step(batch)
        return explorer.record(step, batch)


@pytest.fixture(scope="module")
def inductor(model):
    return model.inductor()


@pytest.fixture(scope="module")
def eager():
    return explorer.load_trace(RECORDED / "eager.json.gz")


def seconds_of(data, *words, steps=3):
    return sum(event["dur"] for event in launches(data) if any(word in event["name"] for word in words)) / steps / 1e6


def line_with(measured, text):
    [line] = [line for line in measured.lines if line.origin and text in line.origin.text()]
    return line


def test_each_product_gets_the_time_of_its_own_kernels(model, eager):
    measured = model.partition().measured(eager)
    ops = [event for event in EAGER["traceEvents"] if event["name"] in ("aten::addmm", "aten::mm")]
    kernels = [(event["args"]["External id"], event["dur"]) for event in launches(EAGER)]
    lengths = [sum(us for id_, us in kernels if id_ == op["args"]["External id"]) for op in sorted(ops, key=_start)]
    true = torch.tensor(lengths, dtype=torch.float64).view(3, -1).mean(0) / 1e6
    products = [group.seconds for group in measured.groups if group.kind == "matmul"]
    assert products == pytest.approx(true.tolist(), rel=1e-3)
    assert sum(line.seconds for line in measured.lines) == pytest.approx(measured.matched * eager.kernel)
    assert sum(group.seconds or 0 for group in measured.groups) == pytest.approx(measured.matched * eager.kernel)


def _placed(program, trace):
    return program.partition().measured(trace).matched * trace.kernel


def _start(event):
    return event["ts"]


def test_eagers_time_is_never_called_the_plans(model, eager):
    plan = model.partition()
    measured = plan.measured(eager)
    assert {measured.ran, *(group.ran for group in measured.groups)} == {"eager"}
    assert "eager, measured on the H100" in str(measured)
    assert sum(line.predicted for line in measured.lines) == pytest.approx(plan.predict().eager, rel=0.01)
    assert [group.ops for group in measured.groups] == [group.ops for group in plan.groups()]
    assert json.loads(json.dumps(measured.to_dict())) == measured.to_dict()


@pytest.mark.parametrize("change", [without_shapes, cuda_only])
def test_less_of_a_trace_gives_the_same_lines(change, model, eager, tmp_path):
    full, less = (model.partition().measured(trace) for trace in (eager, loaded(change(EAGER), tmp_path)))
    assert less.matched == pytest.approx(full.matched, abs=0.02)
    assert "no shapes" in str(less)
    times = [{line.source: line.seconds for line in each.lines} for each in (less, full)]
    assert times[0] == pytest.approx(times[1], rel=0.05)


def test_what_a_models_plan_lacks_is_left_over_by_name(model, eager):
    measured = model.partition().measured(eager)
    assert measured.left_over[0].name == "Optimizer.step#AdamW.step"
    assert measured.left_over[0].seconds == pytest.approx(seconds_of(EAGER, "multi_tensor_apply"))
    assert sum(each.seconds for each in measured.left_over) == pytest.approx((1 - measured.matched) * eager.kernel)
    assert line_with(measured, "self.up").backward > 0


def test_one_layers_forward_is_found_in_a_training_step(eager):
    measured = captured(layers=1, backward=False).partition().measured(eager)
    assert "makes 3 calls of the program" in str(measured)
    assert line_with(measured, "self.up").seconds == pytest.approx(line_with(measured, "self.up").forward)
    assert all(group.seconds for group in measured.groups)
    assert len(measured.notes) == 2


def test_communication_on_another_stream_is_left_over(model, eager, tmp_path):
    exchanges = [
        event | {"name": "ncclDevKernel_AllReduce_Sum_f32_RING_LL", "tid": 20, "dur": 500, "args": {"device": 0}}
        for event in launches(EAGER)
        if "layer_norm_grad" in event["name"]
    ]
    calls = [
        event | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "args": {"correlation": -at}}
        for at, event in enumerate(exchanges, 1)
    ]
    exchanges = [event | {"args": {"device": 0, "correlation": -at}} for at, event in enumerate(exchanges, 1)]
    data = cuda_only(EAGER | {"traceEvents": [*EAGER["traceEvents"], *exchanges, *calls]})
    measured = model.partition().measured(loaded(data, tmp_path))
    assert measured.left_over[0].name == "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
    assert measured.matched * measured.kernel == pytest.approx(_placed(model, eager), rel=0.02)


def test_a_slow_kernel_is_flagged_at_its_line(model, eager, tmp_path):
    data = copy.deepcopy(EAGER)
    for event in launches(data):
        if "sigmoid_kernel_cuda" in event["name"]:
            event["dur"] *= 20
    for trace in (loaded(data, tmp_path), loaded(cuda_only(data), tmp_path)):
        measured = model.partition().measured(trace)
        worst = measured.slow[0]
        assert (worst.name, worst.calls, worst.source) == ("aten.sigmoid", 3, line_with(measured, "silu").source)
        assert worst.allowed == pytest.approx(3 * 2 * (8 * 512 * 2048 * 2) / 3350e9)
    assert "aten.sigmoid" not in [each.name for each in model.partition().measured(eager).slow]


def test_another_card_is_named_and_slowness_goes_by_the_traces(model, eager, tmp_path):
    plan = model.partition()
    other = plan.measured(eager, gpu="T4")
    assert "measured on the H100, and the prediction is for another card, the T4" in str(other)
    assert other.slow == plan.measured(eager).slow
    unknown = plan.measured(loaded(EAGER | {"deviceProperties": [{"id": 0, "name": "New Card"}]}, tmp_path))
    assert (unknown.slow, unknown.gpu) == ([], "New Card")


@pytest.mark.parametrize("change", [dict, without_shapes, cuda_only])
def test_a_trace_of_another_program_is_refused(change, model, tmp_path):
    with pytest.raises(explorer.ExplorerError, match=r"trace\.json is not a trace of Sequential"):
        model.partition().measured(loaded(change(recorded("gpt")), tmp_path))


def test_a_trace_at_other_sizes_is_refused(eager, tmp_path):
    plan = captured(layers=3, batch=64, backward=False).partition()
    with pytest.raises(explorer.ExplorerError, match=r"other sizes.*\b(8|4096), .* in the trace.*\b(64|32768), "):
        plan.measured(eager)
    with pytest.raises(explorer.ExplorerError, match="not a trace of"):
        plan.measured(loaded(without_shapes(EAGER), tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("layers", [2, 6])
def test_a_trace_of_another_depth_is_refused(layers, eager):
    with pytest.raises(explorer.ExplorerError, match="not a trace of"):
        captured(layers).partition().measured(eager)


def test_a_compiled_trace_does_not_go_on_our_plan(model):
    with pytest.raises(explorer.ExplorerError, match=r"program\.inductor\(\)"):
        model.partition().measured(RECORDED / "compiled.json.gz")


@pytest.mark.parametrize(("name", "change"), [("compiled", dict), ("compiled", cuda_only), ("cuda_graphs", dict)])
def test_a_compiled_trace_goes_on_inductors_kernels(name, change, inductor, tmp_path):
    data = recorded(name)
    measured = inductor.measured(loaded(change(data), tmp_path))
    own = [group for group in measured.groups if group.seconds]
    assert sum(group.seconds for group in own if group.kind == "fused") >= 0.99 * seconds_of(data, "triton_")
    for group in own:
        has_silu = any(op.startswith("silu") for op in group.ops)
        assert has_silu <= any("silu" in kernel for kernel in group.kernels)
        assert (group.kind == "matmul") == any(kernel.startswith("nvjet") for kernel in group.kernels)


@pytest.mark.slow
def test_an_optimizer_that_the_script_did_not_compile_has_eagers_times(eager):
    program, data = recorded_step(), recorded("compiled")
    ours = program.partition(explorer.Rules(ops="nvprims")).measured(eager)
    assert ours.matched > 0.999
    assert sum(group.seconds or 0 for group in ours.groups) == pytest.approx(eager.kernel, rel=0.01)
    measured = program.inductor().measured(RECORDED / "compiled.json.gz")
    updates = sum(group.seconds or 0 for group in measured.groups if group.ran == "eager")
    assert updates == pytest.approx(seconds_of(data, "multi_tensor_apply"))
    assert (measured.ran, measured.matched > 0.95) == ("torch.compile", True)
    assert "did not compile forward_1" in str(measured)
    assert program.partition(explorer.Rules(ops="nvprims")).predict().fused > 0


def test_traces_are_kept_for_every_plan_that_they_fit(model, inductor, eager):
    model.partition().measured(eager)
    inductor.measured(RECORDED / "compiled.json.gz")
    other = model.partition(explorer.Rules(ops="nvprims"))
    assert [each.ran for each in model.explored.measurements_of(inductor.grouping)] == ["torch.compile", "eager"]
    assert [each.trace for each in model.explored.measurements_of(other.grouping)] == [eager]


def test_a_run_of_inductors_plan_times_each_kernel(inductor, tmp_path):
    """A run knows only each call's kernels, by their short names."""
    trace = explorer.load_trace(RECORDED / "compiled.json.gz")
    calls = [[TimedKernel(short_name(k.name), k.start / 1e6, k.seconds) for k in w.kernels] for w in trace.windows]
    expected = pickle.loads(pickle.dumps(expected_of(inductor.grouping, Pricing.of(inductor.grouping))))
    row = Row("torch.compile", "torch.compile", "torch.compile", Stat.of([1.0]))
    row, notes = with_kernel_times(row, expected, calls, 3e12)
    timed = {(each.graph, each.id): each.seconds for each in row.partitions if each.seconds}
    groups = inductor.measured(RECORDED / "compiled.json.gz").groups
    traced = {(each.graph, each.partition): each.seconds for each in groups if each.kind == "fused" and each.seconds}
    assert {key: timed[key] for key in traced} == pytest.approx(traced, rel=0.1, abs=1e-6)
    assert len([op for op in row.ops if "mm" in op.name]) == sum(group.kind == "matmul" for group in groups)
    assert "of the kernel time of torch.compile fits" in notes[0]  # these calls have an optimizer too

    timings = samples.timings(replace(row, grouping=inductor.grouping.digest, kernel=Stat.of([1e-3])))
    assert explorer.Timings.load(timings.save(tmp_path / "timings.json")).fused.partitions == row.partitions
    assert "triton_" in str(timings.partition_table())
    assert "eager" not in str([text.get_text() for text in timings.plot("partitions").axes[0].get_legend().texts])


@pytest.mark.slow
def test_nearly_all_of_a_gpts_step_is_placed(monkeypatch, tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "scripts" / "gpt.py"
    (tmp_path / "gpt.py").write_text(script.read_text().partition("for step in")[0].replace("torch.backends", "# "))
    monkeypatch.setattr("sys.argv", ["gpt.py"])
    with explorer.dry_run("H100"):
        made = runpy.run_path(str(tmp_path / "gpt.py"))
        net, optimizer = made["model"], made["optimizer"]

        def step(text):
            with torch.autocast("cuda", torch.bfloat16):
                loss = net(text[:, :-1], text[:, 1:])
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        text = torch.zeros(12, 1025, dtype=torch.long, device="cuda")
        step(text)
        plan = explorer.record(step, text).inductor()
    for name, ran in (("gpt", "eager"), ("gpt_compiled", "torch.compile")):
        for change in (dict, without_shapes, cuda_only):
            measured = plan.measured(loaded(change(recorded(name)), tmp_path))
            assert (measured.ran, measured.matched > 0.99) == (ran, True)


def test_two_plans_with_their_own_traces_are_compared_by_them():
    before, after = captured().partition(), captured().partition()
    before.measured(RECORDED / "eager.json.gz")
    assert "trace" not in str(explorer.compare(before, after)).partition("Where")[0]
    after.measured(RECORDED / "eager.json.gz")
    assert "a's trace, eager.json.gz (eager, measured on the" in str(explorer.compare(before, after))


def test_an_open_widget_shows_an_eager_trace_as_eagers_time(model, eager):
    widget = explorer.explore(model)
    measured = widget.plan.measured(eager)
    assert widget._channel.overview["traces"] == 1
    (column,) = (each for each in widget._respond("source", "forward")["columns"] if "eager.json" in each["method"])
    assert (column["title"], column["provenance"]) == ("Eager", "measured in a trace")
    assert sum(column["times"][Rows.WHOLE]) == pytest.approx(sum(line.seconds for line in measured.lines), rel=1e-4)
    budget = widget._respond("budget", "forward")
    assert budget["measured"] is None and budget["eager"][0]["measured"] > 0
