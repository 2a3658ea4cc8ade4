"""What the notebooks' text says, against the recordings. A test quotes its claim, so that neither can change alone."""

import functools
import re

import lessons
import pytest
import torch
from lessons import says
from pytest import approx

import explorer
from explorer import Rules

RECORDINGS = lessons.FOLDER / "course" / "recordings"


def recorded(name):
    return explorer.Timings.load(RECORDINGS / f"{name}.json")


def sweep():
    return explorer.Sweep.load(RECORDINGS / "rms_norm_sweep.json")


def plan_of(number, name, *shapes, rules=None, backward=False):
    inputs = [torch.empty(shape, requires_grad=backward) for shape in shapes]
    return explorer.capture(lessons.definitions(number)[name], *inputs, backward=backward).partition(rules)


@functools.cache
def inductor_plan(name):
    return explorer.capture(lessons.definitions(9)[name], torch.empty(8192, 4096, device="meta"), gpu="H100").inductor()


def inductor_passes(name):
    """Its kernels, and their passes."""
    plan = inductor_plan(name)
    return len(plan.groups()), round(2 * plan.traffic().fused / plan.traffic().floor)


def ops_of(plan, graph="forward"):
    return {op["name"]: op for op in plan.to_dict()["graphs"][graph]["ops"]}


def passes(timings, row):
    """For a program whose floor is one read and one write."""
    return round(2 * row.predicted_bytes / timings.floor_bytes)


@pytest.mark.parametrize("name", sorted(path.stem for path in RECORDINGS.glob("*.json") if "." not in path.stem))
def test_a_recording_is_sound(name):
    for timings in [point.timings for point in sweep().points] if name.endswith("sweep") else [recorded(name)]:
        assert timings.hardware.device == "cuda" and "nvFuser" in timings.hardware.versions
        assert not timings.notes
        for row in timings.rows[1:]:
            assert row.agreement.verdict == "match"
            assert bool(row.fallbacks) == (row.executor == "cache")
            assert row.executor in ("nvfuser", "torch.compile") or name in ("decomposed", "fallback")


@pytest.mark.parametrize("number", lessons.PATHS)
def test_the_text_names_the_card_of_its_recordings(number):
    paths = [RECORDINGS / f"{name}.json" for name in lessons.reported(number)]
    cards = {re.search(r'"NVIDIA (\w+)', path.read_text())[1] for path in paths}
    assert set(re.findall(r"\bH\d00\b", " ".join(lessons.cells(number, "markdown")))) == cards


def test_the_tour():
    says(1, "launches 9 kernels", "about 11 times as fast", "22 times, and the fused kernel twice", "within 10% of the")
    gelu = recorded("gelu")
    assert [row.kernel_count for row in gelu.rows] == [9, 1]
    assert [passes(gelu, row) for row in gelu.rows] == [22, 2]
    assert [gelu.speedup(), gelu.speedup(clock="kernel")] == approx([11, 11], rel=0.1)
    assert gelu.fused.kernel.median == approx(gelu.floor_seconds, rel=0.1)


@pytest.mark.parametrize(("name", "predicted"), [("softmax", 4), ("rms_norm", 3.5)])
def test_counting_bytes_predicts_the_speedup(name, predicted):
    says(2, "4 times for softmax and 3.5 times for RMS norm", "beat the prediction, by less than a third")
    timings = recorded(name)
    assert timings.predicted_speedup() == approx(predicted, rel=0.01)
    assert 1 < timings.speedup(clock="kernel") / predicted < 4 / 3
    says(2, "kernels that broadcast a small operand are slower")
    assert timings.eager.timeline[-1].seconds > 1.1 * timings.floor_seconds


@pytest.mark.parametrize("kind", ["eager", "fused"])
def test_the_sweep_has_two_regimes(kind):
    says(2, "grows in proportion to the bytes", "512 rows take little longer than one")
    rows = sweep().series(kind)
    assert rows[32768].wall.median / rows[8192].wall.median == approx(4, rel=0.1)
    assert rows[512].wall.median < 1.3 * rows[1].wall.median
    assert rows[512].kernel.median < rows[512].wall.median


def test_fusion_wins_at_the_launch_floor():
    says(2, "Fusion still wins, by making one launch instead of six")
    smallest = sweep().points[0].timings
    assert [row.kernel_count for row in smallest.rows] == [6, 1]
    assert smallest.speedup() > 1.2


def test_the_colours():
    says(3, "one missing primitive keeps all of it eager")
    ops = ops_of(plan_of(3, "mixed", 8, 8))
    assert [op["support"] for op in ops.values()] == ["nvprims", "nvfuser", "nvprims", "none"]
    assert "the primitive erfcx, which" in ops["special_log_ndtr"]["reason"]


def test_what_decomposing_costs():
    says(3, "are 8 kernels, and take about 9 times as long", "within 10% of eager")
    eager, loose, fused = recorded("decomposed").rows
    assert [row.kernel_count for row in (eager, loose, fused)] == [1, 8, 1]
    assert loose.kernel.median / eager.kernel.median == approx(9, rel=0.1)
    assert fused.kernel.median == approx(eager.kernel.median, rel=0.1)


def test_what_a_cycle_costs():
    says(4, "about as long for either", "over twice as long as its twin", "the twin makes 2 passes", "`block` makes 7")
    block, twin = recorded("cycle"), recorded("no_cycle")
    assert block.eager.wall.median == approx(twin.eager.wall.median, rel=0.1)
    assert 2 < block.fused.kernel.median / twin.fused.kernel.median < 2.5
    assert [p.ops for p in block.fused.partitions] == [("mul", "sin"), ("add", "tanh"), ("add_1", "sigmoid")]
    one_pass = twin.fused.partitions[0].bytes / 2
    assert [p.bytes / one_pass for p in block.fused.partitions[:2]] == [2, 3]
    assert (block.fused.predicted_bytes - twin.fused.predicted_bytes) / one_pass == 7 - 2


def test_the_score_counts_primitives():
    says(5, "A lone `relu` is two, so it fuses anyway. So does a lone bfloat16 `add`")
    x = torch.ones(8)
    lone = [(torch.relu, x), (torch.add, x.bfloat16(), x.bfloat16() + 1), (torch.add, x, x + 1)]
    assert [len(explorer.capture(*call).partition().traffic().partitions) for call in lone] == [1, 1, 0]


def test_views_alone_gain_nothing():
    says(5, "the two views score 2 and form a partition", "still one kernel, and no gain")
    assert not plan_of(5, "classic", (64, 64)).traffic().partitions
    classic = recorded("classic")
    assert [(p.ops, p.status) for p in classic.fused.partitions] == [(("view", "view_1"), "eager")]
    assert [row.kernel_count for row in classic.rows] == [1, 1]
    assert classic.speedup() < 1.05


def test_single_op_helps_and_hurts():
    says(5, "one kernel replaces one kernel, and is over 1.5 times as fast", "moves whole tiles")
    helps, hurts = recorded("single_op_helps"), recorded("single_op_hurts")
    assert [row.kernel_count for row in helps.rows] == [1, 1]
    assert helps.speedup() > 1.5
    assert helps.fused.timeline[0].scheduler == "transpose"
    says(5, "the kernel is no slower, but the call takes over twice as long")
    assert hurts.speedup(clock="kernel") > 0.95
    assert 2 < 1 / hurts.speedup() < 2.5


def test_fusing_a_transpose_helps():
    says(5, "one kernel instead of two, and on the H100 it is over 1.5 times as fast as the two")
    _, cut, fused = recorded("transpose_helps").rows
    assert (cut.kernel_count, fused.kernel_count) == (2, 1)
    assert cut.kernel.median > 1.5 * fused.kernel.median


def test_fusing_a_transpose_gains_nothing():
    says(5, "40% fewer bytes, and yet on the H100 it takes as long as the plan that is cut", "operands three times")
    timings = recorded("transpose_hurts")
    _, cut, fused = timings.rows
    assert fused.predicted_bytes / cut.predicted_bytes == approx(0.6)
    assert fused.kernel.median == approx(cut.kernel.median, rel=0.03)
    one_pass = timings.floor_seconds / 3
    moved = [round(kernel.seconds / one_pass) for row in (fused, cut) for kernel in row.partitions[-1].kernels]
    assert list(filter(None, moved)) == [2, 2, 3, 1, 1, 2]  # the last of each three also writes


def test_fusing_an_expand_hurts():
    says(5, "two kernels are nearly twice as fast as one")
    _, cut, fused = recorded("expand_hurts").rows
    assert (cut.kernel_count, fused.kernel_count) == (2, 1)
    assert 1.8 < fused.kernel.median / cut.kernel.median < 2


def test_cat_against_pad():
    says(6, "In forward the cut is free", "`sliced` takes over 1.5 times as long as `chunked`")
    (_, cat_then, cat_now), (_, pad_then, pad_now) = recorded("chunked").rows, recorded("sliced").rows
    assert cat_then.partitions[0].seconds == approx(cat_now.partitions[0].seconds, rel=0.05)
    assert pad_then.kernel.median > 1.5 * cat_then.kernel.median
    assert "cat" in cat_then.timeline[-1].name.lower()
    assert [kernel.name for kernel in pad_then.timeline[2:]] == ["fill", "direct_copy"] * 2 + ["add"]
    says(6, "both are two kernels, one forward and one backward, and their kernel times are within 5%")
    for row in cat_now, pad_now:
        assert [(p.graph, len(p.kernels)) for p in row.partitions] == [("forward", 1), ("backward", 1)]
        assert row.kernel_count == 2
    assert pad_now.kernel.median == approx(cat_now.kernel.median, rel=0.05)


def test_two_pads_become_a_cat():
    says(6, "each pad is called `slice_backward`", "rewrites two pads that are added into a `cat`")
    code = plan_of(6, "sliced", (8, 8), rules=Rules(), backward=True).inspect(0, graph="backward")
    primitives = {step.primitive for step in code.recipe.steps}
    assert "slice_backward" in code.ops
    assert "cat" in primitives and "pad" not in primitives


def test_saving_costs_more_than_recomputing():
    says(6, "Saving costs a write and a read, and the H100's kernels take about 25% longer")
    saving, recomputing = recorded("chunked_saving").fused, recorded("chunked").fused
    assert saving.predicted_bytes / recomputing.predicted_bytes == 10 / 8  # in halves of x
    assert saving.kernel.median / recomputing.kernel.median == approx(1.25, abs=0.05)


def test_eager_moves_the_same_bytes_whatever_we_recompute():
    assert recorded("chunked").eager.predicted_bytes == recorded("chunked_saving").eager.predicted_bytes


def test_batch_norm_is_several_kernels():
    says(6, "one partition became several kernels", "where the prediction counts two", "over 1.5 times the memory")
    timings = recorded("batch_norm")
    [partition] = timings.fused.partitions
    assert passes(timings, timings.fused) == 2
    first, *_, last = partition.kernels
    one_pass = timings.floor_seconds / 2
    assert [first.seconds / one_pass, last.seconds / one_pass] == approx([1, 2], rel=0.25)
    assert 1.5 < timings.fused.kernel.median / timings.floor_seconds < 1.725


def test_only_a_reported_fallback_loses_its_prediction():
    says(7, "The `retry` and `remember` rows predict a saving in traffic that never happened", "has no prediction")
    timings = recorded("fallback")
    assert [timings.predicted_speedup(row) for row in timings.rows[1:]] == [3.5, 3.5, None]


def test_what_each_fallback_policy_costs():
    says(7, "all four rows launch the same kernels", "over 100 times as long", "still over 10 times", "within 10% of")
    eager, retry, remember, cache = rows = recorded("fallback").rows
    assert len({tuple(kernel.name for kernel in row.timeline) for row in rows}) == 1
    assert retry.wall.median > 100 * eager.wall.median
    assert retry.wall.median > remember.wall.median > 10 * eager.wall.median
    assert cache.wall.median == approx(eager.wall.median, rel=0.1)


def test_the_scores_are_the_costliest_cut():
    says(8, "They come out of one matrix product and go into another, and no rule fuses a product")
    names = lessons.definitions(8)
    model = names["Decoder"](128, names["attention"])
    plan = explorer.capture(model, torch.zeros(1, 512, dtype=torch.long), *torch.ones(2, 512, 32)).partition()
    cut = plan.cuts()[0]
    assert (cut.producer, cut.tensor) == ("bmm", "f32[2, 512, 512]")
    assert plan.why(cut.producer, cut.consumer).rules is None


def test_what_library_attention_gains():
    says(8, "about twice as fast", "they are the softmaxes", "about 1 GB, over five times as much")
    before, after = recorded("decoder"), recorded("decoder_fixed")
    assert before.speedup() == approx(2, rel=0.2)
    first, second, *others = sorted(before.fused.partitions, key=lambda partition: -partition.seconds)
    for partition in first, second:
        assert any("softmax" in op for op in partition.ops)
        assert partition.bytes == approx(1e9, rel=0.1)
        assert partition.bytes > 5 * max(other.bytes for other in others)
    says(8, "less than half as long as before", "in eager, the new code beats the old code fused", "saves over 10%")
    assert after.fused.kernel.median < before.fused.kernel.median / 2
    assert after.eager.wall.median < before.fused.wall.median
    assert after.fused.kernel.median < 0.9 * after.eager.kernel.median
    says(8, "the GPU waits for Python", "the wall time is well above the kernel time")
    assert all(row.wall.median > 1.2 * row.kernel.median for row in after.rows)


def test_what_is_left_after_library_attention():
    says(8, "Most of the time is now in matrix products and attention")
    row = recorded("decoder_fixed").fused
    library = [each.seconds for each in row.timeline if re.search("nvjet|gemm|sdpa|flash", each.name, re.IGNORECASE)]
    assert sum(library) > 0.5 * row.kernel.median


def test_more_than_all_of_the_bandwidth():
    says(8, "P14 reaches 128%", "a tensor of 17 MB")
    fastest = max(recorded("decoder").fused.partitions, key=lambda partition: partition.bandwidth_share)
    assert (fastest.id, round(fastest.bandwidth_share, 2)) == (14, 1.28)
    assert fastest.bytes / 3 == approx(17e6, rel=0.02)  # it reads two tensors and writes one


def test_the_recorded_partitions_are_those_in_the_widget(capsys):
    says(8, "The two slowest partitions are P4 and P11")
    names = lessons.definitions(8)
    [cell] = [source for source in lessons.cells(8) if "explorer.explore(" in source]
    exec(cell.replace("explorer.explore(full_plan)", ""), names)
    drawn = names["full_plan"].to_dict()["graphs"]["forward"]["partitions"]
    timed = recorded("decoder").fused.partitions
    assert [(p["id"], tuple(p["ops"])) for p in drawn] == [(p.id, p.ops) for p in timed]
    assert {p.id for p in sorted(timed, key=lambda p: p.seconds)[-2:]} == {4, 11}
    says(8, "So they are the softmaxes")
    [cell] = [source for source in lessons.cells(8) if '"P4"' in source]
    exec(cell, names)
    assert ["_softmax" in line for line in capsys.readouterr().out.splitlines()] == [True, True]


def test_the_triton_source_is_there_to_read_with_or_without_triton():
    says(9, "**Triton** for its source", "needs neither a GPU nor Triton")
    assert "@triton.jit" in inductor_plan("running").inspect(0).source


def test_inductor_fuses_the_scan():
    says(9, "one kernel is about 3.5 times as fast as the three that nvFuser leaves: 2 passes against 7")
    timings = recorded("running")
    _, ours, theirs = timings.rows
    assert (ours.kernel_count, theirs.kernel_count, passes(timings, ours)) == (3, 1, 7)
    assert ours.kernel.median / theirs.kernel.median == approx(3.5, rel=0.1)
    assert inductor_passes("running") == (1, 2)


def test_one_partition_against_four_kernels():
    says(9, "`_softmax` in three kernels", "its four kernels make only four passes", "about 8% less time")
    timings = recorded("balanced")
    _, ours, theirs = timings.rows
    assert inductor_passes("balanced") == (theirs.kernel_count, 4) == (4, 4)
    assert sum("_softmax" in group.ops for group in inductor_plan("balanced").groups()) == 3
    assert ours.kernel.median / theirs.kernel.median == approx(0.92, abs=0.02)
    says(9, "nvFuser cut its partition again", "over twice the memory floor")
    [partition] = ours.partitions
    fill, *kernels = partition.kernels
    assert (fill.name, passes(timings, ours)) == ("Memset", 2)
    assert [kernel.scheduler for kernel in kernels] == ["inner_outer_persistent", "pointwise"]
    assert ours.kernel.median > 2 * timings.floor_seconds


def test_what_the_break_cost():
    says(10, "fusion gains nothing on wall time while the break is there", "about 20% less time", "about 4% shorter")
    before, after = recorded("step"), recorded("step_unbroken")
    assert 0.95 < before.speedup() <= 1
    assert after.fused.wall.median / before.fused.wall.median == approx(0.8, abs=0.02)
    assert after.fused.kernel.median / before.fused.kernel.median == approx(0.96, abs=0.01)
    waits = [any("DtoH" in kernel.name for kernel in each.fused.timeline) for each in (before, after)]
    assert waits == [True, False]


def test_what_tf32_gains():
    says(10, "about twice as fast, fused or not", "over 1.5 times as fast as eager's", "for less than half of it")
    before, after = recorded("step_unbroken"), recorded("step_tf32")
    gains = [old.wall.median / new.wall.median for old, new in zip(before.rows, after.rows, strict=True)]
    assert gains == approx([2, 2], rel=0.15)
    assert 1.5 < after.speedup(clock="kernel") < 2
    assert after.speedup() < 1
    assert 0.4 < after.fused.kernel.median / after.fused.wall.median < 0.5


@pytest.mark.slow
def test_the_steps_breaks_budget_and_advice():
    says(10, "Three of these breaks come with any training step", "Most of the time is in matrix products")
    names, precision = {"__name__": "lesson"}, torch.get_float32_matmul_precision()
    for source in lessons.cells(10, tag="experiment")[:2]:
        exec(source, names)
    before, after = names["before"], names["after"]
    assert [len(plan.program.breaks) for plan in (before, after)] == [4, 3]
    predicted = after.predict(gpu="H100")
    assert predicted.kinds["matmul"] > 0.8 * predicted.fused
    says(10, "The first two pieces of advice", "The prediction is closer for kernel time than for wall time")
    assert {item.pattern for item in after.advice(gpu="H100")[:2]} == {"autocast", "tf32"}
    torch.set_float32_matmul_precision("high")
    try:
        predicted, row = after.predict(gpu="H100"), recorded("step_tf32").fused
    finally:
        torch.set_float32_matmul_precision(precision)
    assert abs(predicted.fused / row.kernel.median - 1) < abs(predicted.wall / row.wall.median - 1)
    says(10, "The recording is past the slow end of that range")
    slow_host = predicted.wall_range[1]
    assert 1 < row.wall.median / slow_host < 1.25
    assert predicted.fused / slow_host == approx(0.5, rel=0.15)
