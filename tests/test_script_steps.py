"""Which step of a script the command finds. The scripts run in this process, in a dry run."""

import runpy
import textwrap

import pytest
import torch

import explorer
from explorer.capture.dry.run import DryRun
from explorer.cost.advice.compiling import compilers
from explorer.cost.advice.priced_plan import PricedPlan
from explorer.cost.pricing import Pricing
from explorer.graph.ops import kind_name
from explorer.program import Program
from explorer.script import repeats
from explorer.script.found import FoundStep
from explorer.script.patience import Patience
from explorer.script.report import Report
from explorer.script.watch import Watch

START = """\
import torch, torch.nn.functional as F
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(64, 256), torch.nn.Linear(256, 64)
    def forward(self, x):
        return self.b(F.dropout(self.a(x).tanh(), 0.1, self.training))
model, x = Net().cuda(), torch.randn(512, 64, device="cuda")
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
STEP = """\
def step(x=x):
    F.mse_loss(model(x), x).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


class Stopped(BaseException):
    pass


def stop(finding):
    raise Stopped(finding)


@pytest.fixture
def watched(tmp_path, monkeypatch):
    monkeypatch.setattr(Patience, "_mentions_training", False)  # it would find the words in this file

    def watch(*parts):
        script = tmp_path / f"{len(list(tmp_path.iterdir()))}/train.py"
        script.parent.mkdir()
        script.write_text(START + "".join(map(textwrap.dedent, parts)))
        with Watch(lambda: DryRun.current.card, stop) as watch:
            try:
                runpy.run_path(str(script), run_name="__main__")
                finding = watch.last_finding()
            except Stopped as stopped:
                (finding,) = stopped.args
        assert isinstance(finding, FoundStep), finding
        return finding

    torch.compiler.reset()
    with explorer.dry_run("H100"):
        yield watch


def predicted(step):
    return Program(step).partition().predict()


def ops_of(step):
    return [kind_name(op).removeprefix("aten.") for run in step.runs for op in step.graphs[run.graph].ops]


def products(step):
    return sum(name in ("mm", "addmm") for name in ops_of(step))


def assert_is_whole_step(found):
    """Two products forward and three backward, with the loss, on both sides."""
    assert products(found.step) == products(found.step.plain) == 5
    assert ops_of(found.step.plain).count("mse_loss") == 1
    assert any(name.startswith("_foreach_add") for name in ops_of(found.step.plain))
    prediction = predicted(found.step)
    assert prediction.kinds["matmul"] == pytest.approx(prediction.eager_kinds["matmul"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop",
    [
        "for _ in range(1): step()",
        "for _ in range(2):\n    step()",
        "for at in range(9):\n    if at == 1:\n        break\n    step()",
        "for at in range(9):\n    if at == 2:\n        break\n    step()",
        "def main():\n    for _ in range(1):\n        step()\nmain()",
        "for at in range(9):\n    step()\n    if at % 100 == 0:\n        model(x)",
    ],
    ids=["one", "two", "break_at_one", "break_at_two", "in_function", "sample_after_first"],
)
def test_the_step_is_a_whole_and_ordinary_one(loop, watched):
    found = watched(OPTIMIZER, STEP, loop)
    assert_is_whole_step(found)
    assert all(each.is_routine for each in found.step.breaks) and "_foreach_add_" in ops_of(found.step)


ACCUMULATING = """\
while True:
    for _ in range(8):
        with torch.autocast("cuda"):
            loss = F.mse_loss(model(x), x)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.lengthy
@pytest.mark.parametrize("how", ["", "model = torch.compile(model)\n"], ids=["eager", "compiled"])
def test_skipped_passes_cost_what_they_would_have(how, watched, monkeypatch):
    found = watched(OPTIMIZER, how, ACCUMULATING)
    assert "accumulate over 8 passes" in found.what and found.notes[0].startswith("5 of its calls")
    assert products(found.step) == products(found.step.plain) == 40
    quick = predicted(found.step)
    monkeypatch.setattr(repeats._Series, "settled", None)
    monkeypatch.setattr(Watch, "_is_one_pass", False)
    slow = predicted(watched(OPTIMIZER, how, ACCUMULATING).step)
    assert (quick.launches, quick.eager_launches) == (slow.launches, slow.eager_launches)
    assert (quick.eager, quick.fused) == pytest.approx((slow.eager, slow.fused))
    for side in ("memory", "eager_memory"):
        assert getattr(quick, side)["activations"] == getattr(slow, side)["activations"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        ("model(x), x)", "model(x), x) + model.a.weight.square().sum()"),
        ("model(x), x)", "model(x), model(x))"),
        ("while", "calls = []\nmodel.register_forward_hook(lambda *_: calls.append(1))\nwhile"),
    ],
    ids=["penalty", "two_calls", "hook"],
)
def test_a_call_that_does_more_than_repeat_is_not_skipped(change, watched, monkeypatch):
    monkeypatch.setattr(Watch, "_may_record_a_pass", property(lambda _: False, lambda *_: None), raising=False)
    assert watched(OPTIMIZER, ACCUMULATING.replace(*change)).notes == ()


def test_an_evaluation_before_training_is_skipped(watched, monkeypatch):
    calls, linear = [], torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda *args: calls.append(1) or linear(*args))
    monkeypatch.setattr(repeats._Series, "has_changed", lambda _: False)  # this count is state too
    evaluation = "with torch.no_grad():\n    for _ in range(400):\n        assert model(x).shape == x.shape\n"
    found = watched(OPTIMIZER, STEP, evaluation, "while True: step()")
    assert len(calls) < 20 and products(found.step) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        "model = torch.compile(model, dynamic=True)",
        "model.compile()",
        "model.b = torch.compile(model.b)",
        "Net.forward = torch.compile(fullgraph=True)(Net.forward)",
        "step = torch.compile(step)",
        "model, optimizer.step = torch.compile(model), torch.compile(optimizer.step)",
        "model = torch.compile(model.__call__)",
    ],
)
def test_every_way_to_compile_gives_the_whole_step_and_no_recompile(how, watched):
    found = watched(OPTIMIZER, STEP, how, "\nfor _ in range(5): step()")
    assert found.compiled_with == {} and found.step.recompiles == ()
    assert any(graph.is_compiled and graph.is_backward for graph in found.step.graphs.values())
    assert_is_whole_step(found)


def test_the_settings_are_those_of_the_largest_graph(watched):
    how = """\
    model = torch.compile(model, mode="reduce-overhead")
    small = torch.compile(lambda x: x + 1, options={"epilogue_fusion": False})
    for _ in range(3): step(); small(x)
    """
    assert watched(OPTIMIZER, STEP, how).compiled_with == {"triton.cudagraphs": True}


def test_a_compile_that_is_turned_off_is_eager(watched):
    found = watched(OPTIMIZER, STEP, "step = torch.compile(step, disable=True)\nwhile True: step()")
    assert found.compiled_with is None and any(graph.is_compiled for graph in found.step.graphs.values())


def test_an_evaluation_after_some_steps_recompiles(watched):
    loop = """\
    model = torch.compile(model)
    for epoch in range(2):
        model.train()
        for _ in range(4):
            step()
        model.eval()
        model(x)
    """
    (found,) = watched(OPTIMIZER, STEP, loop).step.recompiles
    assert "training" in found.guard and found.source == "train.py:7" and not found.reaches_limit


def test_shapes_that_vary_reach_the_limit(watched):
    loop = "model = torch.compile(model, dynamic=False)\nfor rows in range(8, 99): step(x[:rows])"
    found = watched(OPTIMIZER, STEP, loop)
    assert [each.reaches_limit for each in found.step.recompiles] == [True]
    assert "Shapes vary" in found.notes[0] and found.step.plain is None


@pytest.mark.parametrize("rows", [[64, 128, 256, 512, 32], [64, 64, 512, 512]], ids=["at_once", "later"])
@pytest.mark.lengthy
def test_both_sides_have_the_same_shapes(rows, watched):
    found = watched(OPTIMIZER, STEP, f"for rows in {rows}:\n    step(x[:rows].clone())")
    prediction = predicted(found.step)
    assert prediction.kinds["matmul"] == pytest.approx(prediction.eager_kinds["matmul"])
    assert "Shapes vary" in found.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop",
    [
        "while True: model(x)",
        "for _ in range(2): model(x)",
        "while True:\n    y = x\n    for layer in (model.a, model.b):\n        y = layer(y)",
        "half = torch.compile(lambda y: y / 2)\nwhile True: half(model(x))",
    ],
    ids=["plain", "short", "layer_by_layer", "compiled_helper"],
)
def test_an_inference_step_has_no_backward(loop, watched):
    found = watched(loop)
    assert "inference" in found.what and products(found.step) == products(found.step.plain) == 2


def test_weights_that_autocast_has_cached_are_weights(watched):
    found = watched("with torch.no_grad(), torch.autocast('cuda'):\n    for _ in range(99):\n        model(x)")
    assert not torch.is_autocast_enabled("cuda")
    assert predicted(found.step).eager_memory["weights"] >= 2 * 64 * 256 * 4


DECODER = """\
class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(99, 64), torch.nn.Linear(64, 99)
    def forward(self, ids, cache=None):
        new = self.embed(ids)
        cache = new if cache is None else torch.cat([cache, new], 1)
        return self.head(new @ cache.mT @ cache)[:, -1:].argmax(-1), cache
decoder, ids, cache = Decoder().cuda(), torch.zeros(4, 700, dtype=torch.long, device="cuda"), None
"""
LOOP = "for _ in range(50):\n    ids, cache = decoder(ids, cache)\n"
T5 = """\
import transformers as t
config = t.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0)
t.T5ForConditionalGeneration(config).cuda().eval().generate(torch.full((4, 700), 5).cuda(), max_new_tokens=9)
"""


def longest_input_to_a_product(step):
    ops = (op for graph in step.graphs.values() for op in graph.ops if kind_name(op) in ("aten.mm", "aten.addmm"))
    return max(op.meta["val"].shape[0] for op in ops)


@pytest.mark.parametrize(
    "script",
    [
        DECODER + LOOP,
        DECODER + "ids, cache = decoder(ids)\n" + LOOP,
        pytest.param(T5, marks=pytest.mark.slow),
    ],
    ids=["prefill_inside", "prefill_outside", "encoder_decoder"],
)
def test_prefill_is_told_from_decode(script, watched):
    found = watched("torch.set_grad_enabled(False)\n", script)
    torch.set_grad_enabled(True)
    assert longest_input_to_a_product(found.others["prefill"]) == 4 * 700
    assert longest_input_to_a_product(found.step) == longest_input_to_a_product(found.step.plain) == 4
    assert products(found.step) == products(found.step.plain) and found.notes == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    "later",
    [
        "decode = torch.compile(lambda model, *inputs: model(*inputs))\n"
        "for _ in range(50):\n    ids, cache = decode(decoder, ids, cache)",
        "decoder = torch.compile(decoder)\n" + LOOP,
        "pick = torch.compile(lambda ids: ids + 1)\n" + LOOP + "    ids = pick(ids)",
    ],
    ids=["function", "module", "helper"],
)
def test_a_decode_step_that_is_compiled_after_an_eager_prefill(later, watched):
    with torch.no_grad():
        found = watched(DECODER, "ids, cache = decoder(ids)\n", later)
    assert found.compiled_with == {} and longest_input_to_a_product(found.step) == 4
    compiled = [kind_name(op) for graph in found.step.graphs.values() if graph.is_compiled for op in graph.ops]
    assert ("aten.addmm" in compiled) == ("pick" not in later) and compiled


def test_the_loops_own_lines_fuse_after_an_evaluation(watched):
    evaluation = "with torch.no_grad():\n    for _ in range(9):\n        model(x)\n"
    found = watched(OPTIMIZER, STEP, evaluation, "while True: step()")
    assert found.what.startswith("one pass of the training loop")
    assert_is_whole_step(found)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_cell_is_two_products_and_one_kernel(kind, bias, watched):
    cell = f"model = torch.nn.{kind}Cell(64, 32, {bias}).cuda()\n"
    found = watched(cell, OPTIMIZER, "while True:\n    model(x)[0].sum().backward()\n    optimizer.step()")
    ops, kernel = ops_of(found.step.plain), f"_thnn_fused_{kind.lower()}_cell"
    assert [name.removesuffix("_impl") for name in ops if "cell" in name] == [kernel, f"{kernel}_backward"]
    assert products(found.step) == products(found.step.plain) == 4 and "sigmoid" not in "".join(ops)


CRITIC = """\
critic = torch.nn.Linear(64, 1).cuda()
critics, optimizer = (torch.optim.SGD(each.parameters(), 0.1) for each in (critic, model))
for at in range(99):
    critic(model(x).detach()).mean().backward()
    critics.step()
    if {when}:
        critic(model(x)).mean().backward()
        optimizer.step()
"""
WITHOUT_GENERATOR, WITH_GENERATOR = 3 + 1, 3 + 1 + 3 + 5  # products, forward and backward


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "note", "count"),
    [
        ("at % 2 == 0", "ran in 5 of 11. The recorded step has it.", WITH_GENERATOR),
        ("at % 2 == 1", "ran in 6 of 11. The recorded step has it.", WITH_GENERATOR),
        ("at % 5 == 0", "ran in 2 of 11. The recorded step lacks it.", WITHOUT_GENERATOR),
        ("at % 5 == 4", "ran in 2 of 11. The recorded step lacks it.", WITHOUT_GENERATOR),
    ],
)
def test_an_update_that_only_some_steps_make(when, note, count, watched):
    found = watched(CRITIC.format(when=when))
    assert found.notes == (f"Steps differ: SGD's update at train.py:16 {note}",)
    assert products(found.step) == products(found.step.plain) == count
    assert products(found.others.get("largest", found.step)) == WITH_GENERATOR


def test_two_optimizers_that_always_update_make_one_pass(watched):
    found = watched(CRITIC.format(when=True))
    assert found.what.startswith("one pass") and found.notes == () and products(found.step) == WITH_GENERATOR


def test_passes_that_each_have_an_update_do_not_accumulate(watched):
    found = watched(CRITIC.replace("if {when}", "for _ in range(2)"))
    assert "accumulate" not in found.what and products(found.step) == 2 * WITH_GENERATOR - WITHOUT_GENERATOR


def test_an_update_that_never_comes_is_said_to_be_left_out(watched):
    found = watched(CRITIC.format(when="at > 50"))
    assert "made no update in 11 steps" in found.notes[0] and products(found.step) == WITHOUT_GENERATOR


def test_episodes_of_several_lengths_have_one_shape(watched):
    loop = "for at in range(99):\n    sum(model(x).sum() for _ in range(1 + at % 3)).backward()\n    optimizer.step()"
    found = watched(OPTIMIZER, loop)
    assert found.notes == ("Steps differ: they called the model from 1 to 3 times. The recorded step has 3 calls.",)
    assert products(found.step) == products(found.step.plain) == 15 and not found.step.usage.shapes_vary


def test_a_step_that_goes_round_its_loop_several_times_says_so(watched):
    found = watched(OPTIMIZER, STEP, "for at in range(99):\n    model(x)\n    if at % 4 == 3:\n        step()")
    assert found.what.endswith("which goes round it 4 times") and products(found.step.plain) == 4 * 2 + 5


@pytest.mark.parametrize("kind", ["SGD", "LBFGS"])
def test_a_model_that_a_closure_calls_is_compiled(kind, watched):
    script = f"""\
    optimizer = torch.optim.{kind}(model.parameters(), 0.1)
    def closure():
        loss = model(x).sum()
        loss.backward()
        return loss
    while True:
        optimizer.step(closure)
    """
    found = watched(script)
    assert any(graph.is_compiled and graph.is_backward for graph in found.step.graphs.values())
    modules = {origin.module for graph in found.step.graphs.values() for origin in graph.origins.values()}
    assert modules == {"", "a", "b"}
    assert any("up to 25 times" in note for note in found.notes) == (kind == "LBFGS")


def test_an_eager_step_keeps_the_checks_of_its_distributions(watched):
    script = """\
    torch.distributions.Distribution.set_default_validate_args(True)
    while True:
        for _ in range(2):
            torch.distributions.Normal(model(x), x.exp()).log_prob(x).sum().backward()
        optimizer.step()
    """
    found = watched(OPTIMIZER, script)
    assert ops_of(found.step.plain).count("_is_all_true") == 2 * 3 and "_is_all_true" not in ops_of(found.step)


def test_a_break_that_ends_the_loops_body_names_no_function_of_ours(watched):
    loop = "while True:\n    try:\n        print(x.sum().item())\n    except ValueError:\n        pass\n    step()"
    (found,) = (each for each in watched(OPTIMIZER, STEP, loop).step.breaks if each.abandons_function)
    assert "the rest of the loop's body runs eagerly" in found.reason


@pytest.mark.parametrize(("loss", "is_outside"), [("y.backward(x)", False), ("y.exp().sin().sum().backward()", True)])
def test_the_gain_of_compiling_names_lines_outside_the_model(loss, is_outside, watched):
    body = ["optimizer.zero_grad()", "y = model(x)", loss, "optimizer.step()"]
    found = watched(OPTIMIZER, "\n    ".join(["while True:", *body]))
    plan = Program(found.step).partition()
    (advice,) = compilers(PricedPlan(plan.grouping, Pricing.of(plan.grouping, None), is_eager=True), None)
    assert advice.text.endswith("compiled too, such as train.py:13.") == is_outside == ("outside" in advice.text)


def test_a_sparse_input_keeps_its_shape(watched):
    script = """\
    Net.forward = lambda self, edges: self.a(edges @ x)
    edges = torch.eye(300, 512).to_sparse().cuda()
    while True:
        model(edges).sum().backward()
        optimizer.step()
    """
    found = watched(OPTIMIZER, script)
    assert found.notes == () and products(found.step.plain) == 2
    assert [each.op for each in predicted(found.step).unpriced] == ["aten._sparse_mm"]


def test_the_report_leads_with_the_cost_as_written(watched):
    found = watched(OPTIMIZER, STEP, "while True: step()")
    first = " ".join(Report(found, "H100").lead().partition("\n\n")[0].split())
    wall = explorer.wording.format_seconds(predicted(found.step).eager_wall)
    assert first.startswith(f"As written, in eager, a step is predicted for the H100 to take {wall}, limited by")


def advice_in(found, pattern):
    return [each for each in Program(found.step).partition().advice() if each.pattern == pattern]


ROWS = """\
import time
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 99
    def __getitem__(self, index):
        time.sleep({seconds})
        return torch.ones(64)
def batches():
    for index in range(99):
        yield torch.stack([Rows()[index], Rows()[index]])
"""


@pytest.mark.parametrize(
    ("source", "workers"),
    [
        ("torch.utils.data.DataLoader(Rows(), 2)", 0),
        ("torch.utils.data.DataLoader(Rows(), 2, num_workers=1)", 1),
        ("batches()", None),
    ],
)
def test_a_slow_loader_is_named_by_its_line(watched, source, workers):
    found = watched(OPTIMIZER, STEP, ROWS.format(seconds=0.03), f"for rows in {source}:\n    step(rows.cuda())\n")
    (advice,), loading = advice_in(found, "loader"), found.step.usage.loading
    assert advice.origin.text().startswith("for rows in") and "num_workers=16" in advice.text
    assert loading.workers == workers and loading.seconds >= 0.06  # it sleeps for that long
    assert any("Data loading" in note for note in predicted(found.step).notes)


def test_a_batch_that_is_uploaded_with_a_wait(watched):
    def loop(blocks):
        body = f"step(rows.cuda(non_blocking={not blocks}))"
        return watched(OPTIMIZER, STEP, f"rows = torch.empty(2**17, 64).pin_memory()\nfor _ in range(9):\n    {body}\n")

    (advice,), cured = (advice_in(loop(blocks), "upload") for blocks in (True, False))
    assert "non_blocking=True" in advice.text and "rows.cuda" in advice.origin.text() and not cured


def test_what_a_script_does_already_is_not_advised(watched):
    loop = "for _ in range(9):\n    step()\n"
    eager = watched(OPTIMIZER, STEP, loop)
    assert advice_in(eager, "launches")[0].file.endswith("train.py")
    replayed = watched('model = torch.compile(model, mode="reduce-overhead")\n', OPTIMIZER, STEP, loop)
    assert not advice_in(replayed, "launches") and not advice_in(replayed, "compile")


def test_a_recompile_and_its_cure(watched):
    loop = "for rows in range(9, 99):\n    step(x[:rows])\n"
    found = watched("model = torch.compile(model, dynamic=False)\n", OPTIMIZER, STEP, loop)
    (advice,) = advice_in(found, "recompiles")
    assert "dynamic=True" in advice.text and advice.file.endswith("train.py")


def test_a_script_that_profiles_itself_has_the_same_step(watched, capfd):
    loop = "for _ in range(9):\n    step()\n"
    profiled = """
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    ready = lambda done: done.key_averages().table()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, with_stack=True, schedule=schedule, on_trace_ready=ready) as own:
        for _ in range(9):
            step()
            own.step()
    """
    plain, found = watched(OPTIMIZER, STEP, loop), watched(OPTIMIZER, STEP, profiled)
    assert predicted(found.step).eager == predicted(plain.step).eager
    assert "CUDA event" not in capfd.readouterr().err


def test_only_the_optimizer_that_is_not_fused_is_advised(watched):
    loop = """
    model.a, model.b = torch.nn.Linear(64, 2**16, device="cuda"), torch.nn.Linear(2**16, 64, device="cuda")
    first, second = torch.optim.Adam(model.a.parameters(), fused=True), torch.optim.Adam(model.b.parameters())
    for _ in range(9):
        model(x[:8]).sum().backward()
        first.step()
        second.step()
    """
    assert [advice.origin.text() for advice in advice_in(watched(loop), "optimizer")] == ["second.step()"]
