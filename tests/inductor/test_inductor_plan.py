"""`program.inductor()`: its groups, its reasons and what can be done with it."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from view.programs import state_of

import explorer


def rows(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def on_card(fn, *inputs, **settings):
    return explorer.capture(fn, *inputs, gpu="H100", **settings)


def block(tokens, table, gain, weight):
    h = F.layer_norm(F.embedding(tokens, table), (256,), gain)
    h = F.gelu(F.linear(h, weight))
    return h.flip(-1) + h


@pytest.fixture(scope="module")
def plan():
    tokens = torch.empty(1024, dtype=torch.long, device="meta")
    return on_card(block, tokens, rows(1000, 256), rows(256), rows(512, 256), backward=True).inductor()


def test_groups_have_the_users_op_names_and_bytes(plan):
    forward = [group for group in plan.groups() if group.graph == "forward"]
    assert [(group.kind, group.ops) for group in forward] == [
        ("fused", ("embedding", "native_layer_norm")),
        ("matmul", ("mm",)),
        ("fused", ("gelu", "flip", "add")),
    ]
    assert forward[2].bytes == 2 * 1024 * 512 * 4
    assert plan.traffic().fused == sum(group.bytes for group in plan.groups())
    assert plan.traffic().eager == plan.program.partition().traffic().eager


def test_a_kernel_has_its_kind_sizes_lines_and_source(plan):
    kernel, line = plan.inspect("P0"), block.__code__.co_firstlineno + 1
    assert (kernel.kind, kernel.sizes, kernel.lines) == ("reduction", (1024, 256), (f"test_inductor_plan.py:{line}",))
    assert "aten.rsqrt" in kernel.primitives
    assert f"@triton.jit\ndef {kernel.name}(" in kernel.source
    compile(kernel.source, "kernel", "exec")


def test_the_split_into_forward_and_backward_is_inductors(plan):
    assert "computes again here" in plan.why("native_layer_norm", graph="backward").text
    assert {tensor.name for tensor in plan.saved() if tensor.is_input} == {"tokens", "gain", "weight"}


def test_why_names_the_library_call_between(plan):
    answer = plan.why("aten.layer_norm", "gelu")
    assert (answer.together, answer.path) == (False, ("native_layer_norm", "mm", "gelu"))
    assert "library call" in answer.text
    assert plan.why("gelu", "add").together


def test_cuts_are_what_goes_through_memory(plan):
    found = {(cut.producer, cut.consumer): cut.bytes for cut in plan.cuts() if cut.graph == "forward"}
    assert found == {("native_layer_norm", "mm"): 1024 * 256 * 4, ("mm", "gelu"): 1024 * 512 * 4}


def test_a_refusal_has_plain_words_and_the_raw_reason():
    def fn(x):
        y = x.exp()
        return y.sum(0), y.amax(1)

    plan = on_card(fn, rows(48, 96)).inductor()
    answer = plan.why("sum_1", "amax")
    assert "Inductor: " in answer.text and "reduction of 96 × 48" in answer.text
    assert answer.options == {"combo_kernels": True}
    assert "exp (test_inductor_plan.py" in plan.why("exp").text and "recomputed in P0 and P1" in plan.why("exp").text


def test_a_setting_is_suggested_only_after_it_fused_the_ops():
    program = on_card(lambda x, y: (x.sin(), y.cos(), y[:5].exp()), rows(64), rows(64))
    answer = program.inductor().why("sin", "cos")
    assert "share none" in answer.text and answer.options == {
        "aggressive_fusion": True,
        "score_fusion_memory_threshold": 0,
    }
    assert program.inductor(**answer.options).why("sin", "cos").together
    other = program.inductor().why("sin", "exp")
    assert other.options == {"combo_kernels": True} and "To launch them as one kernel" in other.text


def test_cuts_made_before_the_scheduler():
    def fn(a, b, c, d, e):
        shared = a + b + c + d + e
        return shared.t().contiguous() * shared, torch.linalg.det(a.clone()).exp()

    plan = on_card(fn, *(rows(64, 64) for _ in range(5))).inductor()
    assert "read more than once" in plan.why("add_3", "mul").text
    assert "no lowering" in plan.why("_linalg_det").text
    assert "is removed" in plan.why("clone_1").text


def test_a_rewritten_pattern_keeps_its_ops():
    def by_hand(q, k, v):
        return (q @ k.transpose(-2, -1) / 8.0).softmax(-1) @ v

    plan = on_card(by_hand, *(rows(2, 4, 32, 64, dtype=torch.float16) for _ in "qkv")).inductor()
    (group,) = plan.groups()
    assert group.kind == "attention" and {"bmm", "_softmax", "bmm_1"} <= set(group.ops)
    assert "rewrote" in plan.why("bmm", "_softmax").text


def test_a_failed_assertion_on_groups_reads_well(plan):
    with pytest.raises(AssertionError) as failure:
        plan.groups().expect(2, graph="forward")
    assert str(failure.value).splitlines()[:2] == [
        "Expected 2 groups in forward, and found 3:",
        "  fused P0: embedding, native_layer_norm (test_inductor_plan.py:23)",
    ]
    plan.groups().expect(2, graph="forward", kind="fused")


def test_bad_options_are_named(plan):
    with pytest.raises(explorer.ExplorerError, match="Did you mean 'aggressive_fusion'"):
        plan.program.inductor(agressive_fusion=True)
    with pytest.raises(explorer.ExplorerError, match="whole number"):
        plan.program.inductor(max_fusion_size="8")


def test_a_program_that_has_changed_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    program = on_card(model, torch.randn(2, 4))
    model.eval()
    with pytest.raises(explorer.ExplorerError, match="Capture it again"):
        program.inductor()


@pytest.mark.parametrize("breakage", ["import", "name"])
def test_a_later_torch_breaks_this_alone(monkeypatch, breakage):
    from torch._inductor import scheduler

    program = on_card(lambda x: x.sin().cos(), rows(4))
    if breakage == "import":
        monkeypatch.setitem(sys.modules, "explorer.torch_internals.scheduler.compile", None)
    else:
        monkeypatch.delattr(scheduler, "WhyNoFuse")
    with pytest.raises(explorer.ExplorerError, match=r"could not be read from torch .* still work"):
        program.inductor()
    assert program.partition().why("sin", "cos").together


def test_a_recorded_program_has_a_plan_for_each_graph():
    def step(x):
        y = x.sin().exp()
        return y.cos() + 1 if y.sum() > 0 else y

    plan = explorer.record(step, torch.randn(8, requires_grad=True)).inductor()
    assert {group.graph for group in plan.groups()} == {"forward", "backward", "forward_1", "backward_1"}
    assert "graph break" in plan.why("forward:exp", "forward_1:cos").text
    assert 'extern "C"' in plan.inspect(0, graph="forward_1").source


@pytest.mark.slow
def test_it_compiles_and_is_timed_as_torch_compile():
    x = torch.randn(64, 64)
    plan = explorer.capture(lambda x: x.sin().sum(0), x).inductor(aggressive_fusion=True)
    torch.testing.assert_close(plan.compile()(x), x.sin().sum(0))
    with pytest.raises(explorer.ExplorerError, match="do not apply"):
        plan.compile("aten")
    timings = plan.benchmark(in_process=True)
    assert timings.fused.label == "torch.compile, aggressive_fusion=True"
    assert timings.fused.predicted_bytes == plan.traffic().fused and timings.speedup() > 0 and str(timings)


def test_a_library_call_is_not_fused_with_the_op_that_takes_its_bias():
    plan = on_card(lambda x, w, b: F.linear(x, w, b).relu(), rows(64, 64), rows(64, 64), rows(64)).inductor()
    assert [(group.kind, group.ops) for group in plan.groups()] == [
        ("matmul", ("addmm",)),
        ("fused", ("addmm", "relu")),
    ]
    answer = plan.why("addmm", "relu")
    assert not answer.together and "a bias, is in P0" in answer.text


def cut_bytes(plan, graph="forward"):
    return sorted((cut.producer, cut.consumer, cut.bytes) for cut in plan.cuts() if cut.graph == graph)


def test_the_cut_inside_a_split_sum_carries_the_partial_sums():
    plan = on_card(lambda x: x.sum(0), rows(4096, 4096)).inductor()
    partial_sums = 4 * plan.inspect("P0").sizes[0]
    assert cut_bytes(plan) == [("sum_1", "sum_1", partial_sums)] and partial_sums > 4 * 4096
    assert [edge.nbytes for edge in state_of(plan).diagram()[1].edges if edge.cut] == [partial_sums]


def test_a_cut_carries_the_result_that_its_reader_takes():
    def fn(x):
        values, places = x.topk(5)
        return values.cumsum(1), places.amax(1)

    found = cut_bytes(on_card(fn, rows(64, 6400)).inductor())
    assert found == [("topk", "amax", 64 * 5 * 8), ("topk", "cumsum", 64 * 5 * 4)]


def test_an_operand_crosses_only_to_the_kernel_that_reads_it():
    def fn(x, index, w):
        return x.scatter_add(0, index, (w @ w).t())

    plan = on_card(fn, rows(640, 64), torch.empty(64, 64, dtype=torch.long, device="meta"), rows(64, 64)).inductor()
    edges = {(e.source.title, e.target.partition, e.nbytes) for e in state_of(plan).diagram()[1].edges if e.cut}
    assert edges == {("mm", 1, 64 * 64 * 4), ("scatter_add", 1, 640 * 64 * 4)}


def test_the_partial_sums_of_a_norms_backward_are_counted():
    inputs = rows(32768, 768), rows(768)
    plan = on_card(lambda x, gain: F.layer_norm(x, (768,), gain), *inputs, backward=True).inductor()
    ((_, _, nbytes),) = cut_bytes(plan, "backward")
    assert nbytes > 100 * 768 * 4
    assert plan.groups()[-1].bytes == nbytes + 768 * 4
